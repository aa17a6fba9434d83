"""Filtered ranking, and the metrics that summarize ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from neuralkg_sf import distributed
from neuralkg_sf.data.answer_index import AnswerIndex
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.graph import find_unique_queries
from neuralkg_sf.data.sampling import derive_seed
from neuralkg_sf.errors import DivergedError
from neuralkg_sf.models.base import Scorer
from neuralkg_sf.ops.count_higher_scores import count_higher_scores

# Equal scores differ by float32 rounding, because a matrix product's summation order depends on
# the batch size and on a row's position. Scores within this relative distance are tied.
TIE_RTOL = 1e-5
# By default, glibc maps new pages for every block of 32 MiB or more, and page faults are slow.
_MAX_REUSED_SCORES = 7_800_000
_MIN_EFFICIENT_BATCH = 48

# Receives the number of completed items and the total.
ProgressCallback = Callable[[int, int], None]


def ignore_progress(completed: int, total: int) -> None:
    """The default `ProgressCallback`."""


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Disable gradients and training mode. A model already in evaluation mode is not modified."""
    was_training = model.training
    try:
        if was_training:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        if was_training:
            model.train()


def check_finite(scores: Tensor) -> Tensor:
    """Return `scores`, or raise `DivergedError` if one is NaN or infinite."""
    if not torch.stack(scores.aminmax()).isfinite().all():
        raise DivergedError("The model gives scores that are not finite. Train with a lower lr.")
    return scores


def compute_finite_scores(
    scorer: Scorer, heads: Tensor, relations: Tensor, candidates: Tensor | None = None
) -> Tensor:
    """Call `scorer.score` with inputs from any device, and apply `check_finite`."""
    device = scorer.device
    candidates = None if candidates is None else candidates.to(device)
    return check_finite(scorer.score(heads.to(device), relations.to(device), candidates))


def limit_batch_size(batch_size: int, num_entities: int, device: torch.device) -> int:
    """Lower `batch_size` on a CPU, if the allocator can then reuse the score matrix's memory."""
    limit = _MAX_REUSED_SCORES // num_entities
    is_faster = device.type == "cpu" and limit >= _MIN_EFFICIENT_BATCH
    return min(batch_size, limit) if is_faster else batch_size


def rank_tails(
    scorer: Scorer,
    known: AnswerIndex,
    triples: Tensor,
    batch_size: int,
    on_progress: ProgressCallback = ignore_progress,
    is_candidate: Tensor | None = None,
) -> Tensor:
    """Rank each triple's tail among the entities that are not known answers to its query.

    Entities that tie within `TIE_RTOL` get their mean rank.
    Distributed processes share the batches.

    Args:
        scorer: The model on its message graph.
        known: The filter. It must contain `triples`, and be on their device.
        triples: (head, directed relation, tail), [n, 3], with n ≥ 1.
        batch_size: The maximum number of queries to score at once.
        on_progress: Called after each batch.
        is_candidate: The entities to rank among, [N]; None for all.

    Returns:
        Ranks from 1, [n], in float64 on the CPU.

    Raises:
        DivergedError: If a score is not finite.
    """
    device, (heads, relations, tails) = scorer.device, triples.unbind(1)
    heads, relations, query_index = find_unique_queries(heads, relations, int(heads.max()) + 1)
    tails, query_index = tails.to(device), query_index.to(device)
    is_excluded = None if is_candidate is None else ~is_candidate.to(device)
    ranks = torch.zeros_like(tails, dtype=torch.float64)
    size = min(batch_size, scorer.max_queries)
    for start in range(0, len(heads), size)[distributed.get_rank() :: distributed.get_world_size()]:
        batch = heads[start : start + size], relations[start : start + size]
        scores = compute_finite_scores(scorer, *batch)
        members = ((query_index >= start) & (query_index < start + size)).nonzero().squeeze(1)
        rows = query_index[members] - start
        true_scores = scores[rows, tails[members]]
        scores[known.find_answers(*batch)] = -math.inf
        if is_excluded is not None:
            scores.masked_fill_(is_excluded, -math.inf)
        ranks[members] = 1 + count_higher_scores(scores, rows, true_scores, TIE_RTOL)
        on_progress(start + len(scores), len(heads))
    return distributed.all_reduce_sum(ranks).cpu()


def rank_triples(
    scorer: Scorer,
    dataset: Dataset,
    triples: Tensor,
    batch_size: int,
    on_progress: ProgressCallback = ignore_progress,
) -> Tensor:
    """`rank_tails` in both directions, filtered by all splits: tail and head ranks, [2, n]."""
    dataset = dataset.to(scorer.device)
    directed = dataset.add_inverse_triples(triples.to(scorer.device))
    batch_size = limit_batch_size(batch_size, dataset.num_entities, scorer.device)
    return rank_tails(scorer, dataset.known, directed, batch_size, on_progress).view(2, -1)


def compute_rank_metrics(ranks: Tensor, calc_hits: Sequence[int]) -> dict[str, float]:
    """Return MRR, Hits@k and mean rank of `ranks`, [directions, n]. NaN marks a skipped query."""
    present = ranks[~ranks.isnan()]
    return {
        "mrr": present.reciprocal().mean().item(),
        **{f"hits@{k}": (present <= k).double().mean().item() for k in calc_hits},
        "mr": present.mean().item(),
        # §4.1.1 of the paper averages a triple's two ranks first.
        "mrr_of_mean_rank": ranks.nanmean(0).reciprocal().nanmean().item(),
    }


def sample_triples(triples: Tensor, limit: float, batch_size: int) -> Tensor:
    """Return a fraction (a float `limit`) or a number of batches (an int) of `triples`.

    The sample is random, as files are often sorted, and is the same in every run.
    """
    count = limit * batch_size if isinstance(limit, int) else math.ceil(limit * len(triples))
    if count >= len(triples):
        return triples
    order = np.random.default_rng(derive_seed(0, "evaluation")).permutation(len(triples))
    return triples[torch.from_numpy(order[:count])]
