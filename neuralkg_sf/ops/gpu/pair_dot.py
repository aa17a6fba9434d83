"""`ops.pair_dot`. A program takes a tile of pairs."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from neuralkg_sf.ops.gpu.launch import ceil_div, define_gradient, define_operator, launch
from neuralkg_sf.ops.gpu.tiles import get_rows, locate_tile

_PAIRS, _BLOCK = 16, 64


@define_operator
def pair_dot(left: Tensor, right: Tensor, left_rows: Tensor, right_rows: Tensor) -> Tensor:
    output = left.new_empty(left_rows.shape)
    _launch((left, right, left_rows, right_rows), output, None, None)
    return output


@define_gradient(pair_dot)
def pair_dot_backward(grad_output: Tensor, *inputs: Tensor) -> list[Tensor]:
    grads = [torch.zeros_like(tensor) for tensor in inputs[:2]]
    _launch(inputs, grad_output, *grads)
    return grads


def _launch(inputs: Any, *others: Tensor | None) -> None:
    pair_count, width = inputs[2].shape[0], inputs[0].shape[1]
    grid = (ceil_div(pair_count, _PAIRS),)
    launch(_pair_dot, grid, *inputs, *others, pair_count, WIDTH=width, PAIRS=_PAIRS, BLOCK=_BLOCK)


@triton.jit(do_not_specialize=["pair_count"])
def _pair_dot(
    left, right, left_rows, right_rows, products, grad_left, grad_right, pair_count,
    WIDTH: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write `products`; or, given `grad_left` and `grad_right`, read their gradient there."""
    pair, is_pair = get_rows(tl.program_id(0), pair_count, PAIRS)
    left_row = tl.load(left_rows + pair, is_pair, 0)
    right_row = tl.load(right_rows + pair, is_pair, 0)
    total = tl.zeros((PAIRS, BLOCK), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        left_offset, mask = locate_tile(left_row, is_pair, start, WIDTH, BLOCK)
        right_offset, mask = locate_tile(right_row, is_pair, start, WIDTH, BLOCK)
        a, b = tl.load(left + left_offset, mask, 0.0), tl.load(right + right_offset, mask, 0.0)
        if grad_left is None:
            total += a * b
        else:
            grad = tl.load(products + pair, is_pair, 0.0)[:, None]
            tl.atomic_add(grad_left + left_offset, grad * b, mask, sem="relaxed")
            tl.atomic_add(grad_right + right_offset, grad * a, mask, sem="relaxed")
    if grad_left is None:
        tl.store(products + pair, tl.sum(total, 1), is_pair)
