"""A run's page: its metrics, learning curves, gates, reliability and metrics by relation."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from pandas import DataFrame, concat
from scipy import stats

from neuralkg_sf.config.options import QUALITY_GATES
from neuralkg_sf.experiments.reports.page import Page
from neuralkg_sf.experiments.reports.paper_results import PAPER_RESULTS
from neuralkg_sf.inference.calibration import BIN_COUNT, Calibration
from neuralkg_sf.inference.link_run import Run
from neuralkg_sf.inference.names import triples_to_frame
from neuralkg_sf.inference.node_run import NodeRun

_QUALITY_QUERY_COUNT = 8


def add_run_sections(page: Page, run: Run | NodeRun) -> None:
    """Add the report of a loaded run to `page`."""
    config, metrics = run.config, run.evaluate()
    label = run.about["dataset"] if run.has_stored_graph else "another graph"
    page.title = f"{config.model_name} on {label}"
    gate = f", {config.model.gate} gate" if config.model.method == "sf" else ""
    page.add_paragraph(f"Method {config.model.method}{gate}; {', '.join(run.model.describe())}.")
    names = [
        key.removeprefix("Test|")
        for key, value in metrics.items()
        if key.startswith("Test|") and isinstance(value, float)
    ]
    table = DataFrame(
        {"metric": [_format_metric_name(name) for name in names]}
        | {
            column: [metrics[f"{prefix}|{name}"] for name in names]
            for column, prefix in (("validation", "Eval"), ("test", "Test"))
        }
    )
    if isinstance(run, Run):
        baseline = run.evaluate_baseline()
        table["frequency baseline (test)"] = [baseline[f"Baseline|{name}"] for name in names]
    paper_result = PAPER_RESULTS.get((label, config.model_name, config.model.method))
    page.add_table(
        "metrics",
        table,
        "The weights with the best validation result."
        + (
            f" The paper's test {_format_metric_name(names[0])} is {paper_result:.3f}."
            if paper_result
            else ""
        ),
    )
    if run.has_stored_graph and run.history:
        _add_learning_curves(page, DataFrame(run.history), config.metric)
    if config.model.gate_mode in QUALITY_GATES:
        _add_quality_figure(page, run)
        if isinstance(run, Run) and run.model.has_entity_embeddings:
            add_open_gate_section(page, run, page.title)
    if isinstance(run, Run):
        _add_reliability_diagram(page, run.calibration)
        page.add_heading("By relation")
        page.add_table(
            "relations",
            run.by_relation().rename(columns=_format_metric_name),
            "Filtered test metrics, by relation and query direction.",
        )


def _format_metric_name(key: str) -> str:
    titles = {"mrr": "MRR", "mr": "MR", "mrr_of_mean_rank": "MRR of a triple's mean rank"}
    return titles.get(key, key.replace("hits", "Hits"))


def _get_layer_styles(table: DataFrame) -> dict[str, dict[str, Any]]:
    """Return a label and a distinct colour for each column, whose name ends in a layer number."""
    colors = colormaps["viridis"](np.linspace(0.1, 0.9, len(table.columns)))
    return {
        column: {"label": f"layer {column.rpartition('_')[2]}", "color": color}
        for column, color in zip(table.columns, colors, strict=True)
    }


def _add_learning_curves(page: Page, history: DataFrame, metric: str) -> None:
    panels = {
        "Training loss": history.filter(items=["Train|loss"]),
        f"Validation {'MRR' if metric.endswith('mrr') else 'accuracy'}": history[[metric]],
        "w": history.filter(like="Gate|w_"),
        "Fraction of open gates": history.filter(like="Gate|open_"),
    }
    panels = {label: lines for label, lines in panels.items() if not lines.empty}
    page.add_heading("Learning")
    caption = "One point for each validation. The open fraction is that of the preceding step."
    with page.add_figure("learning", len(panels), caption) as panel_axes:
        for axes, (label, lines) in zip(panel_axes, panels.items(), strict=True):
            marker = "." if len(history) < 50 else ""
            for column, style in _get_layer_styles(lines).items():
                axes.plot(history["epoch"], lines[column], marker=marker, **style)
            axes.set(xlabel="Epoch", ylabel=label)
            if label.startswith("Fraction"):
                axes.set_ylim(0, 1)
            if label == "w":
                axes.legend(ncols=2)


def _add_reliability_diagram(page: Page, calibration: Calibration) -> None:
    page.add_heading("Probabilities")
    page.add_paragraph(f"Probabilities are {calibration.describe()}.")
    if not calibration.bins:
        return
    bins = DataFrame([each.model_dump() for each in calibration.bins])
    caption = (
        "Reliability diagram, cross-validated, with equal weight on true and false examples. "
        f"Accuracy {calibration.accuracy:.3f}; expected calibration error "
        f"{calibration.calibration_error:.3f}. Bars show each bin's share of the examples."
    )
    with page.add_figure("reliability", 1, caption) as (axes,):
        starts = np.floor(bins["probability"] * BIN_COUNT).clip(upper=BIN_COUNT - 1) / BIN_COUNT
        axes.bar(
            starts, bins["share"], 1 / BIN_COUNT, align="edge", color="#ddd", edgecolor="white"
        )
        axes.plot([0, 1], [0, 1], color="gray", linestyle="--", linewidth=1)
        axes.plot(bins["probability"], bins["frequency"], marker="o", clip_on=False)
        axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="Probability", ylabel="Fraction that is true")


def _add_quality_figure(page: Page, run: Run | NodeRun) -> None:
    """Without entity embeddings, qualities depend on the query, so test queries are sampled."""
    queries: list[Any] = [{}]
    if isinstance(run, Run) and not run.model.has_entity_embeddings:
        sample = run.dataset.test[:: max(1, len(run.dataset.test) // _QUALITY_QUERY_COUNT)]
        queries = triples_to_frame(run.dataset, sample)[["head", "relation"]].to_dict("records")
    run, degree = run.without_held_out(), run.dataset.graph.degree.numpy()
    table = concat(
        run.export(**query).filter(like="quality_").assign(degree=degree) for query in queries
    )
    table = table[table["degree"] > 0]
    degree_bin = 2 ** np.floor(np.log2(table.pop("degree").to_numpy()))
    page.add_heading("Quality against degree")
    caption = "Median and interquartile range of the gated nodes' quality, by degree bin."
    with page.add_figure("quality", 1, caption) as (axes,):
        for column, style in _get_layer_styles(table.dropna(axis=1, how="all")).items():
            groups = table[column].groupby(degree_bin)
            low, median, high = (groups.quantile(q) for q in (0.25, 0.5, 0.75))
            axes.plot(median, marker=".", **style)
            axes.fill_between(
                median.index, low, high, color=style["color"], alpha=0.12, linewidth=0
            )
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="Degree (lower edge of the bin)", ylabel="Quality")
        if axes.lines:
            axes.legend(ncols=2)


def build_open_gate_table(run: Run) -> DataFrame:
    """Return the paper's Table 4: test entities by their number of open gates in one sample.

    An entity's rank is the mean over its test triples, each with the mean of its two ranks.
    """
    gates = run.without_held_out().export().set_index("name").filter(regex=r"^gate_\d+$")
    is_open = np.random.default_rng(run.config.trainer.seed).random(gates.shape) < gates
    ranks = run.ranks()
    mean_ranks = (
        concat([ranks.set_index("head")["rank"], ranks.set_index("tail")["rank"]])
        .groupby(level=0)
        .mean()
    )
    open_counts, num_gates = is_open.sum(axis=1)[mean_ranks.index], gates.shape[1]
    rows = []
    for open_count in range(num_gates + 1):
        group = mean_ranks[open_counts == open_count]
        shares = {
            "share": len(group) / len(mean_ranks),
            "coin flips": stats.binom.pmf(open_count, num_gates, 0.5),
        }
        metrics = {"MRR": (1 / group).mean()} | {
            f"Hits@{k}": (group <= k).mean() for k in (10, 3, 1)
        }
        rows.append({"open gates": open_count, "entities": len(group), **shares, **metrics})
    return DataFrame(rows)


def add_open_gate_section(page: Page, run: Run, title: str) -> None:
    """Add `build_open_gate_table` of a run with entity embeddings to `page`."""
    page.add_heading(f"Entities by their open gates: {title}, {run.config.model.num_layers} layers")
    caption = (
        "As the paper's Table 4: test entities by their number of open gates in one seeded sample, "
        "the last layer's included, beside the share that fair coin flips would give. MRR and "
        "Hits@k are over entities' mean ranks, not over queries, so they are not comparable with "
        "the test metrics."
    )
    page.add_table(f"open gates {title}", build_open_gate_table(run), caption)
