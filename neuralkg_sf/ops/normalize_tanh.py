"""BatchNorm with given moments, followed by tanh."""

import torch
from torch import Tensor

from neuralkg_sf.ops.backend import select_backend


def compute_affine(
    mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Return BatchNorm's scale and shift. All tensors are [d]."""
    scale = weight * (variance + epsilon).rsqrt()
    return scale, bias - mean * scale


def normalize_tanh(
    values: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, epsilon: float
) -> Tensor:
    """Return tanh((values - mean) / √(variance + epsilon) · weight + bias).

    Shapes: values and the result [n, d]; the others [d].
    """
    if select_backend(values, mean, weight) == "triton":
        from neuralkg_sf.ops.gpu import normalize_tanh as gpu

        return gpu.normalize_tanh(values, mean, variance, weight, bias, epsilon)
    scale, shift = compute_affine(mean, variance, weight, bias, epsilon)
    return torch.addcmul(shift, values, scale).tanh_()
