"""`ops.linear` as a 1 × 1 convolution, which torch dispatches to oneDNN instead of MKL."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

_IMAGE_ROWS = 128  # oneDNN splits a weight's gradient among threads by image.


def _view_as_images(rows: Tensor, height: int) -> Tensor:
    """View [n, a] as channels-last images of `height` × 1."""
    return rows.view(-1, height, 1, rows.shape[1]).permute(0, 3, 1, 2)


def _flatten_images(images: Tensor) -> Tensor:
    """Invert `_view_as_images`. Autograd sees no view in the result, so it may be overwritten."""
    return torch.ops.aten._unsafe_view(
        images.permute(0, 2, 3, 1).contiguous(), (-1, images.shape[1])
    ).detach()


class ConvolutionLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        rows, filters = rows.contiguous(), matrix.T.contiguous()[:, :, None, None]
        ctx.save_for_backward(rows, filters)
        return _flatten_images(F.conv2d(_view_as_images(rows, len(rows)), filters, bias))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (rows, filters), grad = ctx.saved_tensors, grad_output.contiguous()
        grad_rows = grad_matrix = None
        if ctx.needs_input_grad[0]:
            images = F.conv_transpose2d(_view_as_images(grad, len(grad)), filters)
            grad_rows = _flatten_images(images)
        if ctx.needs_input_grad[1]:
            height = min(_IMAGE_ROWS, len(rows))
            stop = len(rows) // height * height
            inputs, grads = (_view_as_images(part[:stop], height) for part in (rows, grad))
            grad_filters = conv2d_weight(inputs, filters.shape, grads)
            grad_matrix = grad_filters.flatten(1).addmm_(grad[stop:].T, rows[stop:]).T
        return grad_rows, grad_matrix, grad.sum(0) if ctx.needs_input_grad[2] else None
