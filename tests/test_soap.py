"""The SOAP optimizer."""

import pytest
import torch
from graphs import load_last_weights

import neuralkg_sf
from neuralkg_sf.training.soap import Soap


def minimize_regression_loss(optimizer_class, shape, step_count=200):
    """Return the final loss of a regression whose inputs are strongly correlated."""
    generator = torch.Generator().manual_seed(0)
    width = shape[-1]
    rotation = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
    mixing = rotation * torch.logspace(0, -2, width)
    expected = torch.randn(shape, generator=generator)
    weight = torch.zeros(shape, requires_grad=True)
    optimizer = optimizer_class([weight], 0.1, fused=True)
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / step_count)
        optimizer.zero_grad()
        loss = ((weight - expected) @ mixing).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


@pytest.mark.parametrize("shape", [(12, 16), (2, 3, 1, 16), (300, 16)])
def test_soap_beats_adam_on_correlated_inputs(shape):
    soap, adam = (minimize_regression_loss(each, shape) for each in (Soap, torch.optim.Adam))
    assert soap < adam / 2


@pytest.mark.parametrize("shape", [(16,), (1, 16), (2**16 + 1, 16)])
def test_soap_equals_adam_on_vectors_and_large_tables(shape):
    soap, adam = (minimize_regression_loss(each, shape, 3) for each in (Soap, torch.optim.Adam))
    assert soap == adam


def test_soap_applies_weight_decay_without_gradient():
    weight = torch.ones(4, 4, requires_grad=True)
    weight.grad = torch.zeros(4, 4)
    Soap([weight], 0.1, weight_decay=0.5).step()
    torch.testing.assert_close(weight.detach(), torch.full((4, 4), 0.9))
    assert not weight.grad.any()


@pytest.mark.parametrize("model_name", ["RGCN", "NBFNet"])
def test_model_learns_with_soap(tmp_path, model_name):
    options = {"model_name": model_name, "emb_dim": 16, "num_layers": 2, "max_steps": 60}
    run = neuralkg_sf.train(**options, optimizer="soap", output_dir=tmp_path)
    assert any(key.endswith("basis1") for key in load_last_weights(run))
    assert run.metrics["Eval|mrr"] > 0.2  # A random ranking gives 0.024.
