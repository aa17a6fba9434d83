"""Relates the batch size to the edges that remain in a training step's message graph."""

import numpy as np
import torch
from torch import Tensor

from neuralkg_sf.config.options import LossOptions
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.splitting import compute_row_ids
from neuralkg_sf.errors import UserError

# Each direction of a triple is an example that can remove it, so about 23% of edges are removed.
_MAX_REMOVING_FRACTION = 1 / 8


def find_max_batch_size(dataset: Dataset, options: LossOptions) -> int | None:
    """Return the largest batch that keeps about three quarters of the edges; None for no limit."""
    if not _removes_edges(options):
        return None
    copy_count = _count_removed_together(dataset, options).mean()
    fraction = _MAX_REMOVING_FRACTION / (options.rm_rate * copy_count)
    return max(1, int(fraction * _count_examples(dataset, options)))


def check_batch_size(dataset: Dataset, options: LossOptions, batch_size: int) -> None:
    """Raise `UserError` if a training step is expected to have no edge in its message graph."""
    if options.message_graph == "half_batch" and batch_size < 2:
        raise UserError(
            "Bad options: with train_bs 1, message_graph half_batch leaves no edge to pass "
            "messages. Raise train_bs."
        )
    if not _removes_edges(options):
        return
    removing_fraction = options.rm_rate * min(1, batch_size / _count_examples(dataset, options))
    counts = _count_removed_together(dataset, options)
    kept_count = (counts * (1 - removing_fraction) ** (2 * counts)).sum()
    if kept_count < min(1, 0.1 * len(dataset.train)):
        raise UserError(
            f"Bad options: with train_bs {batch_size} and rm_rate {options.rm_rate:g}, "
            f"message_graph {options.message_graph} leaves no edge of the {len(dataset.train):,} "
            f"training triples to pass messages. Lower train_bs to "
            f"{find_max_batch_size(dataset, options)}, or lower rm_rate."
        )


def _removes_edges(options: LossOptions) -> bool:
    return options.message_graph.startswith("without_") and options.rm_rate > 0


def _count_examples(dataset: Dataset, options: LossOptions) -> int:
    if options.loss_name != "all_bce":
        return 2 * len(dataset.train)
    return len(_count_copies(dataset.add_inverse_triples(dataset.train)[:, :2]))


def _count_removed_together(dataset: Dataset, options: LossOptions) -> np.ndarray:
    """Return the size of each set of training triples whose edges are removed together."""
    if options.message_graph == "without_pairs":
        return _count_copies(torch.sort(dataset.train[:, ::2]).values)
    return _count_copies(dataset.train)


def _count_copies(rows: Tensor) -> np.ndarray:
    return np.unique(compute_row_ids(rows), return_counts=True)[1]
