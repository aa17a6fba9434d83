"""`ops.norm_update`, each in one pass over memory. The backward pass normalizes again."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from neuralkg_sf.ops import constants
from neuralkg_sf.ops.gpu.launch import (
    MAX_REGISTERS,
    ceil_div,
    define_gradient,
    define_operator,
    get_block_size,
    launch,
)
from neuralkg_sf.ops.gpu.tiles import add_vector, get_rows, load_vector, locate_tile, multiply

_EPSILON = tl.constexpr(constants.LAYER_NORM_EPSILON)
_AFFINE_SHARDS = tl.constexpr(64)
_ROWS = 64
_MAX_REDUCTION_PROGRAMS = 1056


@define_operator
def update_state(
    aggregated: Tensor, state: Tensor, self_loop: Tensor, affine: Tensor, input_row: Tensor
) -> Tensor:
    output = torch.empty_like(aggregated)
    _launch(_update_forward, aggregated, state, self_loop, affine, input_row, output)
    return output


@define_gradient(update_state)
def update_state_backward(grad_output: Tensor, *inputs: Tensor) -> list[Tensor]:
    aggregated, state, self_loop, affine, input_row = inputs
    grad_aggregated, grad_state = torch.empty_like(aggregated), torch.zeros_like(state)
    grad_self_loop, shards = torch.zeros_like(self_loop), _make_affine_shards(affine)
    _launch(_update_backward, *inputs, grad_output, grad_aggregated, grad_state, shards)
    reduced = (grad_aggregated, state, input_row, grad_self_loop)
    _launch(_add_self_loop_gradient, *reduced, max_programs=_MAX_REDUCTION_PROGRAMS)
    return [grad_aggregated, grad_state, grad_self_loop, shards.sum(0)]


@define_operator
def gated_message(aggregated: Tensor, updated: Tensor, gate: Tensor, affine: Tensor) -> Tensor:
    output = torch.empty_like(aggregated)
    _launch(_message_forward, aggregated, updated, gate, affine, output)
    return output


@define_gradient(gated_message)
def gated_message_backward(grad_output: Tensor, *inputs: Tensor) -> list[Tensor]:
    grads, shards = [*map(torch.empty_like, inputs[:3])], _make_affine_shards(inputs[3])
    _launch(_message_backward, *inputs, grad_output, *grads, shards)
    return [*grads, shards.sum(0)]


def _make_affine_shards(affine: Tensor) -> Tensor:
    return affine.new_zeros(_AFFINE_SHARDS.value, *affine.shape)


def _launch(kernel: Any, *tensors: Tensor, max_programs: int = 2**31) -> None:
    row_count, width = tensors[0].shape
    grid, block = (min(max_programs, ceil_div(row_count, _ROWS)),), get_block_size(width, 16)
    sizes = {"WIDTH": width, "ROWS": _ROWS, "BLOCK": block, "num_warps": max(4, block // 8)}
    launch(kernel, grid, *tensors, row_count, **sizes, maxnreg=MAX_REGISTERS)


@triton.jit
def _activate(values, affine, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """relu(LayerNorm(values + bias)), the normalized values, and 1 / their standard deviation."""
    values += load_vector(affine, 0, WIDTH, BLOCK)
    is_column = (tl.arange(0, BLOCK) < WIDTH)[None, :]
    centered = tl.where(is_column, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1) / WIDTH + _EPSILON)[:, None]
    normalized = centered * inverse_std
    scaled = normalized * load_vector(affine + WIDTH, 0, WIDTH, BLOCK)
    scaled += load_vector(affine + 2 * WIDTH, 0, WIDTH, BLOCK)
    return tl.where(scaled < 0, 0.0, scaled), normalized, inverse_std


@triton.jit
def _activate_backward(values, grad, affine, grad_affine, WIDTH, BLOCK):
    """Return `_activate`'s output and its input's gradient, and add to a shard of `grad_affine`."""
    activated, normalized, inverse_std = _activate(values, affine, WIDTH, BLOCK)
    shard = grad_affine + tl.program_id(0) % _AFFINE_SHARDS * 3 * WIDTH
    grad = tl.where(activated > 0, grad, 0.0)
    add_vector(shard + WIDTH, tl.sum(grad * normalized, 0), 0, WIDTH, BLOCK)
    add_vector(shard + 2 * WIDTH, tl.sum(grad, 0), 0, WIDTH, BLOCK)
    grad *= load_vector(affine + WIDTH, 0, WIDTH, BLOCK)
    mean, slope = tl.sum(grad, 1)[:, None] / WIDTH, tl.sum(grad * normalized, 1)[:, None] / WIDTH
    is_column = (tl.arange(0, BLOCK) < WIDTH)[None, :]
    grad = tl.where(is_column, (grad - mean - normalized * slope) * inverse_std, 0.0)
    add_vector(shard, tl.sum(grad, 0), 0, WIDTH, BLOCK)
    return activated, grad


@triton.jit
def _locate_matrix(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    channel = tl.arange(0, BLOCK)
    return locate_tile(channel, channel < WIDTH, 0, WIDTH, BLOCK)


@triton.jit
def _load_states(state, input_row, tile, row_count, WIDTH, ROWS, BLOCK):
    """A tile's output and state offsets, its mask, and its states h."""
    rows, is_row = get_rows(tile, row_count, ROWS)
    offset, mask = locate_tile(rows, is_row, 0, WIDTH, BLOCK)
    state_offset, mask = locate_tile(tl.load(input_row + rows, is_row, 0), is_row, 0, WIDTH, BLOCK)
    return offset, state_offset, mask, tl.load(state + state_offset, mask, 0.0)


