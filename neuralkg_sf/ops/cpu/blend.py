"""`ops.blend`, with one pass over memory in each direction."""

from typing import Any

import torch
from torch import Tensor

from neuralkg_sf.ops.cpu.launch import Kernel, Pointer, get_thread_count, get_thread_range
from neuralkg_sf.ops.cpu.simd import LANES, fma, load_masked, splat, store_masked, sum_lanes


class Blend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, closed: Tensor, opened: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(closed, opened, gate)
        out = closed.new_empty(closed.shape)
        _forward.launch(get_thread_count(), closed, opened, gate.flatten(), out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:
        closed, opened, gate = ctx.saved_tensors
        inputs = closed, opened, gate.flatten()
        grads = tuple(tensor.new_empty(tensor.shape) for tensor in inputs)
        _backward.launch(get_thread_count(), inputs, grad_output, grads)
        return grads[0], grads[1], grads[2].view_as(gate)


@Kernel
def _forward(thread: int, thread_count: int, pointer: Pointer) -> None:
    closed, opened, gate, out = pointer[0]
    size = out.size // max(1, len(gate))
    start, stop = get_thread_range(len(gate), thread, thread_count)
    for i in range(start, stop):
        end, opened_weight, closed_weight = (i + 1) * size, splat(gate[i]), splat(1 - gate[i])
        for offset in range(i * size, end, LANES):
            count = end - offset
            # In this form, a gate of 0 or 1 gives one of the two inputs exactly.
            value = closed_weight * load_masked(closed, offset, count)
            value = fma(opened_weight, load_masked(opened, offset, count), value)
            store_masked(out, offset, count, value)


@Kernel
def _backward(thread: int, thread_count: int, pointer: Pointer) -> None:
    (closed, opened, gate), grad_output, (grad_closed, grad_opened, grad_gate) = pointer[0]
    size = grad_output.size // max(1, len(gate))
    start, stop = get_thread_range(len(gate), thread, thread_count)
    for i in range(start, stop):
        end, dot = (i + 1) * size, splat(0.0)
        for offset in range(i * size, end, LANES):
            count = end - offset
            grad = load_masked(grad_output, offset, count)
            difference = load_masked(opened, offset, count) - load_masked(closed, offset, count)
            dot = fma(grad, difference, dot)
            store_masked(grad_closed, offset, count, grad * splat(1 - gate[i]))
            store_masked(grad_opened, offset, count, grad * splat(gate[i]))
        grad_gate[i] = sum_lanes(dot)
