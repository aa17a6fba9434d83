"""The zero-shot section of the results page, and the peers' published figures."""

import hashlib
import json
from pathlib import Path
from statistics import fmean

from neuralkg_sf.runs.directory import PRETRAINED_PATH, Record
from published.formatting import NOT_RUN, format_metric, format_table
from published.records import find_records, read_records

RECORDS_PATH = Path(__file__).parents[2] / "results/measurements/zero_shot.jsonl"
VALIDATION_PATH = RECORDS_PATH.with_name("zero_shot_validation.jsonl")
FINE_TUNING_PATH = RECORDS_PATH.with_name("fine_tuning.jsonl")
# The test MRR of (ULTRA 3g, TRIX), from reruns of their released checkpoints by the projects
# LckyLke/sotaKGFMs and dice-embeddings.
PEER_MRR: dict[str, tuple[float | None, float]] = {
    "WN18RR_v1": (0.5929, 0.6986),
    "WN18RR_v2": (0.6205, 0.6804),
    "WN18RR_v3": (0.3712, 0.424),
    "WN18RR_v4": (0.4839, 0.6491),
    "fb237_v1": (0.4863, 0.5148),
    "fb237_v2": (0.5006, 0.525),
    "fb237_v3": (0.4821, 0.501),
    "fb237_v4": (0.4769, 0.4926),
    "nell_v1": (0.7166, 0.8061),
    "nell_v2": (0.5247, 0.5704),
    "nell_v3": (0.5112, 0.5585),
    "nell_v4": (0.4903, 0.5396),
    "FB-100": (0.4383, 0.4391),
    "FB-25": (0.383, 0.3931),
    "FB-50": (0.3303, 0.3368),
    "FB-75": (0.3905, 0.4013),
    "NL-0": (0.3472, 0.3859),
    "NL-100": (0.4418, 0.4683),
    "NL-25": (0.3865, 0.3787),
    "NL-50": (0.3976, 0.4053),
    "NL-75": (0.3478, 0.3513),
    "WK-100": (0.1782, 0.1884),
    "WK-25": (0.3072, 0.3066),
    "WK-50": (0.1577, 0.1657),
    "WK-75": (0.3731, 0.3681),
    "CoDEx-S": (None, 0.473),
    "UMLS": (0.696, 0.726),
    "Kinships": (0.205, 0.149),
    "YAGO3-10": (0.480, 0.409),
    "WN18RR": (0.369, 0.507),
    "FB15K237": (0.369, 0.362),
}
GRAIL = [name for name in PEER_MRR if "_v" in name]
INGRAM = [name for name in PEER_MRR if name.startswith(("FB-", "NL-", "WK-"))]
# The pretraining graph with the same source, by the prefix of a test graph's name.
_SHARED_SOURCES = {"wn": "WN18RR", "fb": "FB15K237", "wk": "CoDEx-M", "codex": "CoDEx-M"}


def hash_weights(run_path: Path) -> str:
    """Return a short checksum of a run's best weights."""
    return hashlib.sha256((run_path / "best.safetensors").read_bytes()).hexdigest()[:12]


def read_shipped_records(path: Path = RECORDS_PATH) -> dict[str, Record]:
    """Return the records of the weights in the package, by graph."""
    weights = hash_weights(PRETRAINED_PATH)
    return {each["graph"]: each for each in find_records(path, weights=weights)}


def render_summary_table() -> str:
    """Render the mean MRR of each benchmark suite, and the MRR of the other graphs."""
    groups = {"12 GraIL graphs, mean": GRAIL, "13 InGram graphs, mean": INGRAM}
    groups |= {name: [name] for name in PEER_MRR if name not in GRAIL + INGRAM}
    records = read_shipped_records()
    return format_table([_format_row(title, names, records) for title, names in groups.items()])


def render_graph_table() -> str:
    """Render the MRR of each graph in the two suites."""
    records = read_shipped_records()
    return format_table([_format_row(name, [name], records) for name in GRAIL + INGRAM])


def render_validation_table() -> str:
    """Render the validation MRR of each labelled pretraining run."""
    runs: dict[str, dict[str, float]] = {}
    for record in read_records(VALIDATION_PATH):
        runs.setdefault(record["label"], {})[record["graph"]] = record["mrr"]
    return format_table(
        [
            {"Run": label, "Mean": format_metric(fmean(values.values()))}
            | {graph: format_metric(value) for graph, value in values.items()}
            for label, values in runs.items()
        ]
    )


def render_fine_tuning_table() -> str:
    """Render the results of `scripts/fine_tuning.py`."""
    rows = []
    for graph, record in read_shipped_records(FINE_TUNING_PATH).items():
        row = {"Graph": graph, "Zero-shot valid": format_metric(record["fine_tuned"]["first"])}
        for title, run in (("Fine-tuned", record["fine_tuned"]), ("NBFNet", record["NBFNet"])):
            row[f"{title} valid"] = format_metric(run["Eval|mrr"])
            row[f"{title} test"] = format_metric(run["Test|mrr"])
            row[f"{title} time"] = f"{run['seconds']:.0f} s"
        rows.append(row)
    return format_table(rows)


def describe_pretraining() -> str:
    """Return the size, duration and commit of the run that made the weights in the package."""
    about, metrics = (
        json.loads((PRETRAINED_PATH / name).read_text("utf-8"))
        for name in ("run.json", "metrics.json")
    )
    return (
        f"{metrics['steps']:,} steps in {metrics['seconds'] / 60:.0f} minutes, at commit "
        f"{about['revision'][:7]}"
    )


def _format_row(title: str, names: list[str], records: dict[str, Record]) -> dict[str, str]:
    row = {"Graph": title}
    for column, key in (("Ours", "mrr"), ("Our Hits@10", "hits@10")):
        is_complete = records.keys() >= set(names)
        row[column] = (
            format_metric(fmean(records[n][key] for n in names)) if is_complete else NOT_RUN
        )
    for index, peer in enumerate(("ULTRA 3g", "TRIX")):
        values = [value for name in names if (value := PEER_MRR[name][index]) is not None]
        row[peer] = format_metric(fmean(values)) if values else ""
    sources = [s for prefix, s in _SHARED_SOURCES.items() if title.lower().startswith(prefix)]
    source = "itself" if title in sources else "".join(sources) or "none"
    return row | {"Shares a source with": "see below" if len(names) > 1 else source}
