"""Maps a message graph's edges to the facts that they represent."""

import torch
from torch import Tensor

from neuralkg_sf.data.graph import Graph


class FactIndex:
    """Numbers the distinct facts of a graph. A fact's inverse edge and duplicates share its id.

    Args:
        graph: A message graph with inverse edges.
        num_relations: The number of relations, inverses excluded.

    Attributes:
        edge_fact: Each edge's fact id, [E].
    """

    def __init__(self, graph: Graph, num_relations: int) -> None:
        self._num_nodes, self._num_relations = graph.num_nodes, num_relations
        keys = self._compute_keys(graph.source, graph.relation, graph.target)
        self._keys, self.edge_fact = keys.unique(return_inverse=True)

    def __len__(self) -> int:
        return len(self._keys)

    def find_ids(self, triples: Tensor) -> Tensor:
        """Return the fact id of each directed triple of [n, 3], or -1 if the graph lacks it."""
        keys = self._compute_keys(*triples.to(self._keys.device).T)
        ids = torch.searchsorted(self._keys, keys).clamp(max=len(self) - 1)
        return torch.where(self._keys[ids] == keys, ids, -1).to(triples.device)

    def get_triples(self) -> Tensor:
        """Return every fact as (head, relation, tail), [facts, 3], in the order of the ids."""
        queries, tails = self._keys // self._num_nodes, self._keys % self._num_nodes
        heads, relations = queries // self._num_relations, queries % self._num_relations
        return torch.stack([heads, relations, tails], dim=1)

    def _compute_keys(self, sources: Tensor, relations: Tensor, targets: Tensor) -> Tensor:
        is_inverse = relations >= self._num_relations
        heads, tails = targets.where(is_inverse, sources), sources.where(is_inverse, targets)
        queries = heads * self._num_relations + relations % self._num_relations
        return queries * self._num_nodes + tails
