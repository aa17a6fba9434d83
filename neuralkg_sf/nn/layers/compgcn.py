"""The CompGCN layer (Vashishth et al. 2020), Eq. 7 of SF-GNN."""

from typing import Literal

import torch
from torch import Tensor, nn

from neuralkg_sf.nn.initialization import make_glorot_parameter
from neuralkg_sf.nn.layers.context import LayerContext
from neuralkg_sf.nn.norm import SharedBatchNorm
from neuralkg_sf.nn.stack import LayerOutput
from neuralkg_sf.ops.block_sum import block_sum
from neuralkg_sf.ops.dropout import dropout
from neuralkg_sf.ops.linear import linear

Composition = Literal["sub", "mult", "corr"]


class CompGCNLayer(nn.Module):
    """f(h; m)_v = tanh(BN((dropout(Σ_(u,r,v) n_uv · φ(m_u, r) W_dir(r)) + φ(h_v, r₀) W₀) / 3)).

    n_uv = (degree(u) · degree(v))^-½, dir(r) tells relations from their inverses, and r₀ is the
    self-loop's relation. The next layer's relations are r W_rel. States go from [N, in_width] to
    [N, width].
    """

    def __init__(
        self,
        in_width: int,
        width: int,
        composition: Composition,
        dropout: float,
        is_fully_adjacent: bool,
    ) -> None:
        super().__init__()
        self.composition = composition
        self.dropout = dropout
        self.by_direction = make_glorot_parameter(2, in_width, width, fan_sum=in_width + width)
        self.self_loop = make_glorot_parameter(in_width, width)
        self.loop_relation = make_glorot_parameter(1, in_width)
        self.relation_update = make_glorot_parameter(in_width, width)
        self.norm = SharedBatchNorm(width)
        # FA's edges have their own direction matrix and relation, and the norm 1 / N.
        shapes = [(in_width, width), (1, in_width)] if is_fully_adjacent else []
        self.fully_adjacent = nn.ParameterList(make_glorot_parameter(*shape) for shape in shapes)

    def forward(self, state: Tensor, message: Tensor, context: LayerContext) -> LayerOutput:
        # W is linear, so it is applied once for each node, after the sum.
        summed = self._sum_compositions(message, context)
        aggregated = linear(summed.flatten(1), self.by_direction.flatten(0, 1))
        if self.fully_adjacent:
            matrix, bias = self._fold_relation(*self.fully_adjacent)
            aggregated = aggregated + (message.mean(0) @ matrix + (0 if bias is None else bias))
        aggregated = dropout(aggregated, self.dropout, self.training)
        matrix, bias = self._fold_relation(self.self_loop, self.loop_relation)
        if bias is not None:
            aggregated = aggregated + bias
        with_self = linear(state, matrix).add_(aggregated)
        activate = self.norm.fit_tanh(with_self, scale=1 / 3)
        return LayerOutput.from_branches(activate(with_self), lambda: activate(aggregated))

    @torch.no_grad()
    def initialize_as_identity(self) -> None:
        """Set r₀ to φ's neutral element, and BN's scale so that tanh is nearly linear."""
        nn.init.eye_(self.self_loop)
        nn.init.eye_(self.relation_update)
        self.loop_relation.fill_(float(self.composition == "mult"))
        if self.composition == "corr":  # Correlation with (1, 0, …) reverses the channels.
            self.loop_relation[0, 0] = 1
            self.self_loop.copy_(self.self_loop[-torch.arange(len(self.self_loop))])
        self.norm.weight.fill_(0.3)

    def _sum_compositions(self, message: Tensor, context: LayerContext) -> Tensor:
        """Σ n_uv · φ(m_u, r) for each node and direction: [N, 2, in_width]."""
        graph, norm, relations = context
        if self.composition == "mult":
            return block_sum(graph, message[:, None], relations[:, None, None], norm, 2).flatten(2)
        if self.composition == "sub":  # m - r = [m, 1] · [1, -r]
            parts = torch.stack([message, torch.ones_like(message)], dim=1)
            blocks = torch.stack([torch.ones_like(relations), -relations], dim=1)[:, :, None]
            return block_sum(graph, parts, blocks, norm, 2).flatten(2)
        # Correlation is conj(M) · R in the Fourier domain: a 2 × 2 block on (real, imaginary).
        spectrum, kernel = torch.fft.rfft(message), torch.fft.rfft(relations)
        parts = torch.stack([spectrum.real, spectrum.imag], dim=1)
        blocks = torch.stack([kernel.real, kernel.imag, kernel.imag, -kernel.real], dim=1)
        summed = block_sum(graph, parts, blocks.unflatten(1, (2, 2)), norm, 2)
        return torch.fft.irfft(torch.complex(*summed.unbind(2)), message.shape[1])

    def _fold_relation(self, weight: Tensor, relation: Tensor) -> tuple[Tensor, Tensor | None]:
        """φ(h, r) W is affine in h. Return its matrix [in_width, width] and bias, if any."""
        if self.composition == "mult":
            return relation.T * weight, None
        if self.composition == "sub":
            return weight, -relation @ weight
        index = torch.arange(len(weight), device=weight.device)
        return relation[0, (index[:, None] + index) % len(index)] @ weight, None
