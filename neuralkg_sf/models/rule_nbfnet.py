"""RuleNBFNet: an NBFNet with no weight for any entity or relation, which answers on any graph."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from neuralkg_sf.config.options import Config
from neuralkg_sf.config.sections import PositiveInt, Seed, option
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.data.relation_statistics import PAIR_FEATURE_COUNT, RelationStatistics
from neuralkg_sf.errors import UserError
from neuralkg_sf.models.path_model import PathModel, PathScorer, QueryEncoding, QueryPlan
from neuralkg_sf.models.registry import register_model
from neuralkg_sf.nn.layers.rule_nbfnet import RuleLayer
from neuralkg_sf.nn.pair_decoder import PairDecoder
from neuralkg_sf.nn.relation_encoder import RelationEncoder, build_mlp
from neuralkg_sf.nn.stack import SelfFilteredStack
from neuralkg_sf.ops.query_layout import LayerSubgraph
from neuralkg_sf.ops.rule_evidence import (
    ANALOGY_FEATURE_COUNT,
    PATH_FEATURE_COUNT,
    RuleTables,
    compute_analogy_evidence,
    compute_path_evidence,
)

# Evidence enters at the first layer whose receptive field contains it.
_PATH_LAYER, _ANALOGY_LAYER = 1, 2
_DEGREE_FEATURE_COUNT = 6
_FEATURE_COUNTS = {
    _PATH_LAYER: 2 * PATH_FEATURE_COUNT + _DEGREE_FEATURE_COUNT,
    _ANALOGY_LAYER: 2 * ANALOGY_FEATURE_COUNT,
}
_QUERY_GAIN = 3
_MIN_FINE_TUNING_STEPS, _MAX_FINE_TUNING_STEPS, _TRIPLES_PER_FINE_TUNING_STEP = 100, 1000, 50
# The relation encoder's memory for one (query relation, relation), in vectors of `relation_dim`.
_VECTORS_PER_RELATION = 4

_statistics: WeakKeyDictionary[Graph, dict[int, RelationStatistics]] = WeakKeyDictionary()


@register_model("RuleNBFNet")
class RuleNBFNet(PathModel):
    """A `PathModel` whose relation vectors and node features come from the graph's statistics.

    Args:
        num_entities: Unused.
        num_relations: Unused; `encode` reads it from the graph.
        **options: Values for the fields of `Options`.
    """

    class Options(PathModel.Options):
        relation_dim: PositiveInt = option(64, "Width of the vectors computed from statistics.")
        statistics_seed: Seed = option(0, "Random seed of the edge sample for counting rules.")

    defaults = {"loss_name": "all_softmax", "lr": 0.001, "train_bs": 32}
    accepts_new_relations = True
    has_base_per_relation = True
    max_fold_count = 256

    def __init__(self, num_entities: int = 0, num_relations: int = 0, **options: Any) -> None:
        super().__init__(**options)
        width, relation_dim = self.options.width, self.options.relation_dim
        self.relation_encoder = RelationEncoder(PAIR_FEATURE_COUNT, relation_dim)
        self.query = build_mlp(relation_dim, relation_dim, width)
        self.stack = SelfFilteredStack.from_options(
            self.options,
            lambda index, is_fully_adjacent: RuleLayer(
                width, relation_dim, _FEATURE_COUNTS.get(index, 0), is_fully_adjacent
            ),
        )
        self.decoder = PairDecoder(width)

    @classmethod
    def derive_defaults(cls, config: Config, dataset: Dataset) -> dict[str, Any]:
        """Also limit the steps of fine-tuning, which needs far fewer than an epoch."""
        defaults, trainer = super().derive_defaults(config, dataset), config.trainer
        if trainer.checkpoint_dir and trainer.max_epochs is None:
            steps = len(dataset.train) // _TRIPLES_PER_FINE_TUNING_STEP
            defaults["max_steps"] = min(max(steps, _MIN_FINE_TUNING_STEPS), _MAX_FINE_TUNING_STEPS)
        return defaults

    @classmethod
    def check_config(cls, config: Config) -> None:
        super().check_config(config)
        if not config.loss.message_graph.startswith("without_") or config.loss.rm_rate < 1:
            raise UserError(
                "Bad options: RuleNBFNet's statistics must not count a batch's own triples. Use "
                "message_graph without_batch or without_pairs, with rm_rate 1."
            )

    def encode(
        self, graph: Graph, entities: Tensor | None = None, edge_weight: Tensor | None = None
    ) -> "RuleNBFNetScorer":
        if graph.num_relations is None or graph.mask is not None:
            raise UserError("RuleNBFNet needs an unmasked graph with num_relations: Dataset.graph.")
        by_seed, seed = _statistics.setdefault(graph, {}), self.options.statistics_seed
        if seed not in by_seed:
            # No later command sees a training step's graph, or one without a fold of the facts.
            use_disk_cache = not self.training and graph.has_all_edges
            by_seed[seed] = RelationStatistics(graph, graph.num_relations, seed, use_disk_cache)
        scalers = self.decoder.output.bias.new_ones(graph.max_degree + 1, 1)
        noise = self.stack.gate.sample_noise(graph.num_nodes)
        return RuleNBFNetScorer(self, graph, scalers, edge_weight, noise, statistics=by_seed[seed])

    def get_relation_embeddings(self) -> Tensor:
        raise UserError("RuleNBFNet has no relation embeddings: its vectors depend on the graph.")

    def compute_relation_vectors(self, graph: Graph) -> Tensor:
        scorer = self.encode(graph)
        relations = torch.arange(scorer.statistics.num_relations, device=scorer.device)
        batches = relations.split(scorer.max_queries)
        return torch.cat([scorer.encode_relations(batch)[0] for batch in batches])


@dataclass(frozen=True)
class RuleNBFNetScorer(PathScorer):
    """A `RuleNBFNet` on one graph."""

    model: RuleNBFNet
    statistics: RelationStatistics = field(kw_only=True)

    @property
    def max_queries(self) -> int:
        return min(super().max_queries, self._max_groups)

    @property
    def _max_groups(self) -> int:
        vector_count = _VECTORS_PER_RELATION * self.statistics.num_relations
        return max(1, self._max_elements // (vector_count * self.model.options.relation_dim))

    def compute_mean_square(self) -> Tensor:
        return self.model.query[-1].get_parameter("weight").square().mean()

    def encode_queries(self, plan: QueryPlan) -> QueryEncoding:
        queries, vectors, tables = self.encode_relations(plan.group_relations)
        compute_features = {
            _PATH_LAYER: partial(self._compute_path_features, tables, plan.group_relations.cpu()),
            _ANALOGY_LAYER: partial(self._compute_analogy_features, tables),
        }
        return QueryEncoding(queries, plan.subgraphs[0].layout.group, vectors, compute_features)

    def encode_relations(self, relations: Tensor) -> tuple[Tensor, Tensor, RuleTables]:
        """Return the query vectors [Q, d], relation vectors and rules of Q query `relations`."""
        statistics = self.statistics
        profiles = [statistics.get_profile(relation) for relation in relations.tolist()]
        features, pair_precision, bodies, rule_weights = zip(*profiles, strict=True)
        keys = [each + index * statistics.num_relations**2 for index, each in enumerate(bodies)]
        tables = RuleTables(
            torch.stack(pair_precision),
            torch.cat(keys),
            torch.cat(rule_weights),
            statistics.build_group_table(relations.cpu()),
        )
        vectors = self.model.relation_encoder(
            torch.stack(features).to(self.scalers),
            relations,
            tables.rule_keys.to(self.device),
            tables.rule_weights[:, 1].to(self.scalers),
        )
        own = vectors.take_along_dim(relations[:, None, None], 1)[:, 0]
        return self.model.query(own) * _QUERY_GAIN, vectors, tables

    def _count_micro_batches(self, plan: QueryPlan) -> int:
        relation_parts = math.ceil(len(plan.group_relations) / self._max_groups)
        return max(super()._count_micro_batches(plan), relation_parts)

    def _compute_path_features(
        self, tables: RuleTables, relations: Tensor, subgraph: LayerSubgraph
    ) -> Tensor:
        """Return each row's path evidence, and its node's degrees under the query relation."""
        statistics, outputs = self.statistics, subgraph.outputs
        evidence = compute_path_evidence(subgraph, statistics.edges, tables, self.edge_weight)
        sizes = F.pad(statistics.group_sizes, (0, 1))  # The group -1 is empty.
        inverse_groups = statistics.build_group_table(statistics.inverse[relations])
        as_head, as_tail, degree = (
            counts.to(self.scalers)
            for counts in (sizes[tables.answer_groups], sizes[inverse_groups], statistics.degree)
        )
        popularity = as_tail / (as_tail.sum(1, keepdim=True) + 1)
        cells = subgraph.layout.group[outputs.instance] * statistics.num_nodes + outputs.node
        as_head, as_tail, popularity = (each.take(cells) for each in (as_head, as_tail, popularity))
        columns = [
            *(counts.clamp(max=1) / 2 for counts in (as_head, as_tail)),
            *(counts.log1p() / 2 for counts in (as_head, as_tail)),
            (popularity * 1000).log1p() / 6,
            degree.log1p().take(outputs.node) / 4,
        ]
        return torch.cat([_compress(evidence).to(self.scalers), torch.stack(columns, 1)], 1)

    def _compute_analogy_features(self, tables: RuleTables, subgraph: LayerSubgraph) -> Tensor:
        edges = self.statistics.edges
        return _compress(compute_analogy_evidence(subgraph, edges, tables, self.edge_weight))


def _compress(evidence: Tensor) -> Tensor:
    """Read `evidence` [rows, k] on two logarithmic scales, [rows, 2k]. Zero stays zero."""
    return torch.cat([(evidence * 10 + 1).log() / 2, (evidence * 1000 + 1).log() / 6], 1)
