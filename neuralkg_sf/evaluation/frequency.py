"""The relation-frequency baseline, which ignores the query's entity.

An entity's score is the number of training triples in which it answers the query's relation.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from neuralkg_sf.config.options import EvaluationOptions
from neuralkg_sf.console import format_metrics, log_status
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.graph import find_unique_queries
from neuralkg_sf.evaluation.splits import select_triples, summarize_ranks

_PREFIX = "Baseline"


def evaluate_frequency_baseline(
    dataset: Dataset, options: EvaluationOptions, candidate_ids: Tensor | None = None
) -> dict[str, Any]:
    """Measure the baseline on the test triples that `options` select, as a model is measured.

    Args:
        dataset: The graph, on the CPU.
        options: The sample of the test split, and the k of each Hits@k.
        candidate_ids: Rank among these entities only, and skip queries with another answer.

    Returns:
        The keys of the `Test|` metrics, with the prefix `Baseline|`. Empty if no query is ranked.
    """
    triples = dataset.add_inverse_triples(select_triples(dataset, "test", options))
    is_candidate = torch.full((dataset.num_entities,), candidate_ids is None)
    if candidate_ids is not None:
        is_candidate[candidate_ids] = True
    is_ranked = is_candidate[triples[:, 2]]
    if not is_ranked.any():
        return {}
    ranks = torch.where(is_ranked, _rank_by_frequency(dataset, triples, is_candidate), torch.nan)
    metrics = summarize_ranks(ranks.view(2, -1), dataset, "test", options)
    if candidate_ids is not None:
        metrics["Test|queries"] = int(is_ranked.sum())
    return {key.replace("Test", _PREFIX): value for key, value in metrics.items()}


def log_baseline(metrics: Mapping[str, Any]) -> None:
    """Print the result of `evaluate_frequency_baseline`, if `metrics` contains one."""
    if f"{_PREFIX}|mrr" in metrics:
        log_status(_PREFIX, f"{format_metrics(metrics, _PREFIX)}  [relation frequency, on test]")


def _rank_by_frequency(dataset: Dataset, triples: Tensor, is_candidate: Tensor) -> Tensor:
    """Return the filtered mean rank of each directed triple's tail, [n], with no score matrix."""
    entity_count, train = dataset.num_entities, dataset.add_inverse_triples(dataset.train)
    keys, counts = (train[:, 1] * entity_count + train[:, 2]).unique(return_counts=True)

    def get_counts(relations: Tensor, entities: Tensor) -> Tensor:
        requested = relations * entity_count + entities
        indices = torch.searchsorted(keys, requested).clamp(max=len(keys) - 1)
        return torch.where(keys[indices] == requested, counts[indices], 0)

    heads, relations, tails = triples.unbind(1)
    tail_counts, is_counted = get_counts(relations, tails), is_candidate[keys % entity_count]
    higher_count, tied_count = _count_higher_and_tied(
        keys[is_counted] // entity_count, counts[is_counted], relations, tail_counts
    )
    # `keys` omits the entities with the count 0.
    tied_count = torch.where(tail_counts == 0, is_candidate.sum() - higher_count, tied_count)
    query_heads, query_relations, query_index = find_unique_queries(heads, relations, entity_count)
    rows, answers = dataset.known.find_answers(query_heads, query_relations)
    rows, answers = rows[is_candidate[answers]], answers[is_candidate[answers]]
    known_higher_count, known_tied_count = _count_higher_and_tied(
        rows, get_counts(query_relations[rows], answers), query_index, tail_counts
    )
    return 1 + higher_count - known_higher_count + (tied_count - known_tied_count).double() / 2


def _count_higher_and_tied(
    groups: Tensor, values: Tensor, query_groups: Tensor, query_values: Tensor
) -> tuple[Tensor, Tensor]:
    """Count the non-negative `values` in each query's group that exceed, and equal, its value."""
    stride = int(torch.cat([values, query_values]).max()) + 1
    keys, query_keys = (
        (groups * stride + values).sort().values,
        query_groups * stride + query_values,
    )
    tie_start, tie_end, group_end = (
        torch.searchsorted(keys, bound)
        for bound in (query_keys, query_keys + 1, (query_groups + 1) * stride)
    )
    return group_end - tie_end, tie_end - tie_start
