"""The node classifiers: their layers against references, label leakage, and resuming."""

from dataclasses import replace

import pytest
import torch
from graphs import (
    NODE_MODELS,
    assert_all_close,
    compute_gradients,
    get_filtered_message,
    load_last_weights,
    make_model,
)
from torch import nn

import neuralkg_sf
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.data.loading import load_task_dataset
from neuralkg_sf.models.vanilla_gnn import VanillaGNN
from neuralkg_sf.nn.fixed_point import CONTRACTION, iterate_to_fixed_point
from neuralkg_sf.nn.layers.ordered_gnn import OrderedContext
from neuralkg_sf.nn.layers.pyg import FilteredConv
from neuralkg_sf.nn.self_filtered import compute_confidence
from neuralkg_sf.training import session
from neuralkg_sf.training.options import resolve_options

DEMO = load_task_dataset(resolve_options({"model_name": "GAT"}).data, "node_classification")
EDGES = torch.tensor([[0, 1, 2, 2, 3, 0], [1, 2, 2, 1, 0, 2]])  # 2 has a self-loop; 4 is isolated.
GRAPH = Graph.from_pairs(EDGES, 5)


def make_first_layer(model_name, width):
    return make_model(DEMO, model_name=model_name, emb_dim=width).eval().stack.layers[0]


def test_compute_confidence_returns_logit_of_top_probability():
    logits = torch.tensor([[0.2, 0.7, 0.1], [0.5, 0.25, 0.25]]).log() + 3
    torch.testing.assert_close(compute_confidence(logits), torch.tensor([0.7, 0.5]).logit())
    assert compute_confidence(torch.tensor([[0.0, 500.0]])) == 500


def test_sage_layer_matches_pyg():
    layer, (state, message) = make_first_layer("GraphSAGE", 4), torch.randn(2, 5, 4)
    output = layer(state, message, GRAPH)
    for actual, self_state in ((output.state, state), (get_filtered_message(output), 0 * state)):
        expected = layer.norm(layer.conv((message, self_state), EDGES)).relu()
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("width", [5, 16])
def test_gat_layer_matches_pyg(width):
    layer = make_first_layer("GAT", width)
    nn.init.normal_(layer.conv.bias)
    reference = FilteredConv(layer.conv, layer.activation)
    state, distinct_message = torch.randn(2, 5, width).requires_grad_().unbind()

    def compute_results(module, message):
        output = module(state, message, GRAPH)
        branches = torch.cat([output.state, get_filtered_message(output)])
        return compute_gradients(branches, [state, message, *layer.parameters()])

    for message in (distinct_message, state):
        assert_all_close(compute_results(layer, message), compute_results(reference, message), 1e-4)


def test_ordered_layer_matches_equation():
    layer = make_first_layer("OrderedGNN", 8)
    (state, message), previous_gate = torch.randn(2, 5, 8), torch.rand(5, 2)
    output = layer(state, message, OrderedContext(GRAPH.without_loops, previous_gate))
    means = [message[sources].mean(0) for sources in ([3], [0, 2], [0, 1])]
    mean = torch.stack([*means, *torch.zeros(2, 8)])
    for actual, self_state in ((output.state, state), (get_filtered_message(output), 0 * state)):
        logits = layer.update.gate_linear(torch.cat([self_state, mean], 1))
        gate = previous_gate + (1 - previous_gate) * logits.softmax(1).cumsum(1)
        gate = gate.repeat_interleave(4, 1)
        torch.testing.assert_close(actual, layer.update.norm(gate * self_state + (1 - gate) * mean))


@pytest.mark.parametrize("model_name", ["GraphSAGE", "VanillaGNN"])
def test_sparse_features_match_dense_features(model_name):
    dataset = replace(DEMO, features=DEMO.features * (torch.rand(DEMO.features.shape) < 0.1))
    sparse, *other_inputs = dataset.inputs
    assert len(sparse.values) == dataset.features.count_nonzero()
    model = make_model(dataset, model_name=model_name, emb_dim=8).eval()
    actual, expected = (
        compute_gradients(model(features, *other_inputs), model.parameters())
        for features in (sparse, dataset.features)
    )
    assert_all_close(actual, expected, 1e-4)


