"""Evaluates a validation or test split, under the keys of metrics.json."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from neuralkg_sf.config.options import Config, EvaluationOptions
from neuralkg_sf.console import track_progress
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.nodes import NodeDataset
from neuralkg_sf.errors import UserError
from neuralkg_sf.evaluation.classification import compute_class_logits
from neuralkg_sf.evaluation.ranking import (
    compute_rank_metrics,
    evaluation_mode,
    rank_triples,
    sample_triples,
)
from neuralkg_sf.memory import translate_oom_error

Split = Literal["valid", "test"]
MetricPrefix = Literal["Eval", "Test"]
METRIC_PREFIXES: dict[Split, MetricPrefix] = {"valid": "Eval", "test": "Test"}


def choose_device(accelerator: str) -> torch.device:
    """Return the device for the option `accelerator`. Raise `UserError` if a GPU is missing."""
    if accelerator == "gpu" and not torch.cuda.is_available():
        raise UserError("accelerator is gpu, but torch finds no CUDA device. Use auto or cpu.")
    if accelerator == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def select_triples(dataset: Dataset, split: Split, options: EvaluationOptions) -> Tensor:
    """Return the triples of `split` that `limit_val_batches` or `limit_test_batches` selects."""
    limit = options.limit_val_batches if split == "valid" else options.limit_test_batches
    return sample_triples(getattr(dataset, split), limit, options.eval_bs)


def summarize_ranks(
    ranks: Tensor, dataset: Dataset, split: Split, options: EvaluationOptions
) -> dict[str, Any]:
    """Return the metrics of `ranks`, [2, n], and how much of `split` they cover."""
    triple_count = ranks.shape[1]
    coverage = {"triples": triple_count, "partial": triple_count < len(getattr(dataset, split))}
    metrics = compute_rank_metrics(ranks, options.calc_hits) | coverage
    return {f"{METRIC_PREFIXES[split]}|{key}": value for key, value in metrics.items()}


def evaluate_split(
    model: Any,
    dataset: Dataset | NodeDataset,
    config: Config,
    prefix: MetricPrefix,
    on_batch_end: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Return the metrics of the validation split (`prefix` "Eval") or the test split ("Test")."""
    split: Split = "valid" if prefix == "Eval" else "test"
    if isinstance(dataset, NodeDataset):
        nodes = getattr(dataset, split)
        is_correct = compute_class_logits(model, dataset)[nodes].argmax(1) == dataset.labels[nodes]
        return {f"{prefix}|accuracy": is_correct.double().mean().item()}
    options, device = config.evaluation, next(model.parameters()).device
    triples = select_triples(dataset, split, options)
    with (
        evaluation_mode(model),
        translate_oom_error("eval_bs or emb_dim"),
        track_progress("Ranking") as update_progress,
    ):

        def on_progress(completed: int, total: int) -> None:
            update_progress(completed, total)
            on_batch_end()

        scorer = model.encode(dataset.graph.to(device))
        ranks = rank_triples(scorer, dataset, triples, options.eval_bs, on_progress)
    return summarize_ranks(ranks, dataset, split, options)
