"""Measures `complete`, probabilities and `audit` on CoDEx, and records each result.

    python scripts/measure_review.py [--run pretrained] [--only REGEX]

A measurement that has a record for these weights is skipped, so the same command resumes.
"""

import argparse
import os
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pandas import DataFrame, concat
from published.records import append_record, find_records
from published.review import COMPLETION_SIZES, RECORDS_PATH
from published.zero_shot import hash_weights
from sklearn.metrics import roc_auc_score

import neuralkg_sf
from neuralkg_sf import Run
from neuralkg_sf.data.codex import read_codex_labels, read_codex_negatives
from neuralkg_sf.data.io.triples import read_triples
from neuralkg_sf.inference.calibration import bin_probabilities, compute_calibration_error
from neuralkg_sf.inference.names import TRIPLE_COLUMNS, triples_to_frame
from neuralkg_sf.memory import reuse_freed_memory
from neuralkg_sf.runs.directory import Record

# The number of false triples, and of facts, from each held-out split. CoDEx-S has fewer.
_SAMPLE_SIZE = 2000


def list_split(run: Run, *splits: str) -> DataFrame:
    return triples_to_frame(run.dataset, torch.cat([getattr(run.dataset, s) for s in splits]))


def sample_rows(table: DataFrame) -> DataFrame:
    return table.sample(min(len(table), _SAMPLE_SIZE), random_state=0)


def find_rows(table: DataFrame, reference: DataFrame) -> np.ndarray:
    """Return which triples of `table` are in `reference`."""
    first, second = (each.set_index(TRIPLE_COLUMNS).index for each in (table, reference))
    return first.isin(second)


def list_frequent_pairs(known: DataFrame, count: int, uses_heads: bool) -> DataFrame:
    """Return the unknown triples with the highest expected count, from the relation's marginals."""
    parts = []
    for relation, facts in known.groupby("relation"):
        heads, tails = (facts[end].value_counts().reset_index() for end in ("head", "tail"))
        pairs = heads.merge(tails, "cross", suffixes=("_head", "_tail")).assign(relation=relation)
        pairs = pairs[~find_rows(pairs, facts) & (pairs["head"] != pairs["tail"])]
        head_share = pairs["count_head"] / len(facts) if uses_heads else 1 / len(heads)
        pairs = pairs.assign(expected=pairs["count_tail"] * head_share)
        parts.append(pairs.sample(frac=1, random_state=0).nlargest(count, "expected"))
    return concat(parts).nlargest(count, "expected")


def measure_completion(model: Run) -> Record:
    full, count = model.on(dataset_name="CoDEx-S"), max(COMPLETION_SIZES)
    known, hidden = list_split(full, "train", "valid"), list_split(full, "test")
    run = model.on(known, entity_table=read_codex_labels("CoDEx-S"))
    start, cpu_start = time.perf_counter(), time.process_time()
    lists = {"complete": run.complete(count)}
    cost = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    lists["tail frequency"] = list_frequent_pairs(known, count, uses_heads=False)
    lists["pair frequency"] = list_frequent_pairs(known, count, uses_heads=True)
    precisions = {
        name: {k: float(find_rows(table.head(k), hidden).mean()) for k in COMPLETION_SIZES}
        for name, table in lists.items()
    }
    return precisions | {key: round(value, 1) for key, value in cost.items()}


def calibrate_both(run: Run, graph: str) -> dict[str, Run]:
    """Return `run` calibrated on the validation split's false triples, and with its default."""
    negatives = sample_rows(read_codex_negatives(graph, "valid"))
    return {"false facts": run.calibrate(negatives, save=False), "corruptions": run}


def measure_classification(graph: str, model: Run) -> Record:
    run = model.on(dataset_name=graph)
    true, false = (
        sample_rows(list_split(run, "test")),
        sample_rows(read_codex_negatives(graph, "test")),
    )
    triples = concat([true, false], ignore_index=True)
    is_true = np.arange(len(triples)) < len(true)
    # The graph is the same under both calibrations, so one pass of the model serves both.
    ratings = run._rates.rate(run._vocabulary.encode_triples(read_triples(triples)))
    record: Record = {"triples": len(triples)}
    for kind, calibrated in calibrate_both(run, graph).items():
        probabilities = calibrated._compute_logits(ratings).sigmoid().numpy()
        metrics = {
            "accuracy": ((probabilities > 0.5) == is_true).mean(),
            "calibration_error": compute_calibration_error(
                bin_probabilities(probabilities, is_true)
            ),
            "false_above_0.9": (probabilities[~is_true] > 0.9).mean(),
            "validation_accuracy": calibrated.calibration.accuracy,
        }
        record[kind] = {key: round(float(value), 4) for key, value in metrics.items()}
    return record


def measure_audit(model: Run) -> Record:
    clean, planted = model.on(dataset_name="CoDEx-S"), read_codex_negatives("CoDEx-S", "test")
    triples = concat([sample_rows(list_split(clean, "train")), planted], ignore_index=True)
    record: Record = {}
    for kind, run in calibrate_both(clean.add_facts(planted), "CoDEx-S").items():
        table = run.audit(len(triples), triples=triples, evidence=False)
        auroc = roc_auc_score(~find_rows(table, planted), table["probability"])
        record[kind] = {"auroc": round(float(auroc), 4), "facts": len(table)}
    return record


MEASUREMENTS: dict[str, Callable[[Run], Record]] = {
    "completion": measure_completion,
    "classification CoDEx-S": partial(measure_classification, "CoDEx-S"),
    "audit": measure_audit,
    "classification CoDEx-M": partial(measure_classification, "CoDEx-M"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", default="pretrained", help="A pretraining run.")
    parser.add_argument("--only", default="", metavar="REGEX", help="The measurements to make.")
    parser.add_argument("--output", type=Path, default=RECORDS_PATH, help="The records.")
    flags = parser.parse_args()
    reuse_freed_memory()
    model = neuralkg_sf.load(flags.run)
    assert isinstance(model, Run)
    weights = hash_weights(model.path)
    recorded = {record["measurement"] for record in find_records(flags.output, weights=weights)}
    with tempfile.TemporaryDirectory() as directory:  # No stored calibration may be used.
        os.environ["XDG_CACHE_HOME"] = os.environ["XDG_DATA_HOME"] = directory
        for name, measure in MEASUREMENTS.items():
            if re.search(flags.only, name) and name not in recorded:
                identity = {
                    "measurement": name,
                    "weights": weights,
                    "threads": torch.get_num_threads(),
                }
                append_record(flags.output, record := identity | measure(model))
                print(record, flush=True)


if __name__ == "__main__":
    main()
