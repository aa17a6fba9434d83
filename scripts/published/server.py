"""The server section of the results page."""

from pathlib import Path

from published.formatting import NOT_RUN, format_table
from published.records import find_records

RECORDS_PATH = Path(__file__).parents[2] / "results/measurements/server.jsonl"


def render_rate_table() -> str:
    """Return a row for the latest record of each model, graph and kind of request."""
    keys = ("model_name", "dataset_name", "request_size", "probability")
    latest = {tuple(record[key] for key in keys): record for record in find_records(RECORDS_PATH)}
    rows = [
        {
            "Model": record["model_name"],
            "Graph": record["dataset_name"],
            "Queries": f"{record['queries']:,}",
            "Per request": str(record["request_size"]),
            "Probabilities": "yes" if record["probability"] else "no",
            "`predict_many`": f"{record['direct_rate']:,.0f}",
            "`serve`": f"{record['served_rate']:,.0f}",
            "Ratio": f"{record['served_rate'] / record['direct_rate']:.0%}",
            "Score difference": f"{record['max_score_difference']:.0e}",
            "Hardware": record["hardware"],
        }
        for record in latest.values()
    ]
    return format_table(rows) if rows else NOT_RUN
