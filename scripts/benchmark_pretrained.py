"""Times the pretrained model's statistics and its ranking, after loading, on large graphs.

python scripts/benchmark_pretrained.py [--graphs FB15K237 hub]
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from bench.timing import time_call

import neuralkg_sf
from neuralkg_sf.config.options import DataOptions
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.loading import load_dataset
from neuralkg_sf.data.relation_statistics import RelationStatistics
from neuralkg_sf.memory import get_peak_memory_gb, reuse_freed_memory

_QUERY_COUNT, _RELATION_COUNT, _MAX_PROFILES = 128, 5000, 500


def generate_graph(name: str) -> Dataset:
    """Both graphs have 5,000 relations. `power-law` has 300,000 triples, and `hub` has 200,000."""
    generator = np.random.default_rng(0)
    if name == "hub":  # Half of the triples are at one entity.
        heads, tails = generator.integers(entity_count := 100_001, size=(2, 200_000))
        heads[:100_000], tails[:100_000] = 0, np.arange(1, entity_count)
    else:
        weights = np.arange(1, (entity_count := 20_000) + 1) ** -0.8
        heads, tails = generator.choice(entity_count, (2, 300_000), p=weights / weights.sum())
    relations = generator.integers(_RELATION_COUNT, size=len(heads))
    triples = torch.from_numpy(np.stack([heads, relations, tails], 1))
    names = [""] * entity_count, [""] * _RELATION_COUNT
    return Dataset(*names, triples[:-_QUERY_COUNT], triples[:0], triples[-_QUERY_COUNT:])


def measure(name: str) -> str:
    reuse_freed_memory()
    run = neuralkg_sf.load("pretrained", accelerator="cpu")
    assert isinstance(run, neuralkg_sf.Run)
    run.on(dataset_name="demo").evaluate()  # Loads the kernels.
    is_generated = name in ("hub", "power-law")
    dataset = generate_graph(name) if is_generated else load_dataset(DataOptions(dataset_name=name))
    graph, relation_count = dataset.graph, dataset.num_directed_relations

    def compute_profiles(count: int, use_disk_cache: bool = False) -> None:
        statistics = RelationStatistics(graph, relation_count, use_disk_cache=use_disk_cache)
        for relation in range(count):
            statistics.get_profile(relation)

    profile_count = min(relation_count, _MAX_PROFILES)
    first_seconds = time_call(lambda: compute_profiles(1))
    total_seconds = time_call(lambda: compute_profiles(profile_count, use_disk_cache=True))
    cached_seconds = time_call(lambda: compute_profiles(profile_count, use_disk_cache=True))
    predictor = neuralkg_sf.Predictor.from_dataset(run.model, dataset)
    triples = dataset.add_inverse_triples(dataset.test[: _QUERY_COUNT // 2])
    milliseconds = 1000 * time_call(lambda: predictor.rank(triples)) / len(triples)
    memory = get_peak_memory_gb()
    statistics_cells = f"{first_seconds:.2f} s | {total_seconds:.1f} s | {cached_seconds:.1f} s"
    return f"| {name} | {statistics_cells} | {milliseconds:.0f} ms | {memory:.1f} GB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", nargs="+", default=["FB15K237", "YAGO3-10", "power-law", "hub"])
    print("| Graph | One relation | Up to 500 | Cached | A query | Memory |\n" + "| --- " * 6 + "|")
    # A process for each graph, so that the peak memory is its own.
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        os.environ["XDG_CACHE_HOME"] = cache_directory  # So that no earlier counts are read.
        for row in pool.map(measure, parser.parse_args().graphs):
            print(row, flush=True)


if __name__ == "__main__":
    main()
