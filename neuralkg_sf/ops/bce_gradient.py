"""Binary cross-entropy with one label for all scores, and its gradient, in place."""

import torch.nn.functional as F
from torch import Tensor

from neuralkg_sf.ops.backend import select_backend

_CHUNK_ELEMENTS = 2**21


def replace_with_bce_gradient(scores: Tensor, label: float) -> Tensor:
    """Return Σ softplus(s) - label · s over `scores` [B, N], and replace s by σ(s) - label."""
    if scores.is_contiguous() and select_backend(scores) == "numba":
        from neuralkg_sf.ops.cpu import bce_gradient as cpu

        return cpu.replace_with_bce_gradient(scores, label)
    total = scores.new_zeros(())
    # Chunks stay in a CPU's cache. On a GPU they would only add launches.
    chunk_size = max(1, _CHUNK_ELEMENTS // scores.shape[1]) if scores.is_cpu else len(scores)
    for chunk in scores.split(chunk_size):
        # Below -20, softplus adds nothing and is slow.
        total += F.softplus(chunk.clamp(min=-20)).sum() - label * chunk.sum()
        chunk.sigmoid_().sub_(label)
    return total
