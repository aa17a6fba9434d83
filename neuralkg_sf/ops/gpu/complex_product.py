"""`ops.complex_product`, in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from neuralkg_sf.ops.gpu.launch import ceil_div, define_gradient, define_operator, launch
from neuralkg_sf.ops.gpu.tiles import get_rows, locate_tile

_ROWS, _BLOCK = 8, 64


@define_operator
def complex_product(left: Tensor, right: Tensor) -> Tensor:
    return _multiply(left, right, conjugate=False)


@define_gradient(complex_product)
def complex_product_backward(grad_output: Tensor, left: Tensor, right: Tensor) -> list[Tensor]:
    return [_multiply(grad_output, factor, conjugate=True) for factor in (right, left)]


def _multiply(left: Tensor, right: Tensor, conjugate: bool) -> Tensor:
    """Return left · right, or left · conj(right)."""
    output, row_count, width = torch.empty_like(left), left.shape[0], left.shape[1] // 2
    launch(
        _multiply_tile, (ceil_div(row_count, _ROWS), ceil_div(width, _BLOCK)),
        left, right, output, row_count,
        SIGN=-1 if conjugate else 1, WIDTH=width, ROWS=_ROWS, BLOCK=_BLOCK,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["row_count"])
def _multiply_tile(
    left, right, output, row_count,
    SIGN: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, is_row = get_rows(tl.program_id(0), row_count, ROWS)
    real, mask = locate_tile(2 * rows, is_row, tl.program_id(1) * BLOCK, WIDTH, BLOCK)
    a, b = tl.load(left + real, mask), tl.load(left + real + WIDTH, mask)
    c, d = tl.load(right + real, mask), SIGN * tl.load(right + real + WIDTH, mask)
    tl.store(output + real, a * c - b * d, mask)
    tl.store(output + real + WIDTH, a * d + b * c, mask)
