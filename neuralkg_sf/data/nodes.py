"""The dataset for node classification."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.data.io.names import NameIndex
from neuralkg_sf.data.io.node_tables import NodeTables
from neuralkg_sf.errors import UserError, format_suggestions

UNLABELLED = -1
_MAX_SPARSE_DENSITY = 1 / 8  # Up to this density, a sparse product is faster on a CPU.


class SparseRows(NamedTuple):
    """A sparse matrix.

    Attributes:
        indices: An edge from the column to the row of each nonzero entry.
        values: The nonzero entries, in the order of those edges.
    """

    indices: Graph
    values: Tensor


Features = Tensor | SparseRows


@dataclass(frozen=True, eq=False)
class NodeDataset:
    """A graph with node features, labels for some nodes, and three splits.

    Attributes:
        nodes: The node names, in id order.
        classes: The class names, in id order.
        features: Shape [nodes, features].
        edges: Source and target node ids, of shape [2, edges].
        edge_features: Shape [edges, edge features]. The second dimension may be 0.
        labels: The class id of each node, or `UNLABELLED`. Shape [nodes].
        train: The ids of the training nodes.
        valid: The ids of the validation nodes.
        test: The ids of the test nodes.
        warnings: Messages for the user on how the data was read.
        generated_splits: The held-out splits that were drawn from the user's labels.
        inherited: The fingerprints of the labels that the initial weights were trained on.
    """

    nodes: list[str]
    classes: list[str]
    features: Tensor
    edges: Tensor
    edge_features: Tensor
    labels: Tensor
    train: Tensor
    valid: Tensor
    test: Tensor
    warnings: tuple[str, ...] = ()
    generated_splits: Sequence[str] = ()
    inherited: Tensor | None = None

    @classmethod
    def from_tables(cls, tables: NodeTables) -> "NodeDataset":
        """Build a dataset from a user's tables, with all labelled nodes in the training split."""
        classes = sorted(set(tables.labels.values()))
        class_ids = NameIndex(classes).ids
        label_ids = np.full(len(tables.nodes), UNLABELLED, np.int64)
        label_ids[list(tables.labels)] = [class_ids[name] for name in tables.labels.values()]
        labels = torch.from_numpy(label_ids)
        return cls(
            tables.nodes,
            classes,
            torch.from_numpy(tables.features),
            torch.from_numpy(tables.edges),
            torch.from_numpy(tables.edge_features),
            labels,
            (labels != UNLABELLED).nonzero().flatten(),
            labels[:0],
            labels[:0],
            (*tables.warnings, f"unlabelled nodes: {len(labels) - len(tables.labels):,}"),
        )

    @cached_property
    def graph(self) -> Graph:
        """The message-passing graph."""
        return Graph.from_pairs(self.edges, len(self.nodes))

    @cached_property
    def inputs(self) -> tuple[Features, Graph, Tensor]:
        """A model's arguments: the node features, the graph and the edge features."""
        dense = self.features
        if not dense.is_cpu or dense.count_nonzero() > _MAX_SPARSE_DENSITY * dense.numel():
            return dense, self.graph, self.edge_features
        indices = Graph.from_pairs(dense.nonzero().T.flip(0), len(dense))
        sparse = SparseRows(indices, dense[indices.target, indices.source])
        return sparse, self.graph, self.edge_features

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the tensor attributes by name."""
        attributes = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {name: value for name, value in attributes if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> "NodeDataset":
        """Return the dataset with its tensors on `device`."""
        if self.features.device == device:
            return self
        tensors = {name: tensor.to(device) for name, tensor in self.get_tensors().items()}
        return replace(self, **tensors)  # type: ignore[arg-type]

    def with_classes(self, classes: list[str]) -> "NodeDataset":
        """Return the dataset with its labels as indices into a trained model's `classes`.

        Raises:
            UserError: If the dataset has a class that is not in `classes`.
        """
        for name in self.classes:
            if name not in classes:
                raise UserError(
                    f"The run has no class {name!r}.{format_suggestions(name, classes)}"
                )
        class_ids = torch.tensor([classes.index(name) for name in self.classes])
        labels = torch.where(self.labels == UNLABELLED, UNLABELLED, class_ids[self.labels])
        return replace(self, classes=classes, labels=labels)

    def format_summary(self) -> list[str]:
        """Return a line of counts, followed by the warnings."""
        sizes = " / ".join(f"{len(split):,}" for split in (self.train, self.valid, self.test))
        return [
            f"{len(self.nodes):,} nodes, {self.edges.shape[1]:,} edges, {self.features.shape[1]:,} "
            f"features, {len(self.classes)} classes, {sizes} train / valid / test nodes",
            *self.warnings,
        ]
