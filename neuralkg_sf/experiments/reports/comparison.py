"""A study's results: selection on validation, and paired comparisons between methods.

An arm is a dataset, a model and a method. A setting is a combination of the other varied options.
A repeat is a seed and a split.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

from pandas import DataFrame, Series
from scipy import stats

from neuralkg_sf.config.options import Config
from neuralkg_sf.experiments.study_file import parse_run_name
from neuralkg_sf.runs.directory import Record, RunDirectory

ARM_COLUMNS = ["dataset", "model", "method"]
REPEAT_OPTIONS = ("seed", "split_index", "split_seed")
# These have columns of their own in a run's row, so they are not part of its `setting`.
_NON_SETTING_OPTIONS = ("dataset_name", "model_name", "method", "gate", "num_layers")


def list_varied_options(run_names: list[str]) -> dict[str, list[str]]:
    """Return the options that differ among a study's runs, each with its values in the grids."""
    points = [parse_run_name(name) for name in run_names]
    values = {
        key: dict.fromkeys(point.get(key) for point in points)
        for key in sorted({key for point in points for key in point})
    }
    return {key: list(filter(None, found)) for key, found in values.items() if len(found) > 1}


def list_setting_options(run_names: list[str]) -> list[str]:
    """Return the varied options, other than `lr`, that a setting consists of."""
    excluded = {"lr", *_NON_SETTING_OPTIONS, *REPEAT_OPTIONS}
    return [key for key in list_varied_options(run_names) if key not in excluded]


def read_finished_runs(study_directory: Path, run_names: list[str]) -> DataFrame:
    """Return `build_run_row` of each finished run, with a text column for each setting option."""
    rows, setting_options = [], list_setting_options(run_names)
    for name in run_names:
        if RunDirectory(study_directory / name).has_metrics():
            run = RunDirectory.open(study_directory / name)
            config, point = run.read_config(), parse_run_name(name)
            # Files in different directories may share a label, and must not share an arm.
            label = run.read_json("run.json")["dataset"]
            label = point.get("data_path", label) if "data_path" in setting_options else label
            options = config.as_options() | point
            settings = {key: str(options.get(key, "–")) for key in setting_options}
            rows.append(
                settings | build_run_row(name, label, config, run.read_json("metrics.json"))
            )
    return DataFrame(rows)


def get_method_label(config: Config) -> str:
    """Return the method, or the gate if it is not the paper's, such as `random gate`."""
    is_other_gate = config.model.method == "sf" and config.model.gate != "learned"
    return f"{config.model.gate} gate" if is_other_gate else config.model.method


def build_run_row(name: str, dataset: str, config: Config, metrics: Record) -> Record:
    """Return a run's arm, setting, repeat and results. `valid` and `test` are MRR or accuracy."""
    point, options = parse_run_name(name), config.as_options()
    setting_keys = sorted(point.keys() - {*_NON_SETTING_OPTIONS, *REPEAT_OPTIONS})
    return {
        "dataset": dataset,
        "model": config.model_name,
        "method": get_method_label(config),
        "layers": config.model.num_layers,
        "lr": config.trainer.lr,
        "setting": ",".join(f"{key}={point[key]}" for key in setting_keys),
        "repeat": "/".join(str(options.get(key)) for key in REPEAT_OPTIONS),
        "metric": "accuracy" if config.classifies_nodes else "MRR",
        "valid": metrics[config.metric],
        "test": metrics[config.metric.replace("Eval", "Test")],
        "Hits@10": metrics.get("Test|hits@10", math.nan),
        "partial": metrics.get("Test|partial", False),
        "seconds": metrics["seconds"],
        "run": name,
    }


def select_best_runs(runs: DataFrame, group_columns: list[str]) -> DataFrame:
    """In each group, keep the runs of the depth and setting with the best mean validation result.

    Only the candidates with the most finished repeats are compared.
    """
    candidate_columns = list(dict.fromkeys([*group_columns, "layers", "setting"]))
    scores = runs.groupby(candidate_columns)["valid"].agg(["count", "mean"]).reset_index()
    scores = scores.sort_values(["count", "mean"], ascending=False, kind="stable")
    return runs.merge(scores.drop_duplicates(group_columns)[candidate_columns])


class PairedDifference(NamedTuple):
    """A mean difference over paired runs, with its 95% t interval from `low` to `high`."""

    mean: float
    low: float
    high: float
    pair_count: int

    def format_conclusion(self, baseline: str) -> str:
        """Return a sentence that says what the interval shows about SF minus `baseline`."""
        if self.pair_count < 2:
            return f"One pair of runs cannot show whether SF differs from {baseline}."
        if self.low <= 0 <= self.high:
            return f"The data shows no difference between SF and {baseline}."
        return f"SF is {'better' if self.mean > 0 else 'worse'} than {baseline}."


def compute_paired_difference(first: "Series[Any]", second: "Series[Any]") -> PairedDifference:
    """Compare two series of results, indexed by repeat, over the repeats that are in both."""
    differences = (first - second).dropna()
    mean, pair_count = float(differences.mean()), len(differences)
    if pair_count < 2:
        return PairedDifference(mean, math.nan, math.nan, pair_count)
    margin = float(stats.t.ppf(0.975, pair_count - 1) * stats.sem(differences))
    return PairedDifference(mean, mean - margin, mean + margin, pair_count)
