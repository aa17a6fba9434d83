"""Eq. 3, 4, 5 and 11 of SF-GNN against values computed by hand, and the control gates.

The graph is the chain 0 → 1 → 2, a self-loop on 2, and the isolated node 3. States have width 1,
and a layer is f(h; m) = 2 · h + Σ m_u.
"""

import math

import pytest
import torch
from graphs import make_model, make_random_dataset
from torch import nn

import neuralkg_sf
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.nn.decoders.bilinear import DistMult
from neuralkg_sf.nn.decoders.transe import TransE
from neuralkg_sf.nn.gate import Gate, GateInput
from neuralkg_sf.nn.quality import score_edges
from neuralkg_sf.nn.stack import LayerOutput, SelfFilteredStack, StackTrace
from neuralkg_sf.ops.incident_mean import incident_mean

CHAIN = Graph.from_triples(torch.tensor([[0, 0, 1], [1, 1, 2], [2, 0, 2]]), 4)
INITIAL_STATE = torch.tensor([[1.0], [2.0], [-3.0], [5.0]])
RELATIONS = torch.tensor([[1.0], [0.5]])
GATED_LINK_MODELS = ["RGCN", "CompGCN", "NBFNet", "SEGNN"]


class SumLayer(nn.Module):
    def forward(self, state, message, graph):
        self.input_message = message
        aggregated = torch.zeros_like(state).index_add(0, graph.target, message[graph.source])
        return LayerOutput.from_branches(2 * state + aggregated, lambda: aggregated)


def compute_quality(state, decoder=None):
    decoder = decoder or DistMult(4, 1)
    scores = score_edges(decoder, decoder.encode_tails(state, None), RELATIONS, CHAIN)
    return incident_mean(CHAIN, scores)


def run_stack(gate, initial_state=INITIAL_STATE):
    """Return the final states, and the input messages of the second layer."""
    stack = SelfFilteredStack([SumLayer(), SumLayer()], gate)
    state = stack(initial_state, [CHAIN] * 2, lambda _: GateInput(compute_quality, 4))
    return state.flatten().tolist(), stack.layers[1].input_message.flatten().tolist()


def compute_training_scores(**options):
    """Return a model in training mode, and its scores for the training queries."""
    dataset = make_random_dataset(0)
    model = make_model(dataset, emb_dim=8, dropout=0.2, **options)
    torch.manual_seed(1)
    return model, model.encode(dataset.graph).score(*dataset.train.T[:2])


def test_quality_is_mean_score_of_incident_triples():
    # DistMult gives 1·1·2 = 2, 2·0.5·-3 = -3 and -3·1·-3 = 9.
    assert compute_quality(INITIAL_STATE).tolist() == [2, (2 - 3) / 2, (-3 + 9) / 2, 0]
    # TransE's distances are 0, 5.5 and 1.
    quality = compute_quality(INITIAL_STATE, TransE(4, 1, margin=9))
    assert quality.tolist() == pytest.approx([9, 6.25, 5.75, 0], abs=1e-4)


def test_stack_matches_manual_computation():
    # The qualities 2, -0.5, 3 and 0 close only node 1. The first layer aggregates 0, 1, -1 and 0,
    # and outputs the states 2, 5, -7 and 10. Node 1's message is 1, without the self term 2 · 2.
    states, messages = run_stack(Gate(2, hard=True).eval())
    assert messages == [2, 1, -7, 10]
    assert states == [4, 2 * 5 + 2, 2 * -7 + 1 - 7, 20]


def test_gate_returns_probability_in_evaluation():
    gate = Gate(2).eval()
    gate.w.data[0] = 0.5
    p = [1 / (1 + math.exp(-0.5 * quality)) for quality in (2, -0.5, 3, 0)]
    assert run_stack(gate)[1] == pytest.approx([2 * p[0], 4 * p[1] + 1, -6 * p[2] - 1, 10 * p[3]])


def test_threshold_gate_opens_above_threshold():
    gate = Gate(2, "threshold", hard=True).eval()
    assert run_stack(gate)[1] == run_stack(Gate(2, "closed"))[1]
    gate.b.data[0] = 2.5  # Of the qualities 2, -0.5, 3 and 0, only node 2's is higher.
    assert run_stack(gate)[1] == [0, 1, -7, 0]


