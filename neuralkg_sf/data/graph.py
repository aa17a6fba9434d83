"""The message graph, as edge lists sorted by the receiving node."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Graph:
    """Edge e carries a message from `source[e]` to `target[e]` under `relation[e]`.

    Edges are sorted by target, so node v receives edges `offsets[v]` to `offsets[v + 1]`.

    Attributes:
        edge_id: Each edge's index among the training triples and their inverses, [E].
        mask: [E], from `mask_edges`. An edge where it is False keeps its index, but counts in no
            degree and carries no message.
        unmasked: The graph on which `mask_edges` was called, whose cached indices still hold.
        num_relations: The number of relations, if each edge has an inverse; inverses included.
    """

    num_nodes: int
    source: Tensor
    relation: Tensor
    target: Tensor
    edge_id: Tensor
    mask: Tensor | None = None
    unmasked: "Graph | None" = None
    num_relations: int | None = None

    @classmethod
    def from_triples(
        cls, triples: Tensor, num_nodes: int, edge_id: Tensor | None = None
    ) -> "Graph":
        """Build a graph with an edge for each (source, relation, target) row of `triples`."""
        order = triples[:, 2].argsort(stable=True)
        source, relation, target = triples[order].T.contiguous()
        return cls(
            num_nodes, source, relation, target, order if edge_id is None else edge_id[order]
        )

    @classmethod
    def from_pairs(cls, edges: Tensor, num_nodes: int) -> "Graph":
        """Build a graph with an edge of relation 0 for each (source, target) column of `edges`."""
        source, target = edges
        return cls.from_triples(
            torch.stack([source, torch.zeros_like(source), target], 1), num_nodes
        )

    def _map_columns(self, function: Callable[[Tensor], Tensor]) -> "Graph":
        columns = (self.source, self.relation, self.target, self.edge_id)
        source, relation, target, edge_id = map(function, columns)
        return Graph(
            self.num_nodes, source, relation, target, edge_id, num_relations=self.num_relations
        )

    def select_edges(self, is_kept: Tensor) -> "Graph":
        """Return a new, unmasked graph of the edges where `is_kept` [E] is True."""
        kept = self.apply_mask(is_kept).nonzero().squeeze(1)
        return self._map_columns(lambda column: column.index_select(0, kept))

    def mask_edges(self, is_kept: Tensor) -> "Graph":
        """Like `select_edges`, but with unchanged shapes, so that a GPU need not synchronize."""
        return replace(self, mask=self.apply_mask(is_kept), unmasked=self.unmasked or self)

    def apply_mask(self, values: Tensor) -> Tensor:
        """Zero the `values` [E] of masked edges."""
        return values if self.mask is None else values * self.mask

    def compact(self) -> "Graph":
        """Return an equivalent graph without a mask."""
        return self if self.mask is None else self.select_edges(self.mask)

    def with_relations(self, relation: Tensor) -> "Graph":
        """Return the same edges under other relations, [E]."""
        graph = Graph(self.num_nodes, self.source, relation, self.target, self.edge_id)
        return graph if self.mask is None else graph.mask_edges(self.mask)

    def to(self, device: torch.device) -> "Graph":
        """Return the graph on `device`."""
        if self.source.device == device:
            return self
        moved = self._map_columns(lambda column: column.to(device))
        return moved if self.mask is None else moved.mask_edges(self.mask.to(device))

    @property
    def has_all_edges(self) -> bool:
        """Whether `edge_id` has no gap. Removing a triple with its inverse leaves one."""
        return not (self.edge_id >= len(self.edge_id)).any()

    @cached_property
    def is_kept(self) -> Tensor:
        """`mask`, or all True if there is none: [E]."""
        return torch.ones_like(self.target, dtype=torch.bool) if self.mask is None else self.mask

    @cached_property
    def degree(self) -> Tensor:
        """The number of unmasked edges that each node receives, [N]."""
        if self.target.is_cpu and self.mask is None:
            return torch.bincount(self.target, minlength=self.num_nodes)
        # On a GPU, bincount synchronizes.
        counts = torch.ones_like(self.target) if self.mask is None else self.mask.long()
        return counts.new_zeros(self.num_nodes).index_add_(0, self.target, counts)

    @cached_property
    def max_degree(self) -> int:
        """The largest degree, masked edges included."""
        return self.unmasked.max_degree if self.unmasked else int(self.degree.max())

    @cached_property
    def mean_weights(self) -> Tensor:
        """1 / degree(target) for each edge, or 0 if it is masked: [E], in float64."""
        weights = self.degree.clamp(min=1).double().reciprocal().index_select(0, self.target)
        return self.apply_mask(weights)

    @cached_property
    def without_loops(self) -> "Graph":
        """The graph without the edges from a node to itself."""
        return self.select_edges(self.source != self.target)

    @cached_property
    def offsets(self) -> Tensor:
        """The index of each node's first edge, then the number of edges: [N + 1]."""
        return self.unmasked.offsets if self.unmasked else compute_offsets(self.degree)

    @cached_property
    def queries(self) -> tuple[Tensor, ...]:
        """`find_unique_queries` of the edges' (source, relation) pairs."""
        if self.unmasked:
            return self.unmasked.queries
        return find_unique_queries(self.source, self.relation, self.num_nodes)

    def softmax(self, scores: Tensor) -> Tensor:
        """Normalize edge `scores` [E] to sum to 1 at each receiving node. It ignores the mask."""
        zeros, target = scores.new_zeros(self.num_nodes), self.target
        maxima = zeros.scatter_reduce(0, target, scores.detach(), "amax", include_self=False)
        powers = (scores - maxima.index_select(0, target)).exp()
        return powers / zeros.index_add(0, target, powers).index_select(0, target)

    def find_incoming_edges(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return (index into `nodes`, edge) for every unmasked edge that `nodes` receive."""
        index, edge = expand_ranges(self.offsets[nodes], self.offsets.diff()[nodes])
        if self.mask is None:
            return index, edge
        is_kept = self.mask[edge]
        return index[is_kept], edge[is_kept]


def compute_offsets(counts: Tensor) -> Tensor:
    """Return the start of each of several consecutive ranges, then the end of the last."""
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])


def expand_ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return (i, j) for every j from `starts[i]` up to `starts[i] + counts[i]`."""
    range_index = torch.repeat_interleave(counts)
    shift = starts - compute_offsets(counts)[:-1]
    return range_index, torch.arange(len(range_index), device=counts.device) + shift[range_index]


def find_unique_queries(heads: Tensor, relations: Tensor, num_entities: int) -> tuple[Tensor, ...]:
    """Return the unique heads and relations, sorted by relation, and each input's index."""
    keys, inverse = torch.unique(relations * num_entities + heads, return_inverse=True)
    return keys % num_entities, keys // num_entities, inverse
