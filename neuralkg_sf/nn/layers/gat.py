"""The GAT layer (Veličković et al. 2018), without an edges × width tensor."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.nn.layers.pyg import import_pyg_layers
from neuralkg_sf.nn.skip_connections import FullyAdjacent
from neuralkg_sf.nn.stack import LayerOutput, select_rows
from neuralkg_sf.ops.block_sum import weighted_sum
from neuralkg_sf.ops.dropout import sample_dropout
from neuralkg_sf.ops.linear import linear


class GATLayer(nn.Module):
    """f(h; m)_v = dropout(elu(LN(Σ_u α_uv x_u W + h_v W₀ + b))), all [N, d].

    The sum is over v's senders, with x_u = m_u, and over v itself, with h_v. Each head has its own
    part of the width, and its α is the softmax of leaky_relu(a · x_u W + a' · h_v W). The weights
    are those of PyG's `GATConv`.
    """

    def __init__(
        self, width: int, num_heads: int, dropout: float, fully_adjacent: FullyAdjacent | None
    ) -> None:
        super().__init__()
        layers = import_pyg_layers("GAT")
        self.conv = layers.GATConv(width, width // num_heads, num_heads, residual=True)
        self.activation = nn.Sequential(nn.LayerNorm(width), nn.ELU())
        self.dropout = dropout
        self.fully_adjacent = fully_adjacent

    def forward(self, state: Tensor, message: Tensor, graph: Graph) -> LayerOutput:
        conv, head_graph = self.conv, _expand_heads(graph, self.conv.heads)
        drop = sample_dropout(state, self.dropout, self.training)
        self_values = linear(state, conv.lin.weight.T)
        sent = self_values if message is state else linear(message, conv.lin.weight.T)
        bias = conv.bias
        if self.fully_adjacent is not None:
            bias = bias + self.fully_adjacent(message)

        def attend(self_values: Tensor, residual: Tensor) -> Tensor:
            values = torch.cat([sent, self_values]).unflatten(1, (conv.heads, -1))
            source_scores = (values * conv.att_src).sum(2).flatten()
            target_scores = (self_values.unflatten(1, (conv.heads, -1)) * conv.att_dst).sum(2)
            scores = select_rows(source_scores, head_graph.source)
            scores = scores + select_rows(target_scores.flatten(), head_graph.target)
            attention = head_graph.softmax(F.leaky_relu(scores, conv.negative_slope))
            aggregated = weighted_sum(head_graph, values.flatten(0, 1), attention)
            return drop(self.activation(aggregated.view_as(state) + residual))

        return LayerOutput.from_branches(
            attend(self_values, linear(state, conv.res.weight.T).add_(bias)),
            lambda: attend(torch.zeros_like(self_values), bias),
        )


@lru_cache(maxsize=1)
def _expand_heads(graph: Graph, num_heads: int) -> Graph:
    """Return a graph with a node for each (node, head). Node v's self-loop comes from N + v."""
    graph, nodes = graph.without_loops, torch.arange(graph.num_nodes, device=graph.source.device)
    edges = torch.stack(
        [torch.cat([graph.source, nodes + len(nodes)]), torch.cat([graph.target, nodes])]
    )
    rows = edges[:, :, None] * num_heads + torch.arange(num_heads, device=edges.device)
    return Graph.from_pairs(rows.flatten(1), len(nodes) * num_heads)
