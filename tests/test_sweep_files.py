"""The meaning of a W&B sweep file: distributions, grids, commands, hyperband and imputation."""

import math
from pathlib import Path

import optuna
import pytest
import yaml
from optuna.trial import TrialState
from scipy import stats

from neuralkg_sf import UserError
from neuralkg_sf.config.sources import read_yaml
from neuralkg_sf.experiments.hyperband import Hyperband
from neuralkg_sf.experiments.sweep_file import Metric, read_sweep
from neuralkg_sf.experiments.sweep_parameters import Parameter
from neuralkg_sf.experiments.sweep_search import list_observations
from neuralkg_sf.training.options import resolve_options

SWEEPS = Path(__file__).parent.parent / "config/sweeps"


@pytest.fixture
def load_sweep(tmp_path):
    def load(parameters, method="grid", **settings):
        content = {"method": method, "parameters": parameters} | settings
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
        return read_sweep(str(tmp_path / "sweep.yaml"), {})

    return load


def sample_values(count=300, **keys):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    return [Parameter(**keys).suggest_value(study.ask(), "x") for _ in range(count)]


@pytest.mark.parametrize("path", sorted(SWEEPS.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_sweep_includes_its_recipes_learning_rate(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Outside the checkout.
    sweep = read_sweep(f"config/sweeps/{path.name}", {})
    recipe = resolve_options(read_yaml(sweep.flags["config_path"]))
    assert recipe.trainer.lr in sweep.file.parameters["lr"].choices
    assert sweep.file.count_grid_points() == (20 if "depth" in path.stem else 4)


CONTINUOUS_DISTRIBUTIONS = {
    "uniform": ({"min": 1, "max": 40}, stats.uniform(1, 39)),
    "log_uniform": ({"min": -1, "max": 4}, stats.loguniform(math.exp(-1), math.exp(4))),
    "log_uniform_values": ({"min": 0.5, "max": 90}, stats.loguniform(0.5, 90)),
    "inv_log_uniform": ({"min": -1, "max": 4}, stats.loguniform(math.exp(-4), math.exp(1))),
    "inv_log_uniform_values": ({"min": 0.5, "max": 90}, stats.loguniform(0.5, 90)),
    "normal": ({"mu": 5, "sigma": 3}, stats.norm(5, 3)),
    "log_normal": ({"mu": 1, "sigma": 2}, stats.lognorm(2, scale=math.e)),
    "beta": ({"a": 2, "b": 5}, stats.beta(2, 5)),
}


@pytest.mark.parametrize("name", CONTINUOUS_DISTRIBUTIONS)
def test_parameter_samples_its_distribution(name):
    keys, expected = CONTINUOUS_DISTRIBUTIONS[name]
    values = sample_values(distribution=name, **keys)
    assert stats.kstest(values, expected.cdf).pvalue > 0.01
    if not name.startswith("inv_"):
        quantized = sample_values(20, distribution=f"q_{name}", q=0.25, **keys)
        assert quantized == [round(4 * value) / 4 for value in values[:20]]


def test_parameter_samples_values_with_their_probabilities():
    values = sample_values(values=["a", "b", [1]], probabilities=[0.8, 0, 0.2])
    assert values.count("a") / len(values) == pytest.approx(0.8, abs=0.07)
    assert values.count("a") + values.count([1]) == len(values)


def test_grid_has_the_points_and_the_order_of_wandb(load_sweep):
    train_bs = {"distribution": "q_uniform", "min": 10, "max": 40, "q": 15}
    parameters = {"train_bs": train_bs, "seed": {"min": 1, "max": 2}, "lr": {"values": [1, 1]}}
    file = load_sweep(parameters).file
    points = [tuple(file.get_grid_point(i).values()) for i in range(file.count_grid_points())]
    assert points == [(10, 1, 1), (25, 1, 1), (10, 2, 1), (25, 2, 1)]


@pytest.mark.parametrize(
    "launcher",
    [
        ["${env}", "${interpreter}", "${program}"],
        ["torchrun", "--nproc_per_node", 2, "--standalone", "${program}"],
        ["python", "-u", "-m", "torch.distributed.run", "--nnodes=1", "src/main.py"],
        ["torchrun", "--nproc-per-node=2", "-m", "neuralkg_sf", "train"],
        ["uv", "run", "--frozen", "neuralkg-sf", "train"],
    ],
)
def test_read_sweep_takes_the_flags_after_the_program(load_sweep, launcher, monkeypatch):
    monkeypatch.setenv("WIDTH", "8")
    monkeypatch.delenv("UNSET", raising=False)
    flags = ["--emb_dim", "${envvar:WIDTH}", "--data_path=${envvar:WIDTH}/${envvar:UNSET}"]
    command = [*launcher, *flags, "${args_no_boolean_flags}"]
    sweep = load_sweep({"seed": {"value": 1}}, command=command)
    assert sweep.flags == {"emb_dim": 8, "data_path": "8/UNSET"}
    assert (sweep.metric.name, sweep.metric.goal) == ("Eval|mrr", "maximize")


def test_read_sweep_parses_text_values_as_flags(tmp_path):
    (tmp_path / "sweep.yaml").write_text(
        "method: grid\ncommand: [main.py, --model_name, RGCN]\nparameters:\n"
        "  max_time: {values: [10:00:00:00]}\n  init_std: {value: None}\n"
    )
    sweep = read_sweep(str(tmp_path / "sweep.yaml"), {})
    config = resolve_options(*sweep.get_sources(sweep.file.get_grid_point(0)))
    assert (config.trainer.max_time.days, config.model.init_std) == (10, None)


@pytest.mark.parametrize(
    ("parameter", "message"),
    [
        ({"min": 0.1}, "parameters.lr: give value"),
        ({"min": 0.2, "max": 0.1}, "min 0.2 exceeds max 0.1"),
        ({"min": -1.0, "max": 0.1}, "for lr"),
        ({"min": 0.1, "max": 0.2, "q": 0.1}, "uniform does not read q"),
        ({"distribution": "log_uniform_values", "min": 0, "max": 1}, "a min above 0"),
        ({"distribution": "log_uniform", "min": 1, "max": 1000}, "overflows"),
        ({"values": [1, 2], "probabilities": [0.5, 0.6]}, "a sum of 1"),
        ({"parameters": {"a": {"value": 1}}}, "options are flat"),
    ],
)
def test_read_sweep_rejects_an_invalid_parameter(load_sweep, parameter, message):
    with pytest.raises(UserError, match=message):
        load_sweep({"lr": parameter}, "random")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"max_iter": 20, "s": 3}, [2, 6]),
        ({"max_iter": 27, "s": 2, "min_iter": 1}, [3, 9]),
        ({"min_iter": 3}, [3, 9, 27]),
        ({"min_iter": 8, "eta": 1.5}, [8, 12, 18, 27]),
    ],
)
def test_hyperband_brackets_match_wandb(keys, expected):
    brackets = Hyperband(type="hyperband", **keys).iterate_brackets()
    assert sorted(bracket for bracket in brackets if bracket < 30) == expected


