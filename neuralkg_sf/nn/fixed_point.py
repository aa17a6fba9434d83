"""The fixed point of a contraction, with an implicit gradient."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

CONTRACTION = 0.9
Transition = Callable[[Tensor], Tensor]


def iterate_to_fixed_point(transition: Transition, state: Tensor, tolerance: float) -> Tensor:
    """Apply `transition` to `state` [N, d] until the largest relative change is `tolerance`."""
    # Twice the iterations that the contraction needs; rounding may prevent a tiny tolerance.
    for _ in range(math.ceil(2 * math.log(tolerance) / math.log(CONTRACTION))):
        state, previous = transition(state), state
        if (state - previous).norm(dim=1).max() <= tolerance * state.norm(dim=1).max():
            break
    return state


def solve_fixed_point(transition: Transition, initial: Tensor, tolerance: float) -> Tensor:
    """Return h = transition(h). Autograd records one transition, however many iterations ran."""
    with torch.no_grad():
        state = iterate_to_fixed_point(transition, initial, tolerance)
    return _ImplicitGradient.apply(transition(state), transition, tolerance)


class _ImplicitGradient(torch.autograd.Function):
    """At h = F(h), maps dL/dh = g to the v that solves v = g + vᵀ ∂F/∂h, also by iteration."""

    @staticmethod
    def forward(ctx: Any, state: Tensor, transition: Transition, tolerance: float) -> Tensor:
        ctx.inputs = state.detach(), transition, tolerance
        return state.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        state, transition, tolerance = ctx.inputs
        with torch.enable_grad():
            output = transition(state := state.clone().requires_grad_())

        def update_gradient(value: Tensor) -> Tensor:
            return grad_output + torch.autograd.grad(output, state, value, retain_graph=True)[0]

        return iterate_to_fixed_point(update_gradient, grad_output, tolerance), None, None
