"""Loads, splits and preprocesses a graph for node classification."""

from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from neuralkg_sf.config.options import DataOptions
from neuralkg_sf.data.io.node_tables import read_node_tables
from neuralkg_sf.data.io.tables import CsvOptions
from neuralkg_sf.data.lineage import find_inherited_labels
from neuralkg_sf.data.node_benchmarks import read_benchmark
from neuralkg_sf.data.nodes import NodeDataset
from neuralkg_sf.data.splitting import split_nodes
from neuralkg_sf.errors import UserError


def load_node_dataset(
    options: DataOptions, name: str, csv_options: CsvOptions, inherited: Tensor | None = None
) -> NodeDataset:
    """Load a graph with node features and labels.

    Args:
        options: The graph, its split and its preprocessing.
        name: The known dataset to load if `options.data_path` is None.
        csv_options: The format of the user's tables.
        inherited: The fingerprints of the labels that a model was trained on, from
            `collect_fingerprints`. These labels are not held out.

    Raises:
        UserError: If the data cannot be read, or a held-out split is empty.
    """
    if options.data_path is None:
        dataset = _build_demo() if name == "demo" else read_benchmark(name, options.split_index)
        dataset = _move_trained_labels(replace(dataset, inherited=inherited))
        default_scaling, default_direction = "row_normalised", "as_given"
    else:
        tables = read_node_tables(Path(options.data_path).expanduser(), csv_options)
        dataset = NodeDataset.from_tables(tables)
        dataset = _generate_splits(replace(dataset, inherited=inherited), options)
        default_scaling, default_direction = "standardised", "both"
    if not (len(dataset.valid) and len(dataset.test)):
        advice = "Raise holdout, or add labels"
        if inherited is not None:
            advice = "Add labels that the run in checkpoint_dir was not trained on"
        raise UserError(f"Too few labels to hold any out. {advice}.")
    features = _scale_features(dataset.features, options.features or default_scaling)
    dataset = _orient_edges(dataset, options.edge_direction or default_direction)
    return replace(dataset, features=features)


def _generate_splits(dataset: NodeDataset, options: DataOptions) -> NodeDataset:
    if len(dataset.classes) < 2 or dataset.labels[dataset.labels >= 0].bincount().max() < 3:
        raise UserError("Too few labels: give at least two classes, one with at least three nodes.")
    is_trained = find_inherited_labels(dataset)
    train, valid, test = split_nodes(
        dataset.labels, options.holdout, options.split_seed, is_trained
    )
    return replace(dataset, train=train, valid=valid, test=test, generated_splits=("valid", "test"))


def _move_trained_labels(dataset: NodeDataset) -> NodeDataset:
    """Move the held-out nodes whose labels are in `dataset.inherited` to the training split."""
    is_trained = find_inherited_labels(dataset)
    held_out = torch.cat([dataset.valid, dataset.test])
    moved = held_out[is_trained[held_out]]
    if not len(moved):
        return dataset
    warning = f"held-out labels that the run was trained on: {len(moved):,} (moved to training)"
    return replace(
        dataset,
        train=torch.cat([dataset.train, moved]),
        valid=dataset.valid[~is_trained[dataset.valid]],
        test=dataset.test[~is_trained[dataset.test]],
        warnings=(*dataset.warnings, warning),
    )


def _scale_features(features: Tensor, scaling: str) -> Tensor:
    if scaling == "identity":
        return torch.eye(len(features))
    if scaling == "row_normalised":
        return F.normalize(features, p=1)
    if scaling == "standardised":
        return (features - features.mean(0)) / features.std(0).clamp(min=1e-12)
    return features


def _orient_edges(dataset: NodeDataset, direction: str) -> NodeDataset:
    edges, edge_features = dataset.edges, dataset.edge_features
    if direction == "reversed":
        edges = edges.flip(0)
    elif direction == "both":
        keys, reversed_keys = (
            sources * len(dataset.nodes) + targets for sources, targets in (edges, edges.flip(0))
        )
        is_one_way = ~torch.isin(reversed_keys, keys)
        edges = torch.cat([edges, edges.flip(0)[:, is_one_way]], dim=1)
        edge_features = torch.cat([edge_features, edge_features[is_one_way]])
    return replace(dataset, edges=edges, edge_features=edge_features)


def _build_demo() -> NodeDataset:
    """Return three communities of 100 nodes, whose noisy features only partly separate them."""
    generator, labels = torch.Generator().manual_seed(7), torch.arange(300) % 3
    edge_probability = torch.where(labels[:, None] == labels, 0.06, 0.003)
    adjacency = torch.rand(300, 300, generator=generator) < edge_probability
    features = F.one_hot(labels, 8) + torch.randn(300, 8, generator=generator)
    edges = adjacency.nonzero().T.contiguous()
    train, valid, test = map(torch.clone, torch.arange(300).split([180, 60, 60]))
    return NodeDataset(
        [f"node {index}" for index in range(300)],
        ["red", "green", "blue"],
        features,
        edges,
        torch.zeros(edges.shape[1], 0),
        labels,
        train,
        valid,
        test,
    )
