"""Compares fine-tuning the pretrained model with training NBFNet, each with its defaults.

    python scripts/fine_tuning.py [--graphs UMLS nell_v1]

Fine-tuning is limited to the time that NBFNet took. A graph with a record is skipped.
"""

import argparse
import math
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from published.records import append_record, find_records
from published.zero_shot import FINE_TUNING_PATH, hash_weights

import neuralkg_sf
from neuralkg_sf.runs.directory import PRETRAINED_PATH, Record

# Neither model's training defaults were tuned on these.
_GRAPHS = ["Nations", "UMLS", "Kinships", "nell_v1", "NL-0", "WN18RR_v1"]


def measure(graph: str, **options: Any) -> Record:
    with tempfile.TemporaryDirectory() as directory:
        run = neuralkg_sf.train(dataset_name=graph, output_dir=directory, **options)
        metrics = run.metrics | {"first": run.history[0]["Eval|mrr"]}
    return {key: round(metrics[key], 4) for key in ("first", "Eval|mrr", "Test|mrr", "seconds")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", nargs="+", default=_GRAPHS, help="Known datasets.")
    parser.add_argument("--output", type=Path, default=FINE_TUNING_PATH)
    flags = parser.parse_args()
    weights = hash_weights(PRETRAINED_PATH)
    recorded = {record["graph"] for record in find_records(flags.output, weights=weights)}
    for graph in (name for name in flags.graphs if name not in recorded):
        trained = measure(graph, model_name="NBFNet")
        limit = timedelta(seconds=math.floor(trained["seconds"]))
        fine_tuned = measure(graph, checkpoint_dir="pretrained", max_time=limit)
        record = {"graph": graph, "NBFNet": trained, "fine_tuned": fine_tuned}
        append_record(
            flags.output, record | {"threads": torch.get_num_threads(), "weights": weights}
        )


if __name__ == "__main__":
    main()
