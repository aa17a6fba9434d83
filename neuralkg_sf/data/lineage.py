"""Identifies the examples that weights were trained on, across graphs with different ids.

A fingerprint holds 64-bit hashes of names: (head, relation, tail) for a triple, and one hash of the
node and its class for a label. A run stores those of the runs that its weights descend from.
"""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np
import torch
from pandas import DataFrame, Index
from torch import Tensor

from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.io.names import normalize_name
from neuralkg_sf.data.nodes import NodeDataset


def collect_fingerprints(dataset: Dataset | NodeDataset) -> Tensor:
    """Return the distinct fingerprints of the training split and of `dataset.inherited`.

    Returns:
        [n, 3] for triples, and [n, 1] for labels.
    """
    if isinstance(dataset, NodeDataset):
        fingerprints = _hash_labels(dataset)[dataset.train, None]
    else:
        entities, relations = _hash_names(dataset.entities), _hash_names(dataset.relations)
        heads, relation_ids, tails = dataset.train.unbind(1)
        fingerprints = torch.stack([entities[heads], relations[relation_ids], entities[tails]], 1)
    if dataset.inherited is not None:
        fingerprints = torch.cat([dataset.inherited, fingerprints])
    return fingerprints[torch.tensor(~DataFrame(fingerprints.numpy()).duplicated().to_numpy())]


def find_inherited_triples(dataset: Dataset) -> Tensor:
    """Return the triples of `dataset.inherited` between entities of `dataset`, in its ids: [n, 3].

    A relation that `dataset` lacks gets a new id, as it may be redundant with one that it has.
    """
    if dataset.inherited is None:
        return dataset.train[:0]
    heads, relations, tails = dataset.inherited.numpy().T
    entity_index = Index(_hash_names(dataset.entities).numpy())
    relation_index = Index(np.concatenate([_hash_names(dataset.relations), relations])).unique()
    columns = [
        entity_index.get_indexer(Index(heads)),
        relation_index.get_indexer(Index(relations)),
        entity_index.get_indexer(Index(tails)),
    ]
    triples = torch.from_numpy(np.stack(columns, axis=1))
    return triples[(triples >= 0).all(1)]


def find_inherited_labels(dataset: NodeDataset) -> Tensor:
    """Return whether each node's label is in `dataset.inherited`, [N]."""
    if dataset.inherited is None:
        return torch.zeros(len(dataset.nodes), dtype=torch.bool)
    return torch.isin(_hash_labels(dataset), dataset.inherited)


def _hash_labels(dataset: NodeDataset) -> Tensor:
    class_names = dict(enumerate(dataset.classes))
    labels = zip(dataset.nodes, dataset.labels.tolist(), strict=True)
    return _hash_names(f"{node}\0{class_names.get(label, '')}" for node, label in labels)


def _hash_names(names: Iterable[str]) -> Tensor:
    digests = b"".join(
        blake2b(normalize_name(name).encode(), digest_size=8).digest() for name in names
    )
    return torch.from_numpy(np.frombuffer(digests, dtype="<i8").astype(np.int64))
