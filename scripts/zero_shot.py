"""Tests pretrained weights on graphs without training on them, and records each result.

    python scripts/zero_shot.py [--run pretrained] [--only REGEX]
    python scripts/zero_shot.py --run RUN --validate LABEL

`--validate` ranks validation triples that are in no test set instead, to compare pretraining runs.
A graph that has a record for these weights is skipped, so the same command resumes.
"""

import argparse
import re
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from published.records import append_record, find_records
from published.zero_shot import GRAIL, PEER_MRR, RECORDS_PATH, VALIDATION_PATH, hash_weights

import neuralkg_sf
from neuralkg_sf.config.options import DataOptions
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.loading import load_dataset
from neuralkg_sf.evaluation.ranking import compute_rank_metrics, sample_triples
from neuralkg_sf.memory import reuse_freed_memory
from neuralkg_sf.runs.directory import Record

_SAMPLED_TRIPLES = {"YAGO3-10": 1000}
_VALIDATION_GRAPHS = ("WN18RR_v1", "fb237_v1", "nell_v2", "NL-75", "WK-25", "CoDEx-S", "FB15K237")
_VALIDATION_TRIPLES = 400


def load_test_triples(name: str) -> tuple[Dataset, torch.Tensor]:
    """Published figures test both held-out files of a GraIL graph."""
    if name in GRAIL:
        dataset = load_dataset(DataOptions(dataset_name=f"{name}_ind"))
        return dataset, torch.cat([dataset.valid, dataset.test])
    dataset = load_dataset(DataOptions(dataset_name=name))
    return dataset, dataset.test


def list_names(dataset: Dataset, triples: torch.Tensor) -> list[tuple[str, str, str]]:
    entities, relations = dataset.entities, dataset.relations
    return [(entities[h], relations[r], entities[t]) for h, r, t in triples.tolist()]


def measure(run: neuralkg_sf.Run, dataset: Dataset, triples: torch.Tensor) -> Record:
    start, predictor = time.perf_counter(), neuralkg_sf.Predictor.from_dataset(run.model, dataset)
    ranks = predictor.rank(dataset.add_inverse_triples(triples)).view(2, -1)
    metrics = {key: round(value, 4) for key, value in compute_rank_metrics(ranks, [1, 10]).items()}
    timing = {"seconds": round(time.perf_counter() - start, 1), "threads": torch.get_num_threads()}
    return {"triples": len(triples), **metrics, **timing}


def measure_test_graphs(run: neuralkg_sf.Run, names: list[str]) -> Iterator[Record]:
    for name in names:
        dataset, triples = load_test_triples(name)
        sample = sample_triples(triples, 1, _SAMPLED_TRIPLES.get(name, len(triples)))
        yield {"graph": name} | measure(run, dataset, sample)


def measure_validation_graphs(run: neuralkg_sf.Run, names: list[str]) -> Iterator[Record]:
    """The benchmarks are cut from the same sources, so a few of their triples are in both."""
    tested = {triple for name in PEER_MRR for triple in list_names(*load_test_triples(name))}
    for name in names:
        dataset = load_dataset(DataOptions(dataset_name=name))
        is_untested = [triple not in tested for triple in list_names(dataset, dataset.valid)]
        sample = sample_triples(dataset.valid[torch.tensor(is_untested)], 1, _VALIDATION_TRIPLES)
        yield {"graph": name} | measure(run, dataset, sample)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", default="pretrained", help="A pretraining run.")
    parser.add_argument("--only", default="", metavar="REGEX", help="The graphs to measure.")
    parser.add_argument("--validate", metavar="LABEL", help="Validate, and record under LABEL.")
    parser.add_argument("--output", type=Path, help="The records; by default in results/.")
    flags = parser.parse_args()
    reuse_freed_memory()
    run = neuralkg_sf.load(flags.run)
    assert isinstance(run, neuralkg_sf.Run)
    path = flags.output or (VALIDATION_PATH if flags.validate else RECORDS_PATH)
    identity = {"weights": hash_weights(run.path)}
    identity |= {"label": flags.validate} if flags.validate else {}
    recorded = {record["graph"] for record in find_records(path, **identity)}
    graphs = _VALIDATION_GRAPHS if flags.validate else PEER_MRR
    names = [name for name in graphs if re.search(flags.only, name) and name not in recorded]
    path.parent.mkdir(parents=True, exist_ok=True)
    for record in (measure_validation_graphs if flags.validate else measure_test_graphs)(
        run, names
    ):
        append_record(path, record | identity)
        print(record, flush=True)


if __name__ == "__main__":
    main()
