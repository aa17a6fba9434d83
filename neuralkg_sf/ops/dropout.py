"""Dropout, also as a mask that the state and the message of a layer share."""

from collections.abc import Callable

import torch
from torch import Tensor

from neuralkg_sf.ops.backend import select_backend

_LEVELS = 2**16


def sample_dropout(like: Tensor, rate: float, training: bool) -> Callable[[Tensor], Tensor]:
    """Sample one mask of `like`'s shape, and return the function that applies it."""
    if not training or rate == 0:
        return lambda values: values
    if _uses_native_dropout(like):
        mask = torch.native_dropout(like.new_ones(()).expand_as(like), rate, True)[0]
        return lambda values: values * mask
    # Four 16-bit samples from each 64-bit one: torch's CPU generator runs on one thread, and a
    # call for each element would cost more than the rest of a layer.
    words = torch.empty((like.numel() + 3) // 4, dtype=torch.int64, device=like.device)
    samples = words.random_(-(2**63), None).view(torch.int16)[: like.numel()].view(like.shape)
    dropped_levels = min(round(rate * _LEVELS), _LEVELS - 1)
    mask = (samples >= dropped_levels - _LEVELS // 2).view(torch.uint8).to(like.dtype)
    mask *= _LEVELS / (_LEVELS - dropped_levels)
    return lambda values: values * mask


def dropout(values: Tensor, rate: float, training: bool) -> Tensor:
    """`F.dropout`, but faster on a CPU."""
    if training and rate and _uses_native_dropout(values):
        return torch.native_dropout(values, rate, True)[0]
    return sample_dropout(values, rate, training)(values)


def _uses_native_dropout(values: Tensor) -> bool:
    return values.is_cuda or select_backend(values) == "triton"
