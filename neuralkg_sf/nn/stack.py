"""The one layer loop: Eq. 3 and 4 of SF-GNN, for every encoder."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from neuralkg_sf.config.options import ModelOptions
from neuralkg_sf.nn.gate import Gate, GateInput, GateOutput
from neuralkg_sf.nn.skip_connections import DenseConnection, OrderedConnection
from neuralkg_sf.ops.blend import blend


class LayerOutput(NamedTuple):
    """The result of `layer(state, message, context)` for a layer f.

    Attributes:
        state: f(h; {m_u, r}), [rows, width].
        message: Maps the gates g, [rows], to f(g · h; {m_u, r}). It reuses the aggregated
            messages, the dropout mask and the batch statistics of `state`.
    """

    state: Tensor
    message: Callable[[Tensor], Tensor]

    @classmethod
    def from_branches(cls, state: Tensor, without_self: Callable[[], Tensor]) -> "LayerOutput":
        """Build the output from a layer's two branches.

        Args:
            state: f(h; {m_u, r}), [rows, width].
            without_self: Computes f(0; {m_u, r}). It is called only if the layer is gated.
        """
        return cls(state, lambda gate: blend(without_self(), state, gate[:, None]))


@dataclass
class StackTrace:
    """Collects each layer's output and gates in one forward pass, the last layer's included."""

    states: list[Tensor] = field(default_factory=list)
    gates: dict[int, GateOutput] = field(default_factory=dict)


def select_rows(values: Tensor, rows: Tensor | None) -> Tensor:
    """Return `values[rows]`, or all of `values` if `rows` is None."""
    return values if rows is None else values.index_select(0, rows)


class SelfFilteredStack(nn.Module):
    """Runs layers on a state h and a message m, both [rows, width], starting from m = h:

        h' = f(h;     {m_u, r})                               Eq. 3
        m' = f(g · h; {m_u, r}) = g · h' + (1 - g) · f(0; …)  Eq. 4

    The two forms of m' agree for g = 0 and g = 1. For a probability, the second is the mean.

    Args:
        layers: Modules that map (h, m, context) to a `LayerOutput`.
        gate: Computes g.
        skip_connection: Replaces the filter, and combines h and h' into the next h.
    """

    def __init__(
        self, layers: Iterable[nn.Module], gate: Gate, skip_connection: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.gate = gate
        self.skip_connection = skip_connection

    @classmethod
    def from_options(
        cls, options: ModelOptions, build_layer: Callable[[int, bool], nn.Module]
    ) -> "SelfFilteredStack":
        """Build the stack for `options.method`.

        Args:
            options: The sizes, the method and the gate.
            build_layer: Takes a layer's index, and whether it runs on the fully adjacent graph.
        """
        count = options.num_layers
        layers = [
            build_layer(index, options.method == "fa" and index == count - 1)
            for index in range(count)
        ]
        skip_connection: nn.Module | None = None
        if options.method == "dense":
            skip_connection = DenseConnection(options.emb_dim, options.width, count)
        elif options.method == "ordered":
            skip_connection = OrderedConnection(options.width, count)
        return cls(layers, Gate.from_options(options), skip_connection)

    def forward(
        self,
        state: Tensor,
        contexts: Sequence[Any],
        get_gate_input: Callable[[int], GateInput | None],
        noise: Tensor | None = None,
        trace: StackTrace | None = None,
    ) -> Tensor:
        """Return the last layer's state.

        Args:
            state: The input states, [rows, width].
            contexts: Each layer's third argument. If a layer's output rows differ from its input
                rows, its context has `align_rows`, which maps a tensor from one to the other.
            get_gate_input: Takes a layer's index. None leaves that layer's gates open.
            noise: From `Gate.sample_noise`, to share it among passes; sampled here by default.
            trace: Receives each layer's output and gates.
        """
        message, history, gated_count = state, None, 0
        for index, (layer, context) in enumerate(zip(self.layers, contexts, strict=True)):
            output: LayerOutput = layer(state, message, context)
            if trace is not None:
                trace.states.append(output.state)
            if self.skip_connection is not None:
                align_rows = getattr(context, "align_rows", lambda values: values)
                state, history = self.skip_connection(
                    index, state, output.state, history, align_rows
                )
                message = state
                continue
            message = output.state
            filters_message = index < len(self.layers) - 1 and self.gate.mode != "open"
            if (filters_message or trace is not None) and (gate_input := get_gate_input(index)):
                if noise is None:
                    noise = self.gate.sample_noise(gate_input.num_nodes)
                layer_noise = None if noise is None else noise[gated_count]
                gate_output: GateOutput = self.gate(index, state, gate_input, layer_noise)
                gated_count += 1
                if trace is not None:
                    trace.gates[index] = gate_output
                if filters_message:
                    message = output.message(gate_output.value)
            state = output.state
        return state
