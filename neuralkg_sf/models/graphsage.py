"""GraphSAGE (Hamilton et al. 2017)."""

from torch import nn

from neuralkg_sf.models.node_classifier import NodeClassifier
from neuralkg_sf.models.registry import register_model
from neuralkg_sf.nn.layers.graphsage import SAGELayer
from neuralkg_sf.nn.skip_connections import FullyAdjacent


@register_model("GraphSAGE")
class GraphSAGE(NodeClassifier):
    """A `NodeClassifier` of `SAGELayer`s."""

    def build_layer(self, fully_adjacent: FullyAdjacent | None) -> nn.Module:
        return SAGELayer(self.options.width, self.options.dropout, fully_adjacent)
