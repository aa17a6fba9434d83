"""Training batches for a GPU: sampled on the device, with edge masks and static shapes."""

import math
from functools import cached_property

import torch
from torch import Tensor

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.data.sampling import Batch, Sampler


class DeviceSampler(Sampler):
    """A `Sampler` whose randomness, apart from the order of examples, is the device's generator.

    The losses against all entities have as many known cells as their queries have answers, and
    are left to the base class.
    """

    @property
    def has_static_shapes(self) -> bool:
        """Whether `build_batch` never synchronizes, and always gives the same shapes."""
        return not self._scores_all_entities and self._options.message_graph != "half_batch"

    def sample(self, step: int, rank: int = 0) -> Batch:
        if self._scores_all_entities:
            return super().sample(step, rank)
        return self.build_batch(self.get_indices(step, rank))

    def build_batch(self, indices: Tensor) -> Batch:
        """Return the batch of the examples at `indices`, for a sampled loss."""
        options, entities = self._options, None
        triples, query_keys, edge_keys = self._example_table[indices].split([3, 1, 1], dim=1)
        if options.message_graph == "half_batch":
            triples, graph, entities = self._build_half_graph(triples, indices)
        else:
            graph = self._mask_edges(edge_keys[:, 0])
        heads, relations, tails = triples.unbind(1)
        columns = [tails[:, None], heads[:, None]] if options.self_negative else [tails[:, None]]
        if not options.shared_negatives:
            shape = (len(heads), self._num_negatives)
            columns.append(torch.randint(graph.num_nodes, shape, device=self._device))
        candidates = all_candidates = torch.cat(columns, dim=1)
        shared = None
        if options.shared_negatives:
            chunk_size = math.ceil(len(heads) / options.negative_draws)
            # The top k of uniform values are a sample without replacement.
            shape = (math.ceil(len(heads) / chunk_size), graph.num_nodes)
            count = min(self._num_negatives, graph.num_nodes)
            shared = torch.rand(shape, device=self._device).topk(count, sorted=False).indices
            by_query = shared[:, None].expand(-1, chunk_size, -1).flatten(0, 1)[: len(heads)]
            all_candidates = torch.cat([candidates, by_query], dim=1)
        if self._answers_compete:
            is_excluded = all_candidates == tails[:, None]
        else:
            candidate_ids = all_candidates if entities is None else entities[all_candidates]
            is_excluded = self._answers.contains_keys(query_keys + candidate_ids)
        is_excluded[:, 0].zero_()
        target_index = torch.zeros_like(tails)
        return Batch(
            graph, heads, relations, is_excluded, target_index, candidates, shared, entities
        )

    def _mask_edges(self, removed: Tensor) -> Graph:
        """Mask the edges whose key has an index in `removed`, counted from 1."""
        graph, rate = self._dataset.graph, self._options.rm_rate
        if self._options.message_graph == "all":
            return graph
        keys, edge_key_index = self._edge_keys
        if rate < 1:  # Index 0 belongs to no edge.
            removed = removed * (torch.rand(len(removed), device=self._device) < rate)
        is_kept = keys.new_ones(len(keys) + 1, dtype=torch.bool).index_fill_(0, removed, False)
        return graph.mask_edges(is_kept[1:].index_select(0, edge_key_index))

    @cached_property
    def _example_table(self) -> Tensor:
        """Each example's triple, its query's key, and its edge key's index from 1: [n, 5]."""
        examples = self._examples
        query_keys = self._answers.compute_query_keys(examples[:, 0], examples[:, 1])
        edge_keys = torch.searchsorted(self._edge_keys[0], self._compute_keys(examples)) + 1
        return torch.column_stack([examples, query_keys, edge_keys])
