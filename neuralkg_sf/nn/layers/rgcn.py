"""The R-GCN layer (Schlichtkrull et al. 2018), Eq. 6 of SF-GNN with u and v swapped."""

import torch
from torch import Tensor, nn

from neuralkg_sf.nn.initialization import make_glorot_parameter
from neuralkg_sf.nn.layers.context import LayerContext
from neuralkg_sf.nn.skip_connections import FullyAdjacent
from neuralkg_sf.nn.stack import LayerOutput
from neuralkg_sf.ops.block_sum import block_sum
from neuralkg_sf.ops.dropout import sample_dropout
from neuralkg_sf.ops.linear import linear


class BlockWeights(nn.Module):
    """Σ W_r m_u, [N, d], where W_r has K square blocks. Block k acts on channels k, k + K, …"""

    def __init__(self, num_relations: int, width: int, num_blocks: int) -> None:
        super().__init__()
        size = width // num_blocks
        self.blocks = make_glorot_parameter(num_relations, size, size, num_blocks, fan_sum=4 * size)

    def forward(self, message: Tensor, context: LayerContext) -> Tensor:
        parts = message.unflatten(1, self.blocks.shape[2:])
        return block_sum(context.graph, parts, self.blocks, context.norm).flatten(1)


class BasisWeights(nn.Module):
    """Σ W_r m_u, [N, d], where W_r = Σ_b a_rb V_b. The V_b are applied after the sum over edges."""

    def __init__(self, num_relations: int, width: int, num_bases: int) -> None:
        super().__init__()
        self.bases = make_glorot_parameter(num_bases, width, width, fan_sum=2 * width)
        self.coefficients = nn.Parameter(torch.randn(num_relations, num_bases) / num_bases**0.5)

    def forward(self, message: Tensor, context: LayerContext) -> Tensor:
        blocks = self.coefficients[:, None, :, None].expand(-1, 1, -1, message.shape[1])
        summed = block_sum(context.graph, message[:, None], blocks, context.norm)
        return linear(summed.flatten(1), self.bases.flatten(0, 1))


class RGCNLayer(nn.Module):
    """f(h; m)_v = dropout(σ(Σ_(u,r,v) W_r m_u / degree(v) + b + W₀ h_v)), all [N, d].

    Args:
        weights: `BlockWeights` or `BasisWeights`.
        width: d.
        activation: σ.
        dropout: The dropout rate.
        fully_adjacent: FA's extra term, if any.
    """

    def __init__(
        self,
        weights: nn.Module,
        width: int,
        activation: nn.Module,
        dropout: float,
        fully_adjacent: FullyAdjacent | None,
    ) -> None:
        super().__init__()
        self.neighbours = weights
        self.self_loop = make_glorot_parameter(width, width)
        self.bias = nn.Parameter(torch.zeros(width))
        self.activation = activation
        self.fully_adjacent = fully_adjacent
        self.dropout = dropout

    def forward(self, state: Tensor, message: Tensor, context: LayerContext) -> LayerOutput:
        aggregated = self.neighbours(message, context)
        if self.fully_adjacent is not None:
            aggregated = aggregated + self.fully_adjacent(message)
        drop = sample_dropout(aggregated, self.dropout, self.training)
        return LayerOutput.from_branches(
            drop(self.activation(linear(state, self.self_loop, self.bias).add_(aggregated))),
            lambda: drop(self.activation(aggregated + self.bias)),
        )

    @torch.no_grad()
    def initialize_as_identity(self, is_first: bool, is_last: bool) -> None:
        """The first layer shifts states into ReLU's linear range, and the last shifts them back."""
        nn.init.eye_(self.self_loop)
        next(self.neighbours.parameters()).mul_(0.3)
        self.bias.fill_(0.5 * (is_first - is_last))
