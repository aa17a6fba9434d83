"""A hard binary Gumbel sample with a straight-through gradient."""

import torch
from torch import Tensor

from neuralkg_sf.ops.backend import select_backend


def sample_gate(
    logit: Tensor, noise: Tensor, nodes: Tensor | None, is_gated: Tensor | None
) -> Tensor:
    """Return 1 where logit + noise[nodes] > 0 or not `is_gated`, and 0 elsewhere.

    The gradient is that of σ(logit + noise[nodes]), and zero where not `is_gated`.

    Shapes: logit, nodes, is_gated and the result [rows]; noise [N]. `nodes` None is the identity.
    """
    if select_backend(logit, noise) == "triton":
        from neuralkg_sf.ops.gpu import sample_gate as gpu

        return gpu.sample_gate(logit, noise, nodes, is_gated)
    soft = (logit + (noise if nodes is None else noise.index_select(0, nodes))).sigmoid()
    sample = (soft > 0.5).to(soft) + (soft - soft.detach())
    return sample if is_gated is None else torch.where(is_gated, sample, 1)