def test_threshold_is_trained_stored_and_dropped_by_learned_gate(tmp_path):
    options = {"model_name": "RGCN", "emb_dim": 8, "num_layers": 2, "max_steps": 3}
    options |= {"dataset_name": "demo", "weight_decay": 1}
    neuralkg_sf.train(**options, gate="threshold", output_dir=tmp_path / "a")
    first_threshold, last_threshold = neuralkg_sf.load(tmp_path / "a").model.stack.gate.b.tolist()
    assert first_threshold != last_threshold == 4
    fine_tuned = neuralkg_sf.train(
        **options, gate="learned", checkpoint_dir=tmp_path / "a", output_dir=tmp_path / "b"
    )
    assert fine_tuned.model.stack.gate.b is None


def test_closed_gate_removes_self_term_and_keeps_neighbor_term():
    changed = INITIAL_STATE.clone()
    changed[1] = 100
    before, after = (run_stack(Gate(2, "closed"), state)[1] for state in (INITIAL_STATE, changed))
    assert before[1] == after[1] == INITIAL_STATE[0].item()
    assert after[2] - before[2] == 98


@pytest.mark.parametrize(
    ("mode", "probability"), [("learned", 1 / (1 + math.exp(-1.4))), ("random", 0.5)]
)
def test_gate_samples_bernoulli_from_own_generator_in_training(mode, probability):
    gate, num_nodes = Gate(1, mode), 20_000
    gate.w.data[0] = 2
    rng_state = torch.get_rng_state()
    gate_input = GateInput(lambda _: torch.full((num_nodes,), 0.7), num_nodes)
    value = gate(0, INITIAL_STATE, gate_input, gate.sample_noise(num_nodes)[0]).value
    assert set(value.tolist()) == {0, 1}
    assert value.mean().item() == pytest.approx(probability, abs=0.015)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("model_name", GATED_LINK_MODELS)
def test_open_gate_equals_base_model_and_learned_gate_differs(model_name):
    options = {"model_name": model_name, "num_layers": 3}
    base_scores = compute_training_scores(**options, method="base")[1]
    assert torch.equal(compute_training_scores(**options, gate="open")[1], base_scores)
    assert not torch.allclose(compute_training_scores(**options)[1], base_scores)


@pytest.mark.parametrize("model_name", GATED_LINK_MODELS)
def test_single_layer_equals_base_model(model_name):
    options = {"model_name": model_name, "num_layers": 1}
    base_scores = compute_training_scores(**options, method="base")[1]
    assert torch.equal(compute_training_scores(**options)[1], base_scores)


@pytest.mark.parametrize("model_name", GATED_LINK_MODELS)
def test_gate_weight_has_gradient_except_in_last_layer(model_name):
    model, scores = compute_training_scores(model_name=model_name, num_layers=3)
    scores.square().sum().backward()
    assert (model.stack.gate.w.grad != 0).tolist() == [True, True, False]


def test_first_gate_is_open_if_input_width_differs_from_decoder_width():
    model, scores = compute_training_scores(model_name="CompGCN", num_layers=3, out_dim=12)
    scores.square().sum().backward()
    assert (model.stack.gate.w.grad != 0).tolist() == [False, True, False]


def test_quality_does_not_update_conve_statistics():
    dataset = make_random_dataset(0)
    model = make_model(dataset, model_name="RGCN", decoder_model="ConvE", emb_dim=8, conv_kernel=2)
    before = {name: buffer.clone() for name, buffer in model.decoder.named_buffers()}
    model.encode(dataset.graph)
    assert all(torch.equal(buffer, before[name]) for name, buffer in model.decoder.named_buffers())


def test_cached_edge_scores_are_averaged_over_current_graph_and_expire():
    dataset = make_random_dataset(0)
    exact, cached = (
        make_model(dataset, model_name="RGCN", emb_dim=8, quality_refresh=steps) for steps in (1, 2)
    )
    subgraph = dataset.graph.select_edges(torch.rand(len(dataset.graph.source)) < 0.5)

    def get_first_quality(model, graph):
        model.encode(graph, trace=(trace := StackTrace()))
        return trace.gates[0].quality

    get_first_quality(cached, dataset.graph)
    stale_quality = get_first_quality(exact, subgraph)
    for model in (exact, cached):
        model.entity_embeddings.data *= 3
    torch.testing.assert_close(get_first_quality(cached, subgraph), stale_quality)
    fresh_quality = get_first_quality(exact, subgraph)
    torch.testing.assert_close(get_first_quality(cached, subgraph), fresh_quality)


@pytest.mark.parametrize("model_name", ["RGCN", "OrderedGNN"])
def test_weight_decay_excludes_gate_weight(tmp_path, model_name):
    options = {"num_layers": 2, "emb_dim": 8, "max_steps": 3, "weight_decay": 1}
    run = neuralkg_sf.train(model_name=model_name, output_dir=tmp_path, **options)
    assert run.model.stack.gate.w[-1] == 1