@pytest.mark.parametrize("model_name", NODE_MODELS)
def test_held_out_labels_do_not_affect_weights_or_gates(tmp_path, monkeypatch, model_name):
    corrupted = DEMO.labels.clone()
    corrupted[180:] = (corrupted[180:] + 1) % 3
    options = {"model_name": model_name, "num_layers": 3, "emb_dim": 8, "max_steps": 9}
    runs = []
    for name, labels in (("original", DEMO.labels), ("corrupted", corrupted)):
        dataset = replace(DEMO, labels=labels)
        monkeypatch.setattr("neuralkg_sf.data.node_loading._build_demo", lambda d=dataset: d)
        runs.append(neuralkg_sf.train(output_dir=tmp_path / name, **options))
    assert torch.ne(*(run.dataset.labels[run.dataset.valid] for run in runs)).all()
    torch.testing.assert_close(*map(load_last_weights, runs), rtol=0, atol=0)
    first_gates, second_gates = (run.export().filter(regex="gate|quality") for run in runs)
    assert first_gates.shape == (300, 6 if runs[0].model.find_gate() else 0)
    assert first_gates.equals(second_gates)


def test_resumed_node_run_matches_uninterrupted_run(tmp_path):
    options = {"model_name": "OrderedGNN", "share_ordered_gate": True, "emb_dim": 8}
    options |= {"max_epochs": 12, "layer_weight_decay": 0.1, "checkpoint_seconds": 0}

    def interrupt_training(record, best):
        if record["step"] == 7:
            raise RuntimeError("interrupted")

    with pytest.raises(RuntimeError, match="interrupted"):
        session.train(options, {"output_dir": tmp_path / "a"}, on_validation=interrupt_training)
    runs = [neuralkg_sf.train(output_dir=tmp_path / name, resume=True, **options) for name in "ab"]
    resumed, uninterrupted = ([record["Eval|accuracy"] for record in run.history] for run in runs)
    assert resumed == uninterrupted
    assert runs[0].export().equals(runs[1].export())


def make_vanilla_gnn(tolerance=1e-13):
    """Return a float64 `VanillaGNN` and its inputs."""
    model = VanillaGNN(8, 3, 2, emb_dim=6, encoder_drop=0, tolerance=tolerance).double()
    for weight in model.parameters():
        weight.data *= 3  # The transition must remain a contraction with large weights.
    edge_features = torch.randn(DEMO.edges.shape[1], 2).double()
    return model, (0.2 * DEMO.features.double(), DEMO.graph, edge_features)


@torch.no_grad()
def test_vanilla_gnn_converges_geometrically_to_unique_fixed_point():
    model, inputs = make_vanilla_gnn()
    transition, _ = model.build_transition(*inputs)
    initial_states = [scale * torch.randn(300, 6, dtype=torch.float64) for scale in (0, 1, 100)]
    point, *others = (iterate_to_fixed_point(transition, state, 1e-13) for state in initial_states)
    assert_all_close(others, [point, point], 1e-11)
    state = initial_states[1]
    for _ in range(8):
        previous_distance, state = (state - point).norm(dim=1).max(), transition(state)
        assert 0 < (state - point).norm(dim=1).max() <= CONTRACTION * previous_distance


def test_vanilla_gnn_implicit_gradients_match_unrolled_gradients():
    model, inputs = make_vanilla_gnn()
    transition, node_term = model.build_transition(*inputs)
    state = torch.zeros_like(node_term)
    for _ in range(200):
        state = transition(state)
    expected = compute_gradients(model.output(torch.cat([state, node_term], 1)), model.parameters())
    assert all(gradient.abs().max() > 0 for gradient in expected)
    assert_all_close(compute_gradients(model(*inputs), model.parameters()), expected, 1e-9)


def test_vanilla_gnn_saved_tensor_count_is_independent_of_iteration_count():
    counts = []
    for tolerance in (0.1, 1e-13):
        (model, inputs), saved = make_vanilla_gnn(tolerance), []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            model(*inputs)
        counts.append(len(saved))
    assert counts[0] == counts[1] > 0
