"""Several processes, device selection, micro-batches and lower precision."""

import json
import os
import subprocess
import sys

import pytest
import torch
from graphs import assert_all_close, make_model, make_random_dataset
from safetensors.torch import load_file

import neuralkg_sf
from neuralkg_sf import UserError
from neuralkg_sf.evaluation.splits import evaluate_split
from neuralkg_sf.memory import translate_oom_error
from neuralkg_sf.models import path_model
from neuralkg_sf.nn import quality
from neuralkg_sf.nn.layers import segnn
from neuralkg_sf.ops.backend import use_backend
from neuralkg_sf.training import session
from neuralkg_sf.training.devices import get_process_device, resolve_devices
from neuralkg_sf.training.launch import get_trainer_settings
from neuralkg_sf.training.link_prediction import LinkPrediction
from neuralkg_sf.training.options import resolve_options

# Runs the command, and records what this process trains on, ranks and writes.
INSTRUMENTED_MAIN = """
import atexit, json, os, sys
from neuralkg_sf.cli import main
from neuralkg_sf.data.sampling import Sampler
from neuralkg_sf.evaluation import ranking
from neuralkg_sf.runs.directory import RunDirectory
from neuralkg_sf.training import fit

calls = {}
def record_calls(owner, name, summarize):
    original = getattr(owner, name)
    def wrapper(*arguments):
        result = original(*arguments)
        calls.setdefault(name, []).append(summarize(result, *arguments))
        return result
    setattr(owner, name, wrapper)

record_calls(Sampler, "sample", lambda batch, *_: batch.heads.tolist())
record_calls(
    ranking, "compute_finite_scores", lambda _, s, h, r, *rest: list(zip(h.tolist(), r.tolist()))
)
for method in ("write_json", "write_tensors"):
    record_calls(RunDirectory, method, lambda _, directory, name, content: name)
record_calls(fit, "_run_trainer", lambda _, task, c: [p.tolist() for p in task.parameters()])
atexit.register(lambda: json.dump(calls, open(f"calls{os.environ['RANK']}.json", "w")))
sys.exit(main())
"""
OPTIONS = {"model_name": "CompGCN", "emb_dim": 8, "train_bs": 64, "eval_bs": 16, "backend": "torch"}


def test_torchrun_processes_share_batches_and_ranking(tmp_path):
    (tmp_path / "instrumented.py").write_text(INSTRUMENTED_MAIN)
    flags = [f"--{key}={value}" for key, value in (OPTIONS | {"max_steps": 6}).items()]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *loopback, "instrumented.py", *flags, "--devices=-1", "--output_dir=run"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Test     MRR") == 1

    main, worker = (json.loads((tmp_path / f"calls{rank}.json").read_text()) for rank in (0, 1))
    batch_pairs = list(zip(main["sample"], worker["sample"], strict=True))
    assert len(batch_pairs) == 6
    assert all(first != second and len(first) == len(second) == 64 for first, second in batch_pairs)
    assert main["_run_trainer"] == worker["_run_trainer"]
    assert "metrics.json" in main["write_json"]
    assert not worker.keys() & {"write_json", "write_tensors"}

    run = neuralkg_sf.load(tmp_path / "run", backend="torch")
    assert run.config.runtime.devices == 2
    expected_queries = [
        run.dataset.add_inverse_triples(split)[:, :2].unique(dim=0)
        for split in (run.dataset.valid, run.dataset.test)
    ]
    ranked = [sum(calls["compute_finite_scores"], []) for calls in (main, worker)]
    assert min(map(len, ranked)) > 100
    assert sorted(ranked[0] + ranked[1]) == sorted(torch.cat(expected_queries).tolist())
    expected = {key: value for key, value in run.metrics.items() if "|" in key}
    assert run.evaluate() | run.evaluate_baseline() == pytest.approx(expected)


