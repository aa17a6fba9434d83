"""The results page's comparison of ComplEx with PyKEEN's."""

from pathlib import Path

from published.formatting import format_metric, format_table
from published.records import read_records

PYKEEN_PATH = Path(__file__).parents[2] / "results/measurements/pykeen.jsonl"


def render_pykeen_table() -> str:
    """Render the records of `scripts/compare_pykeen.py`."""
    if not PYKEEN_PATH.exists():
        return "No run of it is recorded yet."
    rows = []
    for record in read_records(PYKEEN_PATH):
        options, native, peer = (record[key] for key in ("options", "native", "pykeen"))
        rows.append(
            {
                "Graph": options["dataset_name"],
                "Width": options["emb_dim"],
                "Valid MRR": format_metric(record["target_mrr"]),
                "Ours": f"{native['seconds']:.1f} s",
                f"PyKEEN {record['pykeen_version']}": f"{peer['seconds']:.1f} s",
                "Speedup": f"{peer['seconds'] / native['seconds']:.1f}",
                "PyKEEN's fastest setting": peer["setting"],
                "Time limit": f"{options['time_limit']:g} s",
                "Hardware": record["hardware"],
                "Commit": record["commit"],
            }
        )
    return format_table(rows)
