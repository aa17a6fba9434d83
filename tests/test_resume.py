"""Training survives signals, full disks and divergence, and never overwrites another run."""

import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch
from graphs import make_random_dataset, write_dataset_directory
from safetensors.torch import load_file

import neuralkg_sf
from neuralkg_sf import UserError
from neuralkg_sf.errors import DivergedError
from neuralkg_sf.models.rgcn import RGCN
from neuralkg_sf.ops import compilation
from neuralkg_sf.runs.directory import RunDirectory
from neuralkg_sf.training import callbacks, session, state
from neuralkg_sf.training.link_prediction import LinkPrediction

# One epoch of 296 steps on the demo graph, with dropout, gate noise and cached quality scores.
COMMON_OPTIONS = {"num_layers": 3, "emb_dim": 8, "train_bs": 8, "max_epochs": 1}
LONG_EPOCH = {
    "NBFNet": COMMON_OPTIONS | {"model_name": "NBFNet"},
    "CompGCN": COMMON_OPTIONS | {"model_name": "CompGCN", "quality_refresh": 7, "num_neg": 16},
}
SMALL_RGCN = {
    "model_name": "RGCN",
    "emb_dim": 8,
    "num_blocks": 2,
    "train_bs": 8,
    "backend": "torch",
}


def start_training(path, model_name, *flags, **popen_arguments):
    options = LONG_EPOCH[model_name] | {"output_dir": path}
    command = [sys.executable, "-m", "neuralkg_sf", *(f"--{k}={v}" for k, v in options.items())]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, *flags], **pipes, **popen_arguments)


def read_saved_step(path):
    file = path / "last.safetensors"
    return int(load_file(file)["step"]) if file.exists() else 0


def wait_for_step(process, path, step):
    while read_saved_step(path) < step:
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def record_tensor_writes(monkeypatch):
    """Return a list that receives the name and the step, if any, of each written tensor file."""
    write_tensors, writes = RunDirectory.write_tensors, []

    def record_write(directory, name, tensors):
        writes.append((name, int(tensors["step"]) if "step" in tensors else None))
        write_tensors(directory, name, tensors)

    monkeypatch.setattr(RunDirectory, "write_tensors", record_write)
    return writes


def transform_loss(monkeypatch, transform):
    """Replace each step's loss by `transform(loss, step)`; the first step is 1."""
    training_step = LinkPrediction.training_step
    monkeypatch.setattr(
        LinkPrediction, "training_step", lambda task, *_: transform(training_step(task), task.step)
    )


