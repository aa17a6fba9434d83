"""Losses on a batch's score matrix. A known training triple never counts as a negative."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from neuralkg_sf.config.options import LossOptions
from neuralkg_sf.data.sampling import Batch
from neuralkg_sf.ops.backend import select_backend
from neuralkg_sf.ops.bce_gradient import replace_with_bce_gradient

# Finite, so that a query whose negatives are all excluded gives zeros and not NaN.
_EXCLUDED_SCORE = -1e9


def compute_link_loss(scores: Tensor, batch: Batch, options: LossOptions) -> Tensor:
    """Return the mean loss for `scores` [B, candidates], which this overwrites."""
    if batch.target_index is None:
        return _MultiLabelBCE.apply(scores, *batch.known, options.smoothing)
    if batch.target_mask is not None:
        return _compute_multi_target_softmax(scores, batch.known, batch.target_mask)
    if batch.known.dtype == torch.bool:
        # Hidden from autograd, as every loss has the gradient 0 at this score anyway.
        scores.detach().masked_fill_(batch.known, _EXCLUDED_SCORE)
    else:
        rows, columns = batch.known
        is_negative = columns != batch.target_index[rows]
        scores[rows[is_negative], columns[is_negative]] = _EXCLUDED_SCORE
    if options.loss_name.endswith("softmax"):
        # The in-place form saves a CPU's memory traffic, and torch's own a GPU's launches.
        in_place = select_backend(scores) == "numba"
        return (_CrossEntropy.apply if in_place else F.cross_entropy)(scores, batch.target_index)
    positive_scores, negative_scores = scores.split([1, scores.shape[1] - 1], dim=1)
    positive_loss, negative_loss = F.softplus(-positive_scores[:, 0]), F.softplus(negative_scores)
    if options.loss_name == "bce":  # Eq. 10, divided by the number of candidates.
        return (positive_loss.sum() + negative_loss.sum()) / scores.numel()
    if options.adv_temp == 0:  # Uniform weights, but none on the excluded cells.
        weights = F.normalize((negative_scores > _EXCLUDED_SCORE).to(scores), p=1)
    else:
        weights = (negative_scores.detach() * options.adv_temp).softmax(1)
    return (positive_loss + (weights * negative_loss).sum(1)).mean() / 2


def _compute_multi_target_softmax(scores: Tensor, known: Tensor, target_mask: Tensor) -> Tensor:
    """Average, over each query's targets t, log(1 + Σ exp(s_n - s_t)) for the negatives n."""
    negatives = scores.index_put(tuple(known), scores.new_tensor(_EXCLUDED_SCORE))
    losses = F.softplus(negatives.logsumexp(1, keepdim=True) - scores)
    return ((losses * target_mask).sum(1) / target_mask.sum(1)).mean()


class _InPlaceLoss(torch.autograd.Function):
    """A mean of `ctx.count` terms. `forward` leaves the gradient of their sum in `ctx.gradient`."""

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_scores = ctx.__dict__.pop("gradient").mul_(grad_output / ctx.count)
        return grad_scores, *(None for _ in ctx.needs_input_grad[1:])


class _CrossEntropy(_InPlaceLoss):
    """logsumexp(s) - s[target]. The gradient, softmax(s) - y, reuses the scores' memory."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, target_index: Tensor) -> Tensor:
        rows = torch.arange(len(target_index), device=target_index.device)
        margin = scores.amax(1) - scores[rows, target_index]
        ctx.gradient = torch.softmax(scores, 1, out=scores.detach())
        # Relative to the best candidate, because the target's probability may round to 0.
        loss = (margin - ctx.gradient.amax(1).log()).mean()
        ctx.gradient[rows, target_index] -= 1
        ctx.count = len(target_index)
        return loss


class _MultiLabelBCE(_InPlaceLoss):
    """Binary cross-entropy as softplus(s) - y · s, which needs no matrix of labels y.

    As in ConvE and CompGCN, a smoothed label is (1 - smoothing) · y + 1 / N. The gradient,
    σ(s) - y, reuses the scores' memory.
    """

    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, rows: Tensor, columns: Tensor, smoothing: float
    ) -> Tensor:
        negative_label = min(smoothing, 1 / scores.shape[1])
        total = -(1 - smoothing) * scores[rows, columns].sum()
        ctx.gradient = scores.detach()
        total += replace_with_bce_gradient(ctx.gradient, negative_label)
        ctx.gradient[rows, columns] -= 1 - smoothing
        ctx.count = scores.numel()
        return total / ctx.count
