"""Training batches: queries, their candidates, and the graph that carries a step's messages."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from neuralkg_sf.config.options import LossOptions
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.graph import Graph, find_unique_queries

Stream = Literal["order", "negatives", "dropout", "gate", "evaluation"]


def derive_seed(seed: int, stream: Stream, step: int = 0, rank: int = 0) -> int:
    """Seed one random stream at one step, so that streams are independent and runs can resume."""
    sequence = np.random.SeedSequence([seed, get_args(Stream).index(stream), step, rank])
    return int(sequence.generate_state(1)[0])


@dataclass(frozen=True)
class Batch:
    """B tail queries. The score matrix has the columns [candidates, shared], or one per entity.

    Attributes:
        graph: The message graph.
        heads: [B].
        relations: [B].
        known: The (row, column) cells that hold a training triple, the target's included:
            [2, cells]. With `answers_compete`, only those that hold the target entity. Or, with
            static shapes, a Boolean mask of those cells without the targets: [B, columns].
        target_index: The target's column, [B]; None if all known cells are targets.
        candidates: Each query's own candidates, the target first: [B, k].
        shared_candidates: Those of each of G equal chunks of the batch, [G, K].
        entities: Each node's entity, if the graph has only some.
        target_mask: If all entities are candidates, each query's targets, over which a softmax
            loss is averaged: [B, N].
    """

    graph: Graph
    heads: Tensor
    relations: Tensor
    known: Tensor
    target_index: Tensor | None = None
    candidates: Tensor | None = None
    shared_candidates: Tensor | None = None
    entities: Tensor | None = None
    target_mask: Tensor | None = None

    def get_triples(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the heads, relations and tails of the batch's true triples."""
        if self.target_index is None:
            rows, tails = self.known
            return self.heads[rows], self.relations[rows], tails
        tails = self.target_index if self.candidates is None else self.candidates[:, 0]
        return self.heads, self.relations, tails

    def select(self, rows: Tensor) -> "Batch":
        """Return the queries at `rows`, on the same graph and with the same shared candidates."""
        if self.known.dtype == torch.bool:
            known = self.known[rows]
        else:
            new_row = torch.full_like(self.heads, -1)
            new_row[rows] = torch.arange(len(rows), device=rows.device)
            known = torch.stack([new_row[self.known[0]], self.known[1]])
            known = known[:, known[0] >= 0]
        return replace(
            self,
            heads=self.heads[rows],
            relations=self.relations[rows],
            known=known,
            target_index=None if self.target_index is None else self.target_index[rows],
            candidates=None if self.candidates is None else self.candidates[rows],
            target_mask=None if self.target_mask is None else self.target_mask[rows],
        )


class BatchSampler:
    """Gives each step's example indices, from a new seeded permutation in each epoch."""

    def __init__(
        self, num_examples: int, batch_size: int, seed: int, device: torch.device | str = "cpu"
    ) -> None:
        self.batch_size = min(batch_size, num_examples)
        self.steps_per_epoch = math.ceil(num_examples / batch_size)
        self._num_examples = num_examples
        self._seed = seed
        self._epoch = -1
        self._batches = torch.empty(0, device=device)

    def get_indices(self, step: int) -> Tensor:
        """Return the examples of `step`, [batch_size]."""
        epoch, index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            generator = np.random.default_rng(derive_seed(self._seed, "order", epoch))
            # The last batch is padded from the start, as a tiny one would give a noisy step.
            shape = (self.steps_per_epoch, self.batch_size)
            batches = np.resize(generator.permutation(self._num_examples), shape)
            self._epoch, self._batches = epoch, torch.from_numpy(batches).to(self._batches.device)
        return self._batches[index]


