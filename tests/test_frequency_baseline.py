"""The relation-frequency baseline, against the ranking of its dense score matrix."""

from types import SimpleNamespace

import pytest
import torch
from graphs import make_random_dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from neuralkg_sf.config.options import EvaluationOptions
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.evaluation.frequency import evaluate_frequency_baseline
from neuralkg_sf.evaluation.ranking import compute_rank_metrics, rank_tails

ENTITY_COUNT = 12


def rank_by_dense_counts(dataset, is_candidate):
    """Rank the test queries whose answer is a candidate, as the queries of a model are ranked."""
    counts = torch.zeros(dataset.num_directed_relations, dataset.num_entities)
    for _, relation, tail in dataset.add_inverse_triples(dataset.train).tolist():
        counts[relation, tail] += 1
    scorer = SimpleNamespace(
        device=counts.device, max_queries=7, score=lambda heads, relations, _: counts[relations]
    )
    triples = dataset.add_inverse_triples(dataset.test)
    ranks = rank_tails(scorer, dataset.known, triples, 7, is_candidate=is_candidate)
    return torch.where(is_candidate[triples[:, 2]], ranks, torch.nan).view(2, -1)


@settings(max_examples=30)
@given(
    seed=st.integers(0, 1000),
    triple_count=st.integers(4, 150),
    candidates=st.none() | st.lists(st.integers(0, ENTITY_COUNT - 1), min_size=1),
)
def test_baseline_matches_ranking_of_dense_counts(seed, triple_count, candidates):
    dataset = make_random_dataset(seed, ENTITY_COUNT, num_triples=triple_count)
    candidate_ids = None if candidates is None else torch.tensor(candidates)
    is_candidate = torch.tensor([candidates is None or i in candidates for i in range(12)])
    ranks = rank_by_dense_counts(dataset, is_candidate)
    actual = evaluate_frequency_baseline(dataset, EvaluationOptions(), candidate_ids)
    if ranks.isnan().all():
        assert actual == {}
        return
    for key, expected in compute_rank_metrics(ranks, [1, 3, 10]).items():
        assert actual[f"Baseline|{key}"] == pytest.approx(expected)


def test_baseline_counts_only_training_triples():
    train = [("a", "likes", "tea"), ("b", "likes", "tea"), ("c", "likes", "milk")]
    held_out = [(name, "likes", "milk") for name in "def"]
    dataset = Dataset.from_names({"train": train, "valid": held_out[1:], "test": held_out[:1]})
    metrics = evaluate_frequency_baseline(dataset, EvaluationOptions())
    # The tail follows tea. The head follows a and b, and ties with tea and milk.
    assert metrics["Baseline|mr"] == (2 + 4) / 2
