"""Pretraining data: random subgraphs of several graphs, with held-out triples as their targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuralkg_sf.config.pretraining import MIN_HOLDOUT, PretrainingOptions
from neuralkg_sf.data import subgraphs
from neuralkg_sf.data.answer_index import AnswerIndex
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.data.sampling import Batch, derive_seed

# Consecutive steps take turns among this many episodes, each of which serves this many steps.
_POOL_SIZE, _STEPS_PER_EPISODE = 8, 6
# Queries of one relation share its vectors and its base instance.
_QUERIES_PER_RELATION = 2


@dataclass(frozen=True, eq=False)
class Corpus:
    """The graphs of a pretraining run.

    Attributes:
        options: How episodes are drawn.
        triples: Each pretraining graph's distinct training triples, [n, 3].
        validation: The graphs on whose validation splits the weights are selected, by name.
    """

    options: PretrainingOptions
    triples: list[Tensor]
    validation: dict[str, Dataset]


class Episode(NamedTuple):
    """A message graph, and directed `targets` [n, 3] that it lacks, sorted by relation."""

    graph: Graph
    targets: Tensor
    target_answers: AnswerIndex
    known: AnswerIndex


class EpisodeSampler:
    """Gives any step's batch from the seed alone.

    Args:
        corpus: The graphs.
        batch_size: Queries per step in each process.
        seed: The run's seed.
        total_steps: The run's length, over which episodes grow.
        device: The device of the batches.
    """

    def __init__(
        self, corpus: Corpus, batch_size: int, seed: int, total_steps: int, device: torch.device
    ) -> None:
        self._corpus, self._batch_size, self._seed = corpus, batch_size, seed
        self._total_steps, self._device = total_steps, device
        self._pool: dict[int, tuple[int, Episode]] = {}

    def sample(self, step: int, rank: int = 0) -> Batch:
        """Return the batch of one process at `step`. Its candidates are all entities."""
        slot = step % _POOL_SIZE
        first_step = step - step % (_POOL_SIZE * _STEPS_PER_EPISODE) + slot
        if slot not in self._pool or self._pool[slot][0] != first_step:
            self._pool[slot] = first_step, self._sample_episode(first_step, rank)
        graph, targets, target_answers, known = self._pool[slot][1]
        generator = np.random.default_rng(derive_seed(self._seed, "negatives", step, rank))
        starts = generator.integers(len(targets), size=(self._batch_size, 1))
        rows = (starts + np.arange(_QUERIES_PER_RELATION)).flatten()[: self._batch_size]
        heads, relations, tails = targets[torch.from_numpy(rows % len(targets))].unbind(1)
        # A query's other targets cost nothing to score, and lower the gradient's variance.
        target_mask = heads.new_zeros(len(heads), graph.num_nodes, dtype=torch.bool)
        target_mask[target_answers.find_answers(heads, relations)] = True
        known_cells = torch.stack(known.find_answers(heads, relations))
        return Batch(graph, heads, relations, known_cells, tails, target_mask=target_mask)

    def _sample_episode(self, step: int, rank: int) -> Episode:
        # All processes draw the same graph and size, so that none waits long for the others.
        generator = np.random.default_rng(derive_seed(self._seed, "order", step))
        options, graphs = self._corpus.options, self._corpus.triples
        weights = np.array(options.graph_weights or [1.0] * len(graphs))
        graph_index = generator.choice(len(graphs), p=weights / weights.sum())
        triples = graphs[graph_index].numpy()
        growth = min(1.0, step / max(1, self._total_steps) / options.growth_fraction)
        limit = options.first_max_triples ** (1 - growth) * options.max_triples**growth
        triple_count = options.min_triples * (limit / options.min_triples) ** generator.random()
        is_crawled = generator.random() < options.crawl_rate
        pair_rate = options.pair_holdout_rates[graph_index] if options.pair_holdout_rates else 0
        holds_out_pairs = generator.random() < pair_rate
        generator = np.random.default_rng(derive_seed(self._seed, "order", step, rank + 1))
        if is_crawled:
            triple_count = options.min_triples * 4 ** generator.random()
            triples = subgraphs.crawl_subgraph(triples, int(triple_count), generator)
        else:
            triples = subgraphs.thin_triples(triples, generator, options.min_triples)
            triples = subgraphs.grow_subgraph(triples, int(triple_count), generator)
        triples = subgraphs.merge_relations(triples, generator)
        select_targets = subgraphs.select_first_triples
        if is_crawled:
            select_targets = subgraphs.select_triples_outside_tree
        elif holds_out_pairs and len(triples) > options.first_max_triples:
            select_targets = subgraphs.select_pairs
        return _build_episode(triples, options.max_holdout, select_targets, generator, self._device)


def _build_episode(
    triples: np.ndarray,
    max_holdout: float,
    select_targets: Callable[[np.ndarray, int], np.ndarray],
    generator: np.random.Generator,
    device: torch.device,
) -> Episode:
    """Renumber `triples` [n, 3], hold some out as targets, and sometimes add false edges."""
    entities, entity_ids = np.unique(triples[:, ::2], return_inverse=True)
    relations, relation_ids = np.unique(triples[:, 1], return_inverse=True)
    triples = generator.permutation(np.insert(entity_ids.reshape(-1, 2), 1, relation_ids, axis=1))
    holdout = generator.uniform(MIN_HOLDOUT, max_holdout)
    is_target = select_targets(triples, 1 + int(len(triples) * holdout))
    targets, messages = triples[is_target], triples[~is_target]
    if generator.random() < 0.2:
        noise = subgraphs.corrupt_tails(messages, triples, generator)
        messages = np.concatenate([messages, noise])
    is_connected = np.bincount(messages[:, ::2].flatten(), minlength=len(entities)) > 0
    is_answerable = is_connected[targets[:, ::2]].all(1)
    splits = (messages, targets[is_answerable] if is_answerable.any() else targets, targets)
    names = [""] * len(entities), [""] * len(relations)
    dataset = Dataset(*names, *(torch.from_numpy(split).to(device) for split in splits))  # type: ignore[arg-type]
    directed = dataset.add_inverse_triples(dataset.valid)
    directed = directed[directed[:, 1].argsort(stable=True)]
    target_answers = dataset.build_answer_index(dataset.valid)
    return Episode(dataset.graph, directed, target_answers, dataset.known)
