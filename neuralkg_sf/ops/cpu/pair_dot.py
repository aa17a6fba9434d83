"""`ops.pair_dot`, forward and backward, with no pairs × width tensor."""

from typing import Any

import torch
from torch import Tensor

from neuralkg_sf.ops.cpu.launch import (
    Kernel,
    Pointer,
    get_owner_thread,
    get_thread_count,
    get_thread_range,
)
from neuralkg_sf.ops.cpu.simd import LANES, fma, load_masked, splat, store_masked, sum_lanes


class PairDot(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, left: Tensor, right: Tensor, left_rows: Tensor, right_rows: Tensor
    ) -> Tensor:
        ctx.save_for_backward(left, right, left_rows, right_rows)
        out = left.new_empty(len(left_rows))
        _forward.launch(get_thread_count(), left, right, left_rows, right_rows, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        left, right, left_rows, right_rows = ctx.saved_tensors
        grad_left, grad_right = left.new_zeros(left.shape), right.new_zeros(right.shape)
        _add_rows.launch(get_thread_count(), grad_left, left_rows, right, right_rows, grad_output)
        _add_rows.launch(get_thread_count(), grad_right, right_rows, left, left_rows, grad_output)
        return grad_left, grad_right, None, None


@Kernel
def _forward(thread: int, thread_count: int, pointer: Pointer) -> None:
    left, right, left_rows, right_rows, out = pointer[0]
    width = left.shape[1]
    start, stop = get_thread_range(len(out), thread, thread_count)
    for pair in range(start, stop):
        dot = splat(0.0)
        for k in range(0, width, LANES):
            value = load_masked(left, left_rows[pair] * width + k, width - k)
            dot = fma(value, load_masked(right, right_rows[pair] * width + k, width - k), dot)
        out[pair] = sum_lanes(dot)


@Kernel
def _add_rows(thread: int, thread_count: int, pointer: Pointer) -> None:
    """Add scale[p] · values[value_rows[p]] to out[out_rows[p]] for each p."""
    out, out_rows, values, value_rows, scale = pointer[0]
    width = out.shape[1]
    for pair in range(len(scale)):
        if get_owner_thread(out_rows[pair], thread_count) != thread:
            continue
        factor = splat(scale[pair])
        for k in range(0, width, LANES):
            offset, count = out_rows[pair] * width + k, width - k
            value = load_masked(values, value_rows[pair] * width + k, count)
            store_masked(out, offset, count, fma(value, factor, load_masked(out, offset, count)))
