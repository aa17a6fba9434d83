"""A knowledge graph with names and three splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from neuralkg_sf.data.answer_index import AnswerIndex
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.data.io.names import NameIndex
from neuralkg_sf.data.nodes import NodeDataset
from neuralkg_sf.errors import UserError, format_suggestions

SPLITS = ("train", "valid", "test")
NamedTriple = Sequence[str]
AnyDataset = TypeVar("AnyDataset", "Dataset", NodeDataset)


@dataclass(frozen=True, eq=False)
class Dataset:
    """The names and the three splits of a knowledge graph.

    Relation r has the inverse r + R, so the head query (?, r, t) is the tail query (t, r + R, ?).

    Attributes:
        entities: The name of each entity id.
        relations: The name of each of the R relation ids.
        train: (head, relation, tail) ids, [n, 3]. `valid` and `test` have the same layout.
        warnings: Notes on how the data was read and split.
        generated_splits: The held-out splits that were drawn from the user's training triples.
        inherited: The fingerprints of the triples that the initial weights were trained on, [m, 3].
    """

    entities: list[str]
    relations: list[str]
    train: Tensor
    valid: Tensor
    test: Tensor
    warnings: tuple[str, ...] = ()
    generated_splits: Sequence[str] = ()
    inherited: Tensor | None = None

    @classmethod
    def from_names(
        cls,
        splits: Mapping[str, Sequence[NamedTriple]],
        entities: list[str] | None = None,
        relations: list[str] | None = None,
    ) -> "Dataset":
        """Build a dataset from triples of names.

        Args:
            splits: The triples of each split. A missing split is empty.
            entities: The entity names in id order. By default they are sorted, so that no id
                depends on the order of the triples.
            relations: The same for the relations.
        """
        named_splits = [splits.get(split, []) for split in SPLITS]
        heads, relation_names, tails = (
            [triple[column] for triples in named_splits for triple in triples]
            for column in range(3)
        )
        entities = entities or sorted({*heads, *tails})
        relations = relations or sorted(set(relation_names))
        entity_ids, relation_ids = NameIndex(entities).ids, NameIndex(relations).ids
        columns = [
            np.fromiter(map(ids.__getitem__, names), np.int64, len(names))
            for names, ids in (
                (heads, entity_ids),
                (relation_names, relation_ids),
                (tails, entity_ids),
            )
        ]
        triples = torch.from_numpy(np.stack(columns, axis=1))
        train, valid, test = map(torch.clone, triples.split(list(map(len, named_splits))))
        return cls(entities, relations, train, valid, test)

    def add_names(self, other: "Dataset") -> "Dataset":
        """Return this dataset with further ids for the names that only `other` has."""

        def extend_names(names: list[str], other_names: list[str]) -> list[str]:
            index = NameIndex(names)
            return [*names, *(name for name in other_names if index.find_id(name) is None)]

        entities = extend_names(self.entities, other.entities)
        return replace(
            self, entities=entities, relations=extend_names(self.relations, other.relations)
        )

    def align_ids(self, reference: "Dataset", new_entities: bool) -> "Dataset":
        """Return these triples under the ids of the dataset that a model was trained on.

        Args:
            reference: That dataset. Entities and relations are matched by name.
            new_entities: Whether the model is inductive. The entity ids are then kept.

        Raises:
            UserError: If the model has no weights for a relation or an entity.
        """
        relation_index = NameIndex(reference.relations)
        entity_index = NameIndex(self.entities if new_entities else reference.entities)
        if unknown := sorted(r for r in self.relations if relation_index.find_id(r) is None):
            raise UserError(
                f"The run was not trained on the relation {unknown[0]!r} ({len(unknown)} unknown "
                f"in total).{format_suggestions(unknown[0], reference.relations)}"
            )
        if unknown := sorted(e for e in self.entities if entity_index.find_id(e) is None):
            raise UserError(
                f"This model learns a vector for each entity, and has none for {unknown[0]!r} "
                f"({len(unknown):,} unknown in total). Only inductive models take new entities."
            )
        entities = self.entities if new_entities else reference.entities
        entity_ids, relation_ids = (
            torch.tensor([ids.find_id(name) for name in names])
            for names, ids in (
                (self.entities, entity_index),
                (self.relations, relation_index),
            )
        )
        train, valid, test = (
            torch.stack([entity_ids[heads], relation_ids[relations], entity_ids[tails]], dim=1)
            for heads, relations, tails in (self.train.T, self.valid.T, self.test.T)
        )
        aligned = replace(self, train=train, valid=valid, test=test)
        return replace(aligned, entities=entities, relations=reference.relations)

    @property
    def num_entities(self) -> int:
        """The number of entities."""
        return len(self.entities)

    @property
    def num_directed_relations(self) -> int:
        """The number of relations, inverses included."""
        return 2 * len(self.relations)

    def format_counts(self) -> str:
        """Return the numbers of entities, relations and triples as one line."""
        sizes = " / ".join(f"{len(getattr(self, split)):,}" for split in SPLITS)
        names = f"{self.num_entities:,} entities, {len(self.relations):,} relations"
        return f"{names}, {sizes} train / valid / test triples"

    def to(self, device: torch.device) -> "Dataset":
        """Return the dataset with its splits on `device`."""
        if self.train.device == device:
            return self
        train, valid, test = (getattr(self, split).to(device) for split in SPLITS)
        return replace(self, train=train, valid=valid, test=test)

    def invert_triples(self, triples: Tensor) -> Tensor:
        """Map each (h, r, t) of `triples` [n, 3] to (t, inverse of r, h)."""
        heads, relations, tails = triples.unbind(1)
        inverses = (relations + len(self.relations)) % self.num_directed_relations
        return torch.stack([tails, inverses, heads], dim=1)

    def add_inverse_triples(self, triples: Tensor) -> Tensor:
        """Return `triples` [n, 3], then their inverses in the same order: [2n, 3]."""
        return torch.cat([triples, self.invert_triples(triples)])

    def build_answer_index(self, triples: Tensor) -> AnswerIndex:
        """Index the answers that `triples` [n, 3] give to head and tail queries."""
        return AnswerIndex(
            self.add_inverse_triples(triples), self.num_entities, self.num_directed_relations
        )

    @cached_property
    def graph(self) -> Graph:
        """The message graph: training triples and their inverses, and nothing held out."""
        graph = Graph.from_triples(self.add_inverse_triples(self.train), self.num_entities)
        return replace(graph, num_relations=self.num_directed_relations)

    @cached_property
    def known(self) -> AnswerIndex:
        """The ranking filter: the answers in all three splits."""
        return self.build_answer_index(torch.cat([self.train, self.valid, self.test]))


def merge_generated_splits(dataset: AnyDataset) -> AnyDataset:
    """Return a dataset whose training split is all that the user supplied for training.

    Predictions use it, and metrics never do. Splits that the user gave stay held out.
    """
    if not dataset.generated_splits:
        return dataset
    merged: Any = dataset
    train = torch.cat([getattr(merged, split) for split in ("train", *merged.generated_splits)])
    emptied = dict.fromkeys(merged.generated_splits, train[:0])
    return replace(merged, train=train, generated_splits=(), **emptied)
