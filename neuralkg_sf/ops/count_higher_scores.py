"""Counts the scores that exceed or tie a true score, which ranks it without sorting."""

import torch
from torch import Tensor

from neuralkg_sf.ops.backend import select_backend


def count_higher_scores(
    scores: Tensor, rows: Tensor, true_scores: Tensor, rtol: float = 0.0
) -> Tensor:
    """For each p, count the scores[rows[p]] above true_scores[p], plus half of those that tie.

    A score ties if it is within `rtol` times the true score's magnitude.
    Shapes: scores [Q, N], rows and true_scores [P], the result [P] in float64.
    """
    tolerance = true_scores.abs() * rtol
    lower, upper = true_scores - tolerance, true_scores + tolerance
    if select_backend(scores, true_scores) == "numba":
        from neuralkg_sf.ops.cpu import count_higher_scores as cpu

        return cpu.count_higher_scores(scores, rows, lower, upper)
    counts, size = [], len(scores)
    for chunk, low, high in zip(*(part.split(size) for part in (rows, lower, upper)), strict=True):
        others = scores[chunk]
        counts.append((others > high[:, None]).sum(1) + (others >= low[:, None]).sum(1))
    return torch.cat(counts).double() / 2
