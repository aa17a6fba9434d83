"""Subroutines for tiles: blocks of rows that stay in the cache between the stages of a kernel."""

import numpy as np
import torch
from torch import Tensor

from neuralkg_sf.ops.cpu.buffers import CPU
from neuralkg_sf.ops.cpu.jit import Array, inlined, subroutine
from neuralkg_sf.ops.cpu.simd import LANES, fma, load, load_splat, prefetch, splat, store

REGISTER_ROWS = 6  # The rows of a product that accumulate in registers at once.
TILE_ROWS = 8 * REGISTER_ROWS


def allocate_tiles(thread_count: int, row_count: int, width: int) -> Tensor:
    """Return zeros for each thread, with `REGISTER_ROWS` more rows that a product may overrun."""
    shape = (thread_count, row_count + REGISTER_ROWS, width)
    return torch.zeros(shape, dtype=torch.float32, device=CPU)


@subroutine
def multiply_strided(
    out: Array,
    left: Array,
    right: Array,
    shape: tuple[int, int],
    strides: tuple[int, int],
    add: int,
) -> None:
    """Store A @ right in `out`, or add it if `add`. A has `shape` and `strides` within `left`."""
    (row_count, depth), (row_stride, depth_stride), width = shape, strides, right.shape[1]
    for row in range(0, row_count, REGISTER_ROWS):
        for column in range(0, width, LANES):
            offset = row * width + column
            a = b = c = d = e = f = splat(0.0)
            if add:
                a, b = load(out, offset), load(out, offset + width)
                c, d = load(out, offset + 2 * width), load(out, offset + 3 * width)
                e, f = load(out, offset + 4 * width), load(out, offset + 5 * width)
            for k in range(depth):
                value, first = load(right, k * width + column), row * row_stride + k * depth_stride
                a = fma(load_splat(left, first), value, a)
                b = fma(load_splat(left, first + row_stride), value, b)
                c = fma(load_splat(left, first + 2 * row_stride), value, c)
                d = fma(load_splat(left, first + 3 * row_stride), value, d)
                e = fma(load_splat(left, first + 4 * row_stride), value, e)
                f = fma(load_splat(left, first + 5 * row_stride), value, f)
            store(out, offset, a)
            store(out, offset + width, b)
            store(out, offset + 2 * width, c)
            store(out, offset + 3 * width, d)
            store(out, offset + 4 * width, e)
            store(out, offset + 5 * width, f)


@inlined
def multiply(out: Array, left: Array, right: Array, row_count: int, add: int) -> None:
    """Store left[:row_count] @ right in `out`, or add it. `out` and `left` are tiles."""
    depth = left.shape[1]
    multiply_strided(out, left, right, (row_count, depth), (depth, np.int64(1)), np.int64(add))


@inlined
def add_outer(out: Array, left: Array, right: Array, row_count: int) -> None:
    """Add left[:row_count].T @ right[:row_count] to `out`. `out` and `left` are tiles."""
    width, one = left.shape[1], np.int64(1)
    multiply_strided(out, left, right, (width, row_count), (one, width), one)


@subroutine
def gather_rows(out: Array, values: Array, rows: Array, row_count: int) -> None:
    """Copy values[rows[:row_count]] to `out`. The prefetching assumes consecutive rows."""
    width = values.shape[1]
    for i in range(row_count):
        for k in range(0, width, LANES):
            prefetch(values, (rows[i] + TILE_ROWS) * width + k)
            store(out, i * width + k, load(values, rows[i] * width + k))
