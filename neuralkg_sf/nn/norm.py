"""BatchNorm whose statistics may come from another tensor than the one that it normalizes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from neuralkg_sf.ops.backend import select_backend
from neuralkg_sf.ops.normalize_tanh import compute_affine, normalize_tanh


class SharedBatchNorm(nn.BatchNorm1d):
    """`BatchNorm1d`, split into fitting the statistics and applying them."""

    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def fit(self, values: Tensor, frozen: bool = False) -> Callable[[Tensor], Tensor]:
        """Return a function that normalizes any [m, d] tensor by the statistics of `values`.

        Args:
            values: [n, d].
            frozen: Use the running statistics, and leave them unchanged, even in training.
        """
        scale, shift = self.compute_affine(*self._fit_moments(values, frozen))
        return lambda others: torch.addcmul(shift, others, scale)

    def fit_tanh(self, values: Tensor, scale: float = 1) -> Callable[[Tensor], Tensor]:
        """Like `fit`, for tanh(BN(scale · x)). The product with `scale` is never computed."""
        moments, epsilon = self._fit_moments(values, False, scale), self.eps / scale**2
        return lambda others: normalize_tanh(others, *moments, self.weight, self.bias, epsilon)

    def compute_affine(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and shift, each [d], that normalize by these moments."""
        return compute_affine(mean, variance, self.weight, self.bias, self.eps)

    def update_running_moments(
        self, mean: Tensor, variance: Tensor, count: int, scale: float = 1
    ) -> None:
        """Update the running statistics with the moments of `count` values, before `scale`."""
        factors = [scale, scale**2 * count / (count - 1)]
        moments = torch._foreach_mul([mean.detach(), variance.detach()], factors)
        torch._foreach_lerp_([self.running_mean, self.running_var], moments, self.momentum)

    def get_running_moments(self, scale: float = 1) -> tuple[Tensor, Tensor]:
        """Return the moments before `scale`, as new tensors that a later batch leaves unchanged."""
        return self.running_mean / scale, self.running_var / scale**2

    def _fit_moments(self, values: Tensor, frozen: bool, scale: float = 1) -> tuple[Tensor, Tensor]:
        if not self.training or frozen or len(values) < 2:
            return self.get_running_moments(scale)
        mean, variance = _Moments.apply(values)
        self.update_running_moments(mean, variance, len(values), scale)
        return mean, variance


class _Moments(torch.autograd.Function):
    """Each column's mean and variance. Fused backward: one pass over `values` instead of six."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> tuple[Tensor, Tensor]:
        if select_backend(values) == "numba":  # On a CPU, var_mean is slow along this axis.
            mean = values.mean(0)
            variance = (values - mean).square_().mean(0)
        else:
            variance, mean = torch.var_mean(values, dim=0, correction=0)
        ctx.save_for_backward(values, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_variance: Tensor) -> Tensor:
        values, mean = ctx.saved_tensors
        intercept = torch.addcmul(grad_mean, grad_variance, mean, value=-2).div_(len(values))
        return torch.addcmul(intercept, values, grad_variance, value=2 / len(values))
