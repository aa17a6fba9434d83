"""Which entities answer a query, without a queries × entities matrix."""

import torch
from torch import Tensor

from neuralkg_sf.data.graph import expand_ranges


class AnswerIndex:
    """A set of `triples` [n, 3], as sorted integer keys in which a query's answers are adjacent."""

    def __init__(self, triples: Tensor, num_entities: int, num_relations: int) -> None:
        self._num_entities = num_entities
        self._num_relations = num_relations
        keys = self.compute_query_keys(triples[:, 0], triples[:, 1]) + triples[:, 2]
        # A sentinel above all keys keeps every search result in range.
        sentinel = keys.new_full((1,), torch.iinfo(keys.dtype).max)
        self._keys = torch.cat([keys.unique(), sentinel])

    def __len__(self) -> int:
        return len(self._keys) - 1

    def compute_query_keys(self, heads: Tensor, relations: Tensor) -> Tensor:
        """Return each query's key. A triple's key is its query's plus its tail."""
        return (heads * self._num_relations + relations) * self._num_entities

    def find_answers(self, heads: Tensor, relations: Tensor) -> tuple[Tensor, Tensor]:
        """Return (index of the query, entity) for every answer to these queries."""
        query_keys = self.compute_query_keys(heads, relations)
        starts = torch.searchsorted(self._keys, query_keys)
        ends = torch.searchsorted(self._keys, query_keys + self._num_entities)
        query_index, key_index = expand_ranges(starts, ends - starts)
        return query_index, self._keys[key_index] % self._num_entities

    def contains(self, heads: Tensor, relations: Tensor, tails: Tensor) -> Tensor:
        """Return which triples are in the set. The three arguments broadcast."""
        return self.contains_keys(self.compute_query_keys(heads, relations) + tails)

    def contains_keys(self, keys: Tensor) -> Tensor:
        """Return which triple `keys` are in the set."""
        return self._keys[torch.searchsorted(self._keys, keys)] == keys
