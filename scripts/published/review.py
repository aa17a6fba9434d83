"""The section of the results page on completion, probabilities and audit."""

from pathlib import Path

from neuralkg_sf.runs.directory import PRETRAINED_PATH, Record
from published.formatting import NOT_RUN, format_metric, format_table
from published.records import find_records
from published.zero_shot import hash_weights

RECORDS_PATH = Path(__file__).parents[2] / "results/measurements/review.jsonl"
COMPLETION_SIZES = (100, 1000)
NEGATIVE_KINDS = {"false facts": "CoDEx's false facts", "corruptions": "Corruptions"}
# The best of five embedding models, from CoDEx's README.
_PUBLISHED_ACCURACY = {"CoDEx-S": 0.843, "CoDEx-M": 0.826}


def render_completion_table() -> str:
    """Render the precision of `complete` and of the two baselines."""
    if (record := _find_record("completion")) is None:
        return NOT_RUN
    titles = {
        "complete": "`complete`",
        "tail frequency": "The tail's frequency in the relation",
        "pair frequency": "The product of both ends' frequencies in the relation",
    }
    rows = [
        {"Order": title}
        | {f"Top {k:,}": format_metric(record[key][str(k)]) for k in COMPLETION_SIZES}
        for key, title in titles.items()
    ]
    cost = f"The list of 1,000, with its calibration, took {_format_cost(record)}."
    return f"{format_table(rows)}\n\n{cost}"


def render_classification_table() -> str:
    """Render the accuracy and the calibration error on test facts and verified false triples."""
    rows = []
    for graph, published in _PUBLISHED_ACCURACY.items():
        record = _find_record(f"classification {graph}")
        for kind, title in NEGATIVE_KINDS.items():
            row = {"Graph": graph, "Calibrated against": title, "Test triples": NOT_RUN}
            if record:
                row["Test triples"] = f"{record['triples']:,}"
                row["Accuracy"] = format_metric(record[kind]["accuracy"])
                row["Calibration error"] = format_metric(record[kind]["calibration_error"])
                row["False above 0.9"] = f"{record[kind]['false_above_0.9']:.1%}"
            rows.append(
                row | {"Published accuracy": format_metric(published) * (kind == "false facts")}
            )
    return format_table(rows)


def render_audit_table() -> str:
    """Render the AUROC with which `audit` separates planted false triples from facts."""
    if (record := _find_record("audit")) is None:
        return NOT_RUN
    return format_table(
        [
            {"Calibrated against": title, "AUROC": format_metric(record[kind]["auroc"])}
            for kind, title in NEGATIVE_KINDS.items()
        ]
    )


def _find_record(measurement: str) -> Record | None:
    """Return a measurement of the weights in the package."""
    weights = hash_weights(PRETRAINED_PATH)
    records = find_records(RECORDS_PATH, measurement=measurement, weights=weights)
    return records[-1] if records else None


def _format_cost(record: Record) -> str:
    threads = "one thread" if record["threads"] == 1 else f"{record['threads']} threads"
    return f"{record['cpu_seconds']:.0f} CPU seconds on {threads}"
