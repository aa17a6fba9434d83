"""`ops.linear` for very many output columns, where MKL on AMD processors runs at half speed."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuralkg_sf.ops.cpu.buffers import allocate_output
from neuralkg_sf.ops.cpu.launch import Kernel, Pointer, get_thread_count, get_thread_range
from neuralkg_sf.ops.cpu.simd import LANES, load, load_masked, prefetch, store_masked
from neuralkg_sf.ops.cpu.tiles import REGISTER_ROWS, TILE_ROWS, allocate_tiles, multiply

# A block of the matrix stays in the L2 cache while all rows are multiplied by it.
_BLOCK_ELEMENTS, _MAX_BLOCK_COLUMNS = 48_000, 256


class WideLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, matrix)
        return multiply_wide(rows, matrix, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (rows, matrix), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        return (
            grad_output @ matrix.T if needs_grad[0] else None,
            (grad_output.T @ rows).T if needs_grad[1] else None,
            grad_output.sum(0) if needs_grad[2] else None,
        )


def multiply_wide(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Return rows [n, a] @ matrix [a, b] + bias [b]. `matrix.T` should be contiguous."""
    (depth, column_count), thread_count = matrix.shape, get_thread_count()
    width = max(1, min(_MAX_BLOCK_COLUMNS, _BLOCK_ELEMENTS // depth) // LANES) * LANES
    padded_rows = torch.cat([rows, rows.new_zeros(REGISTER_ROWS, depth)])
    bias = rows.new_zeros(column_count) if bias is None else bias
    buffers = tuple(allocate_tiles(thread_count, count, width) for count in (depth, TILE_ROWS))
    out = allocate_output(len(rows), column_count)
    _multiply.launch(thread_count, padded_rows, matrix.T, bias, buffers, out)
    return out


@Kernel
def _multiply(thread: int, thread_count: int, pointer: Pointer) -> None:
    rows, transposed, bias, buffers, out = pointer[0]
    block, product = buffers[0][thread], buffers[1][thread]
    (out_width, depth), width = transposed.shape, block.shape[1]
    start, stop = get_thread_range(out_width, thread, thread_count)
    for column in range(start, stop, width):
        column_count = min(width, stop - column)
        for j in range(column_count):
            for k in range(depth):
                block[k, j] = transposed[np.uint64(column + j), k]
        for row in range(0, len(out), TILE_ROWS):
            row_count = min(TILE_ROWS, len(out) - row)
            multiply(product, rows[row:], block, row_count, False)
            for i in range(row_count):
                offset = (row + i) * out_width + column
                for j in range(0, column_count, LANES):
                    count = column_count - j
                    prefetch(out, offset + 4 * out_width + j)
                    value = load(product, i * width + j) + load_masked(bias, column + j, count)
                    store_masked(out, offset + j, count, value)
