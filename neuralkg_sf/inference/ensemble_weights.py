"""Fits an ensemble's member weights to the MRR of validation queries."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from neuralkg_sf.data.answer_index import AnswerIndex
from neuralkg_sf.evaluation.ranking import ProgressCallback, compute_finite_scores
from neuralkg_sf.models.base import Scorer

# Each member contributes this many of its top candidates to a query's list.
_CANDIDATE_COUNT = 128
# The list underestimates a larger rank, so such a rank scores 0. That covers a tie with the list.
_MAX_RANK = _CANDIDATE_COUNT // 2
# Ratios of one member's weight to the sum of the others. Of equal results, the first is taken.
_WEIGHT_RATIOS = [2 ** (exponent / 4) for exponent in sorted(range(-40, 41), key=abs)]
_MAX_PASSES = 4


def compute_margins(
    scorers: Sequence[Scorer],
    known: AnswerIndex,
    triples: Tensor,
    batch_size: int,
    on_progress: ProgressCallback,
) -> Tensor:
    """Compare each triple's tail with the false answers that any of M scorers ranks highest.

    Args:
        scorers: The members, on one device.
        known: The filter, on the CPU. It must contain `triples`.
        triples: (head, directed relation, tail), [n, 3], on the CPU.
        batch_size: The number of queries to score at once.
        on_progress: Called after each batch.

    Returns:
        A candidate's logit minus the tail's, [n, candidates, M], on the CPU. It is -inf for a
        known answer and for a repeated candidate.
    """
    results, completed = [], 0
    for batch in triples.split(batch_size):
        heads, relations, tails = batch.unbind(1)
        margins = torch.stack([compute_finite_scores(each, heads, relations) for each in scorers])
        margins -= margins[:, torch.arange(len(batch)), tails, None]
        margins[:, *known.find_answers(heads, relations)] = -math.inf
        top_ids = margins.topk(min(_CANDIDATE_COUNT, margins.shape[2]), sorted=False).indices
        candidates = torch.cat(top_ids.unbind(), dim=1).sort().values
        selected = margins.gather(2, candidates.expand(len(scorers), -1, -1))
        selected[..., 1:].masked_fill_(candidates.diff() == 0, -math.inf)
        results.append(selected.permute(1, 2, 0).cpu())
        completed += len(batch)
        on_progress(completed, len(triples))
    return torch.cat(results)


def fit_member_weights(margins: Tensor) -> Tensor:
    """Maximize the MRR of the weighted `margins` [n, candidates, M] by coordinate search.

    Returns:
        Positive weights that sum to 1, [M].
    """
    member_count = margins.shape[2]
    weights = torch.full((member_count,), 1 / member_count)
    best_mrr = _estimate_mrr(margins @ weights)
    for _ in range(_MAX_PASSES if member_count > 2 else 1):
        previous_mrr = best_mrr
        for member in range(member_count if member_count > 2 else 1):  # Two have one ratio.
            is_other = torch.arange(member_count) != member
            other_weights = weights[is_other] / weights[is_other].sum()
            other_margins = margins[..., is_other] @ other_weights
            member_margins = margins[..., member].contiguous()
            for ratio in _WEIGHT_RATIOS:
                if (
                    mrr := _estimate_mrr(other_margins.add(member_margins, alpha=ratio))
                ) > best_mrr:
                    best_mrr = mrr
                    weights[is_other], weights[member] = other_weights, ratio
                    weights /= 1 + ratio
        if best_mrr == previous_mrr:
            break
    return weights


def _estimate_mrr(margins: Tensor) -> float:
    ranks = 1 + (margins.sign() + 1).sum(1) / 2  # A tie counts as half a higher score.
    return torch.where(ranks <= _MAX_RANK, ranks.reciprocal(), 0).double().mean().item()
