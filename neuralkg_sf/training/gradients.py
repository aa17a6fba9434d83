"""A loss whose gradients were computed already."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def attach_gradients(
    loss: Tensor, parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]
) -> Tensor:
    """Return a copy of the scalar `loss` whose backward pass gives `parameters` these `gradients`.

    Lightning's optimization loop and DDP's hooks then work as for any other loss.
    """
    used = {p: g for p, g in zip(parameters, gradients, strict=True) if g is not None}
    return _PrecomputedGradients.apply(loss, list(used.values()), *used)


class _PrecomputedGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(ctx.gradients, grad_output)
