"""`ops.normalize_tanh` in one pass over memory in each direction."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from neuralkg_sf.ops.gpu.launch import ceil_div, define_gradient, define_operator, launch
from neuralkg_sf.ops.gpu.tiles import add_vector, get_rows, load_vector, locate_tile

_ROWS, _BLOCK = 64, 32


@define_operator
def normalize_tanh(
    values: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, epsilon: float
) -> Tensor:
    output = torch.empty_like(values)
    _launch(_forward, values, mean, variance, weight, bias, epsilon, output)
    return output


@define_gradient(normalize_tanh)
def normalize_tanh_backward(grad_output: Tensor, values: Tensor, *inputs: Any) -> list[Tensor]:
    grads = [torch.empty_like(values), *(torch.zeros_like(tensor) for tensor in inputs[:4])]
    _launch(_backward, values, *inputs, grad_output, *grads)
    return grads


def _launch(kernel: Any, values: Tensor, *others: Any) -> None:
    row_count, width = values.shape
    grid = (ceil_div(row_count, _ROWS), ceil_div(width, _BLOCK))
    launch(kernel, grid, values, *others, row_count, WIDTH=width, ROWS=_ROWS, BLOCK=_BLOCK)


@triton.jit
def _activate(values, mean, variance, weight, bias, epsilon, row_count, WIDTH, ROWS, BLOCK):
    """This program's offsets and mask, its output, and the terms that the gradients need."""
    rows, is_row = get_rows(tl.program_id(0), row_count, ROWS)
    start = tl.program_id(1) * BLOCK
    offset, mask = locate_tile(rows, is_row, start, WIDTH, BLOCK)
    inverse_std = tl.rsqrt(load_vector(variance, start, WIDTH, BLOCK) + epsilon)
    centered = tl.load(values + offset, mask, 0.0) - load_vector(mean, start, WIDTH, BLOCK)
    scale = load_vector(weight, start, WIDTH, BLOCK) * inverse_std
    output = 2 * tl.sigmoid(2 * (centered * scale + load_vector(bias, start, WIDTH, BLOCK))) - 1
    return offset, mask, output, centered * inverse_std, scale, inverse_std


@triton.jit(do_not_specialize=["row_count"])
def _forward(
    values, mean, variance, weight, bias, epsilon, output, row_count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    offset, mask, activated, _normalized, _scale, _inverse_std = _activate(
        values, mean, variance, weight, bias, epsilon, row_count, WIDTH, ROWS, BLOCK
    )
    tl.store(output + offset, activated, mask)


@triton.jit(do_not_specialize=["row_count"])
def _backward(
    values, mean, variance, weight, bias, epsilon, grad_output,
    grad_values, grad_mean, grad_variance, grad_weight, grad_bias, row_count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    offset, mask, activated, normalized, scale, inverse_std = _activate(
        values, mean, variance, weight, bias, epsilon, row_count, WIDTH, ROWS, BLOCK
    )
    grad = tl.load(grad_output + offset, mask, 0.0) * (1 - activated * activated)
    tl.store(grad_values + offset, grad * scale, mask)
    bias_sum, weight_sum = tl.sum(grad, 0), tl.sum(grad * normalized, 0)
    scale, inverse_std = tl.reshape(scale, (BLOCK,)), tl.reshape(inverse_std, (BLOCK,))
    start = tl.program_id(1) * BLOCK
    add_vector(grad_bias, bias_sum, start, WIDTH, BLOCK)
    add_vector(grad_weight, weight_sum, start, WIDTH, BLOCK)
    add_vector(grad_mean, -bias_sum * scale, start, WIDTH, BLOCK)
    add_vector(grad_variance, -0.5 * weight_sum * scale * inverse_std, start, WIDTH, BLOCK)
