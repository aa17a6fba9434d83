"""NBFNet (Zhu et al. 2021)."""

from typing import Any

import torch
from torch import Tensor, nn

from neuralkg_sf.config.options import QUALITY_GATES
from neuralkg_sf.config.sections import option
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.models.path_model import PathModel, PathScorer, QueryEncoding, QueryPlan
from neuralkg_sf.models.registry import register_model
from neuralkg_sf.nn.layers.nbfnet import Aggregation, NBFLayer
from neuralkg_sf.nn.pair_decoder import PairDecoder
from neuralkg_sf.nn.stack import SelfFilteredStack, select_rows


@register_model("NBFNet")
class NBFNet(PathModel):
    """A `PathModel` with an embedding for each relation.

    Args:
        num_entities: Unused, as the model has no weight for any entity.
        num_relations: The number of relations, inverses included.
        **options: Values for the fields of `Options`.
    """

    class Options(PathModel.Options):
        aggregation: Aggregation = option("pna", "How a node's messages are aggregated.")
        query_dependent: bool = option(False, "Relation vectors depend on the query.")

    supports_edge_mask = True

    def __init__(self, num_entities: int, num_relations: int, **options: Any) -> None:
        super().__init__(**options)
        width, aggregation = self.options.width, self.options.aggregation

        def build_relations() -> nn.Module:
            if self.options.query_dependent:
                return nn.Linear(width, num_relations * width)
            return nn.Embedding(num_relations, width)

        self.stack = SelfFilteredStack.from_options(
            self.options,
            lambda _, is_fully_adjacent: NBFLayer(
                width, aggregation, build_relations, is_fully_adjacent
            ),
        )
        self.query_embeddings = nn.Parameter(torch.randn(num_relations, width))
        self.decoder = PairDecoder(width)

    @property
    def has_base_per_relation(self) -> bool:
        gates_by_query = self.options.gate_unreached and self.options.gate_mode in QUALITY_GATES
        return self.options.query_dependent or gates_by_query

    def encode(
        self, graph: Graph, entities: Tensor | None = None, edge_weight: Tensor | None = None
    ) -> "NBFNetScorer":
        weight = self.query_embeddings
        scale = torch.arange(graph.max_degree + 1, device=weight.device, dtype=weight.dtype).log1p()
        scalers = [torch.ones_like(scale)]
        if self.options.aggregation == "pna":
            scale = scale / scale[graph.degree].mean().clamp(min=1e-12)
            scalers += [scale, scale.clamp(min=0.01).reciprocal()]
        noise = self.stack.gate.sample_noise(graph.num_nodes)
        return NBFNetScorer(self, graph, torch.stack(scalers, dim=1), edge_weight, noise)

    def get_relation_embeddings(self) -> Tensor:
        return self.query_embeddings

    def describe(self) -> list[str]:
        return [*super().describe(), self.options.aggregation]


class NBFNetScorer(PathScorer):
    """An `NBFNet` on one graph."""

    model: NBFNet

    def compute_mean_square(self) -> Tensor:
        return self.model.query_embeddings.square().mean()

    def encode_queries(self, plan: QueryPlan) -> QueryEncoding:
        embeddings = self.model.query_embeddings
        group_queries = select_rows(embeddings, plan.group_relations)
        return QueryEncoding(embeddings, plan.get_instance_relations(), group_queries)
