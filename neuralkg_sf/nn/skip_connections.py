"""The paper's three baselines for deep GNNs: dense, ordered and fully adjacent (FA)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from neuralkg_sf.ops.blend import blend
from neuralkg_sf.ops.linear import linear

# Maps a tensor from a layer's input rows to its output rows.
AlignRows = Callable[[Tensor], Tensor]


class DenseConnection(nn.Module):
    """DenseGCN (Li et al. 2019): layer l + 1 reads [h⁰, …, hˡ] W, which keeps every layer's width.

    W initially selects hˡ alone, so training starts from the base model.
    """

    def __init__(self, in_width: int, width: int, num_layers: int) -> None:
        super().__init__()
        self.projections = nn.ParameterList(
            torch.cat([torch.zeros(in_width + index * width, width), torch.eye(width)])
            for index in range(num_layers - 1)
        )

    def forward(
        self, index: int, state: Tensor, output: Tensor, history: Tensor | None, align: AlignRows
    ) -> tuple[Tensor, Tensor | None]:
        """Return the next state, [rows, width], and the concatenation of all states so far."""
        if index == len(self.projections):
            return output, None
        history = torch.cat([align(state if history is None else history), output], dim=1)
        return linear(history, self.projections[index]), history


class OrderedGate(nn.Module):
    """Ordered GNN's update (Song et al. 2023) of a state h by a message m, both [rows, d]:

        c = cumsum(softmax(Linear [h; m]))    g = g_prev + (1 - g_prev) · c
        h' = LayerNorm(g · h + (1 - g) · m)

    Each entry of g covers four channels, or fewer if four does not divide the width.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_linear = nn.Linear(2 * width, width // math.gcd(width, 4))
        self.norm = nn.LayerNorm(width)

    def forward(
        self, state: Tensor | None, aggregated: Tensor, previous_gate: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return h' and g. A `state` of None stands for zeros."""
        state_weight, message_weight = self.gate_linear.weight.T.chunk(2)
        logits = linear(aggregated, message_weight, self.gate_linear.bias)
        if state is None:
            state = torch.zeros_like(aggregated)
        else:
            logits = logits + linear(state, state_weight)
        gate = logits.softmax(1).cumsum(1)
        if previous_gate is not None:
            gate = torch.addcmul(previous_gate, 1 - previous_gate, gate)
        return self.norm(blend(aggregated, state, gate)), gate


class OrderedConnection(nn.Module):
    """An `OrderedGate` after each layer, with the layer's output as the message."""

    def __init__(self, width: int, num_layers: int) -> None:
        super().__init__()
        self.gates = nn.ModuleList(OrderedGate(width) for _ in range(num_layers))

    def forward(
        self, index: int, state: Tensor, output: Tensor, history: Tensor | None, align: AlignRows
    ) -> tuple[Tensor, Tensor | None]:
        """Return the next state, [rows, width], and the ordered gate."""
        if state.shape[1] != output.shape[1]:
            return output, None
        return self.gates[index](align(state), output, None if history is None else align(history))


class FullyAdjacent(nn.Module):
    """FA (Alon and Yahav 2021) for a linear message: Σ_u m_u W / N, from [N, d] to [1, d].

    The N² added edges have a relation of their own, and are averaged apart from the graph's.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width, bias=False)

    def forward(self, message: Tensor) -> Tensor:
        return self.linear(message.mean(0, keepdim=True))