@pytest.mark.parametrize(
    ("model_name", "stop_signal"),
    [
        ("NBFNet", signal.SIGKILL),
        ("CompGCN", signal.SIGKILL),
        ("CompGCN", signal.SIGTERM),
        ("NBFNet", signal.SIGINT),
    ],
)
def test_resume_after_signal_matches_uninterrupted_run(tmp_path, model_name, stop_signal):
    path = tmp_path / "interrupted"
    process = start_training(path, model_name, "--checkpoint_seconds=0")
    wait_for_step(process, path, 10)
    process.send_signal(stop_signal)
    stderr = process.communicate()[1]
    assert process.returncode in (128 + stop_signal, -signal.SIGKILL)
    assert stop_signal == signal.SIGKILL or ("--resume" in stderr and "Traceback" not in stderr)
    assert 10 <= read_saved_step(path) < 296

    resumed = neuralkg_sf.train(output_dir=path, resume=True, checkpoint_seconds=60)
    expected = neuralkg_sf.train(output_dir=tmp_path / "expected", **LONG_EPOCH[model_name])
    assert resumed.metrics["steps"] == 296
    torch.testing.assert_close(
        resumed.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("model_name", ["RGCN", "GraphSAGE"])
def test_on_validation_exception_leaves_run_resumable(tmp_path, model_name):
    options = SMALL_RGCN | {"model_name": model_name, "train_bs": 2048, "num_layers": 2}
    options |= {"max_epochs": 4, "check_per_epoch": 1, "output_dir": tmp_path / "stopped"}
    records = []

    def stop_at_second_validation(record, best):
        records.append(record)
        if len(records) == 2:
            raise LookupError

    with pytest.raises(LookupError):
        session.train(options, on_validation=stop_at_second_validation)
    assert neuralkg_sf.load(tmp_path / "stopped").history == records
    assert read_saved_step(tmp_path / "stopped") == records[-1]["step"]

    session.train(options | {"resume": True}, on_validation=stop_at_second_validation)
    expected = neuralkg_sf.train(**options | {"output_dir": tmp_path / "expected"}).history
    assert [r["Train|loss"] for r in records] == [r["Train|loss"] for r in expected]


def test_lock_excludes_second_process(tmp_path):
    process = start_training(tmp_path, "CompGCN", "--checkpoint_seconds=0", "--max_epochs=1000")
    try:
        wait_for_step(process, tmp_path, 1)
        with pytest.raises(UserError, match="Another process"):
            neuralkg_sf.train(output_dir=tmp_path, resume=True)
    finally:
        process.kill()
        process.communicate()


def test_full_disk_keeps_last_checkpoint(tmp_path):
    import resource

    options = LONG_EPOCH["CompGCN"] | {"backend": "torch"}
    neuralkg_sf.train(output_dir=tmp_path, max_time="00:00:00:00", **options)
    checkpoint, files = (tmp_path / "last.safetensors").read_bytes(), sorted(os.listdir(tmp_path))

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(checkpoint), len(checkpoint)))

    flags = ("--resume", "--checkpoint_seconds=0", "--max_time=None")
    process = start_training(tmp_path, "CompGCN", *flags, preexec_fn=limit_file_size)
    stderr = process.communicate()[1]
    assert "Cannot write" in stderr and "Traceback" not in stderr
    assert (tmp_path / "last.safetensors").read_bytes() == checkpoint
    assert sorted(os.listdir(tmp_path)) == files
    resumed = neuralkg_sf.train(output_dir=tmp_path, resume=True, checkpoint_seconds=60)
    assert resumed.metrics["steps"] == 296


def test_each_checkpoint_is_written_once(tmp_path, monkeypatch):
    writes = record_tensor_writes(monkeypatch)
    options = SMALL_RGCN | {"train_bs": 2048, "max_epochs": 2, "check_per_epoch": 1}
    run = neuralkg_sf.train(output_dir=tmp_path, checkpoint_seconds=0, **options)
    expected_steps = list(range(run.metrics["steps"] + 1))
    assert [step for name, step in writes if name == "last"] == expected_steps
    writes.clear()
    neuralkg_sf.train(output_dir=tmp_path, resume=True)
    assert writes == []


def test_resume_removes_metrics_of_replaced_weights(tmp_path):
    options = SMALL_RGCN | {"train_bs": 512, "lr": 0.05, "max_epochs": 9, "check_per_epoch": 3}
    neuralkg_sf.train(output_dir=tmp_path, max_time="00:00:00:00", **options)

    def stop_at_new_best(record, best):
        if record["Eval|mrr"] == best["Eval|mrr"]:
            raise LookupError

    resume = {"output_dir": tmp_path, "resume": True, "max_time": None}
    with pytest.raises(LookupError):
        session.train(resume, on_validation=stop_at_new_best)
    assert not (tmp_path / "metrics.json").exists()


def test_loss_is_read_periodically_and_averaged_over_all_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(callbacks, "LOSS_READ_SECONDS", 10**6)
    read_count, read_float = 0, torch.Tensor.__float__

    def count_read(tensor):
        nonlocal read_count
        read_count += sys._getframe(1).f_code.co_filename == callbacks.__file__
        return read_float(tensor)

    monkeypatch.setattr(torch.Tensor, "__float__", count_read)
    transform_loss(monkeypatch, lambda loss, step: 0 * loss + step)
    run = neuralkg_sf.train(output_dir=tmp_path, max_steps=60, **SMALL_RGCN)
    assert run.history[-1]["Train|loss"] == 30.5
    assert read_count == 3  # At steps 1 and 51, and before the validation.


