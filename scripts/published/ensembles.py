"""The results page's table of ensembles."""

from pathlib import Path

from published.formatting import (
    format_metric,
    format_minutes,
    format_ranking_cells,
    format_table,
    format_valid_mrr,
)
from published.records import find_records

ENSEMBLE_PATH = Path(__file__).parents[2] / "results/measurements/ensembles.jsonl"
# The best published test MRR of an ensemble: MoKGR's, from its README.
_BEST_KNOWN_MRR = {"WN18RR": 0.611, "FB15K237": 0.443}


def list_ensemble_rows() -> list[dict[str, str]]:
    """Return a row for each record of `scripts/measure_ensemble.py`."""
    rows = []
    for record in find_records(ENSEMBLE_PATH):
        members, metrics = record["members"], record["metrics"]
        member_metrics = [member["metrics"] for member in members]
        configs = " ".join(member["config"] for member in members)
        dataset_name = members[0]["options"]["dataset_name"]
        rows.append(
            {
                "Dataset": dataset_name,
                "Model": " + ".join(member["options"]["model_name"] for member in members),
                "Test MRR": format_metric(metrics["Test|mrr"]),
                "Best known": format_metric(_BEST_KNOWN_MRR[dataset_name]),
                **format_ranking_cells(metrics),
                "Members' valid MRR": ", ".join(map(format_valid_mrr, member_metrics)),
                "Time": format_minutes(sum(each["seconds"] for each in (metrics, *member_metrics))),
                "Hardware": record["hardware"],
                "Commit": record["commit"],
                "Configs": f"`{configs}`",
            }
        )
    return rows


def render_ensemble_table() -> str:
    """Render `list_ensemble_rows`."""
    return format_table(list_ensemble_rows())
