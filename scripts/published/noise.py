"""The results page's comparison of the gates on graphs with false training triples."""

from functools import partial
from pathlib import Path

from pandas import DataFrame

from neuralkg_sf.experiments.reports.comparison import compute_paired_difference
from published.formatting import format_interval, format_mean_std, format_metric, format_table
from published.records import read_records

NOISE_PATH = Path(__file__).parents[2] / "results/measurements/noise.jsonl"
_EDGE_GATED = {"model_name": "EdgeGatedRGCN", "method": "base"}
METHODS = {
    "base": {"method": "base"},
    "random gate": {"gate": "random"},
    "sf": {"gate": "learned"},
    "closed gate": {"gate": "closed"},
    "random edge gate": _EDGE_GATED | {"edge_gate": "random"},
    "edge gate": _EDGE_GATED | {"edge_gate": "learned"},
}
_CONTROLS = {"sf": "random gate", "edge gate": "random edge gate"}


def render_noise_table() -> str:
    """Render the records of `scripts/noisy_training.py`."""
    runs = DataFrame(read_records(NOISE_PATH)).set_index("seed")
    rows, format_signed = [], partial(format_metric, signed=True)
    for rate, runs_at_rate in runs.groupby("rate"):
        by_method = {name: runs_at_rate[runs_at_rate["method"] == name] for name in METHODS}
        for method, each in by_method.items():
            row = {"False triples": f"{rate:.0%}", "Method": method, "Seeds": str(len(each))}
            row["Valid MRR"], row["Test MRR"] = map(format_mean_std, (each["valid"], each["test"]))
            comparisons = (
                ("Test, minus base", "test", "base"),
                ("Valid, minus its random control", "valid", _CONTROLS.get(method, method)),
            )
            for title, split, baseline in comparisons:
                difference = compute_paired_difference(each[split], by_method[baseline][split])
                interval = format_interval(difference, format_signed)
                row[title] = "" if baseline == method else interval
            rows.append(row)
    return format_table(rows)
