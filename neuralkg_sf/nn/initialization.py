"""Initial values and sizes of weights."""

import torch
from torch import nn


def make_glorot_parameter(*shape: int, fan_sum: int | None = None) -> nn.Parameter:
    """Return a Glorot-uniform parameter with ReLU's gain.

    Args:
        shape: The parameter's shape.
        fan_sum: Fan-in plus fan-out; by default the sum of `shape`.
    """
    bound = (12 / (fan_sum or sum(shape))) ** 0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def find_nearest_divisor(width: int, target: int) -> int:
    """Return the divisor of `width` that is nearest to `target`; the larger one of a tie."""
    divisors = (count for count in range(width, 0, -1) if width % count == 0)
    return min(divisors, key=lambda count: abs(count - target))
