"""The Markdown tables of the results page. Each shows the recorded runs of one study."""

from functools import partial
from statistics import fmean

from pandas import DataFrame, Series

from neuralkg_sf.experiments.reports.comparison import (
    ARM_COLUMNS,
    compute_paired_difference,
    select_best_runs,
)
from neuralkg_sf.experiments.reports.paper_results import PAPER_RESULTS
from published.formatting import (
    NOT_RUN,
    format_interval,
    format_mean_std,
    format_metric,
    format_minutes,
    format_percentage_points,
    format_ranking_cells,
    format_table,
)
from published.studies import Arm, StudyResults

_BASELINES = ("base", "random gate")
_GATE_METHODS = (*_BASELINES, "sf", "threshold gate", "closed gate")
# (MRR, Hits@10). Hits@10 is reported by NBFNet's authors; the MRR is from a secondary source.
_PUBLISHED_INDUCTIVE = {"WN18RR_v1": (0.741, 0.948), "fb237_v1": (0.422, 0.834)}
# The best published test MRR of a single model: KnowFormer's, from a secondary source.
_BEST_KNOWN_MRR = {"WN18RR": 0.579, "FB15K237": 0.430}
_OPEN_GATE_TITLES = {"coin flips": "Share if random", "mrr": "MRR"}
_PAPER_RGCN_DEPTHS = {"base": 2, "sf": 4}  # On WN18RR.
_SPLIT_COUNT = 10
_NODE_CONTROLS = ("random gate", "closed gate")


def render_run_table(study: StudyResults, *columns: str) -> str:
    """Render `columns` of `list_run_rows`."""
    return format_table(list_run_rows(study), columns)


def list_run_rows(study: StudyResults) -> list[dict[str, str]]:
    """Return a row for the single run of each arm on a transductive dataset."""
    rows = []
    for arm in (arm for arm in study.arms if arm[0] not in _PUBLISHED_INDUCTIVE):
        row = dict(zip(("Dataset", "Model", "Method"), arm, strict=True)) | {"Test MRR": NOT_RUN}
        if arm in PAPER_RESULTS:
            row["The paper's"] = format_metric(PAPER_RESULTS[arm])
        if arm[0] in _BEST_KNOWN_MRR:
            row["Best known"] = format_metric(_BEST_KNOWN_MRR[arm[0]])
        for run in study.select_runs(arm).to_dict("records"):
            metrics = run["metrics"]
            row |= format_ranking_cells(metrics)
            row |= {
                "Test MRR": format_metric(run["test"]) + " (a sample)" * run["partial"],
                "Layers": run["layers"],
                "Open gates": _format_open_fraction(run.get("gates")),
                "Time": format_minutes(run["seconds"]),
                "Memory": f"{metrics['peak_memory_gb']:.1f} GB",
                "Commit": run["commit"],
            }
        rows.append(row)
    return rows


def render_paper_rgcn_table(study: StudyResults) -> str:
    """Render each method and depth, with the paper's result if it reports that pair."""
    rows = []
    for run in study.runs.to_dict("records"):
        arm, metrics = (run["dataset"], run["model"], run["method"]), run["metrics"]
        is_reported = _PAPER_RGCN_DEPTHS.get(run["method"]) == run["layers"]
        rows.append(
            {
                "Method": run["method"],
                "Layers": run["layers"],
                "Test MRR": format_metric(run["test"]),
                "The paper's": format_metric(PAPER_RESULTS[arm]) if is_reported else "",
                **format_ranking_cells(metrics),
                "Open gates": _format_open_fraction(run.get("gates")),
                "Time": format_minutes(run["seconds"]),
            }
        )
    return format_table(rows)


def render_inductive_table(study: StudyResults) -> str:
    """Render NBFNet's results on graphs with new entities, with the published ones."""
    rows, titles = [], ("MRR against all entities", "Hits@10 against 50 negatives")
    for dataset, published_values in _PUBLISHED_INDUCTIVE.items():
        runs, row = study.select_runs((dataset, "NBFNet", "sf")), {"Graph": dataset}
        for title, published in zip(titles, published_values, strict=True):
            measured = format_metric(runs["new_entities"].iloc[0][title]) if len(runs) else NOT_RUN
            row[title] = f"{measured} ({format_metric(published)})"
        rows.append(row)
    return format_table(rows)


def select_depth_runs(study: StudyResults) -> DataFrame:
    """Return each method's runs with the first seed, the only seed that covers every depth."""
    return study.runs.query("seed == seed.min() and not method.str.endswith('gate')")


