"""SE-GNN (Li et al. 2022)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuralkg_sf.config.sections import DropoutRate, option
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.models.entity_model import EntityModel, EntityModelOptions
from neuralkg_sf.models.registry import register_model
from neuralkg_sf.nn.decoders.conve import InterleavedConvE
from neuralkg_sf.nn.initialization import make_glorot_parameter
from neuralkg_sf.nn.layers.segnn import Composition, SEGNNLayer


@register_model("SEGNN")
class SEGNN(EntityModel):
    """An `EntityModel` of `SEGNNLayer`s, each with its own relation embeddings.

    After l layers the decoder reads [r¹, …, rˡ] W_out. Before the first layer there are none, so
    that gate uses r¹. Without `pred_rel_w`, the decoder has its own embeddings at every depth.
    """

    class Options(EntityModelOptions):
        comp_op: Composition = option("mul", "The composition of a state and a relation.")
        bn: bool = option(True, "BatchNorm in each branch.")
        rel_drop: DropoutRate = option(0.0, "Dropout on the relation embeddings.")
        pred_rel_w: bool = option(True, "Derive the decoder's relations from the layers'.")

    defaults = {
        "dropout": 0.1,
        "decoder_model": "ConvE",
        "conv_filters": 32,
        "conv_kernel": 3,
        "quality_refresh": 20,
        "fet_drop": 0.1,
        "hid_drop": 0.1,
    }
    decoder_overrides = {"ConvE": InterleavedConvE}
    applies_dropout_to_heads = False

    def __init__(self, num_entities: int, num_relations: int, **options: Any) -> None:
        super().__init__(num_entities, num_relations, **options)
        depth, width = self.options.num_layers, self.options.width
        self.layer_relations = make_glorot_parameter(
            depth, num_relations, width, fan_sum=num_relations + width
        )
        self.output_weights = None
        if self.options.pred_rel_w:
            self.output_weights = make_glorot_parameter(
                depth, width, width, fan_sum=(depth + 1) * width
            )
            del self.relation_embeddings

    def build_layer(self, index: int, is_fully_adjacent: bool) -> nn.Module:
        options = self.options
        return SEGNNLayer(
            options.width, options.comp_op, options.dropout, options.bn, is_fully_adjacent
        )

    def compute_edge_norm(self, graph: Graph) -> Tensor:
        return torch.ones_like(graph.source)

    def compute_relations(self) -> tuple[list[Tensor], list[Tensor]]:
        layer_relations = F.dropout(self.layer_relations, self.options.rel_drop, self.training)
        if self.output_weights is None:
            return list(layer_relations), [self.relation_embeddings] * (len(layer_relations) + 1)
        decoder_relations = (layer_relations @ self.output_weights).cumsum(0)
        return list(layer_relations), [decoder_relations[0], *decoder_relations]

    def describe_layers(self) -> list[str]:
        return [self.options.comp_op]
