"""A graph's distinct edges, grouped by source and relation."""

from typing import NamedTuple

import torch
from torch import Tensor

from neuralkg_sf.data.graph import Graph, compute_offsets, expand_ranges


class GroupedEdges(NamedTuple):
    """The E distinct edges of a graph with inverses, sorted by source, relation and target.

    A *group* is the edges of one source under one relation, so its targets answer one query. With
    R relations, the inverse of r is (r + R / 2) mod R. All tensors are on the CPU.

    Attributes:
        target: [E].
        edge_group: Each edge's group, [E].
        inverse_group: The group of each edge's inverse, [E].
        graph_edge: The index of each edge's first copy in the graph, [E].
        edge_offsets: Each node's first edge, then E: [N + 1].
        group_source: [G].
        group_relation: [G].
        group_offsets: Each group's first edge, then E: [G + 1].
        node_groups: Each node's first group, then G: [N + 1].
    """

    target: Tensor
    edge_group: Tensor
    inverse_group: Tensor
    graph_edge: Tensor
    edge_offsets: Tensor
    group_source: Tensor
    group_relation: Tensor
    group_offsets: Tensor
    node_groups: Tensor

    @classmethod
    def from_graph(cls, graph: Graph, num_relations: int) -> "GroupedEdges":
        """Index an unmasked `graph` on the CPU, whose `num_relations` include the inverses."""
        num_nodes = graph.num_nodes
        keys = (graph.source * num_relations + graph.relation) * num_nodes + graph.target
        keys, order = keys.sort(stable=True)
        keys, copy_counts = keys.unique_consecutive(return_counts=True)
        group_keys, edge_group, group_sizes = (keys // num_nodes).unique_consecutive(
            return_inverse=True, return_counts=True
        )
        target, group_offsets = keys % num_nodes, compute_offsets(group_sizes)
        group_source, group_relation = group_keys // num_relations, group_keys % num_relations
        inverse_relation = ((group_relation + num_relations // 2) % num_relations)[edge_group]
        inverse_group = torch.searchsorted(group_keys, target * num_relations + inverse_relation)
        node_groups = compute_offsets(group_source.bincount(minlength=num_nodes))
        return cls(
            target,
            edge_group,
            inverse_group.clamp_(max=len(group_keys) - 1),
            order[compute_offsets(copy_counts)[:-1]],
            group_offsets[node_groups],
            group_source,
            group_relation,
            group_offsets,
            node_groups,
        )

    def find_node_edges(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return (index into `nodes`, edge) for every edge that leaves one of `nodes`."""
        return expand_offsets(self.edge_offsets, nodes)

    def find_group_edges(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Return (index into `groups`, edge) for every edge of `groups`."""
        return expand_offsets(self.group_offsets, groups)

    def get_relations(self, edges: Tensor) -> Tensor:
        """Return the relation of each of `edges`."""
        return self.group_relation[self.edge_group[edges]]


def count_range_items(offsets: Tensor, ranges: Tensor) -> Tensor:
    """Return the length of each of `ranges`, whose boundaries are `offsets`."""
    return offsets[ranges + 1] - offsets[ranges]


def expand_offsets(offsets: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    """Return (i, j) for every j from `offsets[ranges[i]]` up to `offsets[ranges[i] + 1]`."""
    return expand_ranges(offsets[ranges], count_range_items(offsets, ranges))
