"""`neuralkg-sf sweep`: a W&B sweep file, run locally."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parent.parent
SMALL_FLAGS = [
    "--model_name=RGCN",
    "--emb_dim=8",
    "--max_epochs=3",
    "--check_per_epoch=1",
    "--output_dir=sweep",
]


def write_sweep(directory, parameters, method="grid", **settings):
    metric = {"name": "Eval|mrr", "goal": "maximize"}
    content = {"method": method, "metric": metric, "parameters": parameters} | settings
    (directory / "sweep.yaml").write_text(yaml.safe_dump(content))
    return "sweep.yaml"


def read_trial_files(directory, name="config.yaml"):
    parse = json.loads if name.endswith("json") else yaml.safe_load
    return [parse(path.read_text()) for path in sorted(directory.glob(f"*/trial-*/{name}"))]


def test_documented_sweep_learns_outside_the_checkout(run_cli, tmp_path):
    page = (ROOT / "docs/studies.md").read_text().replace("\\\n", "")
    run_cli(*shlex.split(re.search(r"^neuralkg-sf (sweep config/.*)", page, re.MULTILINE)[1]))
    trials = read_trial_files(tmp_path, "metrics.json")
    assert len(trials) == 4
    assert max(trials, key=lambda each: each["Eval|mrr"])["Test|mrr"] > 0.6  # Chance is 0.024.


def test_grid_continues_after_a_failed_trial_and_selects_on_validation(run_cli, tmp_path):
    parameters = {"lr": {"values": [1e30, 0.001, 0.1]}, "calc_hits": {"value": [1, 2]}}
    path = write_sweep(tmp_path, parameters)
    output = run_cli("sweep", path, *SMALL_FLAGS, "--lr=0.5")
    assert [config["lr"] for config in read_trial_files(tmp_path)] == [1e30, 0.001, 0.1]
    best = max(read_trial_files(tmp_path, "metrics.json"), key=lambda each: each["Eval|mrr"])
    assert "failed" in output
    assert output.splitlines()[-1].startswith(f"Test     MRR {best['Test|mrr']:.4f}  Hits@1")
    repeated = run_cli("sweep", path, *SMALL_FLAGS, "--lr=0.5")
    assert "Trial " not in repeated and repeated.splitlines()[-1] == output.splitlines()[-1]
    assert "other options" in run_cli("sweep", path, *SMALL_FLAGS, "--seed=1", fails=True)


def test_huge_grid_runs_its_first_points_with_run_cap(run_cli, tmp_path):
    parameters = dict.fromkeys(["seed", "split_seed", "train_bs"], {"min": 1, "max": 10**9})
    run_cli("sweep", write_sweep(tmp_path, parameters, run_cap=2), *SMALL_FLAGS, "--max_steps=1")
    assert [config["train_bs"] for config in read_trial_files(tmp_path)] == [1, 2]


@pytest.mark.parametrize("method", ["random", "bayes"])
def test_search_samples_within_the_ranges(run_cli, tmp_path, method):
    parameters = {
        "lr": {"distribution": "log_uniform_values", "min": "1e-4", "max": 0.1},
        "num_layers": {"min": 1, "max": 2},
        "train_bs": {"distribution": "q_uniform", "min": 100, "max": 200, "q": 50},
        "dropout": {"min": 0.0, "max": 1.0},
        "encoder_drop": {"distribution": "beta", "a": 2, "b": 20},
        "emb_dim": {"values": [4, 6], "probabilities": [0, 1]},
    }
    path = write_sweep(tmp_path, parameters, method, run_cap=7)
    run_cli("sweep", path, *SMALL_FLAGS, "--max_steps=1", "--storage=sqlite:///trials.db")
    configs = read_trial_files(tmp_path)
    assert len({config["lr"] for config in configs}) == 7
    for config in configs:
        assert 1e-4 <= config["lr"] <= 0.1 and config["num_layers"] in (1, 2)
        assert config["train_bs"] in (100, 150, 200) and config["emb_dim"] == 6


@pytest.mark.parametrize(
    ("min_iter", "flag", "validation_counts", "stopped_count"),
    [
        (1, "--max_epochs=3", [3, 1, 1], 2),
        (3, "--max_epochs=3", [3, 3, 3], 0),
        (1, "--max_steps=9", [1, 1, 1], 0),
    ],
)
def test_hyperband_stops_only_unfinished_trials(
    run_cli, tmp_path, min_iter, flag, validation_counts, stopped_count
):
    hyperband = {"type": "hyperband", "min_iter": min_iter, "eta": 3.5}
    path = write_sweep(tmp_path, {"lr": {"values": [0.05, 1e-6, 1e-7]}}, early_terminate=hyperband)
    output = run_cli("sweep", path, *SMALL_FLAGS, "--train_bs=64", flag)
    histories = read_trial_files(tmp_path, "history.json")
    assert histories[0][-1]["Eval|mrr"] > histories[2][-1]["Eval|mrr"]
    assert [len(history) for history in histories] == validation_counts
    assert output.count("stopped early") == stopped_count


def test_workers_share_a_sweep_and_resume_a_killed_workers_trial(tmp_path):
    path = write_sweep(tmp_path, {"seed": {"values": [1, 2, 3, 4, 5]}})
    arguments = [sys.executable, "-m", "neuralkg_sf", "sweep", path, *SMALL_FLAGS, "--train_bs=32"]

    def start_worker():
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        return subprocess.Popen(
            arguments, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
        )

    killed = start_worker()
    while not (tmp_path / "sweep/trial-0/best.safetensors").exists():
        assert killed.poll() is None
        time.sleep(0.005)
    killed.kill()
    killed.communicate()
    output = "".join(process.communicate()[0] for process in [start_worker(), start_worker()])
    started = [line for line in output.splitlines() if line.startswith("Trial")]
    assert sorted(started) == [f"Trial    {number}: seed {number + 1}" for number in range(5)]
    assert "Resume   from step" in output
    assert len(read_trial_files(tmp_path, "metrics.json")) == 5


@pytest.mark.parametrize(
    ("parameters", "settings", "message"),
    [
        ({"lrr": {"values": [1]}}, {}, "Did you mean 'lr'"),
        ({"lr": {"values": [0.1, -1]}}, {}, "Bad value -1 for lr"),
        ({"lr": {"min": 0.1, "max": 0.2}}, {}, "A grid needs values for lr"),
        ({"seed": {"min": 0, "max": 100_000}}, {}, "limit of 100,000 trials"),
        ({"lr": {"value": 0.1}}, {"metric": {"name": "Test|mrr"}}, "validation metric"),
        ({"lr": {"value": 0.1}}, {"early_terminate": {"type": "hyperband"}}, "give min_iter"),
    ],
)
def test_invalid_sweep_fails_before_any_trial(run_cli, tmp_path, parameters, settings, message):
    path = write_sweep(tmp_path, parameters, **settings)
    assert message in run_cli("sweep", path, *SMALL_FLAGS, fails=True)
    assert not (tmp_path / "sweep").exists()
