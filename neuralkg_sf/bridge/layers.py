"""NeuralKG's DGL layers, with a separate self term that `SelfFilteredStack` can gate."""

from typing import Any, NamedTuple

import dgl.function as fn
import torch
from torch import Tensor, nn

from neuralkg_sf.nn.stack import LayerOutput
from neuralkg_sf.ops.dropout import sample_dropout


class Edges(NamedTuple):
    """A message graph in the format of NeuralKG's samplers."""

    graph: Any
    relation: Tensor  # [E]
    norm: Tensor  # [E] or [E, 1]


class _LayerAdapter(nn.Module):
    """Calls a layer that the model owns, so that its weights keep NeuralKG's names."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._layer: tuple[Any] = (layer,)  # In a tuple, so that it is not a submodule.


class FilteredRelGraphConv(_LayerAdapter):
    """f(h; m)_v = dropout(σ(Σ norm · W_r m_u + b + W₀ h_v)), all [N, d], by `RelGraphConv`."""

    def forward(self, state: Tensor, message: Tensor, context: tuple[Edges, Tensor]) -> LayerOutput:
        (layer,), (edges, _) = self._layer, context
        graph, layer.presorted = edges.graph.local_var(), False
        graph.ndata["h"] = message
        graph.edata.update(etype=edges.relation, norm=edges.norm.view(-1, 1))
        graph.update_all(layer.message, fn.sum("m", "h"))
        aggregated = graph.ndata["h"] + layer.h_bias
        drop = sample_dropout(aggregated, layer.dropout.p, self.training)
        activate = layer.activation or nn.Identity()
        return LayerOutput.from_branches(
            drop(activate(aggregated + state @ layer.loop_weight)),
            lambda: drop(activate(aggregated)),
        )


class FilteredCompGCNCov(_LayerAdapter):
    """f(h; m)_v = tanh(BN((Σ norm · φ(m_u, r) W + φ(h_v, r₀) W₀) / 3 + b)), by `CompGCNCov`.

    That layer takes the first half of the edges as relations, and the second as their inverses.
    """

    def forward(self, state: Tensor, message: Tensor, context: tuple[Edges, Tensor]) -> LayerOutput:
        (layer,), (edges, relations) = self._layer, context
        layer.rel = relations[:]  # A view, so that the layer does not register the parameter.
        graph = edges.graph.local_var()
        graph.ndata["h"] = message
        graph.edata.update(type=edges.relation, norm=edges.norm)
        graph.update_all(layer.message_func, fn.sum("msg", "h"), layer.reduce_func)
        aggregated = graph.ndata["h"] + layer.bias

        def add_self_term(node_state: Tensor) -> Tensor:
            return aggregated + layer.comp(node_state, layer.loop_rel) @ layer.loop_w / 3

        with_self_term, zero_state = add_self_term(state), torch.zeros_like(layer.loop_rel)
        normalize = layer.bn.fit(with_self_term)
        return LayerOutput.from_branches(
            layer.act(normalize(with_self_term)),
            lambda: layer.act(normalize(add_self_term(zero_state))),
        )
