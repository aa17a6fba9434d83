"""The SE-GNN layer (Li et al. 2022), Eq. 9 of SF-GNN."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from neuralkg_sf.memory import return_freed_memory
from neuralkg_sf.nn.initialization import make_glorot_parameter
from neuralkg_sf.nn.layers.context import LayerContext
from neuralkg_sf.nn.norm import SharedBatchNorm
from neuralkg_sf.nn.stack import LayerOutput, select_rows
from neuralkg_sf.ops.backend import recompute_in_backward
from neuralkg_sf.ops.block_sum import weighted_sum
from neuralkg_sf.ops.dropout import sample_dropout
from neuralkg_sf.ops.linear import linear
from neuralkg_sf.ops.pair_dot import pair_dot

Composition = Literal["add", "mul", "mlp"]
MAX_PARTITION_ELEMENTS = 2**26


class SEGNNLayer(nn.Module):
    """f(h; m)_v = h_v + Σ_b tanh(BN(Σ_(u,r,v) α · x_b W_b)), all [N, d], over three branches.

    x_b is r, m_u or φ(m_u, r), and α is the softmax of x_b · h_v over v's incoming edges. The self
    term is the residual and that attention query, so without it the attention is uniform.
    """

    def __init__(
        self,
        width: int,
        composition: Composition,
        dropout: float,
        batch_norm: bool,
        is_fully_adjacent: bool,
    ) -> None:
        super().__init__()
        self.composition = composition
        self.dropout = dropout
        self.weights = make_glorot_parameter(3, width, width, fan_sum=2 * width)
        self.norms: Any = nn.ModuleList(SharedBatchNorm(width) for _ in range(3 * batch_norm))
        if composition == "mlp":
            self.mlp = nn.Sequential(
                nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width)
            )
        self.fully_adjacent = make_glorot_parameter(1, width) if is_fully_adjacent else None

    def forward(self, state: Tensor, message: Tensor, context: LayerContext) -> LayerOutput:
        drop = sample_dropout(state, self.dropout, self.training)
        state, message = drop(state), drop(message)
        partitions = _partition_graph(context, state.shape[1])
        global_terms: list[Any] = [0, 0, 0]
        if (relation := self.fully_adjacent) is not None:  # FA's edges, with uniform attention.
            global_terms = [relation, message.mean(0), self._compose(message, relation).mean(0)]

        def attend(branch: int, query: Tensor | None, message: Tensor, index: int) -> Tensor:
            if index == 1:
                return_freed_memory()
            return self._attend(branch, query, message, partitions[index])

        def aggregate(branch: int, query: Tensor | None) -> Tensor:
            run: Any = partial(recompute_in_backward, attend) if len(partitions) > 1 else attend
            sums = (run(branch, query, message, index) for index in range(len(partitions)))
            return linear(sum(sums, global_terms[branch]), self.weights[branch])

        with_self = [aggregate(branch, state) for branch in range(3)]
        activations = [
            norm.fit_tanh(values) for norm, values in zip(self.norms, with_self, strict=False)
        ] or [torch.tanh] * 3

        def sum_branches(branches: Iterable[Tensor]) -> Tensor:
            first, *others = (f(values) for f, values in zip(activations, branches, strict=True))
            return sum(others, first)

        return LayerOutput.from_branches(
            state + sum_branches(with_self),
            lambda: sum_branches(aggregate(branch, None) for branch in range(3)),
        )

    def _compose(self, messages: Tensor, relations: Tensor) -> Tensor:
        if self.composition == "mlp":
            return self.mlp(torch.cat([messages, relations.expand_as(messages)], dim=1))
        return messages + relations if self.composition == "add" else messages * relations

    def _attend(
        self, branch: int, query: Tensor | None, message: Tensor, context: LayerContext
    ) -> Tensor:
        """Σ α · x_b for each node: [N, d]. Without a query, α is uniform."""
        graph, edge_weight, relations = context
        if branch < 2:
            values, rows = ((relations, graph.relation), (message, graph.source))[branch]
        else:  # Edges that leave one node under one relation share their composed message.
            senders, relation_ids, rows = graph.queries
            values = self._compose(
                select_rows(message, senders), select_rows(relations, relation_ids)
            )
        attention = graph.mean_weights.to(values)
        if query is not None:
            attention = graph.softmax(pair_dot(values, query, rows, graph.target))
        return weighted_sum(replace(graph, source=rows), values, attention * edge_weight)


def _partition_graph(context: LayerContext, width: int) -> list[LayerContext]:
    """Split a large graph by receiving node, so that each part's messages fit in memory."""
    graph, edge_weight, relations = context
    if len(graph.target) * width <= MAX_PARTITION_ELEMENTS:
        return [context]
    partition = graph.offsets[graph.target] * width // MAX_PARTITION_ELEMENTS
    masks = (partition == index for index in partition.unique_consecutive())
    return [LayerContext(graph.select_edges(mask), edge_weight[mask], relations) for mask in masks]
