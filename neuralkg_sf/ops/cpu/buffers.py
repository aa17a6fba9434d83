"""Allocates and pads the tensors that kernels read and write."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from neuralkg_sf.ops.cpu.simd import LANES

CPU = torch.device("cpu")
_CACHE_LINE_ELEMENTS = 16
_MIN_HUGE_PAGE_ELEMENTS = 2**20


def allocate_output(*shape: int) -> Tensor:
    """Return an uninitialized float32 tensor that starts on a cache line.

    For a large array NumPy, unlike torch, requests huge pages. They make the first write and
    random reads several times cheaper.
    """
    size = math.prod(shape)
    if size < _MIN_HUGE_PAGE_ELEMENTS:
        return torch.empty(shape, dtype=torch.float32, device=CPU)
    memory = np.empty(size + _CACHE_LINE_ELEMENTS, np.float32)
    start = -(memory.ctypes.data // memory.itemsize) % _CACHE_LINE_ELEMENTS
    return torch.from_numpy(memory[start : start + size].reshape(shape))


def allocate_indices(*shape: int) -> Tensor:
    """Return an uninitialized uint32 tensor. Numba need not wrap an unsigned index around."""
    return torch.empty(shape, dtype=torch.uint32, device=CPU)


def pad_to_lanes(tensor: Tensor, *axes: int) -> Tensor:
    """Zero-pad the negative `axes`, by default the last, to a multiple of `LANES`."""
    axes, shape = axes or (-1,), tensor.shape
    if not any(shape[axis] % LANES for axis in axes):
        return tensor
    padding = [0] * (2 * -min(axes))
    for axis in axes:
        padding[-2 * axis - 1] = -shape[axis] % LANES
    return F.pad(tensor, padding)


def strip_padding(tensor: Tensor, width: int) -> Tensor:
    """Return the first `width` columns of `tensor` [n, padded width], contiguous."""
    return tensor if tensor.shape[1] == width else tensor[:, :width].contiguous()
