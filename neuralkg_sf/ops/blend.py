"""Linear interpolation between two tensors by a gate."""

import torch
from torch import Tensor

from neuralkg_sf.ops.backend import select_backend


def blend(closed: Tensor, opened: Tensor, gate: Tensor) -> Tensor:
    """Return gate · opened + (1 - gate) · closed.

    Shapes: closed, opened and the result [n, d]; gate [n, K], each entry for d / K channels.
    """
    backend = select_backend(closed, opened, gate)
    if backend == "numba":
        from neuralkg_sf.ops.cpu.blend import Blend

        return Blend.apply(closed, opened, gate)
    if backend == "triton":
        from neuralkg_sf.ops.gpu import blend as gpu

        return gpu.blend(closed, opened, gate)
    start, end = (rows.unflatten(1, (gate.shape[1], -1)) for rows in (closed, opened))
    return torch.lerp(start, end, gate[:, :, None]).flatten(1)