@pytest.mark.parametrize(("checkpoint_seconds", "expected_step"), [(0, 4), (60, 0)])
def test_diverged_state_is_not_saved(tmp_path, monkeypatch, checkpoint_seconds, expected_step):
    """The weights stay finite, so only the unread loss shows the divergence."""
    monkeypatch.setattr(callbacks, "LOSS_READ_SECONDS", 10**6)
    transform_loss(monkeypatch, lambda loss, step: loss + (torch.inf if step == 5 else 0))
    with pytest.raises(DivergedError, match="the loss is inf"):
        neuralkg_sf.train(
            output_dir=tmp_path, max_steps=9, checkpoint_seconds=checkpoint_seconds, **SMALL_RGCN
        )
    assert read_saved_step(tmp_path) == expected_step
    assert not (tmp_path / "best.safetensors").exists()


@pytest.mark.parametrize(("is_compilation", "expected_steps"), [(True, 5), (False, 2)])
def test_max_time_excludes_compilation(tmp_path, monkeypatch, is_compilation, expected_steps):
    class Clock:
        seconds = 0

        def monotonic(self):
            return self.seconds

    def delay_second_step(loss, step):
        if step == 2 and is_compilation:
            with compilation.record_compilation():
                clock.seconds += 100
        elif step == 2:
            clock.seconds += 100
        return loss

    clock = Clock()
    for module in (compilation, state):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(compilation, "_total_seconds", 0.0)
    transform_loss(monkeypatch, delay_second_step)
    options = SMALL_RGCN | {"max_steps": 5, "max_time": "00:00:01:30"}
    metrics = neuralkg_sf.train(output_dir=tmp_path, **options).metrics
    assert metrics["steps"] == expected_steps
    assert metrics["ended_by"] == ("max_steps" if is_compilation else "max_time")
    # The limit covers all resumes together.
    assert neuralkg_sf.train(output_dir=tmp_path, resume=True).metrics["steps"] == expected_steps


def test_model_without_gate_trains_and_resumes(tmp_path):
    @neuralkg_sf.register_model("Ungated")
    class Ungated(RGCN):
        def find_gate(self):
            return None

    options = SMALL_RGCN | {"model_name": "Ungated", "max_steps": 2}
    neuralkg_sf.train(output_dir=tmp_path, max_time="00:00:00:00", **options)
    run = neuralkg_sf.train(output_dir=tmp_path, resume=True, max_time=None)
    assert run.metrics["steps"] == 2
    assert not [key for key in run.history[-1] if key.startswith("Gate|")]


def test_resume_rejects_changed_option_and_keeps_files(tmp_path):
    run = neuralkg_sf.train(output_dir=tmp_path / "run", max_steps=1, lr=0.005, **SMALL_RGCN)
    contents = {path: path.read_bytes() for path in run.path.iterdir()}
    with pytest.raises(UserError, match=r"changed lr \(0.005 → 0.1\)"):
        neuralkg_sf.train(output_dir=run.path, resume=True, lr=0.1)
    with pytest.raises(UserError, match="not empty"):
        neuralkg_sf.train(output_dir=run.path, **SMALL_RGCN)
    with pytest.raises(UserError, match="not empty"):
        neuralkg_sf.train(output_dir=tmp_path, resume=True, **SMALL_RGCN)
    assert {path: path.read_bytes() for path in run.path.iterdir()} == contents


@pytest.fixture
def data_directory(tmp_path):
    return write_dataset_directory(make_random_dataset(0, num_triples=90), tmp_path / "data")


@pytest.mark.parametrize("data_path", ["", "train.txt"], ids=["directory", "file"])
def test_resume_rejects_changed_data(tmp_path, data_directory, data_path):
    options = SMALL_RGCN | {"data_path": data_directory / data_path, "max_steps": 1}
    options |= {"output_dir": tmp_path / "run", "resume": True}
    expected_mrr = neuralkg_sf.train(**options).metrics["Test|mrr"]
    file = data_directory / "train.txt"
    lines = file.read_text().splitlines()

    file.write_text("\n".join([*lines, "e22\tr0\te21"]))
    with pytest.raises(UserError, match="has changed .* --checkpoint_dir"):
        neuralkg_sf.train(**options)
    file.write_text("\r\n".join(reversed(lines)))  # The same facts, saved again.
    assert neuralkg_sf.train(**options).metrics["Test|mrr"] == expected_mrr
    data_directory.rename(tmp_path / "moved")
    assert neuralkg_sf.train(**options).metrics["Test|mrr"] == expected_mrr


