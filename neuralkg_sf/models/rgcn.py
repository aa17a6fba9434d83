"""R-GCN (Schlichtkrull et al. 2018)."""

from typing import Literal

from torch import nn

from neuralkg_sf.config.sections import PositiveInt, option
from neuralkg_sf.models.entity_model import IDENTITY_INIT_DEFAULTS, EntityModel, IdentityInitOptions
from neuralkg_sf.models.registry import register_model
from neuralkg_sf.nn.initialization import find_nearest_divisor
from neuralkg_sf.nn.layers.rgcn import BasisWeights, BlockWeights, RGCNLayer
from neuralkg_sf.nn.skip_connections import FullyAdjacent


@register_model("RGCN")
class RGCN(EntityModel):
    """An `EntityModel` of `RGCNLayer`s."""

    class Options(IdentityInitOptions):
        decomposition: Literal["block", "basis"] = option(
            "block", "The decomposition of the relation matrices."
        )
        num_blocks: PositiveInt = option(
            50, "Diagonal blocks per relation matrix; the nearest divisor of emb_dim is used."
        )
        num_bases: PositiveInt = option(4, "Basis matrices that the relations share.")

    defaults = IDENTITY_INIT_DEFAULTS | {"layer_lr_scale": 0.05}
    supports_edge_mask = True
    has_static_shapes = True

    def build_layer(self, index: int, is_fully_adjacent: bool) -> nn.Module:
        options, width = self.options, self.options.width
        fully_adjacent = FullyAdjacent(width) if is_fully_adjacent else None
        weights: nn.Module
        if options.decomposition == "basis":
            weights = BasisWeights(self.num_relations, width, options.num_bases)
        else:
            num_blocks = find_nearest_divisor(width, options.num_blocks)
            weights = BlockWeights(self.num_relations, width, num_blocks)
        activation = self.build_activation(index)
        layer = RGCNLayer(weights, width, activation, options.dropout, fully_adjacent)
        if options.identity_init:
            layer.initialize_as_identity(index == 0, index == options.num_layers - 1)
        return layer

    def describe_layers(self) -> list[str]:
        options = self.options
        if options.decomposition == "basis":
            return [f"{options.num_bases} bases"]
        num_blocks = find_nearest_divisor(options.width, options.num_blocks)
        if num_blocks == options.num_blocks:
            return [f"{num_blocks} blocks"]
        return [f"{num_blocks} blocks ({options.num_blocks} does not divide {options.width})"]
