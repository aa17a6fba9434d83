"""A sweep whose worker is killed at any point gives the weights of an uninterrupted one."""

import multiprocessing
import os
import signal
import sys
from itertools import count

import pytest
import yaml

from neuralkg_sf.cli import main

SWEEP = {
    "method": "grid",
    "metric": {"name": "Eval|mrr", "goal": "maximize"},
    "parameters": {"lr": {"values": [0.01, 0.1]}},
}


def run_sweep(output_dir, fatal_write):
    """Run a worker that dies as it begins its `fatal_write`-th record, holding the log's lock."""
    write_counter = count(1)

    def kill_on_write(event, details):
        if event == "open" and str(details[0]).endswith("trials.log") and details[1] == "a":
            if next(write_counter) == fatal_write:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_on_write)
    flags = ["--model_name=RGCN", "--emb_dim=8", "--max_steps=2", f"--output_dir={output_dir}"]
    sys.exit(main(["sweep", "sweep.yaml", *flags]))


@pytest.fixture
def run_worker(tmp_path, monkeypatch):
    """Run a worker until it exits, forked from a server that has done the slow imports."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(SWEEP))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["neuralkg_sf.experiments.sweeps", "neuralkg_sf.inference.link_run", "torch._dynamo"]
    )

    def run(output_dir, fatal_write=None):
        process = context.Process(target=run_sweep, args=(output_dir, fatal_write))
        process.start()
        process.join(300)
        status = process.exitcode
        process.kill()
        assert status is not None, "The worker hangs."
        return status

    return run


def read_weights(directory):
    return {path.parent.name: path.read_bytes() for path in directory.glob("*/best.safetensors")}


def test_sweep_recovers_from_a_kill_at_each_journal_write(run_worker, tmp_path):
    assert run_worker("uninterrupted") == 0
    expected = read_weights(tmp_path / "uninterrupted")
    assert len(expected) == 2
    records = (tmp_path / "uninterrupted/trials.log").read_text().splitlines()
    for number in range(1, len(records) + 2):  # The first write creates the file.
        name = f"killed-{number}"
        assert run_worker(name, fatal_write=number) == -signal.SIGKILL
        assert run_worker(name) == 0
        assert read_weights(tmp_path / name) == expected


@pytest.mark.parametrize("lost_bytes", [1, 40])
def test_sweep_recovers_from_a_truncated_last_record(run_worker, tmp_path, lost_bytes):
    assert run_worker("sweep", fatal_write=6) == -signal.SIGKILL
    log = tmp_path / "sweep/trials.log"
    os.truncate(log, log.stat().st_size - lost_bytes)
    assert run_worker("sweep") == 0
    assert len(list(tmp_path.glob("sweep/trial-*/metrics.json"))) == 2
