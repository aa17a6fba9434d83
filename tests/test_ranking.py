"""Filtered ranking and its metrics."""

import math
from dataclasses import dataclass

import pytest
import torch
from graphs import make_model, make_random_dataset

from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.errors import DivergedError
from neuralkg_sf.evaluation.ranking import compute_rank_metrics, rank_triples, sample_triples
from neuralkg_sf.ops.backend import use_backend


@dataclass
class TableScorer:
    table: torch.Tensor  # [head, directed relation, tail]
    max_queries: int = 1000
    device = torch.device("cpu")

    def score(self, heads, relations, candidates):
        return self.table[heads, relations]


def compute_reference_ranks(dataset, table):
    known = {tuple(t) for s in (dataset.train, dataset.valid, dataset.test) for t in s.tolist()}
    entities, ranks = range(dataset.num_entities), []
    for h, r, t in dataset.test.tolist():
        tails = [table[h, r, e] for e in entities if e == t or (h, r, e) not in known]
        heads = [table[t, r + 3, e] for e in entities if e == h or (e, r, t) not in known]
        for scores, true in ((tails, table[h, r, t]), (heads, table[t, r + 3, h])):
            positions = [
                i + 1 for i, score in enumerate(sorted(scores, reverse=True)) if score == true
            ]
            ranks.append(sum(positions) / len(positions))
    return torch.tensor(ranks, dtype=torch.float64).view(-1, 2).T


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("batch_size", [1, 4, 100])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_rank_triples_matches_brute_force(seed, batch_size, backend):
    dataset, table = make_random_dataset(seed, num_entities=7), torch.randint(4, (7, 6, 7)).float()
    with use_backend(backend):
        ranks = rank_triples(TableScorer(table), dataset, dataset.test, batch_size)
    assert torch.equal(ranks, compute_reference_ranks(dataset, table))


def make_star_dataset():
    """Entity 0 has one answer in each split, among 11 entities."""
    splits = (torch.tensor([[0, 0, tail]]) for tail in (1, 2, 3))
    return Dataset(list("abcdefghijk"), ["r"], *splits)


def test_rank_triples_averages_ties():
    ranks = rank_triples(
        TableScorer(torch.zeros(11, 2, 11)), make_star_dataset(), make_star_dataset().test, 8
    )
    assert ranks.flatten().tolist() == [(1 + 9) / 2, (1 + 11) / 2]


def test_rank_triples_filters_all_splits():
    dataset, table = make_star_dataset(), torch.zeros(11, 2, 11)
    table[0, 0, 1:4] = 1
    for split in (dataset.train, dataset.valid, dataset.test):
        assert rank_triples(TableScorer(table), dataset, split, 8)[0] == 1


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("entity", [3, 9])
def test_rank_triples_rejects_non_finite_scores(value, entity):
    table = torch.zeros(11, 2, 11)
    table[0, 0, entity] = value
    with pytest.raises(DivergedError):
        rank_triples(TableScorer(table), make_star_dataset(), make_star_dataset().test, 8)


def test_compute_rank_metrics_matches_formulas():
    metrics = compute_rank_metrics(torch.tensor([[1.0, 2.0], [4.0, 1.5]]), [1, 3])
    assert metrics == pytest.approx(
        {
            "mrr": (1 + 1 / 2 + 1 / 4 + 1 / 1.5) / 4,
            "hits@1": 0.25,
            "hits@3": 0.75,
            "mr": 8.5 / 4,
            "mrr_of_mean_rank": (1 / 2.5 + 1 / 1.75) / 2,
        }
    )


def test_sample_triples_is_random_and_reproducible():
    rows = torch.arange(100)
    assert len(sample_triples(rows, 0.25, 8)) == 25
    assert len(sample_triples(rows, 2, 8)) == 16
    assert len(sample_triples(rows, 1.0, 8)) == len(sample_triples(rows, 50, 8)) == 100
    assert (
        sample_triples(rows, 2, 8).tolist()
        == sample_triples(rows, 2, 8).tolist()
        != list(range(16))
    )


def test_compute_rank_metrics_skips_nan():
    metrics = compute_rank_metrics(torch.tensor([[1, math.nan, math.nan], [3, 4, math.nan]]), [1])
    expected = {"mrr": (1 + 1 / 3 + 1 / 4) / 3, "hits@1": 1 / 3, "mr": 8 / 3}
    assert metrics == pytest.approx(expected | {"mrr_of_mean_rank": (1 / 2 + 1 / 4) / 2})


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("scale", [1e-12, -1.0, 1e6])
def test_rank_triples_tie_tolerance_is_relative(backend, scale):
    dataset, table = make_star_dataset(), torch.full((11, 2, 11), scale)
    table[0, 0, 4:7] += abs(scale) * torch.tensor([1e-6, -1e-6, 1e-4])
    table[0, 0, 7:] -= abs(scale) * 1e-4
    with use_backend(backend):
        ranks = rank_triples(TableScorer(table), dataset, dataset.test, 8)
    assert ranks[0].item() == 1 + 1 + 3 / 2  # Entity 6 is higher; 0, 4 and 5 tie.


def rank_at_batch_sizes(model, dataset, backend):
    with use_backend(backend), torch.no_grad():
        scorer = model.eval().encode(dataset.graph)
        return [rank_triples(scorer, dataset, dataset.test, size) for size in (1, 2, 3, 256)]


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("decoder", ["DistMult", "ComplEx", "TransE", "ConvE"])
@pytest.mark.parametrize("model_name", ["RGCN", "CompGCN"])
def test_identical_embeddings_tie_at_every_batch_size(model_name, decoder, backend):
    ring, test = (torch.tensor([[i, 0, (i + step) % 13] for i in range(13)]) for step in (1, 5))
    dataset = Dataset([str(i) for i in range(13)], ["next"], ring, test[:0], test)
    model = make_model(dataset, model_name=model_name, decoder_model=decoder, emb_dim=50)
    model.entity_embeddings.data[:] = torch.randn(50)
    for ranks in rank_at_batch_sizes(model, dataset, backend):
        assert (ranks == (1 + 12) / 2).all()


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_symmetric_nodes_tie_at_every_batch_size_in_nbfnet(backend):
    stars = torch.tensor([[0, 1, 1], *([i % 2, 0, i] for i in range(2, 39))])
    test = torch.tensor([[i, 1, i + step] for i in range(2, 12) for step in (1, 2)])
    dataset = Dataset([str(i) for i in range(39)], ["a", "b"], stars, test[:0], test)
    model = make_model(dataset, model_name="NBFNet", num_layers=3, emb_dim=16)
    actual = rank_at_batch_sizes(model, dataset, backend)
    expected = rank_at_batch_sizes(model.double(), dataset, "torch")[0]
    assert all(torch.equal(ranks, expected) for ranks in actual)
