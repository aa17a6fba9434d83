"""TransE, DistMult, ComplEx and RotatE: a decoder on embeddings, with no encoder."""

from typing import Any, Literal

from torch import Tensor

from neuralkg_sf.config.options import Config
from neuralkg_sf.config.sections import option
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.models.entity_model import (
    DecoderModel,
    EntityModelOptions,
    EntityScorer,
    is_sparse_graph,
)
from neuralkg_sf.models.registry import register_model
from neuralkg_sf.nn.initialization import make_glorot_parameter
from neuralkg_sf.nn.stack import StackTrace, select_rows
from neuralkg_sf.ops.dropout import dropout


class EmbeddingModel(DecoderModel):
    """Scores triples from their embeddings alone, and ignores the message graph.

    A subclass adds `decoder_model` to `fixed_options`.

    Args:
        num_entities: N.
        num_relations: The number of relations, inverses included.
        **options: Values for the fields of `Options`, and of the decoder's.
    """

    class Options(EntityModelOptions):
        num_layers: Literal[0] = option(0, "Number of message-passing layers.")

    defaults = {"method": "base", "emb_dim": 128, "init_std": 0.01, "lr": 0.05}
    fixed_options = {
        "num_layers": 0,
        "gate": "learned",
        "hard_gate": False,
        "quality_gradient": False,
        "quality_refresh": 1,
        "dropout": 0.0,
        "layer_lr_scale": 1.0,
        "message_graph": "all",
        "rm_rate": 0.0,
    }
    supported_methods = ("base",)
    supports_edge_mask = True
    has_static_shapes = True
    max_fold_count = 1

    def __init__(self, num_entities: int, num_relations: int, **options: Any) -> None:
        super().__init__(num_entities, **options)
        self.relation_embeddings = make_glorot_parameter(num_relations, self.options.emb_dim)
        self.decoder = self._build_decoder()

    def encode(
        self, graph: Graph, entities: Tensor | None = None, edge_weight: Tensor | None = None
    ) -> EntityScorer:
        states = select_rows(self.entity_embeddings, entities)
        states = dropout(states, self.options.encoder_drop, self.training)
        tails = self.decoder.encode_tails(states, entities)
        return EntityScorer(self.decoder, tails, self.relation_embeddings)

    def compute_entity_states(
        self, graph: Graph, query: Tensor | None, trace: StackTrace
    ) -> Tensor:
        return self.entity_embeddings

    def get_relation_embeddings(self) -> Tensor:
        return self.relation_embeddings

    def describe(self) -> list[str]:
        return [f"width {self.options.width}"]


class _BilinearModel(EmbeddingModel):
    """An `EmbeddingModel` with the N3 penalty (Lacroix et al. 2018)."""

    defaults = {"n3": 0.05}

    @classmethod
    def derive_defaults(cls, config: Config, dataset: Dataset) -> dict[str, Any]:
        """Raise `n3` on a sparse graph. At 0.3, the penalty outweighs the loss."""
        sparse_defaults = {"n3": 0.1} if is_sparse_graph(dataset) else {}
        return super().derive_defaults(config, dataset) | sparse_defaults


@register_model("TransE")
class TransE(EmbeddingModel):
    """Translations between entity embeddings (Bordes et al. 2013)."""

    fixed_options = {**EmbeddingModel.fixed_options, "decoder_model": "TransE"}


@register_model("DistMult")
class DistMult(_BilinearModel):
    """A diagonal bilinear form (Yang et al. 2015)."""

    fixed_options = {**EmbeddingModel.fixed_options, "decoder_model": "DistMult"}


@register_model("ComplEx")
class ComplEx(_BilinearModel):
    """DistMult over the complex numbers (Trouillon et al. 2016)."""

    fixed_options = {**EmbeddingModel.fixed_options, "decoder_model": "ComplEx"}


@register_model("RotatE")
class RotatE(EmbeddingModel):
    """Rotations between complex entity embeddings (Sun et al. 2019)."""

    fixed_options = {**EmbeddingModel.fixed_options, "decoder_model": "RotatE"}
