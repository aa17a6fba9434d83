"""Times this library, and the dense plain-torch NBFNet on the same batches."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from bench.dense_nbfnet import compute_dense_scores
from bench.timing import Timing, time_call, time_median
from neuralkg_sf.config.options import Config
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.evaluation.splits import choose_device, evaluate_split
from neuralkg_sf.memory import reuse_freed_memory
from neuralkg_sf.ops.backend import use_backend
from neuralkg_sf.training.fit import build_task
from neuralkg_sf.training.losses import compute_link_loss

# Queries of a dense batch: more would not fit in memory, and on a CPU one alone is no slower.
_DENSE_BATCH_SIZE = {"cpu": 1, "cuda": 8}


def _build_task(config: Config, dataset: Dataset) -> Any:
    reuse_freed_memory()
    return build_task(config, dataset, choose_device(config.runtime.accelerator))


def build_workload(workload: str, config: Config, dataset: Dataset) -> Callable[[], object]:
    """Return a function that makes one training step, or ranks the test split."""
    task = _build_task(config, dataset)

    def run_step() -> None:
        task.optimizer.zero_grad()
        task.training_step().backward()
        task.optimizer.step()

    if workload == "step":
        return run_step
    return lambda: evaluate_split(task.model, dataset, config, "Test")


def count_queries(dataset: Dataset, triples: torch.Tensor) -> int:
    """Return the number of unique head and tail queries of `triples`."""
    return len(dataset.add_inverse_triples(triples)[:, :2].unique(dim=0))


def sample_test_split(workload: str, config: Config, dataset: Dataset) -> tuple[Dataset, float]:
    """Return the dataset to time, and its fraction of the test queries.

    On a CPU, a query-dependent NBFNet is timed on every twelfth relation. A random sample would
    be biased, as the queries of one relation share a base instance.
    """
    is_slow = config.as_options().get("query_dependent") and config.runtime.accelerator == "cpu"
    if workload == "step" or not is_slow:
        return dataset, 1
    sample = dataset.test[dataset.test[:, 1] % 12 == 0]
    fraction = count_queries(dataset, sample) / count_queries(dataset, dataset.test)
    return replace(dataset, test=sample), fraction


def get_refresh_period(config: Config) -> int:
    """Return the steps from one computation of all triples' scores to the next."""
    return config.as_options().get("quality_refresh", 1) if config.model.method == "sf" else 1


def time_native(workload: str, config: Config, dataset: Dataset) -> Timing:
    """Time this library with the backend of `config`."""
    with use_backend(config.runtime.backend):
        if (period := get_refresh_period(config)) > 1:  # The first step is such a refresh.
            run_step = build_workload(workload, config, dataset)
            return Timing((time_call(run_step) + (period - 1) * time_median(run_step)) / period)
        dataset, fraction = sample_test_split(workload, config, dataset)
        return Timing(time_median(build_workload(workload, config, dataset)) / fraction, fraction)


def time_dense(workload: str, config: Config, dataset: Dataset) -> Timing:
    """It has no gate, uses our sampler and allocator, and also scores each unique query once."""
    task = _build_task(config.replace(method="base"), dataset)
    batch_size, steps = _DENSE_BATCH_SIZE[task.device.type], count()
    graph = dataset.graph.to(task.device)

    def run_step() -> None:
        batch = task.sampler.sample(next(steps)).select(
            torch.arange(batch_size, device=task.device)
        )
        queries = (batch.heads, batch.relations, batch.candidates)
        scores = compute_dense_scores(task.model, batch.graph.compact(), *queries)
        compute_link_loss(scores, batch, config.loss).backward()

    @torch.no_grad()
    def score_queries() -> None:
        compute_dense_scores(task.model, graph, *dataset.test[:batch_size].to(task.device).T[:2])

    is_step = workload == "step"
    total = config.trainer.train_bs if is_step else count_queries(dataset, dataset.test)
    fraction = batch_size / total
    return Timing(time_median(run_step if is_step else score_queries) / fraction, fraction)