class Sampler:
    """Gives any step's batch, from the seed and the training triples alone, on their device.

    Args:
        dataset: Only its training split is read.
        options: The loss, the negatives and the message graph.
        batch_size: Queries per step in each process.
        seed: The run's seed.
        process_count: The number of processes that share each step's examples.
    """

    def __init__(
        self,
        dataset: Dataset,
        options: LossOptions,
        batch_size: int,
        seed: int,
        process_count: int = 1,
    ) -> None:
        self._dataset = dataset
        self._options = options
        self._device = dataset.train.device
        self._process_count = process_count
        self._num_negatives = options.num_neg * (2 if options.two_sided else 1)
        self._answers_compete = options.answers_compete and options.loss_name.endswith("softmax")
        self._scores_all_entities = options.loss_name.startswith("all_")
        self._seed = seed
        self._answers = dataset.build_answer_index(dataset.train)
        self._examples = dataset.add_inverse_triples(dataset.train)
        if options.loss_name == "all_bce":  # An example is then a query with all its answers.
            queries = find_unique_queries(
                self._examples[:, 0], self._examples[:, 1], dataset.num_entities
            )
            self._examples = torch.stack(queries[:2], dim=1)
        self.batch_sampler = BatchSampler(
            len(self._examples), batch_size * process_count, seed, self._device
        )

    def get_indices(self, step: int, rank: int = 0) -> Tensor:
        """Return the examples of one process at `step`."""
        indices = self.batch_sampler.get_indices(step)
        return indices[rank % len(indices) :: self._process_count]

    def sample(self, step: int, rank: int = 0) -> Batch:
        """Return the batch of one process at `step`."""
        indices = self.get_indices(step, rank)
        examples = self._examples[indices]
        generator = np.random.default_rng(derive_seed(self._seed, "negatives", step, rank))
        if self._scores_all_entities:
            return self._build_full_batch(examples, generator)
        if self._options.message_graph != "half_batch":
            graph = self._remove_edges(examples, generator)
            return self._build_sampled_batch(examples, graph, None, generator)
        return self._build_sampled_batch(*self._build_half_graph(examples, indices), generator)

    def _build_half_graph(self, examples: Tensor, indices: Tensor) -> tuple[Tensor, Graph, Tensor]:
        """Return the renumbered examples, the graph of their first half, and its entities."""
        entities, nodes = torch.unique(examples[:, ::2], return_inverse=True)
        triples = torch.stack([nodes[:, 0], examples[:, 1], nodes[:, 1]], dim=1)
        half = len(triples) // 2  # The batch is in random order already.
        return triples, Graph.from_triples(triples[:half], len(entities), indices[:half]), entities

    def _build_full_batch(self, examples: Tensor, generator: np.random.Generator) -> Batch:
        """Build a batch whose candidates are all entities."""
        heads, relations = examples[:, 0], examples[:, 1]
        rows, answers = self._find_excluded(examples)
        known = torch.stack([rows, answers])
        if self._options.loss_name == "all_softmax":
            graph = self._remove_edges(examples, generator)
            return Batch(graph, heads, relations, known, examples[:, 2])
        triples = torch.stack([heads[rows], relations[rows], answers], dim=1)
        return Batch(self._remove_edges(triples, generator), heads, relations, known)

    def _build_sampled_batch(
        self, triples: Tensor, graph: Graph, entities: Tensor | None, generator: np.random.Generator
    ) -> Batch:
        options, (heads, relations, tails) = self._options, triples.unbind(1)
        entity = (
            torch.arange(graph.num_nodes, device=self._device) if entities is None else entities
        )
        candidates = torch.stack([tails, heads] if options.self_negative else [tails], dim=1)
        if not options.shared_negatives:
            negatives = generator.integers(graph.num_nodes, size=(len(heads), self._num_negatives))
            candidates = torch.cat([candidates, torch.from_numpy(negatives).to(heads)], dim=1)
        if self._answers_compete:
            is_known = candidates == tails[:, None]
        else:
            queries = entity[heads, None], relations[:, None]
            is_known = self._answers.contains(*queries, entity[candidates])
        known, shared = is_known.nonzero().T, None
        if options.shared_negatives:
            count = min(self._num_negatives, graph.num_nodes)
            chunk_size = math.ceil(len(triples) / options.negative_draws)
            samples = [
                generator.choice(graph.num_nodes, count, replace=False)
                for _ in range(0, len(triples), chunk_size)
            ]
            shared = torch.from_numpy(np.stack(samples)).to(heads)
            entity_column = heads.new_full((len(shared), self._dataset.num_entities), -1)
            columns = candidates.shape[1] + torch.arange(count, device=self._device)
            entity_column.scatter_(1, entity[shared], columns.expand_as(shared))
            rows, answers = self._find_excluded(
                torch.stack([entity[heads], relations, entity[tails]], dim=1)
            )
            cells = torch.stack([rows, entity_column[rows // chunk_size, answers]])
            known = torch.cat([known, cells[:, cells[1] >= 0]], dim=1)
        target_index = torch.zeros_like(tails)
        return Batch(graph, heads, relations, known, target_index, candidates, shared, entities)

    def _find_excluded(self, examples: Tensor) -> tuple[Tensor, Tensor]:
        """Return (index of the example, entity) for each entity that is no negative for it."""
        if self._answers_compete:
            return torch.arange(len(examples), device=self._device), examples[:, 2]
        return self._answers.find_answers(examples[:, 0], examples[:, 1])

    def _remove_edges(self, triples: Tensor, generator: np.random.Generator) -> Graph:
        """Remove the triples' edges with duplicates and inverses, or all between their ends."""
        graph, rate = self._dataset.graph, self._options.rm_rate
        if rate < 1:
            triples = triples[torch.from_numpy(generator.random(len(triples)) < rate)]
        if self._options.message_graph == "all" or not len(triples):
            return graph
        keys, edge_key_index = self._edge_keys
        is_kept = torch.ones_like(keys, dtype=torch.bool)
        is_kept[torch.searchsorted(keys, self._compute_keys(triples))] = False
        return graph.select_edges(is_kept.index_select(0, edge_key_index))

    def _compute_keys(self, triples: Tensor) -> Tensor:
        """Edges with equal keys are removed together. An edge has the key of its inverse."""
        dataset = self._dataset
        heads, relations, tails = dataset.add_inverse_triples(triples).unbind(1)
        keys = tails * dataset.num_entities + heads
        if self._options.message_graph != "without_pairs":
            keys = keys * dataset.num_directed_relations + relations
        return keys.view(2, -1).amin(0)

    @cached_property
    def _edge_keys(self) -> tuple[Tensor, Tensor]:
        """The sorted unique keys, and each edge's index among them."""
        graph = self._dataset.graph
        keys = self._compute_keys(torch.stack([graph.source, graph.relation, graph.target], 1))
        return keys.unique(return_inverse=True)
