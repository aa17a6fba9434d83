"""The real `wandb sweep` and `wandb agent` commands, against a stand-in server."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from wandb_server import StandInServer

from neuralkg_sf.runs.directory import RunDirectory

ROOT = Path(__file__).parent.parent
SHIPPED_SWEEP = ROOT / "config/sweeps/learning_rate.yaml"
SMALL_RGCN = {"model_name": "RGCN", "emb_dim": 8, "check_per_epoch": 1, "backend": "torch"}


@pytest.fixture
def server():
    with StandInServer() as server:
        yield server
        server.shutdown()


@pytest.fixture
def run_command(server, tmp_path):
    """Run a command in `tmp_path`, with the stand-in as W&B's only server; return its output."""
    (tmp_path / "main.py").write_text((ROOT / "main.py").read_text())
    environment = {key: v for key, v in os.environ.items() if not key.startswith("WANDB_")} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "WANDB_BASE_URL": server.url,
        "WANDB_API_KEY": "0" * 40,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_AGENT_MAX_INITIAL_FAILURES": "1",  # The agent quits if its first trial fails.
    }

    def run(command):
        result = subprocess.run(
            command.split(),
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    return run


def write_config(path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(SMALL_RGCN | options))


def test_agent_runs_shipped_sweep(server, run_command, tmp_path):
    # A small experiment replaces the sweep's config file. Its validation is small and noisy.
    options = {"lr": 0.7, "lr_schedule": "constant", "max_epochs": 8, "output_dir": "trials"}
    write_config(tmp_path / "config/WN18RR/RGCN.yaml", limit_val_batches=0.05, **options)
    run_command(f"wandb sweep --project project {SHIPPED_SWEEP}")
    run_command("wandb agent --count 4 team/project/sweep")
    expected_rates = yaml.safe_load(SHIPPED_SWEEP.read_text())["parameters"]["lr"]["values"]
    assert [run["config"]["lr"] for run in server.runs.values()] == expected_rates
    is_last_best = []
    for run_id, run in server.runs.items():
        path = tmp_path / "trials" / run_id
        assert yaml.safe_load((path / "config.yaml").read_text())["lr"] == run["config"]["lr"]
        *validations, test = run["history"]
        assert {"Train|loss", "Eval|hits@10", "Gate|w_1", "Gate|open_1"} <= validations[0].keys()
        assert test["Test|mrr"] == json.loads((path / "metrics.json").read_text())["Test|mrr"]
        values = [record["Eval|mrr"] for record in validations]
        assert run["summary"]["Eval|mrr"] == max(values)
        is_last_best.append(values[-1] == max(values))
    assert not all(is_last_best), "No trial distinguishes the best value from the last."


@pytest.mark.parametrize("output_dir", ["trials", None])
def test_agent_stops_and_resumes_trial_with_swept_false(server, run_command, tmp_path, output_dir):
    server.stops_trials = server.resumes_trials = True
    unlimited = {"max_epochs": 10**6, "early_stop_patience": 10**6}
    write_config(tmp_path / "base.yaml", self_negative=True, output_dir=output_dir, **unlimited)
    command = ["${env}", "${interpreter}", "${program}", "--config_path=base.yaml"]
    sweep = {
        "program": "main.py",
        "method": "grid",
        "parameters": {"self_negative": {"values": [False]}, "hard_gate": {"values": [True]}},
        "command": [*command, "${args_no_boolean_flags}"],
    }
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    run_command("wandb sweep --project project sweep.yaml")
    output = run_command("wandb agent --count 2 team/project/sweep")

    assert output.count("Stopped. To resume") == 2 and "Traceback" not in output
    assert "failed runs" not in output
    remaining = [p for p in psutil.process_iter(["cwd"]) if str(tmp_path) in str(p.info["cwd"])]
    assert psutil.wait_procs(remaining, timeout=10)[1] == []

    (metadata_path,) = tmp_path.glob("**/run.json")
    directory = RunDirectory(metadata_path.parent)
    config = directory.read_config()
    assert (config.loss.self_negative, config.model.hard_gate) == (False, True)

    (run,) = server.runs.values()
    assert run["exit_codes"] == [0, 0]
    assert 0 < run["starts"][1] < len(run["history"])
    assert_history_continues(run, directory)
    assert run["summary"]["Eval|mrr"] == max(record["Eval|mrr"] for record in run["history"])


def assert_history_continues(run, directory):
    """The server has each of the directory's validations once, under increasing W&B steps."""
    steps = [record["step"] for record in run["history"] if "step" in record]
    assert steps == [record["step"] for record in directory.read_history()]
    assert [record["_step"] for record in run["history"]] == list(range(len(run["history"])))


@pytest.mark.parametrize("has_stored_id", [True, False], ids=["format_2", "format_1"])
def test_resume_continues_wandb_run(server, run_command, tmp_path, has_stored_id):
    write_config(tmp_path / "base.yaml", max_epochs=2, output_dir="run")
    run_command("python main.py --config_path base.yaml --max_time 00:00:00:00 --use_wandb")
    directory = RunDirectory(tmp_path / "run")
    if not has_stored_id:
        directory.update_metadata(wandb=None)
    run_command("python main.py --output_dir run --resume --max_time None")
    (run,) = server.runs.values()
    assert (run["config"]["max_epochs"], run["exit_codes"]) == (2, [0, 0])
    assert len(directory.read_history()) == 3
    assert_history_continues(run, directory)


def test_nothing_is_sent_without_use_wandb(server, run_command, tmp_path):
    write_config(tmp_path / "base.yaml", max_steps=1)
    run_command("python main.py --config_path base.yaml")
    assert server.request_count == 0
