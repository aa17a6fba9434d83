"""The GraphSAGE layer (Hamilton et al. 2017)."""

from torch import Tensor, nn

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.nn.layers.pyg import import_pyg_layers
from neuralkg_sf.nn.skip_connections import FullyAdjacent
from neuralkg_sf.nn.stack import LayerOutput
from neuralkg_sf.ops.block_sum import weighted_sum
from neuralkg_sf.ops.dropout import sample_dropout
from neuralkg_sf.ops.linear import linear


class SAGELayer(nn.Module):
    """f(h; m)_v = dropout(relu(LN(mean_u m_u W + b + h_v W₀))), all [N, d].

    The weights are those of PyG's `SAGEConv`.
    """

    def __init__(self, width: int, dropout: float, fully_adjacent: FullyAdjacent | None) -> None:
        super().__init__()
        self.conv = import_pyg_layers("GraphSAGE").SAGEConv(width, width)
        self.norm = nn.LayerNorm(width)
        self.dropout = dropout
        self.fully_adjacent = fully_adjacent

    def forward(self, state: Tensor, message: Tensor, graph: Graph) -> LayerOutput:
        mean = weighted_sum(graph, message, graph.mean_weights.to(state))
        aggregated = linear(mean, self.conv.lin_l.weight.T, self.conv.lin_l.bias)
        if self.fully_adjacent is not None:
            aggregated = aggregated + self.fully_adjacent(message)
        drop = sample_dropout(state, self.dropout, self.training)
        with_self = linear(state, self.conv.lin_r.weight.T).add_(aggregated)
        return LayerOutput.from_branches(
            drop(self.norm(with_self).relu_()), lambda: drop(self.norm(aggregated).relu_())
        )
