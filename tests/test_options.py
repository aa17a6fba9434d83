"""Options from YAML files and flags."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from graphs import make_random_dataset, write_dataset_directory

import neuralkg_sf
from neuralkg_sf.config.sources import read_yaml
from neuralkg_sf.training.fit import build_task
from neuralkg_sf.training.options import find_unused_options, resolve_options

CONFIG_DIRECTORY = Path(__file__).parent.parent / "config"
RECIPES = sorted(
    path
    for path in CONFIG_DIRECTORY.glob("*/**/*.yaml")
    if path.parent.name not in ("sweeps", "studies")
)


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: str(path.relative_to(CONFIG_DIRECTORY)))
def test_recipe_matches_its_path_and_trains(path, run_cli, tmp_path):
    config = resolve_options(read_yaml(path))
    assert (config.data.dataset_name, config.model_name) == (path.parent.name, path.stem)
    assert find_unused_options(config, read_yaml(path)) == []
    flags = ["--load_config", "--config_path", path, "--max_steps=1"]
    if config.classifies_nodes:
        assert "Test     Accuracy" in run_cli(*flags, "--dataset_name=demo")
    else:
        data_path = write_dataset_directory(make_random_dataset(0), tmp_path / "data")
        assert "Test     MRR" in run_cli(*flags, "--data_path", data_path, "--train_bs=8")


def test_flags_override_file_and_file_overrides_model_defaults(run_cli, tmp_path):
    (tmp_path / "a.yaml").write_text(
        "model_name: RGCN\nlr: 1e-4\nemb_dim: 10\ndata_path: missing\nhard_gate: true"
    )
    flags = "--emb_dim 6 --dataset_name=demo --hard_gate=False --init_std=None --max_steps=0"
    flags += " --load_config --config_path a.yaml --output_dir=run"
    run_cli(*flags.split(), "--calc_hits=[1, 5]")
    expected = {"lr": 1e-4, "emb_dim": 6, "num_layers": 2, "data_path": None, "hard_gate": False}
    expected |= {"calc_hits": [1, 5], "init_std": None}
    options = neuralkg_sf.load("run").config.as_options()
    assert {key: options[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num_layer 3", "Did you mean '--num_layers'"),
        ("--config_path typo.yaml", "Unknown option 'emb_dims'. Did you mean 'emb_dim'"),
        ("--config_path broken.yaml", "broken.yaml is not valid YAML"),
        ("--config_path missing.yaml", "Cannot read missing.yaml"),
        ("--load_config", "needs --config_path"),
        ("--lr=-1", "Bad value -1 for lr"),
        ("--lr nan", "for lr"),
        ("--num_layers 2.5", "for num_layers"),
        ("--gate ajar", "'learned', 'threshold', 'open', 'closed' or 'random'"),
        ("--model_name HAKE", "expected one of CompGCN, "),
        ("--dataset_name WN18R", "Did you mean 'WN18RR'"),
        ("--data_path missing.csv", "Cannot read missing.csv"),
        ("--max_time 90", "DD:HH:MM:SS"),
        ("--model_name RGCN --decoder_model ComplEx --emb_dim 7", "needs an even width"),
        ("--model_name SEGNN --relation_loss 1", "needs the decoder ComplEx or DistMult or TransE"),
        ("--test_only", "needs checkpoint_dir"),
        ("--resume", "needs output_dir"),
    ],
)
def test_invalid_option_prints_one_line_and_creates_no_directory(run_cli, tmp_path, flags, message):
    (tmp_path / "typo.yaml").write_text("emb_dims: 3")
    (tmp_path / "broken.yaml").write_text("a: [")
    error = run_cli(*flags.split(), fails=True)
    assert message in error
    assert error.count("\n") == 1
    assert not (tmp_path / "output").exists()


def test_help_and_option_errors_skip_slow_imports():
    script = """
import contextlib, sys
from neuralkg_sf.cli import main
for arguments in (["--help"], ["predict", "--help"], ["--lr=0"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
assert not (imported := {"torch", "pandas", "wandb"} & {*sys.modules}), imported
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("options", "expected_rates"),
    [
        ({"lr_schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"lr_schedule": "step"}, [1, 1, 0.1, 0.1]),
        ({"lr_schedule": "linear", "warmup_epoch": 2}, [0.5, 1, 1, 0.5]),
    ],
)
def test_lr_schedule_sets_rate_of_each_step(options, expected_rates):
    config = resolve_options({"lr": 1, "max_epochs": 4, "train_bs": 1000} | options)
    module, rates = build_task(config, make_random_dataset(0), torch.device("cpu")), []
    for _ in expected_rates:
        module.begin_step()
        rates.append(module.optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx(expected_rates)
