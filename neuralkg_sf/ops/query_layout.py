"""The layout of NBFNet's states: which (instance, node) pairs have a row at a layer.

An *instance* is one forward pass over the graph: that of a query, or a *base* instance, which has
no source and which a group of queries shares. Where a query has no row for a node, its state
equals that of its base instance.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from neuralkg_sf.data.graph import Graph


@dataclass(frozen=True, eq=False)
class QueryLayout:
    """The C instances of a batch. Each group has its base instance first, then its queries.

    Attributes:
        group: Each instance's group, [C].
        base: Each instance's base instance, [C].
        source: Each instance's source entity, [C]; -1 for a base instance.
        query_instance: Each query's instance, [B].
    """

    group: Tensor
    base: Tensor
    source: Tensor
    query_instance: Tensor

    @classmethod
    def from_queries(cls, sources: Tensor, groups: Tensor, num_groups: int) -> "QueryLayout":
        """Arrange queries from their `sources` [B] and `groups` [B], none of which is empty."""
        query_instance = groups.argsort(stable=True).argsort().add_(groups).add_(1)
        source = sources.new_full((len(sources) + num_groups,), -1)
        source.index_copy_(0, query_instance, sources)
        group = (source < 0).cumsum(0).sub_(1)
        return cls(group, torch.searchsorted(group, group), source, query_instance)


@dataclass(frozen=True, eq=False)
class NodeIndex:
    """The rows of one layer's states, sorted by instance and then by node.

    Attributes:
        offsets: The first row of each instance, then the number of rows: [C + 1].
        node: Each row's node, [rows].
    """

    offsets: Tensor
    node: Tensor

    @cached_property
    def instance(self) -> Tensor:
        """Each row's instance, [rows]."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.node))

    def find_rows(
        self, instance: Tensor, node: Tensor, layout: QueryLayout, num_nodes: int
    ) -> Tensor:
        """Return the row with each pair's state: its own, or else its base instance's.

        `instance` and `node` broadcast.
        """
        row_keys = self.instance * num_nodes + self.node
        keys = instance * num_nodes + node
        own_row = torch.searchsorted(row_keys, keys).clamp(max=len(row_keys) - 1)
        base_row = torch.searchsorted(row_keys, layout.base[instance] * num_nodes + node)
        return torch.where(row_keys[own_row] == keys, own_row, base_row)

    def get_row_table(self, layout: QueryLayout, num_nodes: int) -> Tensor:
        """Return `find_rows` of every pair, or -1 where there is none: [C, N] in int32."""
        table = self.node.new_full((len(layout.base), num_nodes), -1, dtype=torch.int32)
        table[self.instance, self.node] = torch.arange(len(self.node), device=table.device).int()
        return torch.where(table < 0, table[layout.base], table)


@dataclass(frozen=True, eq=False)
class TabulatedNodeIndex(NodeIndex):
    """A `NodeIndex` whose `instance` and row table were computed with it."""

    row_instance: Tensor
    row_table: Tensor

    @cached_property
    def instance(self) -> Tensor:
        return self.row_instance

    def find_rows(
        self, instance: Tensor, node: Tensor, layout: QueryLayout, num_nodes: int
    ) -> Tensor:
        return self.row_table[instance, node].long()

    def get_row_table(self, layout: QueryLayout, num_nodes: int) -> Tensor:
        return self.row_table


@dataclass(frozen=True, eq=False)
class LayerSubgraph:
    """One layer's computation, from the states in `inputs` to those in `outputs`.

    Attributes:
        input_row: For each output row, the input row with the same node's state.
        is_first: Whether this is the first layer, in which base instances send only zeros.
    """

    graph: Graph
    layout: QueryLayout
    inputs: NodeIndex
    outputs: NodeIndex
    input_row: Tensor
    is_first: bool = False

    @classmethod
    def from_indices(
        cls, graph: Graph, layout: QueryLayout, inputs: NodeIndex, outputs: NodeIndex
    ) -> "LayerSubgraph":
        """Build the subgraph from `inputs` to `outputs`."""
        input_row = inputs.find_rows(outputs.instance, outputs.node, layout, graph.num_nodes)
        return cls(graph, layout, inputs, outputs, input_row)

    @classmethod
    def for_base(cls, graph: Graph) -> "LayerSubgraph":
        """Build the subgraph of one base instance with a row for every node."""
        nodes = torch.arange(graph.num_nodes, device=graph.source.device)
        rows, zero = NodeIndex(nodes.new_tensor([0, len(nodes)]), nodes), nodes[:1]
        return cls(graph, QueryLayout(zero, zero, zero - 1, zero[:0]), rows, rows, nodes)

    @property
    def sends_zeros(self) -> Tensor:
        """Whether all of an instance's messages are zero, so that a kernel may skip them: [C]."""
        return (self.layout.source < 0) & self.is_first

    def find_input_rows(self, instance: Tensor, node: Tensor) -> Tensor:
        """`NodeIndex.find_rows` among the inputs."""
        return self.inputs.find_rows(instance, node, self.layout, self.graph.num_nodes)

    def find_output_rows(self, instance: Tensor, node: Tensor) -> Tensor:
        """`NodeIndex.find_rows` among the outputs."""
        return self.outputs.find_rows(instance, node, self.layout, self.graph.num_nodes)

    def drop_rows(self, count: int) -> "LayerSubgraph":
        """Return the subgraph without its first `count` output rows."""
        outputs = NodeIndex((self.outputs.offsets - count).clamp(min=0), self.outputs.node[count:])
        return replace(self, outputs=outputs, input_row=self.input_row[count:])
