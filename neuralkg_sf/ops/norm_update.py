"""NBFNet's row operations after aggregation: the new state, and the gated message.

Both use act(x) = relu(LayerNorm(x + bias)), with `affine` = [bias, LayerNorm's scale, its shift].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from neuralkg_sf.ops.backend import select_backend
from neuralkg_sf.ops.constants import LAYER_NORM_EPSILON

_MAX_TRITON_WIDTH = 64  # Wider rows and their matrix do not fit a program's registers.


def update_state(
    aggregated: Tensor, state: Tensor, input_row: Tensor, self_loop: Tensor, affine: Tensor
) -> Tensor:
    """Return act(aggregated + h @ self_loop) + h, where h = state[input_row].

    Shapes: aggregated and the result [n, d], state [m, d], input_row [n], self_loop [d, d],
    affine [3, d].
    """
    backend = select_backend(aggregated, state)
    if backend == "numba":
        from neuralkg_sf.ops.cpu.norm_update import UpdateState

        return UpdateState.apply(aggregated, state, input_row, self_loop, affine)
    if backend == "triton" and aggregated.shape[1] <= _MAX_TRITON_WIDTH:
        from neuralkg_sf.ops.gpu import norm_update as gpu

        return gpu.update_state(aggregated, state, self_loop, affine, input_row)
    own = state.index_select(0, input_row)
    return _activate(torch.addmm(aggregated, own, self_loop), affine) + own


def gated_message(aggregated: Tensor, updated: Tensor, gate: Tensor, affine: Tensor) -> Tensor:
    """Return gate · updated + (1 - gate) · act(aggregated).

    Shapes: aggregated, updated and the result [n, d], gate [n], affine [3, d].
    """
    backend = select_backend(aggregated, updated)
    if backend == "numba":
        from neuralkg_sf.ops.cpu.norm_update import GatedMessage

        return GatedMessage.apply(aggregated, updated, gate, affine)
    if backend == "triton" and aggregated.shape[1] <= _MAX_TRITON_WIDTH:
        from neuralkg_sf.ops.gpu import norm_update as gpu

        return gpu.gated_message(aggregated, updated, gate, affine)
    return torch.lerp(_activate(aggregated, affine), updated, gate[:, None])


def _activate(values: Tensor, affine: Tensor) -> Tensor:
    bias, scale, shift = affine
    return F.layer_norm(values + bias, bias.shape, scale, shift, LAYER_NORM_EPSILON).relu_()
