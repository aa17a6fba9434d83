"""The methods dense, ordered and fa against their definitions."""

import pytest
import torch
import torch.nn.functional as F
from graphs import make_model, make_random_dataset, make_single_layer
from torch import nn

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.nn.gate import Gate
from neuralkg_sf.nn.layers.context import LayerContext
from neuralkg_sf.nn.skip_connections import DenseConnection, OrderedConnection
from neuralkg_sf.nn.stack import LayerOutput, SelfFilteredStack
from neuralkg_sf.ops import receptive_field
from neuralkg_sf.ops.query_layout import LayerSubgraph, NodeIndex

DATASET = make_random_dataset(1, num_entities=9, num_triples=12)
NODES = range(9)


class CubeLayer(nn.Module):
    def forward(self, state, message, context):
        return LayerOutput(state**3 + message.roll(1, 0), None)


def run_three_layers(skip_connection, state):
    for weight in skip_connection.parameters():
        weight.data.uniform_(-0.5, 0.5)
    stack = SelfFilteredStack([CubeLayer() for _ in range(3)], Gate(3, "open"), skip_connection)
    return stack(state, [None] * 3, lambda _: None)


def add_complete_graph(context, relations):
    """Return `context` with all N² edges added under relation 6, each with the norm 1 / N."""
    graph, added = context.graph, torch.tensor([(u, 6, v) for u in NODES for v in NODES])
    triples = torch.stack([graph.source, graph.relation, graph.target], 1)
    extended = Graph.from_triples(torch.cat([triples, added]), 9)
    norm = torch.cat([context.norm, torch.full((81,), 1 / 9)])
    return LayerContext(extended, norm[extended.edge_id], relations)


def test_dense_connection_projects_all_previous_outputs():
    connection, outputs = DenseConnection(4, 4, 3), [torch.rand(5, 4)]
    actual = run_three_layers(connection, outputs[0])
    for projection in (torch.eye(4), *connection.projections):
        layer_input = torch.cat(outputs, dim=1) @ projection
        outputs.append(layer_input**3 + layer_input.roll(1, 0))
    torch.testing.assert_close(actual, outputs[-1])


def test_ordered_connection_accumulates_gate_across_layers():
    connection, state, gate = OrderedConnection(8, 3), torch.rand(5, 8), 0
    actual = run_three_layers(connection, state)
    for module in connection.gates:
        output = state**3 + state.roll(1, 0)
        logits = module.gate_linear(torch.cat([state, output], dim=1))
        gate = gate + (1 - gate) * logits.softmax(1).cumsum(1)
        channel_gate = gate[:, [0, 0, 0, 0, 1, 1, 1, 1]]
        state = module.norm(channel_gate * state + (1 - channel_gate) * output)
    torch.testing.assert_close(actual, state)


def test_rgcn_fa_equals_explicit_complete_graph():
    layer, state, message, context = make_single_layer(
        DATASET, "RGCN", 6, method="fa", num_blocks=1
    )
    closed_form = layer(state, message, context).state
    fa_matrix = layer.fully_adjacent.linear.weight.T[None, :, :, None]
    layer.neighbours.blocks = nn.Parameter(torch.cat([layer.neighbours.blocks, fa_matrix]))
    layer.fully_adjacent = None
    explicit = layer(state, message, add_complete_graph(context, None)).state
    torch.testing.assert_close(closed_form, explicit)


@pytest.mark.parametrize("opn", ["sub", "mult", "corr"])
def test_compgcn_fa_equals_explicit_complete_graph(opn):
    layer, state, message, context = make_single_layer(DATASET, "CompGCN", 6, method="fa", opn=opn)
    matrix, relation = layer.fully_adjacent
    matrix.data = layer.by_direction[1].detach()  # The added edges then act as inverse edges.
    closed_form = layer(state, message, context).state
    layer.fully_adjacent = nn.ParameterList()
    relations = torch.cat([context.relations[:3], relation, context.relations[3:], relation])
    explicit = add_complete_graph(context, relations)
    explicit.graph.relation.add_(explicit.graph.relation >= 3)
    torch.testing.assert_close(closed_form, layer(state, message, explicit).state)


def test_nbfnet_fa_equals_pooling_over_explicit_complete_graph():
    model = make_model(DATASET, num_layers=1, emb_dim=6, method="fa", aggregation="pna")
    pooling, messages = model.stack.layers[0].fully_adjacent, torch.randn(9, 6)
    source, target = torch.cartesian_prod(torch.arange(9), torch.arange(9)).T
    for v in NODES:
        sent = messages[source[target == v]] * pooling.relation
        pooled = torch.cat([sent.mean(0), sent.amax(0), sent.amin(0), sent.std(0, correction=0)])
        expected = F.linear(pooled, pooling.linear.weight)
        torch.testing.assert_close(pooling(messages[None])[0], expected)


@pytest.mark.parametrize("method", ["dense", "ordered", "fa"])
@pytest.mark.parametrize("num_layers", [1, 3])
@pytest.mark.parametrize("candidate_count", [None, 2])
def test_nbfnet_method_on_receptive_fields_equals_all_rows(
    monkeypatch, method, num_layers, candidate_count
):
    dataset = make_random_dataset(0, num_entities=40, num_triples=30)
    model = make_model(dataset, emb_dim=8, num_layers=num_layers, method=method).double()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    heads, relations = dataset.test.T[:2]
    candidates = candidate_count and torch.randint(40, (len(heads), candidate_count))
    actual = model.encode(dataset.graph).score(heads, relations, candidates)
    plan_subgraphs, calls = receptive_field.plan_subgraphs, []

    def plan_all_rows(graph, layout, targets, num_layers):
        calls.append(num_layers)
        count = len(layout.source)
        rows = NodeIndex(torch.arange(count + 1) * 40, torch.arange(40).repeat(count))
        inputs = [plan_subgraphs(graph, layout, None, 1)[0].inputs] + [rows] * (num_layers - 1)
        assert inputs[0].offsets.diff()[layout.base.unique()].tolist() == [40]
        return [LayerSubgraph.from_indices(graph, layout, index, rows) for index in inputs]

    for module in ("neuralkg_sf.ops.receptive_field", "neuralkg_sf.models.path_model"):
        monkeypatch.setattr(f"{module}.plan_subgraphs", plan_all_rows)
    expected = model.encode(dataset.graph).score(heads, relations, candidates)
    assert calls == [num_layers]
    torch.testing.assert_close(actual, expected)
