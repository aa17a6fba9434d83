"""The self filter for node classification, where a state's quality is the decoder's confidence."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from neuralkg_sf.config.options import GateMode
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.nn.gate import Gate, GateInput
from neuralkg_sf.nn.layers.pyg import FilteredConv
from neuralkg_sf.nn.stack import SelfFilteredStack, StackTrace


def compute_confidence(logits: Tensor) -> Tensor:
    """Map class `logits` [N, classes] to the logit of the top class's probability, [N]."""
    top_logit, top_class = logits.max(1, keepdim=True)
    return top_logit.squeeze(1) - logits.scatter(1, top_class, -torch.inf).logsumexp(1)


def encode_nodes(
    stack: SelfFilteredStack,
    decoder: nn.Module,
    state: Tensor,
    context: Any,
    trace: StackTrace | None = None,
) -> Tensor:
    """Run `stack` on `state` [N, d], with the confidence of `decoder` as the quality."""

    def compute_quality(states: Tensor) -> Tensor:
        was_training = decoder.training
        logits = decoder.eval()(states)
        decoder.train(was_training)
        return compute_confidence(logits)

    gate_input = GateInput(compute_quality, len(state))
    return stack(state, [context] * len(stack.layers), lambda _: gate_input, trace=trace)


class SelfFiltered(nn.Module):
    """Your own PyG layers under the self filter, as a node classifier.

    The input, every layer and the decoder's input must have one width d, because the decoder
    computes the quality at each layer.

    Args:
        layers: Modules that are called as `layer(x, edge_index)`.
        decoder: Maps states [N, d] to class logits [N, classes].
        activation: Follows each layer.
        dropout: The dropout rate after each activation.
        gate: `learned`, `threshold`, or one of the controls `open`, `closed` and `random`.
    """

    def __init__(
        self,
        layers: Iterable[nn.Module],
        decoder: nn.Module,
        activation: Callable[[Tensor], Tensor] = torch.relu,
        dropout: float = 0,
        gate: GateMode = "learned",
    ) -> None:
        super().__init__()
        wrapped = [FilteredConv(layer, activation, dropout) for layer in layers]
        self.stack = SelfFilteredStack(wrapped, Gate(len(wrapped), gate))
        self.decoder = decoder

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        """Classify every node.

        Args:
            x: Node features, [N, d].
            edge_index: Source and target of each edge, [2, E].

        Returns:
            Class logits, [N, classes].
        """
        graph = Graph.from_pairs(edge_index, len(x))
        return self.decoder(encode_nodes(self.stack, self.decoder, x, graph))
