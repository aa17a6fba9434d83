"""What training, evaluation and inference need from a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args

import torch
from torch import Tensor, nn

from neuralkg_sf.config.options import Config, Method, ModelOptions, TrainerOptions
from neuralkg_sf.config.sections import (
    ENTITY_EMBEDDINGS,
    LINK_PREDICTION,
    NODE_CLASSIFICATION,
    Section,
)
from neuralkg_sf.data.batch_size import find_max_batch_size
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.data.nodes import Features, NodeDataset
from neuralkg_sf.errors import UserError, check_known_options
from neuralkg_sf.nn.gate import Gate
from neuralkg_sf.nn.stack import StackTrace

Explanation = Literal["paths", "facts"] | None


class Model(nn.Module, ABC):
    """A model class declares its options, its defaults and its capabilities.

    Args:
        **options: Values for the fields of `Options`.

    Attributes:
        task: `link_prediction` or `node_classification`.
        Options: The section with the model's own options.
        defaults: Default values for options of any section. A subclass's are added to its bases'.
        fixed_options: Options that the model does not read, with the value that its config always
            has. A run's summary lists them as unused.
        supported_methods: The values of `method` that the model accepts.
        min_epochs: Without `max_epochs`, training lasts at least this many epochs.
        min_steps: Without `max_epochs`, training also lasts at least this many steps.
        is_inductive: Whether the weights work on a graph with new entities.
        accepts_new_relations: Whether they also work on a graph with new relations.
        has_entity_embeddings: Whether the model learns a vector for each entity.
        explanation: What `explain` shows: `paths`, neighbouring `facts`, or None if the model
            ignores `edge_weight`.
        options: The validated `Options`.

    Raises:
        UserError: If an option is unknown or invalid.
    """

    task: ClassVar[str]
    Options: ClassVar[type[ModelOptions]] = ModelOptions
    defaults: ClassVar[Mapping[str, Any]] = {}
    fixed_options: ClassVar[Mapping[str, Any]] = {}
    supported_methods: ClassVar[tuple[str, ...]] = get_args(Method)
    min_epochs: ClassVar[int] = 15
    min_steps: ClassVar[int] = 500
    is_inductive: ClassVar[bool] = False
    accepts_new_relations: ClassVar[bool] = False
    has_entity_embeddings: ClassVar[bool] = False
    explanation: ClassVar[Explanation] = None

    def __init__(self, **options: Any) -> None:
        super().__init__()
        values = self.apply_defaults(options)
        self.options: Any = self.Options.from_options(values)
        self.decoder_options = self.get_decoder_section(self.options).from_options(values)
        known = self.Options.model_fields | type(self.decoder_options).model_fields
        check_known_options(options, known)
        self.check_options(self.options)

    @classmethod
    @abstractmethod
    def from_dataset(cls, dataset: Any, **options: Any) -> Self:
        """Build a model with the sizes that `dataset` needs.

        Args:
            dataset: A `Dataset`, or a `NodeDataset` for a node classifier.
            **options: The constructor's keywords.
        """

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Return the `defaults` of this class and its bases."""
        layers = (vars(base).get("defaults", {}) for base in reversed(cls.__mro__))
        return {key: value for layer in layers for key, value in layer.items()}

    @classmethod
    def apply_defaults(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the flat `options`, with this class's defaults for those that they lack.

        Args:
            options: The flat options that the user set.
        """
        return cls.get_defaults() | dict(options) | dict(cls.fixed_options)

    @classmethod
    def derive_defaults(cls, config: Config, dataset: Any) -> dict[str, Any]:
        """Return the defaults that depend on the size of the graph. They replace `defaults`.

        Args:
            config: The run's options, before this step.
            dataset: The run's `Dataset` or `NodeDataset`.
        """
        return {}

    @classmethod
    def meets_requirement(cls, requirement: str | None) -> bool:
        """Return whether the model reads the shared options that have this requirement.

        Args:
            requirement: The `requires` argument of `option`.
        """
        if requirement == ENTITY_EMBEDDINGS:
            return cls.has_entity_embeddings
        return requirement in (None, cls.task)

    @classmethod
    def get_decoder_section(cls, options: Any) -> type[Section]:
        """Return the options section of the decoder that the model's `options` select.

        Args:
            options: The validated `Options`.
        """
        return Section

    @classmethod
    def check_options(cls, options: ModelOptions) -> None:
        """Check that the class can be built with `options`.

        Args:
            options: The validated `Options`.

        Raises:
            UserError: If it cannot.
        """
        if options.method not in cls.supported_methods:
            raise UserError(
                f"Bad options: {cls.__name__} does not support method {options.method}. "
                f"Use {' or '.join(cls.supported_methods)}."
            )

    @classmethod
    def check_config(cls, config: Config) -> None:
        """Check the options of all sections against each other, before any data is read.

        Args:
            config: A run's resolved options.

        Raises:
            UserError: If they conflict for this model.
        """
        cls.check_options(config.model)

    def describe(self) -> list[str]:
        """Return phrases about the architecture, for a run's summary."""
        return [f"{self.options.num_layers} x {self.options.width}"]

    def find_gate(self) -> Gate | None:
        """Return the self-filter gate, if the model has one."""
        return next((module for module in self.modules() if isinstance(module, Gate)), None)


class MicroBatch(NamedTuple):
    """A part of a training batch that fits in memory.

    Attributes:
        rows: The indices of its queries; None for the whole batch.
        compute_scores: Returns what `Scorer.score` would for those queries.
    """

    rows: Tensor | None
    compute_scores: Callable[[], Tensor]


class Scorer(ABC):
    """A link predictor bound to a message graph. In evaluation mode, threads may share one."""

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """The device of the inputs and the scores."""

    @property
    @abstractmethod
    def max_queries(self) -> int:
        """The most queries to score against all entities at once, to bound memory."""

    @abstractmethod
    def score(
        self,
        heads: Tensor,
        relations: Tensor,
        candidates: Tensor | None = None,
        shared_candidates: Tensor | None = None,
    ) -> Tensor:
        """Score B tail queries. A head query is the tail query of the inverse relation.

        Args:
            heads: Head entity ids, [B].
            relations: Directed relation ids, [B].
            candidates: Each query's own candidates, [B, k]; None for all N entities.
            shared_candidates: Further candidates, [G, K]. Row g serves chunk g of the queries.

        Returns:
            Logits: [B, N], [B, k] or [B, k + K].
        """

    def plan_micro_batches(
        self,
        heads: Tensor,
        relations: Tensor,
        candidates: Tensor | None = None,
        shared_candidates: Tensor | None = None,
    ) -> Iterator[MicroBatch]:
        """Split the arguments of `score` into parts whose backward pass fits in memory.

        Args:
            heads: Head entity ids, [B].
            relations: Directed relation ids, [B].
            candidates: As for `score`.
            shared_candidates: As for `score`.

        Returns:
            The micro-batches; by default the whole batch as one.
        """
        yield MicroBatch(None, partial(self.score, heads, relations, candidates, shared_candidates))

    @abstractmethod
    def compute_mean_square(self) -> Tensor:
        """Return the penalty that the option `regularization` weights."""

    def compute_n3(self, heads: Tensor, relations: Tensor) -> Tensor:
        """Return the penalty that `n3` weights. Needed with `has_entity_embeddings`.

        Args:
            heads: Head entity ids, [B].
            relations: Directed relation ids, [B].
        """
        raise NotImplementedError

    def score_relations(self, heads: Tensor, tails: Tensor) -> Tensor:
        """Score every relation for B entity pairs. Needed with `has_entity_embeddings`.

        Args:
            heads: Head entity ids, [B].
            tails: Tail entity ids, [B].

        Returns:
            Logits, [B, directed relations].
        """
        raise NotImplementedError


class LinkPredictor(Model):
    """The base class of link-prediction models.

    Attributes:
        supports_edge_mask: Whether `encode` honours `Graph.mask`.
        has_static_shapes: Whether a step's tensor shapes and control flow depend on no tensor's
            values, so that a CUDA graph can replay it.
        max_fold_count: Limits how often `encode` runs to score facts without their own edges.
    """

    task = LINK_PREDICTION
    supports_edge_mask = False
    has_static_shapes = False
    max_fold_count: ClassVar[int | None] = None

    @classmethod
    def from_dataset(cls, dataset: Dataset, **options: Any) -> Self:
        return cls(dataset.num_entities, dataset.num_directed_relations, **options)  # type: ignore[call-arg]

    @classmethod
    def derive_defaults(cls, config: Config, dataset: Dataset) -> dict[str, Any]:
        """Limit `train_bs`, so that a batch leaves most edges in the message graph."""
        batch_size = cls.choose_batch_size(config, dataset)
        return {
            "train_bs": min(batch_size, find_max_batch_size(dataset, config.loss) or batch_size)
        }

    @classmethod
    def choose_batch_size(cls, config: Config, dataset: Dataset) -> int:
        """Return the default `train_bs` before `derive_defaults` limits it.

        Args:
            config: The run's options, before derived defaults are applied.
            dataset: The run's dataset.
        """
        return TrainerOptions.from_options(cls.get_defaults()).train_bs

    @abstractmethod
    def encode(
        self, graph: Graph, entities: Tensor | None = None, edge_weight: Tensor | None = None
    ) -> Scorer:
        """Do all work that does not depend on the query.

        Args:
            graph: The message graph.
            entities: Each node's entity, [N]; None if node i is entity i.
            edge_weight: Scales each edge's message, [E], so that its gradient explains a score.
        """

    @abstractmethod
    def compute_entity_states(
        self, graph: Graph, query: Tensor | None, trace: StackTrace
    ) -> Tensor:
        """Compute every entity's final state, for `export` and reports.

        Args:
            graph: The message graph.
            query: (head, relation), [2]. A model with entity embeddings ignores it.
            trace: Receives each layer's output and gates.

        Returns:
            The states, [N, d].
        """

    @abstractmethod
    def get_relation_embeddings(self) -> Tensor:
        """Return the decoder's vector for each relation and each inverse, [R, d]."""

    def compute_relation_vectors(self, graph: Graph) -> Tensor:
        """Return the relation vectors that `export` writes; by default the embeddings.

        Args:
            graph: The message graph.
        """
        return self.get_relation_embeddings()

    def get_entity_embeddings(self) -> Tensor:
        """Return the learned input embeddings, [N, d]. Needed with `has_entity_embeddings`."""
        raise NotImplementedError


class NodeModel(Model):
    """The base class of node classifiers."""

    task = NODE_CLASSIFICATION
    defaults = {
        "num_layers": 8,
        "emb_dim": 256,
        "dropout": 0.1,
        "encoder_drop": 0.3,
        "lr": 0.001,
        "lr_schedule": "constant",
        "weight_decay": 5e-4,
        "max_epochs": 2000,
        "check_per_epoch": 1,
        "early_stop_patience": 200,
    }

    @classmethod
    def from_dataset(cls, dataset: NodeDataset, **options: Any) -> Self:
        return cls(dataset.features.shape[1], len(dataset.classes), **options)  # type: ignore[call-arg]

    @classmethod
    def check_config(cls, config: Config) -> None:
        super().check_config(config)
        if config.runtime.process_count > 1:
            raise UserError(
                "Bad options: node classification trains on the whole graph, on one device."
            )

    @abstractmethod
    def forward(
        self,
        features: Features,
        graph: Graph,
        edge_features: Tensor,
        trace: StackTrace | None = None,
    ) -> Tensor:
        """Classify every node.

        Args:
            features: [N, F], dense or as `SparseRows`.
            graph: The message graph.
            edge_features: [E, F'], indexed by `graph.edge_id`.
            trace: Receives each layer's output and gates.

        Returns:
            Class logits, [N, classes].
        """
