"""The published node-classification graphs, each with the ten splits of Pei et al. (2020)."""

import io
from contextlib import redirect_stderr
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuralkg_sf.data.downloads import fetch_file, get_data_directory
from neuralkg_sf.data.nodes import NodeDataset

NUM_SPLITS = 10
_CITATION_GRAPHS = ("Cora", "CiteSeer", "PubMed")
_WEBKB_GRAPHS = ("Texas", "Wisconsin", "Cornell")
_WIKIPEDIA_GRAPHS = ("Chameleon", "Squirrel", "Chameleon_filtered", "Squirrel_filtered")
NODE_GRAPHS = (*_CITATION_GRAPHS, *_WEBKB_GRAPHS, "Actor", *_WIKIPEDIA_GRAPHS)


class _Benchmark(NamedTuple):
    features: Tensor  # [nodes, features]
    edges: Tensor  # [2, edges]
    labels: Tensor  # [nodes]
    masks: list[Tensor]  # train, valid and test, each [NUM_SPLITS, nodes]


def read_benchmark(name: str, split_index: int) -> NodeDataset:
    """Return a published graph, downloading it if necessary.

    Args:
        name: One of `NODE_GRAPHS`.
        split_index: Which of the `NUM_SPLITS` published splits to use.

    Raises:
        UserError: If a download fails.
    """
    read_files = _read_wikipedia_graph if name in _WIKIPEDIA_GRAPHS else _read_pyg_graph
    features, edges, labels, masks = read_files(name, get_data_directory() / name)
    train, valid, test = (mask[split_index].nonzero().squeeze(1) for mask in masks)
    return NodeDataset(
        [str(node) for node in range(len(features))],
        [str(label) for label in range(int(labels.max()) + 1)],
        features.float(),
        edges,
        torch.zeros(edges.shape[1], 0),
        labels,
        train,
        valid,
        test,
        (f"split_index {split_index} of 0 to {NUM_SPLITS - 1}; a study gives the mean over all",),
    )


def _read_wikipedia_graph(name: str, directory: Path) -> _Benchmark:
    is_filtered = name.endswith("filtered")
    file_name = f"{name.lower()}.npz" if is_filtered else f"{name.lower()}_directed.npz"
    with np.load(fetch_file(file_name, directory / file_name)) as archive:
        tensors = {key: torch.from_numpy(value) for key, value in archive.items()}
    edges = tensors["edges"].T
    if is_filtered:  # These graphs are undirected, and list each edge once.
        edges = torch.cat([edges, edges.flip(0)], dim=1)
    masks = [tensors[f"{split}_masks"] for split in ("train", "val", "test")]
    return _Benchmark(tensors["node_features"], edges, tensors["node_labels"], masks)


def _read_pyg_graph(name: str, directory: Path) -> _Benchmark:
    """Put verified files in PyG's raw directory, so that it downloads none. Some are pickles."""
    from torch_geometric import datasets

    key = "film" if name == "Actor" else name.lower()
    url_suffixes = [f"{key}_split_0.6_0.2_{index}.npz" for index in range(NUM_SPLITS)]
    arguments: tuple[str, ...]
    if name in _CITATION_GRAPHS:
        parts = ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index")
        url_suffixes += [f"ind.{key}.{part}" for part in parts]
        dataset_class, arguments = datasets.Planetoid, (key, "geom-gcn")
    else:
        url_suffixes += [f"{key}/out1_{part}.txt" for part in ("node_feature_label", "graph_edges")]
        dataset_class = datasets.Actor if name == "Actor" else datasets.WebKB
        arguments = () if name == "Actor" else (key,)
    for url_suffix in url_suffixes:
        fetch_file(url_suffix, directory.joinpath(*arguments, "raw", Path(url_suffix).name))
    with redirect_stderr(io.StringIO()):  # PyG prints progress messages.
        data = dataset_class(str(directory), *arguments, force_reload=True)[0]
    masks = [data.train_mask.T, data.val_mask.T, data.test_mask.T]
    return _Benchmark(data.x, data.edge_index, data.y, masks)
