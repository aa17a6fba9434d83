"""Formats numbers and tables for the results page."""

from collections.abc import Callable, Sequence

from pandas import DataFrame, Series

from neuralkg_sf.experiments.reports.comparison import PairedDifference
from neuralkg_sf.runs.directory import Record

NOT_RUN = "not run"


def format_metric(value: float, signed: bool = False) -> str:
    """Format a value in [-1, 1] with three decimals and no leading zero."""
    return f"{value:{'+' if signed else ''}.3f}".replace("0.", ".", 1).replace("-", "−")


def format_valid_mrr(metrics: Record) -> str:
    """Format a run's validation MRR, and mark it if it is from a sample."""
    return format_metric(metrics["Eval|mrr"]) + " (a sample)" * metrics["Eval|partial"]


def format_ranking_cells(metrics: Record) -> dict[str, str]:
    """Return a run's test Hits@k and its validation MRR, by column title."""
    hits = {f"Hits@{k}": format_metric(metrics[f"Test|hits@{k}"]) for k in (1, 3, 10)}
    return hits | {"Valid MRR": format_valid_mrr(metrics)}


def format_percentage_points(value: float) -> str:
    """Format a difference of percentages, with its sign."""
    return f"{value:+.1f}".replace("-", "−")


def format_minutes(seconds: float) -> str:
    """Format a duration in minutes, with one decimal below ten minutes."""
    return f"{seconds / 60:.{1 if seconds < 600 else 0}f} min"


def format_mean_std(values: Series, format_value: Callable[[float], str] = format_metric) -> str:
    """Format the mean, and the standard deviation if there are several values."""
    if values.empty:
        return NOT_RUN
    deviation = f" ± {format_value(values.std())}" if len(values) > 1 else ""
    return format_value(values.mean()) + deviation


def format_interval(difference: PairedDifference, format_value: Callable[[float], str]) -> str:
    """Format a mean difference with its interval; empty for fewer than two pairs."""
    mean, low, high = map(format_value, difference[:3])
    return f"{mean} ({low} to {high})" if difference.pair_count > 1 else ""


def format_table(rows: list[dict[str, str]], columns: Sequence[str] = ()) -> str:
    """Format a Markdown table with `columns`, by default one for each key of any row."""
    table = DataFrame(rows, columns=list(columns) or None, dtype=object).fillna("")
    lines = [list(table.columns), ["---"] * table.shape[1], *table.astype(str).to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
