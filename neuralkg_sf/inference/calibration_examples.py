"""Selects and rates the examples of a calibration. The model has seen none of them."""

from dataclasses import replace

import torch
from torch import Tensor

from neuralkg_sf.data.answer_index import AnswerIndex
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.lineage import find_inherited_triples
from neuralkg_sf.data.splitting import DEFAULT_TRIPLE_FRACTION, split_triples
from neuralkg_sf.evaluation.ranking import ProgressCallback
from neuralkg_sf.inference.calibration import Examples
from neuralkg_sf.inference.rates import RateEstimator, Ratings
from neuralkg_sf.models.base import Model

MIN_EXAMPLE_COUNT = 10
MAX_EXAMPLE_COUNT = 4000
DEFAULT_POSITIVE_COUNT = 1000
# A calibration that nobody requested must be quick: examples × edges stays near this budget.
_QUICK_EDGE_BUDGET = 2**23
_MIN_QUICK_COUNT = 48
_MAX_QUICK_COUNT = 500
_CORRUPTIONS_PER_FACT = 8
_HELD_OUT_COUNT = 5000


def choose_quick_count(dataset: Dataset, model: Model) -> int:
    """Return the number of positives. For a path-based model, each needs two graph passes."""
    count = _QUICK_EDGE_BUDGET // (2 * len(dataset.train))
    if model.has_entity_embeddings and model.explanation != "paths":
        count = _MAX_QUICK_COUNT
    return min(max(count, _MIN_QUICK_COUNT), _MAX_QUICK_COUNT)


def ensure_validation_split(dataset: Dataset) -> Dataset:
    """Return `dataset`, or a copy in which some training facts are the validation split.

    They leave the graph with their mirrors, and the weights were trained on none of them.
    """
    if len(dataset.valid) >= MIN_EXAMPLE_COUNT:
        return dataset
    fraction = min(DEFAULT_TRIPLE_FRACTION, _HELD_OUT_COUNT / len(dataset.train))
    train, valid = split_triples(dataset.train, fraction, 1, 0, find_inherited_triples(dataset))
    return replace(dataset, train=train, valid=torch.cat([dataset.valid, valid]))


def select_positives(
    dataset: Dataset, rates: RateEstimator, negatives: Tensor, count: int
) -> Tensor:
    """Return up to `count` distinct validation triples that are neither in the graph nor false."""
    triples = dataset.valid.unique(dim=0) if len(dataset.valid) else dataset.valid
    is_false = dataset.build_answer_index(negatives).contains(*triples.T)
    return sample_rows(triples[~rates.prior.answers.contains(*triples.T) & ~is_false], count)


def sample_rows(rows: Tensor, count: int) -> Tensor:
    """Return up to `count` of `rows`, in a fixed random order."""
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]]


def rate_examples(
    rates: RateEstimator,
    true: AnswerIndex,
    positives: Tensor,
    negatives: Tensor,
    on_progress: ProgressCallback,
) -> Examples:
    """Rate `positives` [n, 3], `negatives` [m, 3], and corruptions that `true` lacks."""
    corruptions = _build_corruptions(positives, true)
    if len(corruptions) < len(positives):  # Too few positives share a relation.
        corruptions = _build_corruptions(positives, true, rates)
    parts = (positives, corruptions, negatives)
    ratings: Ratings = rates.rate(torch.cat(parts), on_progress)
    return Examples(
        *map(ratings.select, torch.arange(len(ratings.triples)).split([*map(len, parts)]))
    )


def _build_corruptions(
    positives: Tensor, true: AnswerIndex, rates: RateEstimator | None = None
) -> Tensor:
    """Give each positive the tails of random other triples of its relation.

    These are positives too, whose queries are scored anyway; with `rates`, they are its graph's.
    """
    donors = positives
    if rates is not None:
        graph = rates.predictor.graph
        donors = torch.stack([graph.source, graph.relation, graph.target], dim=1).cpu()
    donors = donors[donors[:, 1].argsort(stable=True)]
    triples = positives.repeat(_CORRUPTIONS_PER_FACT, 1)
    relations, donor_relations = triples[:, 1].contiguous(), donors[:, 1].contiguous()
    starts = torch.searchsorted(donor_relations, relations)
    sizes = torch.searchsorted(donor_relations, relations, right=True) - starts
    draws = torch.randint(2**31, sizes.shape, generator=torch.Generator().manual_seed(0))
    triples[:, 2] = donors[(starts + draws % sizes.clamp(min=1)).clamp(max=len(donors) - 1), 2]
    return triples[(sizes > 0) & (triples[:, 0] != triples[:, 2]) & ~true.contains(*triples.T)]