def test_resumed_processes_match_uninterrupted_run(tmp_path):
    options = OPTIONS | {"max_epochs": 2, "check_per_epoch": 1, "devices": 2}
    environment = dict(os.environ)

    def stop_run(record, best):
        assert "RANK" not in os.environ
        raise LookupError

    with pytest.raises(LookupError):
        session.train(options | {"output_dir": tmp_path / "resumed"}, on_validation=stop_run)
    assert load_file(tmp_path / "resumed/last.safetensors")["step"] == 19  # 2,366 queries / 128
    neuralkg_sf.train(output_dir=tmp_path / "resumed", resume=True)
    neuralkg_sf.train(output_dir=tmp_path / "expected", **options)

    resumed, expected = (
        load_file(tmp_path / name / "last.safetensors") | {"seconds": 0}
        for name in ("resumed", "expected")
    )
    assert resumed["step"] == 2 * 19
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    assert os.environ.keys() - environment.keys() <= {"KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"}


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)


@pytest.mark.usefixtures("four_gpus")
@pytest.mark.parametrize(
    ("devices", "expected_indices"),
    [
        (1, [0]),
        ("2", [0, 1]),
        (-1, [0, 1, 2, 3]),
        ("auto", [0, 1, 2, 3]),
        ([1], [1]),
        ("3,", [3]),
        ([0, 2], [0, 2]),
        ("3, 1", [3, 1]),
    ],
)
def test_devices_selects_gpu_indices(monkeypatch, devices, expected_indices):
    config = resolve_devices(resolve_options({"devices": devices}), "cuda")
    assert resolve_options(config.as_options()) == config
    assert config.runtime.process_count == len(expected_indices)
    assert get_trainer_settings(config.runtime, "cuda")["devices"] == expected_indices
    assert get_process_device(config.runtime, "cuda").index == expected_indices[0]
    monkeypatch.setenv("GROUP_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(len(expected_indices)))
    for rank, index in enumerate(expected_indices):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert get_process_device(config.runtime, "cuda") == torch.device("cuda", index)


@pytest.mark.usefixtures("four_gpus")
def test_all_devices_is_one_process_on_cpu_and_for_nodes():
    for options, device_type in (({}, "cpu"), ({"model_name": "GAT"}, "cuda")):
        config = resolve_devices(resolve_options(options | {"devices": "auto"}), device_type)
        assert config.runtime.devices == 1


@pytest.mark.usefixtures("four_gpus")
@pytest.mark.parametrize("devices", [5, [4], 10**12, 0, -2, [], [1, 1], [-1], "gpu", 1.5, True])
def test_devices_rejects_invalid_value(devices):
    with pytest.raises(UserError, match="devices"):
        resolve_devices(resolve_options({"devices": devices}), "cuda")


def test_devices_flag_accepts_list_and_resumes_on_other_gpu(run_cli):
    flags = [f"--{key}={value}" for key, value in OPTIONS.items()]
    run_cli(*flags, "--max_steps=0", "--devices", "[1]", "--output_dir=run")
    assert neuralkg_sf.load("run").config.runtime.devices == (1,)
    for devices in ("0,", "-1", "auto", "1"):
        run_cli("--output_dir=run", "--resume", "--devices", devices)
    error = run_cli("--output_dir=run", "--resume", "--devices", "0,1", fails=True)
    assert "changed devices (1 → [0, 1])" in error


def compute_step(**options):
    """Return the first step's loss on a random graph, followed by its gradients."""
    dataset = make_random_dataset(0)
    config = resolve_options({"emb_dim": 8, "num_layers": 3, "train_bs": 8} | options)
    task = LinkPrediction(make_model(dataset, **config.as_options()), dataset, config)
    loss = task.training_step()
    return [loss, *torch.autograd.grad(loss, list(task.parameters()), materialize_grads=True)]


def test_functional_call_restores_parameters():
    """It would not if the gate were a submodule of both the task and the model."""
    dataset = make_random_dataset(0)
    config = resolve_options(OPTIONS | {"model_name": "RGCN", "train_bs": 8})
    task = LinkPrediction(make_model(dataset, **config.as_options()), dataset, config)
    parameters = dict(task.named_parameters())
    leaves = {name: parameter.detach().requires_grad_() for name, parameter in parameters.items()}
    with use_backend("torch"):
        torch.func.functional_call(task, leaves, (task.sampler.sample(0),))
    assert task.gate.w is parameters["model.stack.gate.w"]
    assert all(parameter is parameters[name] for name, parameter in task.named_parameters())


@pytest.mark.parametrize("loss_name", ["adversarial", "bce", "sampled_softmax", "all_bce"])
@pytest.mark.parametrize("max_elements", [1, 250])
def test_micro_batches_match_whole_batch(monkeypatch, loss_name, max_elements):
    expected = compute_step(loss_name=loss_name)
    monkeypatch.setitem(path_model.MAX_STATE_ELEMENTS, "cpu", max_elements)
    actual = compute_step(loss_name=loss_name)
    assert actual[0].grad_fn.name() != expected[0].grad_fn.name()
    assert_all_close(actual, expected, 1e-4, atol=1e-7)


def test_segnn_partitions_match_whole_graph(monkeypatch):
    expected = compute_step(model_name="SEGNN", comp_op="mlp")
    monkeypatch.setattr(segnn, "MAX_PARTITION_ELEMENTS", 100)
    monkeypatch.setitem(quality.MAX_QUERY_VECTORS, "cpu", 7)
    assert_all_close(compute_step(model_name="SEGNN", comp_op="mlp"), expected, 1e-3, atol=1e-6)


def test_bf16_approximates_float32():
    exact, rounded = (compute_step(model_name="RGCN", precision=p) for p in (32, "bf16-mixed"))
    assert_all_close(rounded, exact, 0.05)
    assert not torch.equal(rounded[1], exact[1])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux passes its peak on to a child")
def test_peak_memory_excludes_parent_process():
    script = (
        "from neuralkg_sf.memory import get_peak_memory_gb as peak; b'1' * 10**8; print(peak())"
    )
    assert 0.1 < float(subprocess.check_output([sys.executable, "-c", script])) < 0.2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--num_neg", 10**14, "--backend=torch"], "train_bs, num_neg, emb_dim or num_layers."),
        (["--model_name=GraphSAGE", "--emb_dim", 10**14], "emb_dim or num_layers."),
    ],
)
def test_out_of_memory_names_options_of_model(run_cli, flags, expected):
    assert f"Out of memory. Lower {expected}" in run_cli(*flags, fails=True)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
    ],
)
def test_translate_oom_error_names_gpu(error):
    message = "Out of GPU memory. Lower train_bs."
    with pytest.raises(UserError, match=message), translate_oom_error("train_bs"):
        raise error


@pytest.mark.parametrize(
    "options",
    [
        {"model_name": "NBFNet", "gate_unreached": True, "message_graph": "without_pairs"},
        {"model_name": "RGCN", "message_graph": "half_batch", "decoder_model": "TransE"},
        {
            "model_name": "CompGCN",
            "opn": "corr",
            "decoder_model": "ConvE",
            "loss_name": "all_bce",
            "quality_refresh": 2,
        },
    ],
    ids=lambda options: options["model_name"],
)
def test_no_tensor_is_created_on_default_device(options):
    """It would be a CPU tensor among a GPU's. With `meta` as the default, it fails here too."""
    dataset = make_random_dataset(0)
    config = resolve_options({"emb_dim": 8, "num_layers": 2, "train_bs": 8} | options)
    task = LinkPrediction(make_model(dataset, **config.as_options()), dataset, config)
    with use_backend("torch"), torch.device("meta"):
        loss = task.training_step()
        loss.backward()
        assert loss.item() > 0
        assert evaluate_split(task.model, dataset, config, "Test")["Test|mrr"] > 0
