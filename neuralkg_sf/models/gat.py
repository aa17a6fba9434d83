"""GAT (Veličković et al. 2018)."""

from torch import nn

from neuralkg_sf.models.node_classifier import NodeClassifier
from neuralkg_sf.models.registry import register_model
from neuralkg_sf.nn.initialization import find_nearest_divisor
from neuralkg_sf.nn.layers.gat import GATLayer
from neuralkg_sf.nn.skip_connections import FullyAdjacent

_ATTENTION_HEADS = 8


@register_model("GAT")
class GAT(NodeClassifier):
    """A `NodeClassifier` of `GATLayer`s."""

    def build_layer(self, fully_adjacent: FullyAdjacent | None) -> nn.Module:
        num_heads = find_nearest_divisor(self.options.width, _ATTENTION_HEADS)
        return GATLayer(self.options.width, num_heads, self.options.dropout, fully_adjacent)
