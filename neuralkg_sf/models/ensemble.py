"""A weighted sum of the logits of trained link predictors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from neuralkg_sf.config.options import LossOptions, ModelOptions, TrainerOptions
from neuralkg_sf.config.sections import option
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.errors import UserError
from neuralkg_sf.models.base import LinkPredictor, Scorer
from neuralkg_sf.models.registry import MODELS
from neuralkg_sf.nn.stack import StackTrace


@dataclass(frozen=True)
class EnsembleScorer(Scorer):
    """Adds the logits of M `members`, scaled by `weights` [M]."""

    members: Sequence[Scorer]
    weights: Tensor

    @property
    def device(self) -> torch.device:
        return self.weights.device

    @property
    def max_queries(self) -> int:
        return min(member.max_queries for member in self.members)

    def score(
        self,
        heads: Tensor,
        relations: Tensor,
        candidates: Tensor | None = None,
        shared_candidates: Tensor | None = None,
    ) -> Tensor:
        arguments = (heads, relations, candidates, shared_candidates)
        total = self.weights[0] * self.members[0].score(*arguments)
        for weight, member in zip(self.weights[1:], self.members[1:], strict=True):
            total.addcmul_(weight, member.score(*arguments))
        return total

    def compute_mean_square(self) -> Tensor:
        raise NotImplementedError("An ensemble is not trained")


@MODELS.register_untrainable
class Ensemble(LinkPredictor):
    """Σ_m w_m · logit_m, with positive weights that sum to 1.

    Its capabilities are attributes of the instance, as they follow from the members. It accepts
    new names if every member does, and explains by paths if any member does. Its vectors are the
    members' vectors, concatenated.

    Args:
        members: The models, in the order of `member_options`.
        **options: Values for the fields of `Options`.
    """

    class Options(ModelOptions):
        num_layers: NonNegativeInt = option(0, "The most layers of any member.")
        member_options: list[dict[str, Any]] = option(
            [], "Each member's model_name and constructor options."
        )

    defaults = {"method": "base"}
    fixed_options = {
        **dict(LossOptions()),
        **dict(TrainerOptions()),
        **ModelOptions().model_dump(include={"gate", "hard_gate", "quality_gradient"}),
    }
    supported_methods = ("base",)
    supports_edge_mask = True
    member_weights: Tensor

    def __init__(self, members: Sequence[LinkPredictor], **options: Any) -> None:
        super().__init__(**options)
        self.members: Any = nn.ModuleList(members)
        self.register_buffer("member_weights", torch.full((len(members),), 1 / len(members)))
        explanations = {member.explanation for member in members}
        vars(self).update(
            is_inductive=all(member.is_inductive for member in members),
            accepts_new_relations=all(member.accepts_new_relations for member in members),
            has_entity_embeddings=any(member.has_entity_embeddings for member in members),
            explanation=next((kind for kind in ("paths", "facts") if kind in explanations), None),
            max_fold_count=_find_max_fold_count(members),
        )

    @classmethod
    def from_dataset(cls, dataset: Dataset, **options: Any) -> Self:
        members: list[Any] = []
        for member_options in map(dict, options["member_options"]):
            member_class = MODELS[MODELS.find_name(member_options.pop("model_name", None))]
            members.append(member_class.from_dataset(dataset, **member_options))
        return cls(members, **options)

    @classmethod
    def check_options(cls, options: Any) -> None:
        super().check_options(options)
        if not options.member_options:
            raise UserError(
                "An Ensemble is not trained. Train its members, then combine them with: "
                "neuralkg-sf ensemble RUN RUN... --output_dir DIR"
            )

    def encode(
        self, graph: Graph, entities: Tensor | None = None, edge_weight: Tensor | None = None
    ) -> EnsembleScorer:
        scorers = [
            member.encode(
                graph if member.supports_edge_mask else graph.compact(),
                entities,
                edge_weight if member.explanation else None,
            )
            for member in self.members
        ]
        return EnsembleScorer(scorers, self.member_weights)

    def compute_entity_states(
        self, graph: Graph, query: Tensor | None, trace: StackTrace
    ) -> Tensor:
        """Without a query, omit the members that need one. `trace` follows one member."""
        members = [m for m in self.members if query is not None or m.has_entity_embeddings]
        traced = max(members, key=lambda member: member.explanation == self.explanation)
        states = [
            member.compute_entity_states(graph, query, trace if member is traced else StackTrace())
            for member in members
        ]
        return torch.cat(states, dim=1)

    def get_relation_embeddings(self) -> Tensor:
        return torch.cat([member.get_relation_embeddings() for member in self.members], dim=1)

    def compute_relation_vectors(self, graph: Graph) -> Tensor:
        return torch.cat([member.compute_relation_vectors(graph) for member in self.members], dim=1)

    def get_entity_embeddings(self) -> Tensor:
        members = (member for member in self.members if member.has_entity_embeddings)
        return torch.cat([member.get_entity_embeddings() for member in members], dim=1)

    def describe(self) -> list[str]:
        terms = zip(self.member_weights.tolist(), self.options.member_options, strict=True)
        return [" + ".join(f"{weight:.3g} {member['model_name']}" for weight, member in terms)]


def _find_max_fold_count(members: Sequence[LinkPredictor]) -> int | None:
    """Return the strictest limit among the members whose scores depend on the graph."""
    limits = [member.max_fold_count for member in members if member.options.num_layers]
    return min(filter(None, limits), default=None) if limits else 1
