"""The Ordered GNN layer (Song et al. 2023)."""

from dataclasses import dataclass

from torch import Tensor, nn

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.nn.skip_connections import FullyAdjacent, OrderedGate
from neuralkg_sf.nn.stack import LayerOutput
from neuralkg_sf.ops.block_sum import weighted_sum
from neuralkg_sf.ops.dropout import sample_dropout


@dataclass
class OrderedContext:
    """The graph without its loops, and the previous layer's ordered gate in this forward pass."""

    graph: Graph
    gate: Tensor | None = None


class OrderedLayer(nn.Module):
    """f(h; m)_v = OrderedGate(dropout(h_v), mean_u dropout(m_u)), all [N, d]."""

    def __init__(self, width: int, dropout: float, fully_adjacent: FullyAdjacent | None) -> None:
        super().__init__()
        self.update = OrderedGate(width)
        self.dropout = dropout
        self.fully_adjacent = fully_adjacent

    def forward(self, state: Tensor, message: Tensor, context: OrderedContext) -> LayerOutput:
        graph, previous_gate = context.graph, context.gate
        drop = sample_dropout(state, self.dropout, self.training)
        dropped_state = drop(state)
        sent = dropped_state if message is state else drop(message)
        aggregated = weighted_sum(graph, sent, graph.mean_weights.to(state))
        if self.fully_adjacent is not None:
            aggregated = aggregated + self.fully_adjacent(sent)
        updated, context.gate = self.update(dropped_state, aggregated, previous_gate)
        return LayerOutput.from_branches(
            updated, lambda: self.update(None, aggregated, previous_gate)[0]
        )
