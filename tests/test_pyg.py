"""User-supplied PyG layers under the self filter."""

from functools import partial

import pytest
import torch
from graphs import get_filtered_message
from torch import nn
from torch_geometric.nn import GATConv, GCNConv, MessagePassing, RGCNConv, SAGEConv

import neuralkg_sf
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.nn.layers.pyg import FilteredConv

EDGES = torch.tensor([[0, 1, 2, 2, 3, 0], [1, 2, 2, 1, 0, 2]])  # 2 has a self-loop; 4 is isolated.


def register_link_encoder():
    neuralkg_sf.register_encoder(
        "Custom", lambda width, count: RGCNConv(width, width, count), "link_prediction"
    )


def raise_python_3_15_error(*_, **__):
    raise TypeError("_eval_type() missing 1 required positional argument: 'type_params'")


@pytest.mark.parametrize("conv_class", [GCNConv, SAGEConv, partial(GATConv, residual=True)])
def test_filtered_conv_reads_neighbor_messages_and_own_state(conv_class):
    conv, (state, message) = conv_class(4, 4), torch.randn(2, 5, 4)
    output = FilteredConv(conv, nn.Identity())(state, message, Graph.from_pairs(EDGES, 5))
    for actual, self_state in ((output.state, state), (get_filtered_message(output), 0 * state)):
        for node in range(5):
            inputs = message.index_copy(0, torch.tensor([node]), self_state[node, None])
            torch.testing.assert_close(actual[node], conv(inputs, EDGES)[node])


def test_registered_encoder_predicts_links(tmp_path):
    register_link_encoder()
    options = {"emb_dim": 32, "max_steps": 60, "train_bs": 256}
    run = neuralkg_sf.train(model_name="custom", output_dir=tmp_path, **options)
    assert run.metrics["Test|mrr"] > 0.2
    assert run.model.stack.gate.w[0] != 1


def test_register_encoder_rejects_builtin_name():
    with pytest.raises(neuralkg_sf.UserError, match="GAT is built in"):
        neuralkg_sf.register_encoder("GAT", GCNConv)


@pytest.mark.parametrize("model_name", ["GAT", "GraphSAGE"])
def test_pyg_inspector_failure_reports_python_version(run_cli, monkeypatch, tmp_path, model_name):
    monkeypatch.setattr("torch_geometric.inspector.eval_type", raise_python_3_15_error)
    assert "Use Python 3.14" in run_cli("train", f"--model_name={model_name}", fails=True)
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize("model_name", ["GAT", "GraphSAGE", "Custom"])
def test_pyg_constructor_failure_reports_python_version(run_cli, monkeypatch, model_name):
    register_link_encoder()
    monkeypatch.setattr(MessagePassing, "__init__", raise_python_3_15_error)
    assert "Use Python 3.14" in run_cli(f"--model_name={model_name}", fails=True)


def test_type_error_in_layer_factory_propagates(tmp_path):
    neuralkg_sf.register_encoder("Custom", lambda width: GCNConv(width))
    with pytest.raises(TypeError, match="out_channels"):
        neuralkg_sf.train(model_name="Custom", output_dir=tmp_path)
