"""The R-GCN, CompGCN and SE-GNN layers against edge-by-edge implementations of their equations."""

import pytest
import torch
from graphs import get_filtered_message, make_model, make_random_dataset, make_single_layer

from neuralkg_sf.nn.quality import score_edges
from neuralkg_sf.nn.stack import StackTrace
from neuralkg_sf.ops.incident_mean import incident_mean

DATASET = make_random_dataset(1)
EDGES = DATASET.add_inverse_triples(DATASET.train).tolist()
DEGREE = DATASET.graph.degree.tolist()
NODES = range(DATASET.num_entities)
COMPOSITIONS = {
    "sub": torch.sub,
    "mult": torch.mul,
    "corr": lambda a, b: torch.stack([a @ b.roll(-shift) for shift in range(len(a))]),
}


@pytest.mark.parametrize("decomposition", ["block", "basis"])
def test_rgcn_layer_matches_equation(decomposition):
    options = {"decomposition": decomposition, "num_blocks": 5, "num_layers": 2}
    layer, state, message, context = make_single_layer(DATASET, "RGCN", 15, **options)
    weights = layer.neighbours
    if decomposition == "basis":
        matrices = torch.einsum("rb,bij->rij", weights.coefficients, weights.bases)
    else:
        matrices = torch.diag_embed(weights.blocks).transpose(2, 3).reshape(-1, 15, 15)
    aggregated = torch.zeros_like(state) + layer.bias
    for u, r, v in EDGES:
        aggregated[v] += message[u] @ matrices[r] / DEGREE[v]
    output = layer(state, message, context)
    torch.testing.assert_close(output.state, (aggregated + state @ layer.self_loop).relu())
    torch.testing.assert_close(get_filtered_message(output), aggregated.relu())


@pytest.mark.parametrize("opn", COMPOSITIONS)
@pytest.mark.parametrize("width", [6, 7])
def test_compgcn_layer_matches_equation(opn, width):
    layer, state, message, context = make_single_layer(
        DATASET, "CompGCN", width, opn=opn, out_dim=9
    )
    compose, aggregated = COMPOSITIONS[opn], torch.zeros(len(state), 9)
    for u, r, v in EDGES:
        edge_message = compose(message[u], context.relations[r]) @ layer.by_direction[r // 3]
        aggregated[v] += edge_message / (DEGREE[u] * DEGREE[v]) ** 0.5

    def compute_norm_input(self_state):
        loops = torch.stack([compose(row, layer.loop_relation[0]) for row in self_state])
        return (aggregated + loops @ layer.self_loop) / 3

    variance, mean = torch.var_mean(compute_norm_input(state), dim=0, correction=0)
    output = layer.train()(state, message, context)
    for actual, self_state in ((output.state, state), (get_filtered_message(output), 0 * state)):
        expected = ((compute_norm_input(self_state) - mean) / (variance + 1e-5).sqrt()).tanh()
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("composition", ["add", "mul", "mlp"])
@pytest.mark.parametrize("method", ["sf", "fa"])
def test_segnn_layer_matches_equation(composition, method):
    layer, state, message, context = make_single_layer(
        DATASET, "SEGNN", 6, comp_op=composition, method=method
    )
    compose = {"add": torch.add, "mul": torch.mul, "mlp": lambda *pair: layer.mlp(torch.cat(pair))}

    def compute_branch_messages(u, relation):
        return torch.stack([relation, message[u], compose[composition](message[u], relation)])

    def compute_reference(self_state):
        sums = torch.zeros(len(NODES), 3, 6)
        for v in NODES:
            if incoming := [(u, context.relations[r]) for u, r, target in EDGES if target == v]:
                messages = torch.stack([compute_branch_messages(*edge) for edge in incoming])
                sums[v] += ((messages @ self_state[v]).softmax(0)[..., None] * messages).sum(0)
            if method == "fa":
                relation = layer.fully_adjacent[0]
                sums[v] += sum(compute_branch_messages(u, relation) for u in NODES) / len(NODES)
        branches = (layer.norms[i](sums[:, i] @ layer.weights[i]).tanh() for i in range(3))
        return self_state + sum(branches)

    output = layer(state, message, context)
    torch.testing.assert_close(output.state, compute_reference(state))
    torch.testing.assert_close(get_filtered_message(output), compute_reference(0 * state))


def test_segnn_quality_uses_relations_of_preceding_layers():
    options = {"model_name": "SEGNN", "num_layers": 3, "emb_dim": 6, "decoder_model": "DistMult"}
    model, graph, trace = make_model(DATASET, **options).eval(), DATASET.graph, StackTrace()
    final_relations = model.encode(graph, trace=trace).relations
    concatenated = torch.cat(list(model.layer_relations), dim=1)
    matrix = model.output_weights.flatten(0, 1)
    torch.testing.assert_close(final_relations, concatenated @ matrix)
    tails = model.decoder.encode_tails(trace.states[1], None)
    scores = score_edges(model.decoder, tails, concatenated[:, :12] @ matrix[:12], graph)
    torch.testing.assert_close(trace.gates[2].quality, incident_mean(graph, scores))


@pytest.mark.parametrize("num_layers", [1, 3])
@pytest.mark.parametrize("variant", ["block", "basis", "mult", "sub", "corr"])
def test_identity_init_preserves_direction_of_isolated_embeddings(variant, num_layers):
    options = {"model_name": "CompGCN", "opn": variant}
    if variant in ("block", "basis"):
        options = {"model_name": "RGCN", "decomposition": variant, "num_blocks": 2}
    model = make_model(DATASET, **options, emb_dim=8, num_layers=num_layers, identity_init=True)
    states = model.eval().encode(DATASET.graph).tails.vectors
    assert torch.cosine_similarity(states[-3:], model.entity_embeddings[-3:]).min() > 0.999
