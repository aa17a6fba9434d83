"""CompGCN (Vashishth et al. 2020)."""

from torch import Tensor, nn

from neuralkg_sf.config.sections import PositiveInt, option
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.models.entity_model import IDENTITY_INIT_DEFAULTS, EntityModel, IdentityInitOptions
from neuralkg_sf.models.registry import register_model
from neuralkg_sf.nn.layers.compgcn import CompGCNLayer, Composition


@register_model("CompGCN")
class CompGCN(EntityModel):
    """An `EntityModel` of `CompGCNLayer`s, each of which also transforms the relations."""

    class Options(IdentityInitOptions):
        out_dim: PositiveInt | None = option(None, "Width of the layers, if not emb_dim.")
        opn: Composition = option("mult", "The composition of a state and a relation.")

        @property
        def width(self) -> int:
            return self.out_dim or self.emb_dim

    defaults = IDENTITY_INIT_DEFAULTS | {"layer_lr_scale": 0.3}
    # With dropout and faster layers, N3 can drive the BatchNorm scale, and so every score, to 0.
    sparse_graph_defaults = {"encoder_drop": 0.3, "layer_lr_scale": 0.03}
    supports_edge_mask = True
    has_static_shapes = True

    def build_layer(self, index: int, is_fully_adjacent: bool) -> nn.Module:
        options = self.options
        in_width = options.width if index else options.emb_dim
        layer = CompGCNLayer(
            in_width, options.width, options.opn, options.dropout, is_fully_adjacent
        )
        if options.identity_init:
            layer.initialize_as_identity()
        return layer

    def compute_edge_norm(self, graph: Graph) -> Tensor:
        degree = graph.degree.to(self.entity_embeddings)
        # 0 where a node receives no edge, which only a one-directional graph allows for a source.
        scale = degree.rsqrt_().nan_to_num_(posinf=0)
        norm = scale.index_select(0, graph.source) * scale.index_select(0, graph.target)
        return graph.apply_mask(norm)

    def compute_relations(self) -> tuple[list[Tensor], list[Tensor]]:
        relations: list[Tensor] = [self.relation_embeddings]
        for layer in self.stack.layers:
            relations.append(relations[-1] @ layer.get_parameter("relation_update"))
        return relations[:-1], relations

    def describe_layers(self) -> list[str]:
        return [self.options.opn]
