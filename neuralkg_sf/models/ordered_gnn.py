"""Ordered GNN (Song et al. 2023)."""

from typing import Any

from torch import nn

from neuralkg_sf.config.sections import option
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.models.node_classifier import NodeClassifier, NodeClassifierOptions
from neuralkg_sf.models.registry import register_model
from neuralkg_sf.nn.layers.ordered_gnn import OrderedContext, OrderedLayer
from neuralkg_sf.nn.skip_connections import FullyAdjacent


@register_model("OrderedGNN")
class OrderedGNN(NodeClassifier):
    """A `NodeClassifier` of `OrderedLayer`s."""

    class Options(NodeClassifierOptions):
        share_ordered_gate: bool = option(False, "All layers share the ordered gate's weights.")

    defaults = {"lr": 0.005}

    def __init__(self, num_features: int, num_classes: int, **options: Any) -> None:
        super().__init__(num_features, num_classes, **options)
        if self.options.share_ordered_gate:
            first, *others = (layer.get_submodule("update") for layer in self.stack.layers)
            for update in others:
                update.gate_linear = first.gate_linear

    def build_layer(self, fully_adjacent: FullyAdjacent | None) -> nn.Module:
        return OrderedLayer(self.options.width, self.options.dropout, fully_adjacent)

    def build_context(self, graph: Graph) -> OrderedContext:
        return OrderedContext(graph.without_loops)
