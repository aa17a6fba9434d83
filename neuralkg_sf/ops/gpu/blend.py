"""`ops.blend` with one gate for each row, in one pass over memory in each direction."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from neuralkg_sf.ops.gpu.launch import (
    ceil_div,
    define_gradient,
    define_operator,
    get_block_size,
    launch,
)
from neuralkg_sf.ops.gpu.tiles import get_rows, locate_tile

_TILE_ELEMENTS = 1024


@define_operator
def blend(closed: Tensor, opened: Tensor, gate: Tensor) -> Tensor:
    output = torch.empty_like(closed)
    _launch((closed, opened, gate), output, None, None, None)
    return output


@define_gradient(blend)
def blend_backward(grad_output: Tensor, *inputs: Tensor) -> list[Tensor]:
    grads = [torch.empty_like(tensor) for tensor in inputs]
    _launch(inputs, grad_output, *grads)
    return grads


def _launch(inputs: Any, *others: Tensor | None) -> None:
    closed, _, gate = inputs
    gate_count, width = gate.numel(), closed.shape[1] // gate.shape[1]
    block = get_block_size(width, maximum=128)
    rows = _TILE_ELEMENTS // block
    grid = (ceil_div(gate_count, rows),)
    launch(_blend, grid, *inputs, *others, gate_count, WIDTH=width, ROWS=rows, BLOCK=block)


@triton.jit(do_not_specialize=["row_count"])
def _blend(
    closed, opened, gate, output, grad_closed, grad_opened, grad_gate, row_count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write `output`; or, given the three gradients to write, read its gradient there."""
    rows, is_row = get_rows(tl.program_id(0), row_count, ROWS)
    weight = tl.load(gate + rows, is_row, 0.0)[:, None]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        offset, mask = locate_tile(rows, is_row, start, WIDTH, BLOCK)
        low, high = tl.load(closed + offset, mask, 0.0), tl.load(opened + offset, mask, 0.0)
        if grad_gate is None:
            tl.store(output + offset, weight * high + (1 - weight) * low, mask)
        else:
            grad = tl.load(output + offset, mask, 0.0)
            tl.store(grad_closed + offset, grad * (1 - weight), mask)
            tl.store(grad_opened + offset, grad * weight, mask)
            total += grad * (high - low)
    if grad_gate is not None:
        tl.store(grad_gate + rows, tl.sum(total, 1), is_row)
