"""The NBFNet layer, Eq. 8 of SF-GNN, on the rows of one `LayerSubgraph`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from neuralkg_sf.nn.stack import LayerOutput, select_rows
from neuralkg_sf.ops.aggregate_project import aggregate_project
from neuralkg_sf.ops.constants import MIN_VARIANCE
from neuralkg_sf.ops.norm_update import gated_message, update_state
from neuralkg_sf.ops.query_layout import LayerSubgraph

Aggregation = Literal["pna", "sum", "log_mean"]
_STATISTIC_AND_SCALER_COUNTS = {"pna": (4, 3), "sum": (1, 1), "log_mean": (2, 1)}


class QueryContext(NamedTuple):
    """What an `NBFLayer` reads beside states and messages.

    Attributes:
        subgraph: The layer's input and output rows.
        queries: What relation vectors are computed from; for NBFNet the query embedding of each
            group of instances, [groups, d].
        boundary: Each instance's boundary condition at its source, [C, d].
        scalers: The degree scalers for each degree, [degrees, S].
        edge_weight: Scales each edge's message, [E], for explanations.
        all_node_rows: For FA, each query's input row for every node, [B, N].
        base_state: This layer's output for the only base instance, [N, d], if it is cached.
        compute_features: Returns node features for the output rows of a subgraph.
    """

    subgraph: LayerSubgraph
    queries: Tensor
    boundary: Tensor
    scalers: Tensor
    edge_weight: Tensor | None = None
    all_node_rows: Tensor | None = None
    base_state: Tensor | None = None
    compute_features: Callable[[LayerSubgraph], Tensor] | None = None

    def align_rows(self, values: Tensor) -> Tensor:
        """Map `values` from the layer's input rows to its output rows."""
        return values.index_select(0, self.subgraph.input_row)


class FullyAdjacentPooling(nn.Module):
    """FA's term: pool({m_u ⊙ r : all u}) W for a relation r of its own, [B, N, d] → [B, d].

    With PNA the scalers are the same for all nodes, so W absorbs them. The sum is divided by N.
    """

    def __init__(self, width: int, aggregation: Aggregation) -> None:
        super().__init__()
        self.relation = nn.Parameter(torch.randn(width))
        self.linear = nn.Linear((4 if aggregation == "pna" else 1) * width, width, bias=False)

    def forward(self, messages: Tensor) -> Tensor:
        sent = messages * self.relation
        statistics = [mean := sent.mean(1)]
        if self.linear.in_features > len(self.relation):
            variance = sent.square().mean(1) - mean.square()
            statistics += [sent.amax(1), sent.amin(1), variance.clamp(min=MIN_VARIANCE).sqrt()]
        return self.linear(torch.cat(statistics, dim=1))


class NBFLayer(nn.Module):
    """f(h; m)_v = relu(LN(W [h_v, pool({m_u ⊙ r : (u, r, v)} ∪ {boundary_v})] + b)) + h_v.

    pool is the sum a; or `log_mean`: sign(a) · log(1 + |a|) and the mean; or PNA: mean, max, min
    and standard deviation, each under three degree scalers. r is an embedding, or W_r q + b_r for
    the query q, from the module that `build_relations` returns. States are [rows, d].
    """

    def __init__(
        self,
        width: int,
        aggregation: Aggregation,
        build_relations: Callable[[], nn.Module],
        is_fully_adjacent: bool,
    ) -> None:
        super().__init__()
        self.fully_adjacent = (
            FullyAdjacentPooling(width, aggregation) if is_fully_adjacent else None
        )
        num_statistics, num_scalers = _STATISTIC_AND_SCALER_COUNTS[aggregation]
        # The slices of one linear layer, which is initialized as a whole.
        bound = ((num_statistics * num_scalers + 1) * width) ** -0.5
        self.neighbours, self.self_loop, self.bias = (
            nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
            for shape in ((num_statistics, width, num_scalers, width), (width, width), (width,))
        )
        self.norm = nn.LayerNorm(width)
        self.relations = build_relations()

    def compute_relations(self, queries: Tensor) -> Tensor:
        """Map `QueryContext.queries` to each group's relation vectors, [groups, R, d]."""
        if isinstance(self.relations, nn.Embedding):
            return self.relations.weight.expand(len(queries), -1, -1)
        return self.relations(queries).view(len(queries), -1, queries.shape[1])

    def add_features(self, states: Tensor, context: QueryContext) -> Tensor:
        """Add a subclass's node features to the new `states`."""
        return states

    def forward(self, state: Tensor, message: Tensor, context: QueryContext) -> LayerOutput:
        subgraph, queries, boundary, scalers, edge_weight, all_node_rows, base_state, _ = context
        # Joining cached rows copies all rows, which costs more than computing a few.
        if base_state is not None and 16 * subgraph.outputs.offsets[1] > len(subgraph.input_row):
            return self._forward_with_base(state, message, context, base_state)
        relations = self.compute_relations(queries)
        if edge_weight is not None:  # Each edge then has a relation of its own.
            graph = subgraph.graph
            relations = relations.index_select(1, graph.relation) * edge_weight[:, None]
            edge_index = torch.arange(len(edge_weight), device=edge_weight.device)
            subgraph = replace(subgraph, graph=graph.with_relations(edge_index))
        aggregated = aggregate_project(
            subgraph, message, relations, boundary, scalers, self.neighbours
        )
        if self.fully_adjacent is not None and all_node_rows is not None:
            all_messages = select_rows(message, all_node_rows.flatten())
            pooled = self.fully_adjacent(all_messages.view(*all_node_rows.shape, -1))
            pooled = torch.zeros_like(boundary).index_copy(
                0, subgraph.layout.query_instance, pooled
            )
            aggregated = aggregated + select_rows(pooled, subgraph.outputs.instance)
        affine = torch.stack([self.bias, self.norm.weight, self.norm.bias])
        updated = update_state(aggregated, state, subgraph.input_row, self.self_loop, affine)
        updated = self.add_features(updated, context)
        return LayerOutput(updated, lambda gate: gated_message(aggregated, updated, gate, affine))

    def _forward_with_base(
        self, state: Tensor, message: Tensor, context: QueryContext, base_state: Tensor
    ) -> LayerOutput:
        """Copy the base instance's rows, which come first and are ungated; compute the others."""
        outputs = context.subgraph.outputs
        base_count = int(outputs.offsets[1])
        remaining = context._replace(
            subgraph=context.subgraph.drop_rows(base_count), base_state=None
        )
        output = self(state, message, remaining)
        base_rows = select_rows(base_state, outputs.node[:base_count])
        return LayerOutput(
            torch.cat([base_rows, output.state]),
            lambda gate: torch.cat([base_rows, output.message(gate[base_count:])]),
        )
