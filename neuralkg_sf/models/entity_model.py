"""The base class of models that encode entity embeddings once, and then decode triples."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from pydantic import field_validator
from torch import Tensor, nn

from neuralkg_sf.config.options import QUALITY_GATES, Config, ModelOptions
from neuralkg_sf.config.sections import NonNegativeFloat, PositiveInt, Section, option
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.errors import UserError
from neuralkg_sf.models.base import Explanation, LinkPredictor, Scorer
from neuralkg_sf.models.options import DropoutOptions
from neuralkg_sf.nn.decoders import DECODERS, Decoder, Tails
from neuralkg_sf.nn.initialization import make_glorot_parameter
from neuralkg_sf.nn.layers.context import LayerContext
from neuralkg_sf.nn.quality import EntityQuality
from neuralkg_sf.nn.stack import SelfFilteredStack, StackTrace, select_rows
from neuralkg_sf.ops.cubed_norm import cubed_norm
from neuralkg_sf.ops.dropout import dropout

_MAX_SCORES = 2**25
_STEPS_PER_EPOCH = 32
_MAX_BATCH_SIZE = 8192
_SPARSE_TRIPLES_PER_ENTITY = 4
# The model starts as its decoder alone, which N3 regularizes, and its layers learn more slowly.
IDENTITY_INIT_DEFAULTS: dict[str, Any] = {
    "identity_init": True,
    "dropout": 0.0,
    "decoder_model": "ComplEx",
    "n3": 0.05,
    "rm_rate": 0.5,
    "lr": 0.04,
}


def is_sparse_graph(dataset: Dataset) -> bool:
    """Return whether entities have so few training triples that their embeddings overfit."""
    return len(dataset.train) < _SPARSE_TRIPLES_PER_ENTITY * dataset.num_entities


class EntityModelOptions(DropoutOptions):
    """The options of every `EntityModel`."""

    init_std: NonNegativeFloat | None = option(
        0.1, "Standard deviation of the initial entity embeddings; None for Glorot's."
    )
    decoder_model: str = option(
        "DistMult",
        "The decoder, which scores a triple. A default ComplEx is DistMult at odd widths.",
    )
    quality_refresh: PositiveInt = option(
        1, "Training steps for which the quality reuses a triple's score; 1 is exact."
    )

    @field_validator("decoder_model")
    @classmethod
    def _find_decoder(cls, value: str) -> str:
        return DECODERS.find_name(value)

    def build_quality(self, num_edges: int) -> EntityQuality:
        """Return the quality module for a training graph with `num_edges` directed edges."""
        is_cached = num_edges > 0 and self.gate_mode in QUALITY_GATES
        return EntityQuality(self.num_layers, num_edges, self.quality_refresh if is_cached else 1)


class IdentityInitOptions(EntityModelOptions):
    """The options of an `EntityModel` whose layers can start as the identity."""

    identity_init: bool = option(False, "Initialize the layers close to the identity function.")


@dataclass(frozen=True)
class EntityScorer(Scorer):
    """Scores triples from encoded entities.

    Attributes:
        decoder: The model's decoder.
        tails: The encoded entities.
        relations: The relation embeddings, [R, d].
        head_states: [N, d], if they differ from `tails.vectors`.
    """

    decoder: Decoder
    tails: Tails
    relations: Tensor
    head_states: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.relations.device

    @property
    def max_queries(self) -> int:
        return max(1, _MAX_SCORES // len(self.tails.vectors))

    def score(
        self,
        heads: Tensor,
        relations: Tensor,
        candidates: Tensor | None = None,
        shared_candidates: Tensor | None = None,
    ) -> Tensor:
        decoder, tails = self.decoder, self.tails
        queries = decoder.encode_query(
            self._select_heads(heads), select_rows(self.relations, relations)
        )
        if candidates is None:
            return decoder.score_all(queries, tails)
        query_index = torch.arange(candidates.numel(), device=heads.device) // candidates.shape[1]
        scores = decoder.score_pairs(queries, tails, query_index, candidates.flatten())
        scores = scores.view(candidates.shape)
        if shared_candidates is None:
            return scores
        groups = tails.select(shared_candidates)
        if len(groups) == 1:
            shared_scores = decoder.score_all(queries, groups[0])
        else:
            chunks = zip(queries.chunk(len(groups)), groups, strict=True)
            shared_scores = torch.cat([decoder.score_all(*chunk) for chunk in chunks])
        return torch.cat([scores, shared_scores], dim=1)

    def score_relations(self, heads: Tensor, tails: Tensor) -> Tensor:
        pairs = self.decoder.encode_pair(
            self._select_heads(heads), select_rows(self.tails.vectors, tails)
        )
        return self.decoder.score_all(pairs, self.decoder.encode_tails(self.relations, None))

    def compute_mean_square(self) -> Tensor:
        return self.tails.vectors.square().mean() + self.relations.square().mean()

    def compute_n3(self, heads: Tensor, relations: Tensor) -> Tensor:
        """N3 (Lacroix et al. 2018). Triples train in both directions, so heads count twice."""
        entity_term = cubed_norm(self.tails.vectors, heads, self.decoder.is_complex, 2.0)
        return entity_term + cubed_norm(self.relations, relations, self.decoder.is_complex, 1.0)

    def _select_heads(self, heads: Tensor) -> Tensor:
        states = self.tails.vectors if self.head_states is None else self.head_states
        return select_rows(states, heads)


class DecoderModel(LinkPredictor):
    """Entity embeddings [N, d], and the options of a registered decoder.

    Args:
        num_entities: N.
        **options: Values for the fields of `Options`, and of the decoder's.

    Attributes:
        decoder_overrides: Classes that replace registered decoders of the same name.
    """

    Options: ClassVar[type[EntityModelOptions]] = EntityModelOptions
    defaults = {
        "emb_dim": 100,
        "loss_name": "sampled_softmax",
        "num_neg": 1024,
        "shared_negatives": True,
        "self_negative": True,
        "lr": 0.01,
        "train_bs": 1024,
    }
    has_entity_embeddings = True
    decoder_overrides: ClassVar[Mapping[str, type[Decoder]]] = {}

    def __init__(self, num_entities: int, **options: Any) -> None:
        super().__init__(**options)
        shape, init_std = (num_entities, self.options.emb_dim), self.options.init_std
        std = 2 / sum(shape) ** 0.5 if init_std is None else init_std
        self.entity_embeddings = nn.Parameter(torch.randn(shape) * std)

    @classmethod
    def choose_batch_size(cls, config: Config, dataset: Dataset) -> int:
        """A step updates every embedding, so a large graph gets a large batch."""
        batch_size, loss = super().choose_batch_size(config, dataset), config.loss
        if loss.loss_name.startswith("all_") or not loss.shared_negatives:
            return batch_size  # The memory of these losses limits the batch.
        return max(batch_size, min(2 * len(dataset.train) // _STEPS_PER_EPOCH, _MAX_BATCH_SIZE))

    @classmethod
    def get_decoder_section(cls, options: Any) -> type[Section]:
        return cls._get_decoder_class(options).Options

    @classmethod
    def check_options(cls, options: ModelOptions) -> None:
        super().check_options(options)
        cls._get_decoder_class(options).check_width(options.width)

    @classmethod
    def check_config(cls, config: Config) -> None:
        super().check_config(config)
        decoder_class = cls._get_decoder_class(config.model)
        if config.loss.relation_loss and not decoder_class.predicts_relations():
            names = [name for name, each in DECODERS.items() if each.predicts_relations()]
            raise UserError(f"Bad options: relation_loss needs the decoder {' or '.join(names)}.")

    @classmethod
    def _get_decoder_class(cls, options: Any) -> type[Decoder]:
        return cls.decoder_overrides.get(options.decoder_model) or DECODERS[options.decoder_model]

    def _build_decoder(self) -> Decoder:
        sizes = len(self.entity_embeddings), self.options.width
        return self._get_decoder_class(self.options)(*sizes, **dict(self.decoder_options))

    def get_entity_embeddings(self) -> Tensor:
        return self.entity_embeddings


class EntityModel(DecoderModel):
    """Entity embeddings [N, d] → self-filtered layers → a decoder, which also gives the quality.

    A subclass implements `build_layer`.

    Args:
        num_entities: N.
        num_relations: The number of relations, inverses included.
        num_edges: The number of training edges, inverses included, for the cache of
            `quality_refresh`. With 0, the quality is computed exactly in every step.
        **options: Values for the fields of `Options`, and of the decoder's.

    Attributes:
        applies_dropout_to_heads: Whether `encoder_drop` covers heads as well as tails.
        sparse_graph_defaults: Defaults under `identity_init` on a graph with fewer than four
            training triples for each entity, where embeddings overfit.
    """

    defaults = {"num_layers": 2}
    explanation: ClassVar[Explanation] = "facts"
    applies_dropout_to_heads = True
    sparse_graph_defaults: ClassVar[Mapping[str, Any]] = {"encoder_drop": 0.3}

    def __init__(
        self, num_entities: int, num_relations: int, num_edges: int = 0, **options: Any
    ) -> None:
        super().__init__(num_entities, **options)
        self.num_relations = num_relations
        decoder = self._build_decoder()
        self.stack = SelfFilteredStack.from_options(self.options, self.build_layer)
        self.decoder = decoder
        self.quality = self.options.build_quality(num_edges)
        self.relation_embeddings = make_glorot_parameter(num_relations, self.options.emb_dim)

    @classmethod
    def from_dataset(cls, dataset: Dataset, **options: Any) -> Self:
        return super().from_dataset(dataset, num_edges=2 * len(dataset.train), **options)

    @classmethod
    def apply_defaults(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """A default decoder that does not support the width is replaced by DistMult."""
        values = super().apply_defaults(options)
        if "decoder_model" not in options:
            model_options = cls.Options.from_options(values)
            try:
                cls._get_decoder_class(model_options).check_width(model_options.width)
            except UserError:
                values["decoder_model"] = "DistMult"
        return values

    @classmethod
    def derive_defaults(cls, config: Config, dataset: Dataset) -> dict[str, Any]:
        """Add `sparse_graph_defaults` where they apply."""
        values = super().derive_defaults(config, dataset)
        if is_sparse_graph(dataset) and getattr(config.model, "identity_init", False):
            values.update(cls.sparse_graph_defaults)
        return values

    @abstractmethod
    def build_layer(self, index: int, is_fully_adjacent: bool) -> nn.Module:
        """Return a layer that maps (state, message, `LayerContext`) to a `LayerOutput`.

        Args:
            index: The layer's index, from 0.
            is_fully_adjacent: True for the last layer of method `fa`, which must also aggregate the
                messages of all nodes.
        """

    def build_activation(self, index: int) -> nn.Module:
        """Return ReLU, or the identity for the last layer.

        Args:
            index: The layer's index, from 0.
        """
        return nn.ReLU() if index < self.options.num_layers - 1 else nn.Identity()

    def compute_edge_norm(self, graph: Graph) -> Tensor:
        """Return `LayerContext.norm`, [E]: by default 1 / the degree of the edge's target.

        Args:
            graph: The message graph.
        """
        return graph.mean_weights

    def compute_relations(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return each layer's relation embeddings, and the decoder's before each and at the end."""
        embeddings: list[Tensor] = [self.relation_embeddings] * len(self.stack.layers)
        return embeddings, [*embeddings, self.relation_embeddings]

    def encode(
        self,
        graph: Graph,
        entities: Tensor | None = None,
        edge_weight: Tensor | None = None,
        trace: StackTrace | None = None,
    ) -> EntityScorer:
        norm = self.compute_edge_norm(graph).to(self.entity_embeddings)
        if edge_weight is not None:
            norm = norm * edge_weight
        layer_relations, decoder_relations = self.compute_relations()
        state = self.stack(
            select_rows(self.entity_embeddings, entities),
            [LayerContext(graph, norm, relations) for relations in layer_relations],
            self.quality.bind(self.decoder, graph, entities, decoder_relations),
            trace=trace,
        )
        dropped = dropout(state, self.options.encoder_drop, self.training)
        tails = self.decoder.encode_tails(dropped, entities)
        head_states = None if self.applies_dropout_to_heads else state
        return EntityScorer(self.decoder, tails, decoder_relations[-1], head_states)

    def compute_entity_states(
        self, graph: Graph, query: Tensor | None, trace: StackTrace
    ) -> Tensor:
        return self.encode(graph, trace=trace).tails.vectors

    def get_relation_embeddings(self) -> Tensor:
        return self.compute_relations()[1][-1]

    def describe(self) -> list[str]:
        decoder = f"{self.options.decoder_model} decoder"
        return [*super().describe(), *self.describe_layers(), decoder]

    def describe_layers(self) -> list[str]:
        """Return phrases about the layers, for a run's summary."""
        return []
