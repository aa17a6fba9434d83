"""The elementwise product of complex vectors that are stored as real ones."""

import torch
from torch import Tensor

from neuralkg_sf.ops.backend import select_backend


def complex_product(left: Tensor, right: Tensor) -> Tensor:
    """Return (a + bi)(c + di), where a row's halves are its real and imaginary parts.

    Shapes: left, right and the result [n, 2k].
    """
    if left.shape == right.shape and select_backend(left) == "triton":
        from neuralkg_sf.ops.gpu import complex_product as gpu

        return gpu.complex_product(left, right)
    (a, b), (c, d) = left.chunk(2, dim=1), right.chunk(2, dim=1)
    return torch.cat([a * c - b * d, a * d + b * c], dim=1)
