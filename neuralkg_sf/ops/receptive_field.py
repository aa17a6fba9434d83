"""Finds the fewest node updates that give NBFNet's exact scores.

After l of L layers, a query differs from its base instance only within l hops of its source, and
only nodes within L - l hops of a scored entity matter. A query has rows where both hold, and its
base instance has those that its group reads elsewhere.
"""

from itertools import pairwise

import torch
from torch import Tensor

from neuralkg_sf.data.graph import Graph, compute_offsets
from neuralkg_sf.ops.backend import select_backend
from neuralkg_sf.ops.query_layout import LayerSubgraph, NodeIndex, QueryLayout


def plan_subgraphs(
    graph: Graph, layout: QueryLayout, targets: Tensor | None, num_layers: int
) -> list[LayerSubgraph]:
    """Plan each layer for queries that score `targets` [B, k], or every node if that is None."""
    backend = select_backend(layout.source)
    if backend == "numba":
        from neuralkg_sf.ops.cpu import receptive_field as cpu

        return cpu.plan_subgraphs(graph.compact(), layout, targets, num_layers)
    if backend == "triton":
        from neuralkg_sf.ops.gpu import receptive_field as gpu

        return gpu.plan_subgraphs(graph, layout, targets, num_layers)
    edges, instances = graph.compact(), layout.query_instance
    shape = (graph.num_nodes, len(layout.source))
    reached = [torch.zeros(shape, dtype=torch.bool, device=instances.device)]
    reached[0][layout.source[instances], instances] = True
    for _ in range(num_layers):
        reached.append(_expand_one_hop(reached[-1], edges.source, edges.target))

    needed = torch.zeros_like(reached[0])
    needed[slice(None) if targets is None else targets.T, instances] = True
    levels = []
    for is_reached in reversed(reached):
        unreached = (needed & ~is_reached).float()
        needed_from_base = torch.zeros_like(unreached).index_add(1, layout.base, unreached) > 0
        computed = (needed & is_reached) | needed_from_base
        levels.append(_index_rows(computed.T))
        needed = _expand_one_hop(computed, edges.target, edges.source)
    return [LayerSubgraph.from_indices(graph, layout, *pair) for pair in pairwise(reversed(levels))]


def plan_fully_adjacent(
    graph: Graph, layout: QueryLayout, targets: Tensor | None, num_layers: int
) -> tuple[list[LayerSubgraph], Tensor]:
    """`plan_subgraphs` for a last layer that reads every node, and so reaches every target.

    Returns:
        The subgraphs, and the last layer's input row for each query and node, [B, N].
    """
    *subgraphs, last = plan_subgraphs(graph, layout, None, num_layers)
    nodes = torch.arange(graph.num_nodes, device=graph.source.device)
    instances = layout.query_instance[:, None]
    computed = torch.zeros(len(layout.source), len(nodes), dtype=torch.bool, device=nodes.device)
    computed[instances, nodes if targets is None else targets] = True
    last = LayerSubgraph.from_indices(last.graph, layout, last.inputs, _index_rows(computed))
    return [*subgraphs, last], last.find_input_rows(instances, nodes)


def _index_rows(computed: Tensor) -> NodeIndex:
    """List the True cells of `computed` [C, N]."""
    return NodeIndex(compute_offsets(computed.sum(1)), computed.nonzero()[:, 1].contiguous())


def _expand_one_hop(marked: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """Extend each column of `marked` [N, C] along the edges from `start` to `end`."""
    counts = marked.float()
    return counts.index_add(0, end, counts.index_select(0, start)) > 0