@triton.jit(do_not_specialize=["input_row", "row_count"])
def _update_forward(
    aggregated, state, self_loop, affine, input_row, output, row_count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    matrix_offset, matrix_mask = _locate_matrix(WIDTH, BLOCK)
    matrix = tl.load(self_loop + matrix_offset, matrix_mask, 0.0)
    offset, _state_offset, mask, own = _load_states(
        state, input_row, tl.program_id(0), row_count, WIDTH, ROWS, BLOCK
    )
    summed = tl.load(aggregated + offset, mask, 0.0) + multiply(own, matrix, False)
    activated, _normalized, _inverse_std = _activate(summed, affine, WIDTH, BLOCK)
    tl.store(output + offset, activated + own, mask)


@triton.jit(do_not_specialize=["input_row", "row_count"])
def _update_backward(
    aggregated, state, self_loop, affine, input_row, grad_output,
    grad_aggregated, grad_state, grad_affine, row_count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    matrix_offset, matrix_mask = _locate_matrix(WIDTH, BLOCK)
    matrix = tl.load(self_loop + matrix_offset, matrix_mask, 0.0)
    offset, state_offset, mask, own = _load_states(
        state, input_row, tl.program_id(0), row_count, WIDTH, ROWS, BLOCK
    )
    summed = tl.load(aggregated + offset, mask, 0.0) + multiply(own, matrix, False)
    grad = tl.load(grad_output + offset, mask, 0.0)
    _activated, grad_summed = _activate_backward(summed, grad, affine, grad_affine, WIDTH, BLOCK)
    tl.store(grad_aggregated + offset, grad_summed, mask)
    grad += multiply(grad_summed, tl.trans(matrix), False)
    tl.atomic_add(grad_state + state_offset, grad, mask, sem="relaxed")


@triton.jit(do_not_specialize=["input_row", "row_count"])
def _add_self_loop_gradient(
    grad_aggregated, state, input_row, grad_self_loop, row_count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program sums over every `num_programs(0)`-th tile, and adds to the gradient once."""
    total, tile = tl.zeros((BLOCK, BLOCK), tl.float32), tl.program_id(0)
    while tile * ROWS < row_count:
        offset, _state_offset, mask, own = _load_states(
            state, input_row, tile, row_count, WIDTH, ROWS, BLOCK
        )
        total += multiply(tl.trans(own), tl.load(grad_aggregated + offset, mask, 0.0), False)
        tile += tl.num_programs(0)
    matrix_offset, matrix_mask = _locate_matrix(WIDTH, BLOCK)
    tl.atomic_add(grad_self_loop + matrix_offset, total, matrix_mask, sem="relaxed")


@triton.jit(do_not_specialize=["gate", "row_count"])
def _message_forward(
    aggregated, updated, gate, affine, output, row_count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, is_row = get_rows(tl.program_id(0), row_count, ROWS)
    offset, mask = locate_tile(rows, is_row, 0, WIDTH, BLOCK)
    values = tl.load(aggregated + offset, mask, 0.0)
    activated, _normalized, _inverse_std = _activate(values, affine, WIDTH, BLOCK)
    weight = tl.load(gate + rows, is_row, 0.0)[:, None]
    message = weight * tl.load(updated + offset, mask, 0.0) + (1 - weight) * activated
    tl.store(output + offset, message, mask)


@triton.jit(do_not_specialize=["gate", "row_count"])
def _message_backward(
    aggregated, updated, gate, affine, grad_output,
    grad_aggregated, grad_updated, grad_gate, grad_affine, row_count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, is_row = get_rows(tl.program_id(0), row_count, ROWS)
    offset, mask = locate_tile(rows, is_row, 0, WIDTH, BLOCK)
    values, grad = tl.load(aggregated + offset, mask, 0.0), tl.load(grad_output + offset, mask, 0.0)
    weight = tl.load(gate + rows, is_row, 0.0)[:, None]
    activated, grad_values = _activate_backward(
        values, grad * (1 - weight), affine, grad_affine, WIDTH, BLOCK
    )
    difference = tl.load(updated + offset, mask, 0.0) - activated
    tl.store(grad_gate + rows, tl.sum(grad * difference, 1), is_row)
    tl.store(grad_updated + offset, grad * weight, mask)
    tl.store(grad_aggregated + offset, grad_values, mask)
