"""Launches kernels, and registers them as `torch.library` operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from neuralkg_sf.ops.compilation import record_compilation

# Many programs add to the gradient of a few weights. Spread over shards, those atomics wait less.
_MAX_SHARDS, _MAX_SHARD_ELEMENTS = 64, 2**24
# As `maxnreg`, it stops the assembler from spilling a few registers to raise the occupancy.
MAX_REGISTERS = 255
_launched: set[tuple[Any, ...]] = set()


def launch(kernel: Any, grid: Sequence[int], *arguments: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, unless the grid is empty."""
    first = arguments[0]
    if isinstance(first, FakeTensor) or 0 in grid:
        return
    with torch.cuda.device_of(first):
        if (key := (kernel.fn, *constants.values())) in _launched or not first.is_cuda:
            kernel[grid](*arguments, **constants, enable_fp_fusion=True)
            return
        with record_compilation(notify=False):
            kernel[grid](*arguments, **constants, enable_fp_fusion=True)
        _launched.add(key)


def ceil_div(count: int, block: int) -> int:
    """Return the number of blocks that cover `count`."""
    return (count + block - 1) // block


def get_block_size(width: int, minimum: int = 1, maximum: int = 2**30) -> int:
    """Return the smallest power of two that holds `width`, clamped to the given range."""
    return min(maximum, max(minimum, 1 << (int(width) - 1).bit_length()))


def make_shards(weight: Tensor) -> Tensor:
    """Return zeros of the shape [shards, *weight.shape], whose sum becomes its gradient."""
    count = min(_MAX_SHARDS, max(1, _MAX_SHARD_ELEMENTS // max(1, weight.numel())))
    return weight.new_zeros(count, *weight.shape)


def define_operator(forward: Callable[..., Tensor]) -> Any:
    """Register `forward` as `torch.ops.neuralkg_sf.<name>`. It receives contiguous tensors."""
    return _register(
        forward.__name__, forward, torch.library.infer_schema(forward, mutates_args=())
    )


def define_gradient(
    operator: Any, needs_output: bool = False
) -> Callable[[Callable[..., list[Tensor]]], Any]:
    """Return a decorator for the backward function of a `define_operator`.

    That function takes the output's gradient, the output if `needs_output`, and the operator's
    arguments. It returns the gradients of the leading arguments; the others get none.
    """

    def register_backward(backward: Callable[..., list[Tensor]]) -> Any:
        parameters = operator.schema.removeprefix("(").removesuffix(" -> Tensor")
        schema = f"(Tensor grad_output, {'Tensor output, ' * needs_output}{parameters} -> Tensor[]"
        backward_operator = _register(backward.__name__, backward, schema)

        def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            values = (output, *inputs) if needs_output else inputs
            ctx.constants = [None if isinstance(value, Tensor) else value for value in values]
            ctx.save_for_backward(*(v if isinstance(v, Tensor) else None for v in values))

        def compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
            pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
            gradients = backward_operator(grad_output, *(c if t is None else t for t, c in pairs))
            return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))

        operator.register_autograd(compute_gradients, setup_context=save_inputs)
        return backward_operator

    return register_backward


def _register(name: str, function: Callable[..., Any], schema: str) -> Any:
    def call_contiguous(*arguments: Any) -> Any:
        return function(*(a.contiguous() if isinstance(a, Tensor) else a for a in arguments))

    operator: Any = torch.library.custom_op(
        f"neuralkg_sf::{name}", call_contiguous, mutates_args=(), schema=schema
    )
    operator.register_fake(call_contiguous)  # `launch` skips fake tensors.
    operator.schema = schema
    return operator
