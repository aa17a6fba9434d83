"""Subroutines for act(x) = relu(LayerNorm(x + bias)) and its gradient on a tile of rows."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from neuralkg_sf.ops.constants import LAYER_NORM_EPSILON
from neuralkg_sf.ops.cpu.buffers import pad_to_lanes
from neuralkg_sf.ops.cpu.jit import Array, subroutine
from neuralkg_sf.ops.cpu.simd import LANES, fma, load, select_greater, splat, store, sum_lanes
from neuralkg_sf.ops.cpu.tiles import TILE_ROWS, allocate_tiles


class NormArgs(NamedTuple):
    """The parameters of act, and every thread's buffers.

    Attributes:
        channel_count: The width without padding.
        affine: The bias, the scale, the shift, and a mask that is 0 in the padding: [4, width].
        values: Tiles that hold x, then act(x), then the gradient of x.
        normalized: Tiles of x + bias at mean 0 and variance 1.
        inverse_std: The reciprocal of each row's standard deviation, [threads, TILE_ROWS].
    """

    channel_count: int
    affine: Array
    values: Array
    normalized: Array
    inverse_std: Array


def build_norm_args(affine: Tensor, thread_count: int) -> NormArgs:
    """Allocate the buffers for `affine` = [bias, scale, shift], [3, d]."""
    padded = pad_to_lanes(F.pad(affine, (0, 0, 0, 1), value=1))
    values = allocate_tiles(thread_count, TILE_ROWS, padded.shape[1])
    inverse_std = affine.new_empty(thread_count, TILE_ROWS)
    return NormArgs(affine.shape[1], padded, values, torch.empty_like(values), inverse_std)


@subroutine
def activate(norm: NormArgs, thread: int, row_count: int) -> None:
    """Replace the first `row_count` rows of `norm.values[thread]` by their activations."""
    affine, values, normalized = norm.affine, norm.values[thread], norm.normalized[thread]
    width, zero, row_scalar = affine.shape[1], splat(0.0), norm.inverse_std[thread]
    mean_factor = np.float32(1 / norm.channel_count)
    # Short loops, each over all rows, let the processor overlap the rows' reductions.
    for row in range(row_count):
        total = zero
        for k in range(0, width, LANES):
            total = total + load(values, row * width + k) + load(affine, k)
        row_scalar[row] = sum_lanes(total) * mean_factor
    for row in range(row_count):
        squares, mean = zero, splat(row_scalar[row])
        for k in range(0, width, LANES):
            centered = load(values, row * width + k) + load(affine, k) - mean
            centered = centered * load(affine, 3 * width + k)
            store(normalized, row * width + k, centered)
            squares = fma(centered, centered, squares)
        row_scalar[row] = sum_lanes(squares) * mean_factor
    for row in range(row_count):
        row_scalar[row] = np.float32(1) / np.sqrt(row_scalar[row] + np.float32(LAYER_NORM_EPSILON))
    for k in range(0, width, LANES):
        scale, shift = load(affine, width + k), load(affine, 2 * width + k)
        for row in range(row_count):
            value = load(normalized, row * width + k) * splat(row_scalar[row])
            store(normalized, row * width + k, value)
            value = fma(value, scale, shift)
            store(values, row * width + k, select_greater(zero, value, zero, value))


@subroutine
def activate_backward(
    norm: NormArgs, thread: int, row_count: int, grad_activated: Array, grad_affine: Array
) -> None:
    """After `activate`, store the gradient of x in `norm.values`, and add to `grad_affine`."""
    affine, values, normalized = norm.affine, norm.values[thread], norm.normalized[thread]
    width, zero, inverse_std = affine.shape[1], splat(0.0), norm.inverse_std[thread]
    mean_factor = np.float32(1 / norm.channel_count)
    for k in range(0, width, LANES):
        grad_scale = grad_shift = zero
        scale = load(affine, width + k)
        for row in range(row_count):
            offset = row * width + k
            grad = select_greater(load(values, offset), zero, load(grad_activated, offset), zero)
            grad_scale = fma(grad, load(normalized, offset), grad_scale)
            grad_shift = grad_shift + grad
            store(values, offset, grad * scale)
        store(grad_affine, width + k, load(grad_affine, width + k) + grad_scale)
        store(grad_affine, 2 * width + k, load(grad_affine, 2 * width + k) + grad_shift)
    for row in range(row_count):
        total = dot = zero
        for k in range(0, width, LANES):
            total = total + load(values, row * width + k)
            dot = fma(load(values, row * width + k), load(normalized, row * width + k), dot)
        mean, slope = splat(sum_lanes(total) * mean_factor), splat(sum_lanes(dot) * mean_factor)
        for k in range(0, width, LANES):
            offset = row * width + k
            grad = load(values, offset) - fma(slope, load(normalized, offset), mean)
            store(values, offset, grad * splat(inverse_std[row]))
    for k in range(0, width, LANES):
        grad_bias = zero
        for row in range(row_count):
            grad_bias = grad_bias + load(values, row * width + k)
        store(grad_affine, k, load(grad_affine, k) + grad_bias)
