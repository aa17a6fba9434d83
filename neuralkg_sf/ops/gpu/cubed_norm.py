"""`ops.cubed_norm`, without a copy of the selected rows."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from neuralkg_sf.ops.gpu.launch import ceil_div, define_gradient, define_operator, launch
from neuralkg_sf.ops.gpu.tiles import get_rows, locate_tile

_ROWS, _BLOCK = 16, 64


@define_operator
def cubed_norm(vectors: Tensor, rows: Tensor, is_complex: bool, coefficient: float) -> Tensor:
    output = vectors.new_zeros(())
    _launch(output, None, vectors, rows, is_complex, coefficient)
    return output


@define_gradient(cubed_norm)
def cubed_norm_backward(grad_output: Tensor, *inputs: Any) -> list[Tensor]:
    grad_vectors = torch.zeros_like(inputs[0])
    _launch(grad_output, grad_vectors, *inputs)
    return [grad_vectors]


def _launch(output: Tensor, grad_vectors: Tensor | None, *inputs: Any) -> None:
    vectors, rows, is_complex, coefficient = inputs
    row_count, parts = rows.shape[0], 1 + is_complex
    launch(
        _cubed_norm, (ceil_div(row_count, _ROWS),),
        vectors, rows, output, grad_vectors, coefficient / max(1, row_count), row_count,
        PARTS=parts, WIDTH=vectors.shape[1] // parts, ROWS=_ROWS, BLOCK=_BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["row_count"])
def _cubed_norm(
    vectors, rows, output, grad_vectors, scale, row_count,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Add to `output`; or, given `grad_vectors`, read its gradient there."""
    index, is_row = get_rows(tl.program_id(0), row_count, ROWS)
    real_row, total = tl.load(rows + index, is_row, 0) * PARTS, tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        offset, mask = locate_tile(real_row, is_row, start, WIDTH, BLOCK)
        real = tl.load(vectors + offset, mask, 0.0)
        modulus = tl.abs(real)
        if PARTS == 2:
            imaginary = tl.load(vectors + offset + WIDTH, mask, 0.0)
            modulus = tl.sqrt(real * real + imaginary * imaginary)
        if grad_vectors is None:
            total += modulus * modulus * modulus
        else:
            slope = 3 * scale * tl.load(output) * modulus
            tl.atomic_add(grad_vectors + offset, slope * real, mask, sem="relaxed")
            if PARTS == 2:
                tl.atomic_add(grad_vectors + offset + WIDTH, slope * imaginary, mask, sem="relaxed")
    if grad_vectors is None:
        tl.atomic_add(output, scale * tl.sum(total), sem="relaxed")
