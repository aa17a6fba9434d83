"""The Triton kernels against their references: on a GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from bench.dispatch_counts import LIMITS, count_default_step, count_dispatches
from graphs import (
    assert_all_close,
    compute_gradients,
    make_model,
    make_random_dataset,
    write_dataset_directory,
)
from torch.utils._python_dispatch import TorchDispatchMode

import neuralkg_sf
from neuralkg_sf.ops import backend, parity, triton_check
from neuralkg_sf.ops.backend import autocast, use_backend
from neuralkg_sf.training.fit import build_task
from neuralkg_sf.training.gradients import attach_gradients
from neuralkg_sf.training.options import resolve_options

if not os.environ.get("CI"):
    pytest.importorskip("triton")

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
OPERATIONS = list(parity.build_cases(torch.device("cpu"), width=1, num_edges=1))
interpreter_only = pytest.mark.skipif(DEVICE.type == "cuda", reason="Needs the interpreter.")


class OperatorRecorder(TorchDispatchMode):
    """Records the calls of this package's `torch.library` operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "neuralkg_sf":
            self.calls[function] = args
        return function(*args, **kwargs or {})


@pytest.fixture
def launches(monkeypatch):
    """Count the kernel launches by module."""
    from triton.runtime.jit import KernelInterface

    counts, get_launcher = Counter(), KernelInterface.__getitem__

    def count_launch(kernel, grid):
        counts[kernel.fn.__module__.rpartition(".")[2]] += 1
        return get_launcher(kernel, grid)

    monkeypatch.setattr(KernelInterface, "__getitem__", count_launch)
    return counts


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("width", "num_edges", "seed"), [(32, 300, 0), (7, 20, 1), (45, 40, 2), (3, 0, 3)]
)
def test_kernel_matches_reference(launches, operation, width, num_edges, seed):
    case = parity.build_cases(DEVICE, width, num_edges, seed)[operation]
    assert parity.measure_error(case) < 2e-5
    assert launches or not num_edges


@pytest.mark.parametrize("operation", [name for name in OPERATIONS if name != "plan_subgraphs"])
def test_operator_passes_opcheck(operation):
    case = parity.build_cases(DEVICE, width=4, num_edges=6)[operation]
    with use_backend("triton"), torch.set_grad_enabled(bool(case.leaves)):
        with OperatorRecorder() as recorder:
            case.run()
    assert recorder.calls
    for operator, arguments in recorder.calls.items():
        leaves = [
            a.detach().requires_grad_(a.requires_grad and bool(case.leaves))
            if isinstance(a, torch.Tensor)
            else a
            for a in arguments
        ]
        checks = ("test_schema", "test_autograd_registration", "test_faketensor")
        torch.library.opcheck(operator, leaves, test_utils=checks)


@pytest.mark.parametrize(
    ("options", "modules"),
    [
        ({"model_name": "RGCN", "emb_dim": 70, "num_blocks": 35}, "block_sum blend incident_mean"),
        ({"model_name": "RGCN", "decomposition": "basis"}, "block_sum pair_dot"),
        ({"model_name": "CompGCN", "opn": "corr"}, "block_sum normalize_tanh"),
        ({"model_name": "CompGCN", "opn": "sub"}, "block_sum normalize_tanh"),
        ({"model_name": "NBFNet"}, "receptive_field aggregate_project norm_update pair_mlp"),
        ({"model_name": "NBFNet", "aggregation": "sum", "query_dependent": True}, "scaled_linear"),
        ({"model_name": "NBFNet", "method": "fa"}, "aggregate_project"),
    ],
    ids=str,
)
@pytest.mark.parametrize("num_triples", [8, 60])
def test_model_on_masked_graph_matches_reference_on_compact_graph(
    launches, options, modules, num_triples
):
    dataset = make_random_dataset(1, num_entities=8, num_triples=60)
    masked = dataset.graph.mask_edges(dataset.graph.edge_id % 63 < num_triples)
    options, results = {"num_layers": 2, "emb_dim": 8, "identity_init": False} | options, []
    for name, graph in (("triton", masked.to(DEVICE)), ("torch", masked.compact())):
        model = make_model(dataset, **options).to(graph.source.device).eval()
        triples = dataset.train[2:4].to(graph.source.device)
        with use_backend(name):
            scores = model.encode(graph).score(triples[:, 0], triples[:, 1], triples[:, ::2])
            results.append([each.cpu() for each in compute_gradients(scores, model.parameters())])
    assert launches.keys() >= set(modules.split())
    assert_all_close(*results, 1e-3)


