"""`ops.sample_gate` in one kernel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from neuralkg_sf.ops.gpu.launch import ceil_div, define_gradient, define_operator, launch
from neuralkg_sf.ops.gpu.tiles import get_rows

_ROWS = 512


@define_operator
def sample_gate(
    logit: Tensor, noise: Tensor, nodes: Tensor | None, is_gated: Tensor | None
) -> Tensor:
    return _launch(None, logit, noise, nodes, is_gated)


@define_gradient(sample_gate)
def sample_gate_backward(grad_output: Tensor, *inputs: Any) -> list[Tensor]:
    return [_launch(grad_output, *inputs)]


def _launch(grad_output: Tensor | None, logit: Tensor, *others: Tensor | None) -> Tensor:
    output, row_count = torch.empty_like(logit), logit.shape[0]
    grid = (ceil_div(row_count, _ROWS),)
    launch(_sample, grid, logit, *others, grad_output, output, row_count, ROWS=_ROWS)
    return output


@triton.jit(do_not_specialize=["noise", "nodes", "row_count"])
def _sample(logit, noise, nodes, is_gated, grad_output, output, row_count, ROWS: tl.constexpr):
    """Write the sample; or, given `grad_output`, the gradient of `logit`."""
    rows, is_row = get_rows(tl.program_id(0), row_count, ROWS)
    node = rows
    if nodes is not None:
        node = tl.load(nodes + rows, is_row, 0)
    soft = tl.sigmoid(tl.load(logit + rows, is_row, 0.0) + tl.load(noise + node, is_row, 0.0))
    if is_gated is not None:
        soft = tl.where(tl.load(is_gated + rows, is_row, 0), soft, 1.0)
    if grad_output is None:
        # A NaN logit stays NaN, as in the reference, so that divergence is detected.
        tl.store(output + rows, (soft > 0.5).to(tl.float32) + (soft - soft), is_row)
    else:
        grad = tl.load(grad_output + rows, is_row, 0.0)
        tl.store(output + rows, grad * soft * (1 - soft), is_row)
