"""Sums relation-transformed messages. R-GCN's and CompGCN's messages all have this form."""

import torch
from torch import Tensor

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.ops.backend import recompute_in_backward, select_backend


def block_sum(
    graph: Graph, messages: Tensor, blocks: Tensor, norm: Tensor, num_groups: int = 1
) -> Tensor:
    """Return out[v, g, j, k] = Σ_e norm[e] Σ_i messages[u, i, k] · blocks[r, i, j, k].

    The sum is over the edges e = (u, r, v) whose relation is in group g; the groups are equal,
    consecutive ranges of relations. Each relation thus has K independent I × J blocks, and k is
    the last axis so that it fills a vector register. `norm` must be 0 for a masked edge.

    Shapes: messages [N, I, K], blocks [R, I, J, K], norm [E], out [N, groups, J, K].
    """
    backend = select_backend(messages, blocks, norm)
    if backend == "numba":
        from neuralkg_sf.ops.cpu.block_sum import BlockSum

        return BlockSum.apply(messages, blocks, norm, graph, num_groups)
    if backend == "triton":
        from neuralkg_sf.ops.gpu import block_sum as gpu

        edges = (graph.source, graph.relation, graph.target, graph.num_nodes)
        return gpu.block_sum(messages, blocks, norm, *edges, num_groups, norm.requires_grad)
    # Otherwise every layer would keep tensors of edges × width.
    return recompute_in_backward(_block_sum, graph, messages, blocks, norm, num_groups)


def _block_sum(
    graph: Graph, messages: Tensor, blocks: Tensor, norm: Tensor, num_groups: int
) -> Tensor:
    sent = messages.index_select(0, graph.source) * norm[:, None, None]
    transformed = torch.zeros((), dtype=sent.dtype, device=sent.device)
    for i in range(blocks.shape[1]):
        transformed = transformed + sent[:, i, None] * blocks[:, i].index_select(0, graph.relation)
    rows = graph.target * num_groups + graph.relation // (len(blocks) // num_groups)
    out = sent.new_zeros(graph.num_nodes * num_groups, *blocks.shape[2:])
    return out.index_add(0, rows, transformed).unflatten(0, (graph.num_nodes, num_groups))


def weighted_sum(graph: Graph, values: Tensor, weights: Tensor) -> Tensor:
    """Return out[v] = Σ_e weights[e] · values[source[e]] over v's edges of any relation.

    Shapes: values [M, d], weights [E], out [N, d].
    """
    unlabelled = graph.with_relations(torch.zeros_like(graph.relation))
    identity = values.new_ones(1, 1, 1, values.shape[1])
    return block_sum(unlabelled, values[:, None], identity, weights).flatten(1)