@pytest.mark.parametrize("num_queries", [1, 35])
def test_nbfnet_ranking_scores_match_reference(num_queries):
    """35 queries need two words of bits, and one query uses the cached base state."""
    dataset = make_random_dataset(2, num_entities=12, num_triples=6)
    model = make_model(dataset, num_layers=2, emb_dim=4).to(DEVICE).eval()
    queries, results = torch.randint(6, (2, num_queries)).to(DEVICE), []
    for name in ("triton", "torch"):
        with use_backend(name), torch.no_grad():
            results.append([model.encode(dataset.graph.to(DEVICE)).score(*queries)])
    assert_all_close(*results, 1e-4)


def test_nbfnet_bf16_is_close_to_float32_and_differs():
    case = parity.build_cases(DEVICE, num_edges=20)["aggregate_project"]
    with use_backend("triton"):
        exact = compute_gradients(case.run(), case.leaves)
        with autocast(torch.bfloat16):
            rounded = compute_gradients(case.run(), case.leaves)
    assert_all_close(rounded, exact, 0.03)
    assert not torch.allclose(rounded[0], exact[0], rtol=1e-4)


@interpreter_only
@pytest.mark.parametrize("model_name", LIMITS)
def test_default_step_stays_within_dispatch_limits(model_name):
    operations, synchronizations = count_default_step(model_name)
    max_operations, max_synchronizations = LIMITS[model_name]
    assert operations["_fused_adam_"] and operations["sample_gate_backward"]
    assert operations.total() <= max_operations, operations
    assert synchronizations.total() <= max_synchronizations, synchronizations


@interpreter_only
def test_count_dispatches_finds_each_kind_of_synchronization():
    values = torch.arange(4)
    counts = count_dispatches(
        lambda: (int(values.sum()), values.tolist(), values[values > 1], values.unique(), values.T)
    )
    assert set(counts.synchronizations) == {"_local_scalar_dense", "tolist", "index", "_unique2"}
    assert counts.operations.total() == 5


@interpreter_only
def test_kernels_compile_for_sm80_and_sm90_without_spills():
    script = Path(__file__).parent.parent / "scripts/compile_kernels.py"
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    for capability in (80, 90):
        assert process.stdout.count(f"sm_{capability} aggregate_project") >= 4


@pytest.fixture
def train_with_auto_backend(monkeypatch, tmp_path):
    """Treat the interpreter as a GPU, in a process that has not checked it yet."""
    monkeypatch.setattr(backend, "_is_gpu", lambda _: True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data_path = write_dataset_directory(make_random_dataset(0), tmp_path / "data")

    def train(name):
        triton_check._check_device.cache_clear()
        options = {"model_name": "RGCN", "emb_dim": 4, "max_steps": 1, "train_bs": 4}
        return neuralkg_sf.train(data_path=data_path, output_dir=tmp_path / name, **options)

    yield train
    triton_check._check_device.cache_clear()


@interpreter_only
def test_auto_backend_selects_triton_and_caches_the_check(train_with_auto_backend, launches):
    assert train_with_auto_backend("first").about["backend"] == "triton"
    assert launches.pop("aggregate_project")  # R-GCN does not use it; only the check does.
    assert train_with_auto_backend("second").about["backend"] == "triton"
    assert launches["block_sum"] and not launches["aggregate_project"]


@interpreter_only
@pytest.mark.parametrize("fault", ["wrong gradient", "compiler error"])
def test_auto_backend_falls_back_to_torch_and_says_so(
    train_with_auto_backend, monkeypatch, capsys, tmp_path, fault
):
    from neuralkg_sf.ops.gpu import block_sum

    def make_faulty_shards(weight):
        if fault == "compiler error":
            raise RuntimeError("Failed to find C compiler")
        return torch.ones(1, *weight.shape)

    monkeypatch.setattr(block_sum, "make_shards", make_faulty_shards)
    assert train_with_auto_backend("run").about["backend"] == "torch"
    error = capsys.readouterr().err
    assert error.count("Using backend torch") == 1
    assert ("block_sum differs" if fault == "wrong gradient" else "C compiler") in error
    assert not list(tmp_path.glob("cache/**/triton-*"))


@interpreter_only
def test_function_for_cuda_graph_gives_the_eager_gradients():
    config = resolve_options({"model_name": "CompGCN", "emb_dim": 4, "train_bs": 4})
    with use_backend("triton"):
        task, eager_task = (build_task(config, make_random_dataset(0), DEVICE) for _ in range(2))
        parameters = list(task.parameters())
        loss, gradients = task.compute_gradients(task.sampler.get_indices(task.begin_step()))
        attach_gradients(loss, parameters, gradients).backward()
        eager_task.training_step().backward()
    assert all(a is b for a, b in zip(parameters, task.parameters(), strict=True))
    assert_all_close(*([p.grad for p in each.parameters()] for each in (task, eager_task)), 1e-6)
    assert_all_close(task.buffers(), eager_task.buffers(), 1e-6)
