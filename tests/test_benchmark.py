"""The benchmark's parts run on a small graph. No test reads a time."""

from importlib.util import find_spec

import pytest
import torch
from bench import cases, roofline, timing
from benchmark import measure
from torch.utils.flop_counter import FlopCounterMode

from neuralkg_sf.data.demo import build_demo_dataset
from neuralkg_sf.training.options import resolve_options

IMPLEMENTATIONS = [
    (name, implementation)
    for name, case in cases.CASES.items()
    for implementation in ("native", *case.peers)
    if name.endswith(("WN18RR", "Texas")) and "256" not in name and "CompGCN 4" not in name
]


@pytest.mark.parametrize(("name", "implementation"), IMPLEMENTATIONS)
def test_measure_runs_each_implementation(monkeypatch, tmp_path, name, implementation):
    package = {"PyKEEN": "pykeen", "NeuralKG": "dgl"}.get(implementation)
    if package and not find_spec(package):
        pytest.skip(f"Needs {package}.")
    monkeypatch.setenv("PYSTOW_HOME", str(tmp_path))
    small = {"dataset_name": "demo", "train_bs": 16, "limit_test_batches": 0.1, "max_epochs": 9}
    monkeypatch.setattr(cases.Case, "build_config", lambda c, _: resolve_options(c.options, small))
    for constant in ("MIN_SECONDS", "WARMUP_CALLS", "MEASURED_CALLS"):
        monkeypatch.setattr(timing, constant, 0)
    result = measure(name, implementation)
    assert 0 < result["fraction"] <= 1
    assert ("work" in result) == (implementation == "native")


def test_roofline_equals_flops_of_explicit_matrix_products():
    """One R-GCN layer with one block, written with `@` alone and counted by torch."""
    options = {"model_name": "RGCN", "num_layers": 1, "emb_dim": 50, "num_blocks": 1}
    config, dataset = resolve_options(options, {"decoder_model": "DistMult"}), build_demo_dataset()
    states, matrix = torch.ones(dataset.num_entities, 50), torch.ones(50, 50)
    queries = dataset.add_inverse_triples(dataset.test)[:, :2].unique(dim=0)
    with FlopCounterMode(display=False) as counter:
        messages = states[dataset.graph.source] @ matrix
        encoded = (states @ matrix).index_add(0, dataset.graph.target, messages)
        encoded[queries[:, 0]] @ encoded.T
    assert roofline.count_work("test", config, dataset) == (counter.get_total_flops(), 0)
