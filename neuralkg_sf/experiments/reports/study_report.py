"""A study's page: results beside the paper's, every setting, depth curves and paired tests."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from matplotlib.axes import Axes
from pandas import DataFrame

from neuralkg_sf.console import format_duration
from neuralkg_sf.errors import UserError
from neuralkg_sf.experiments.reports.comparison import (
    ARM_COLUMNS,
    compute_paired_difference,
    list_setting_options,
    list_varied_options,
    read_finished_runs,
    select_best_runs,
)
from neuralkg_sf.experiments.reports.page import Page
from neuralkg_sf.experiments.reports.paper_results import PAPER_RESULTS
from neuralkg_sf.experiments.reports.run_report import add_open_gate_section
from neuralkg_sf.inference.link_run import Run
from neuralkg_sf.inference.loading import load_run
from neuralkg_sf.models.registry import MODELS
from neuralkg_sf.runs.directory import RunDirectory

# In table order. The colours are Okabe and Ito's and one of Tol's, for colour-blind readers.
_METHOD_STYLES = {
    "sf": ("#0072b2", "o"),
    "base": ("#d55e00", "s"),
    "random gate": ("#009e73", "D"),
    "dense": ("#cc79a7", "^"),
    "fa": ("#e69f00", "v"),
    "ordered": ("#56b4e9", "<"),
    "closed gate": ("#000000", ">"),
    "open gate": ("#999999", "x"),
    "threshold gate": ("#882255", "P"),
}
_BASELINES = {"base": "the base model", "random gate": "the random gate"}


def add_study_sections(page: Page, study_directory: Path) -> None:
    """Add the report of a study's finished runs to `page`.

    Raises:
        UserError: If no run has finished.
    """
    plan = RunDirectory(study_directory).read_json("study.json")
    runs = read_finished_runs(study_directory, plan["runs"])
    if runs.empty:
        raise UserError(f"No run of {study_directory} has finished yet.")
    method_order = list(_METHOD_STYLES)
    runs = runs.sort_values(
        "method", key=lambda names: names.map(method_order.index), kind="stable"
    )
    page.title = f"Study: {plan['name']}"
    _add_introduction(page, runs, plan["runs"])
    best_by_depth = select_best_runs(runs, [*ARM_COLUMNS, "layers"])
    best_runs = select_best_runs(best_by_depth, ARM_COLUMNS)
    _add_results(page, runs, best_runs, list_setting_options(plan["runs"]))
    _add_differences(page, best_runs)
    for (dataset, model), curves in best_by_depth.groupby(["dataset", "model"]):
        title = f"{model} on {dataset}"
        if curves["layers"].nunique() > 1:
            _add_depth_curves(page, title, curves)
        deepest = curves[curves["method"] == "sf"].nlargest(1, "layers")
        if MODELS[str(model)].has_entity_embeddings and len(deepest):
            run = cast(Run, load_run(study_directory / deepest["run"].iloc[0]))
            add_open_gate_section(page, run, title)
    if unfinished := sorted({*plan["runs"]} - {*runs["run"]}):
        page.add_heading("Unfinished runs")
        caption = "Run the study again to start or resume them."
        page.add_table("unfinished", DataFrame({"run": unfinished}), caption)


def _add_introduction(page: Page, runs: DataFrame, run_names: list[str]) -> None:
    page.add_paragraph(
        f"{len(runs):,} of {len(run_names):,} runs took {format_duration(runs['seconds'].sum())}. "
        "For each method, the depth, the learning rate and any other varied option are those with "
        "the best mean validation result."
        + (" Some runs ranked only a sample of the test split." if runs["partial"].any() else "")
    )
    if varied := list_varied_options(run_names):
        phrases = (f"{key} ({', '.join(values)})" for key, values in varied.items())
        page.add_paragraph(f"Varied options: {'; '.join(phrases)}.")


def _add_results(
    page: Page, runs: DataFrame, best_runs: DataFrame, setting_options: list[str]
) -> None:
    runs = runs.assign(
        selected=runs["run"].isin(best_runs["run"]), lr=runs["lr"].map("{:g}".format)
    )
    groups = runs.groupby([*ARM_COLUMNS, "metric", "layers", "lr", *setting_options], sort=False)
    settings = groups.agg(
        runs=("test", "count"),
        valid=("valid", "mean"),
        test=("test", "mean"),
        sd=("test", "std"),
        hits=("Hits@10", "mean"),
        selected=("selected", "any"),
    ).rename(columns={"hits": "Hits@10"})
    settings = settings.reset_index().sort_values(["dataset", "model"], kind="stable")
    results = settings[settings["selected"]].drop(columns=["valid", "selected"])
    arms = results[ARM_COLUMNS].itertuples(index=False, name=None)
    results = results.assign(paper=[PAPER_RESULTS.get(arm, float("nan")) for arm in arms])
    page.add_heading("Results")
    caption = "Test mean and standard deviation over seeds or splits, beside the paper's result."
    page.add_table("results", results, caption)
    if len(settings) > len(results):
        page.add_heading("All settings")
        caption = "Means over seeds or splits. The selected rows are those of the results table."
        page.add_table("settings", settings, caption)


def _add_differences(page: Page, best_runs: DataFrame) -> None:
    rows = []
    for (dataset, model), runs in best_runs.groupby(["dataset", "model"]):
        results = runs.pivot_table(index="repeat", columns="method", values="test")
        for baseline, description in _BASELINES.items():
            if {"sf", baseline} <= {*results}:
                difference = compute_paired_difference(results["sf"], results[baseline])
                conclusion = difference.format_conclusion(description)
                rows.append((dataset, model, f"SF - {baseline}", *difference, conclusion))
    if rows:
        columns = ["dataset", "model", "difference", "mean", "95% from", "to", "pairs", "finding"]
        page.add_heading("Does the filter help?")
        caption = (
            "Paired t intervals over runs with the same seed and split. They cover the variance "
            "between runs, not the sampling of test data, with no correction for multiple tests."
        )
        page.add_table("differences", DataFrame(rows, columns=columns), caption)


def _add_depth_curves(page: Page, title: str, curves: DataFrame) -> None:
    labels = {"test": f"Test {curves['metric'].iloc[0]}"}
    if curves["Hits@10"].notna().all():
        labels["Hits@10"] = "Test Hits@10"
    page.add_heading(f"Depth: {title}")
    caption = "Mean over seeds or splits at each depth's best setting, ± one standard deviation."
    with page.add_figure(f"depth {title}", len(labels), caption) as panels:
        plot_depth_curves(panels, curves, labels)
    table = curves.groupby(["method", "layers"], sort=False)[list(labels)].agg(["mean", "std"])
    table.columns = [f"{label} {part}" for label in labels.values() for part in ("mean", "sd")]
    page.add_table(f"depth {title}", table.reset_index(), "The figure's data.")


def plot_depth_curves(panels: Sequence[Axes], curves: DataFrame, labels: dict[str, str]) -> None:
    """Plot metrics against depth. A method has the same colour and marker in every figure.

    Args:
        panels: One axes for each metric.
        curves: Rows of `build_run_row`.
        labels: The axis label of each metric, by its column in `curves`.
    """
    for axes, (metric, label) in zip(panels, labels.items(), strict=True):
        for method, runs in curves.groupby("method", sort=False):
            mean, std = (runs.groupby("layers")[metric].agg(name) for name in ("mean", "std"))
            color, marker = _METHOD_STYLES[str(method)]
            axes.errorbar(
                mean.index,
                mean,
                std.fillna(0),
                capsize=2,
                markersize=4,
                marker=marker,
                color=color,
                label=method,
            )
        axes.set(xlabel="Layers", ylabel=label, xticks=sorted(curves["layers"].unique()))
    entries = panels[0].get_legend_handles_labels()
    panels[0].figure.legend(*entries, loc="outside upper center", ncols=4 * len(panels))