def test_resume_rejects_triples_moved_between_splits(tmp_path, data_directory):
    options = SMALL_RGCN | {"data_path": data_directory, "output_dir": tmp_path / "run"}
    neuralkg_sf.train(max_steps=1, **options)
    valid, test = data_directory / "valid.txt", data_directory / "test.txt"
    valid_text, test_text = valid.read_text(), test.read_text()
    valid.write_text(test_text)
    test.write_text(valid_text)
    with pytest.raises(UserError, match="has changed"):
        neuralkg_sf.train(resume=True, **options)


def test_resume_rejects_changed_dataframe(tmp_path, data_directory):
    frame = pd.read_csv(data_directory / "train.txt", sep="\t", names=["head", "relation", "tail"])
    options = SMALL_RGCN | {"output_dir": tmp_path / "run", "resume": True, "max_steps": 1}
    for _ in range(2):
        assert neuralkg_sf.train(data_path=frame, **options).metrics["steps"] == 1
    with pytest.raises(UserError, match="has changed"):
        neuralkg_sf.train(data_path=frame[:-20], **options)


def test_default_directories_are_unique_within_one_second(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "20200101-000000")
    for _ in range(3):
        run_cli("train", "--max_steps=0", *(f"--{k}={v}" for k, v in SMALL_RGCN.items()))
    assert len(list(tmp_path.glob("output/link_prediction/demo/RGCN/*/metrics.json"))) == 3


@pytest.fixture(scope="module")
def source_run(tmp_path_factory):
    options = SMALL_RGCN | {"train_bs": 256, "lr": 0.05, "max_epochs": 5}
    return neuralkg_sf.train(output_dir=tmp_path_factory.mktemp("source"), **options)


def test_checkpoint_dir_tests_or_continues_run(source_run, tmp_path):
    expected_mrr = source_run.metrics["Test|mrr"]
    tested = neuralkg_sf.train(
        checkpoint_dir=source_run.path, test_only=True, backend="torch", output_dir=tmp_path / "a"
    )
    assert (tested.metrics["steps"], tested.metrics["Test|mrr"]) == (0, expected_mrr)
    continued = neuralkg_sf.train(
        checkpoint_dir=tested.path, max_steps=1, lr=1e-5, backend="torch", output_dir=tmp_path / "b"
    )
    assert continued.metrics["steps"] == 1
    assert continued.metrics["Test|mrr"] == pytest.approx(expected_mrr, abs=0.01)


@pytest.mark.parametrize("change", [{"split_seed": 5}, {"holdout": 0.3}, {"header": True}])
def test_checkpoint_dir_rejects_data_option_for_stored_graph(source_run, tmp_path, change):
    with pytest.raises(UserError, match=f"{next(iter(change))} cannot change the graph"):
        neuralkg_sf.train(checkpoint_dir=source_run.path, output_dir=tmp_path, **change)


def test_resume_keeps_stored_accelerator(tmp_path, monkeypatch):
    options = SMALL_RGCN | {"max_steps": 1, "accelerator": "cpu"}
    expected = neuralkg_sf.train(output_dir=tmp_path, **options).metrics
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    metrics = neuralkg_sf.train(output_dir=tmp_path, resume=True).metrics
    assert metrics["Test|mrr"] == expected["Test|mrr"]


def test_gpu_run_loads_and_resumes_on_cpu(tmp_path):
    """A GPU run's files differ from a CPU run's only in these options and in run.json."""
    neuralkg_sf.train(output_dir=tmp_path, max_steps=2, max_time="00:00:00:00", **SMALL_RGCN)
    directory = RunDirectory(tmp_path)
    gpu_options = {"accelerator": "gpu", "backend": "triton", "devices": [3]}
    directory.write_config(directory.read_config().replace(**gpu_options))
    directory.update_metadata(device="cuda", backend="triton")
    assert neuralkg_sf.load(tmp_path).evaluate()["Test|mrr"] > 0
    resume = {"output_dir": tmp_path, "resume": True, "max_time": None}
    with pytest.raises(UserError, match="no CUDA device"):
        neuralkg_sf.train(**resume)
    assert neuralkg_sf.train(**resume, accelerator="cpu", backend="torch").metrics["steps"] == 2