def render_depth_table(study: StudyResults) -> str:
    """Render the test MRR by depth and method."""
    rows = [
        {"Layers": str(depth)}
        | dict(zip(runs["method"], map(format_metric, runs["test"]), strict=True))
        for depth, runs in select_depth_runs(study).groupby("layers")
    ]
    return format_table(rows)


def render_control_table(study: StudyResults, depth: int, with_one_layer: bool = False) -> str:
    """Render each gate's MRR over seeds, and its paired differences from the baselines."""
    if study.runs.empty:
        return f"This study was {NOT_RUN}."
    best = select_best_runs(study.runs, [*ARM_COLUMNS, "layers"]).set_index("repeat")
    groups = dict(list(best[best["layers"] == depth].groupby("method")))
    runs_by_method = {method: groups[method] for method in _GATE_METHODS if method in groups}
    if with_one_layer:
        runs_by_method["base, 1 layer"] = best.query("layers == 1 and method == 'base'")
    rows, format_signed = [], partial(format_metric, signed=True)
    for method, runs in runs_by_method.items():
        row = {"Method": method, "lr": f"{runs['lr'].iloc[0]:g}"}
        row["Valid MRR"], row["Test MRR"] = map(format_mean_std, (runs["valid"], runs["test"]))
        for baseline in (name for name in _BASELINES if name in runs_by_method):
            difference = compute_paired_difference(runs["test"], runs_by_method[baseline]["test"])
            interval = format_interval(difference, format_signed)
            row[f"Minus {baseline}"] = "" if baseline == method else interval
        rows.append(row)
    return format_table(rows)


def render_open_gate_table(study: StudyResults) -> str:
    """Render the paper's Table 4: CompGCN's test metrics by an entity's number of open gates."""
    runs = study.select_runs(("WN18RR", "CompGCN", "sf"))
    if runs.empty:
        return f"This study was {NOT_RUN}."
    rows = [
        {
            _OPEN_GATE_TITLES.get(key.lower(), key.capitalize()): _format_cell(row[key])
            for key in row
        }
        for row in runs["open_gates"].iloc[0]
    ]
    return format_table(rows)


def render_node_table(study: StudyResults) -> str:
    """Render the paper's Table 2, in percent. Each arm's setting is selected on validation."""
    rows: dict[tuple[str, str], dict[str, str]] = {}
    accuracies: dict[Arm, Series] = {}
    for arm in study.arms:
        (dataset, model, method), runs, measured = arm, study.select_runs(arm), NOT_RUN
        if len(runs):
            values = 100 * select_best_runs(runs, ARM_COLUMNS).set_index("repeat")["test"]
            accuracies[arm], measured = values, format_mean_std(values, "{:.1f}".format)
            measured += "" if len(values) == _SPLIT_COUNT else f" [{len(values)}]"
        row = rows.setdefault((dataset, model), {"Model": model, "Graph": dataset})
        row |= {method: measured, f"The paper's {method}": f"{100 * PAPER_RESULTS[arm]:.1f}"}
    for key, row in rows.items():
        if (*key, "sf") in accuracies and (*key, "base") in accuracies:
            difference = compute_paired_difference(accuracies[*key, "sf"], accuracies[*key, "base"])
            row["sf minus base"] = format_interval(difference, format_percentage_points)
    return format_table(sorted(rows.values(), key=lambda row: row["Model"], reverse=True))


def render_node_control_table(study: StudyResults) -> str:
    """Render each gate's test accuracy in percent, and SF's differences from the controls."""
    rows = []
    for dataset, model in dict.fromkeys(arm[:2] for arm in study.arms):
        row, accuracies = {"Model": model, "Graph": dataset}, {}
        for method in ("base", "sf", *_NODE_CONTROLS):
            runs, row[method] = study.select_runs((dataset, model, method)), NOT_RUN
            if len(runs) == _SPLIT_COUNT:
                accuracies[method] = 100 * runs.set_index("repeat")["test"]
                row[method] = format_mean_std(accuracies[method], "{:.1f}".format)
        for control in (name for name in _NODE_CONTROLS if {name, "sf"} <= accuracies.keys()):
            difference = compute_paired_difference(accuracies["sf"], accuracies[control])
            row[f"sf minus {control}"] = format_interval(difference, format_percentage_points)
        rows.append(row)
    return format_table(sorted(rows, key=lambda row: row["Model"], reverse=True))


def _format_open_fraction(gate_statistics: object) -> str:
    if not isinstance(gate_statistics, dict):
        return ""
    return f"{fmean(value for key, value in gate_statistics.items() if 'open' in key):.0%}"


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return format_metric(value) if isinstance(value, float) else str(value)
