"""`ops.count_higher_scores` in one pass over each row."""

import numpy as np
import torch
from torch import Tensor

from neuralkg_sf.ops.cpu.launch import Kernel, Pointer, get_thread_count, get_thread_range


def count_higher_scores(scores: Tensor, rows: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """See `ops.count_higher_scores`."""
    out = scores.new_empty(len(rows), dtype=torch.float64)
    _count.launch(get_thread_count(), scores, rows, lower, upper, out)
    return out


@Kernel
def _count(thread: int, thread_count: int, pointer: Pointer) -> None:
    scores, rows, lower, upper, out = pointer[0]
    start, stop = get_thread_range(len(rows), thread, thread_count)
    for pair in range(start, stop):
        row_scores, low, high = scores[rows[pair]], lower[pair], upper[pair]
        twice_count = np.int32(0)
        for k in range(len(row_scores)):
            increment = np.int32(row_scores[k] > high) + np.int32(row_scores[k] >= low)
            twice_count = np.int32(twice_count + increment)
        out[pair] = twice_count / 2