@pytest.mark.parametrize(
    ("history", "strict", "expected"),
    [
        ([9], True, False),  # Before the first bracket.
        ([9, 4], True, False),  # Second of four, which is the threshold.
        ([9, 6], True, True),
        ([1, 6], True, True),
        ([1, 6], False, False),
        ([9, 6, 1], True, True),
        ([9, 6, 1], False, False),
        ([9, 6, 6, 6, 6, 6], True, False),  # Alone at the second bracket.
    ],
)
def test_hyperband_compares_trials_at_the_latest_bracket(history, strict, expected):
    histories = [dict(enumerate(each, 1)) for each in (history, [9, 3], [9, 5, 0], [9, 7], [0])]
    hyperband = Hyperband(type="hyperband", min_iter=2, strict=strict)
    assert hyperband.should_stop(histories[0], histories) == expected


@pytest.mark.parametrize(("impute", "expected"), [("worst", 0.1), ("best", 0.6), ("latest", 0.4)])
def test_list_observations_imputes_only_failed_trials(impute, expected):
    trials = [
        optuna.create_trial(state=state, value=value, intermediate_values=dict(enumerate(steps, 1)))
        for state, value, steps in [
            (TrialState.COMPLETE, 0.5, [0.1, 0.5]),
            (TrialState.PRUNED, 0.2, [0.3, 0.2]),
            (TrialState.FAIL, None, [0.6, 0.4]),
            (TrialState.FAIL, None, []),
            (TrialState.RUNNING, None, [0.7]),
        ]
    ]
    observations = list_observations(trials, Metric(name="m", goal="maximize", impute=impute))
    assert [-loss for _, loss in observations] == [0.5, 0.3, expected, 0.1]
