"""`ops.norm_update`, each in one pass over memory. The backward passes recompute the activation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from neuralkg_sf.ops.cpu.buffers import (
    allocate_indices,
    allocate_output,
    pad_to_lanes,
    strip_padding,
)
from neuralkg_sf.ops.cpu.jit import Array, subroutine
from neuralkg_sf.ops.cpu.launch import (
    Kernel,
    Pointer,
    get_owner_thread,
    get_thread_count,
    get_thread_range,
)
from neuralkg_sf.ops.cpu.norm_tiles import NormArgs, activate, activate_backward, build_norm_args
from neuralkg_sf.ops.cpu.simd import LANES, fma, load, prefetch, splat, store, sum_lanes
from neuralkg_sf.ops.cpu.tiles import TILE_ROWS, add_outer, allocate_tiles, gather_rows, multiply

_OWNED_ROWS_LOG2 = 9  # A thread owns the gradients of 2⁹ consecutive input rows at a time.


class _UpdateArgs(NamedTuple):
    aggregated: Array
    state: Array
    input_row: Array
    self_loop: Array
    state_tiles: Array
    tile_rows: Array  # [threads, 2, TILE_ROWS]: the output rows, and their input rows


def _build_update_args(thread_count: int, *inputs: Tensor) -> tuple[_UpdateArgs, NormArgs]:
    aggregated, state, input_row, self_loop, affine = inputs
    self_loop = pad_to_lanes(self_loop, -1, -2)
    operands = pad_to_lanes(aggregated), pad_to_lanes(state), input_row, self_loop
    tiles = allocate_tiles(thread_count, TILE_ROWS, len(self_loop))
    args = _UpdateArgs(*operands, tiles, allocate_indices(thread_count, 2, TILE_ROWS))
    return args, build_norm_args(affine, thread_count)


class UpdateState(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        args, norm = _build_update_args(thread_count := get_thread_count(), *inputs)
        out = allocate_output(*args.aggregated.shape)
        _update_forward.launch(thread_count, args, norm, out)
        return strip_padding(out, norm.channel_count)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        args, norm = _build_update_args(thread_count := get_thread_count(), *ctx.saved_tensors)
        width, padded_width = norm.channel_count, len(args.self_loop)
        grad_aggregated = allocate_output(*args.aggregated.shape)
        grad_state = allocate_output(*args.state.shape).zero_()
        grad_loop = allocate_tiles(thread_count, padded_width, padded_width)
        grad_affine = grad_output.new_zeros(thread_count, 3, padded_width)
        grads = grad_aggregated, grad_state, grad_loop, grad_affine
        operands = args.self_loop.T, pad_to_lanes(grad_output), torch.zeros_like(args.state_tiles)
        _update_backward.launch(thread_count, args, norm, *operands, grads)
        return (
            strip_padding(grad_aggregated, width),
            strip_padding(grad_state, width),
            None,
            grad_loop.sum(0)[:width, :width],
            grad_affine.sum(0)[:, :width],
        )


class GatedMessage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, aggregated: Tensor, updated: Tensor, gate: Tensor, affine: Tensor
    ) -> Tensor:
        ctx.save_for_backward(aggregated, updated, gate, affine)
        inputs = pad_to_lanes(aggregated), pad_to_lanes(updated), gate
        thread_count, out = get_thread_count(), allocate_output(*inputs[0].shape)
        _message_forward.launch(thread_count, inputs, build_norm_args(affine, thread_count), out)
        return strip_padding(out, affine.shape[1])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:
        aggregated, updated, gate, affine = ctx.saved_tensors
        inputs, width = (pad_to_lanes(aggregated), pad_to_lanes(updated), gate), affine.shape[1]
        norm = build_norm_args(affine, thread_count := get_thread_count())
        grad_aggregated, grad_updated, grad_gate = (allocate_output(*x.shape) for x in inputs)
        grad_affine = gate.new_zeros(thread_count, 3, norm.affine.shape[1])
        grads = grad_aggregated, grad_updated, grad_gate, grad_affine
        operands = pad_to_lanes(grad_output), torch.zeros_like(norm.values)
        _message_backward.launch(thread_count, inputs, norm, *operands, grads)
        return (
            strip_padding(grad_aggregated, width),
            strip_padding(grad_updated, width),
            grad_gate,
            grad_affine.sum(0)[:, :width],
        )


@subroutine
def _load_preactivation(args: _UpdateArgs, values: Array, thread: int, row_count: int) -> None:
    """Store aggregated + h @ self_loop in `values`, and h in the state tile."""
    state_tile = args.state_tiles[thread]
    gather_rows(values, args.aggregated, args.tile_rows[thread, 0], row_count)
    gather_rows(state_tile, args.state, args.tile_rows[thread, 1], row_count)
    multiply(values, state_tile, args.self_loop, row_count, True)


@Kernel
def _update_forward(thread: int, thread_count: int, pointer: Pointer) -> None:
    args, norm, out = pointer[0]
    values, state_tile, width = norm.values[thread], args.state_tiles[thread], out.shape[1]
    rows, input_rows = args.tile_rows[thread, 0], args.tile_rows[thread, 1]
    start, stop = get_thread_range(len(out), thread, thread_count)
    for first in range(start, stop, TILE_ROWS):
        count = min(TILE_ROWS, stop - first)
        for i in range(count):
            rows[i], input_rows[i] = first + i, args.input_row[first + i]
        _load_preactivation(args, values, thread, count)
        activate(norm, thread, count)
        for offset in range(0, count * width, LANES):
            store(out, first * width + offset, load(values, offset) + load(state_tile, offset))


@Kernel
def _update_backward(thread: int, thread_count: int, pointer: Pointer) -> None:
    args, norm, transposed_loop, grad_output, grad_tiles, grads = pointer[0]
    grad_aggregated, grad_state, grad_loop, grad_affine = grads
    values, grad_tile, width = norm.values[thread], grad_tiles[thread], grad_output.shape[1]
    rows, input_rows = args.tile_rows[thread, 0], args.tile_rows[thread, 1]
    row, input_row = 0, args.input_row
    while row < len(input_row):
        count = 0
        # Several rows may have one input row, so threads partition the input rows.
        while row < len(input_row) and count < TILE_ROWS:
            rows[count], input_rows[count] = row, input_row[row]
            count += get_owner_thread(input_row[row] >> _OWNED_ROWS_LOG2, thread_count) == thread
            row += 1
        _load_preactivation(args, values, thread, count)
        activate(norm, thread, count)
        gather_rows(grad_tile, grad_output, rows, count)
        activate_backward(norm, thread, count, grad_tile, grad_affine[thread])
        add_outer(grad_loop[thread], args.state_tiles[thread], values, count)
        multiply(grad_tile, values, transposed_loop, count, True)
        for i in range(count):
            for k in range(0, width, LANES):
                store(grad_aggregated, rows[i] * width + k, load(values, i * width + k))
                offset = input_rows[i] * width + k
                store(grad_state, offset, load(grad_state, offset) + load(grad_tile, i * width + k))


@subroutine
def _load_tile(values: Array, aggregated: Array, first: int, row_count: int) -> None:
    """Copy `row_count` rows of `aggregated`, from row `first`, to `values`."""
    width = aggregated.shape[1]
    for offset in range(0, row_count * width, LANES):
        prefetch(aggregated, (first + TILE_ROWS) * width + offset)
        store(values, offset, load(aggregated, first * width + offset))


@Kernel
def _message_forward(thread: int, thread_count: int, pointer: Pointer) -> None:
    (aggregated, updated, gate), norm, out = pointer[0]
    values, width = norm.values[thread], out.shape[1]
    start, stop = get_thread_range(len(out), thread, thread_count)
    for first in range(start, stop, TILE_ROWS):
        count = min(TILE_ROWS, stop - first)
        _load_tile(values, aggregated, first, count)
        activate(norm, thread, count)
        for i in range(count):
            row = first + i
            closed_weight = splat(1 - gate[row])
            for k in range(0, width, LANES):
                state = load(updated, row * width + k)
                difference = load(values, i * width + k) - state
                store(out, row * width + k, fma(closed_weight, difference, state))


@Kernel
def _message_backward(thread: int, thread_count: int, pointer: Pointer) -> None:
    (aggregated, updated, gate), norm, grad_output, grad_tiles, grads = pointer[0]
    grad_aggregated, grad_updated, grad_gate, grad_affine = grads
    values, grad_tile, width = norm.values[thread], grad_tiles[thread], grad_output.shape[1]
    start, stop = get_thread_range(len(gate), thread, thread_count)
    for first in range(start, stop, TILE_ROWS):
        count = min(TILE_ROWS, stop - first)
        _load_tile(values, aggregated, first, count)
        activate(norm, thread, count)
        for i in range(count):
            row, dot = first + i, splat(0.0)
            opened_weight, closed_weight = splat(gate[row]), splat(1 - gate[row])
            for k in range(0, width, LANES):
                offset, tile_offset = row * width + k, i * width + k
                grad = load(grad_output, offset)
                dot = fma(grad, load(updated, offset) - load(values, tile_offset), dot)
                store(grad_updated, offset, grad * opened_weight)
                store(grad_tile, tile_offset, grad * closed_weight)
            grad_gate[row] = sum_lanes(dot)
        activate_backward(norm, thread, count, grad_tile, grad_affine[thread])
        for offset in range(0, count * width, LANES):
            store(grad_aggregated, first * width + offset, load(values, offset))
