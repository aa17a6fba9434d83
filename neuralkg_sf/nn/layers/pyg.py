"""An adapter that makes any PyG layer a layer of `SelfFilteredStack`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.errors import UserError
from neuralkg_sf.nn.layers.context import LayerContext
from neuralkg_sf.nn.skip_connections import FullyAdjacent
from neuralkg_sf.nn.stack import LayerOutput
from neuralkg_sf.ops.dropout import sample_dropout


def import_pyg_layers(model_name: str) -> Any:
    """Return `torch_geometric.nn`.

    Raises:
        UserError: If it cannot build a layer, as with torch-geometric 2.8 on Python 3.15.
    """
    import torch_geometric.nn

    try:
        torch_geometric.nn.MessagePassing()
    except TypeError as error:
        raise UserError(
            f"{model_name} needs torch-geometric, which cannot build a layer on this Python "
            f"({error}). Use Python 3.14, or a later torch-geometric."
        ) from error
    return torch_geometric.nn


class FilteredConv(nn.Module):
    """f(h; m) = dropout(activation(conv)), all [N, d], for a `conv(x, edge_index, …)`.

    `conv` runs on two copies of the nodes: one holds m and sends, and one holds h or 0 and
    receives. So a term that reads a node's own row (a loop, a residual, a query) never reads m.
    """

    def __init__(
        self,
        conv: nn.Module,
        activation: Callable[[Tensor], Tensor],
        dropout: float = 0,
        fully_adjacent: FullyAdjacent | None = None,
    ) -> None:
        super().__init__()
        self.conv = conv
        self.activation = activation
        self.dropout = dropout
        self.fully_adjacent = fully_adjacent

    def forward(self, state: Tensor, message: Tensor, context: Graph | LayerContext) -> LayerOutput:
        """With a `LayerContext`, `conv` also receives each edge's relation."""
        graph = context if isinstance(context, Graph) else context.graph
        edges = torch.stack([graph.source, graph.target])
        edge_inputs = [] if graph is context else [graph.relation]
        global_term = 0 if self.fully_adjacent is None else self.fully_adjacent(message)
        drop, num_nodes = sample_dropout(state, self.dropout, self.training), len(state)

        def convolve(self_state: Tensor) -> Tensor:
            if self_state is message:
                output = self.conv(self_state, edges, *edge_inputs)
            else:
                is_loop = graph.source == graph.target
                crossing = torch.stack(
                    [graph.source + num_nodes * is_loop, graph.target + num_nodes]
                )
                # The senders keep their edges too, since a layer such as GCN reads their degree.
                doubled = torch.cat([message, self_state]), torch.cat([crossing, edges], dim=1)
                output = self.conv(*doubled, *(each.repeat(2) for each in edge_inputs))[num_nodes:]
            return drop(self.activation(output + global_term))

        return LayerOutput.from_branches(convolve(state), lambda: convolve(torch.zeros_like(state)))
