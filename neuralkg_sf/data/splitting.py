"""Draws held-out splits. No held-out triple, and no mirror of one, is trained on.

Two triples are mirrors if they join the same two entities, in either direction, under one relation
or under two redundant relations. Near-duplicate and inverse relations are both redundant.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

IntArray = NDArray[np.int64]

DEFAULT_TRIPLE_FRACTION = 0.1
DEFAULT_NODE_FRACTION = 0.2
# The standard error of an MRR or an accuracy over this many examples is at most 0.007.
MAX_DEFAULT_HOLDOUT = 5000
# Two relations are redundant if they share this fraction of the smaller one's entity pairs,
_MIN_SHARED_FRACTION = 0.5
# and at least this many pairs.
_MIN_SHARED_PAIRS = 2


def split_triples(
    triples: Tensor,
    fraction: float | None,
    split_count: int,
    seed: int,
    trained: Tensor | None = None,
    group_mirrors: bool = True,
) -> list[Tensor]:
    """Hold triples out, each together with its copies and mirrors.

    Every entity and relation of a held-out triple also occurs in a training triple.

    Args:
        triples: (head, relation, tail) ids, [n, 3].
        fraction: The fraction of the distinct triples in each held-out split. None selects
            `DEFAULT_TRIPLE_FRACTION`, up to `MAX_DEFAULT_HOLDOUT` triples.
        split_count: The number of held-out splits.
        seed: The random seed.
        trained: Triples that must not be held out, nor their mirrors, [m, 3].
        group_mirrors: If False, only copies stay together. That is for a generated graph whose
            symmetric relations are rules to learn.

    Returns:
        The training triples, then each held-out split, all in their original order. The held-out
        splits are smaller than requested, or empty, if too few triples are eligible.
    """
    combined = triples if trained is None else torch.cat([triples, trained])
    triple_ids = compute_row_ids(combined)
    group = find_mirror_groups(combined) if group_mirrors else triple_ids
    is_pinned = np.isin(group[: len(triples)], group[len(triples) :])
    group = np.unique(group[: len(triples)], return_inverse=True)[1]
    group_sizes = np.bincount(group[np.unique(triple_ids[: len(triples)], return_index=True)[1]])
    eligible = _shuffle_eligible_groups(triples.numpy(), group, is_pinned, seed)
    eligible = eligible[: len(eligible) // split_count * split_count]
    distinct_count = int(group_sizes.sum())
    if fraction is None:
        fraction = min(DEFAULT_TRIPLE_FRACTION, MAX_DEFAULT_HOLDOUT / distinct_count)
    group_split = np.zeros(len(group_sizes), dtype=np.int64)
    for index in range(split_count):
        candidates = eligible[index::split_count]
        selected = _select_groups(candidates, group_sizes, round(fraction * distinct_count))
        group_split[selected] = index + 1
    split_index = torch.from_numpy(group_split[group])
    return [triples[split_index == index] for index in range(split_count + 1)]


def _shuffle_eligible_groups(
    triples: IntArray, group: IntArray, is_pinned: NDArray[np.bool_], seed: int
) -> IntArray:
    """Return, in random order, groups that training can lose without losing any name."""
    group_order = np.random.default_rng(seed).permutation(group.max() + 1)
    is_eligible = np.ones(len(group_order), dtype=bool)
    is_eligible[group[is_pinned]] = False
    # In this order, the first group that has an entity or a relation stays in training.
    order = np.argsort(np.where(is_pinned, -1, np.argsort(group_order)[group]), kind="stable")
    for columns in (triples[order, ::2], triples[order, 1:2]):
        first_rows = np.unique(columns, return_index=True)[1] // columns.shape[1]
        is_eligible[group[order[first_rows]]] = False
    return np.random.default_rng(seed + 1).permutation(group_order[is_eligible[group_order]])


def _select_groups(candidates: IntArray, group_sizes: IntArray, capacity: int) -> IntArray:
    """Return the first candidate, and each later one that still fits in `capacity` triples."""
    selected: list[int] = []
    for candidate, size in zip(candidates.tolist(), group_sizes[candidates].tolist(), strict=True):
        if size <= capacity or not selected:
            selected.append(candidate)
            capacity -= size
    return np.array(selected, dtype=np.int64)


def compute_row_ids(rows: Tensor) -> IntArray:
    """Return an id for each row of `rows` [n, k], in lexicographic order. Copies share an id."""
    columns = rows.numpy().T
    return np.ravel_multi_index(tuple(columns), columns.max(axis=1) + 1)


def find_mirror_groups(triples: Tensor) -> IntArray:
    """Return a group id for each of n triples, [n]. Copies and mirrors have the same id.

    A group is an entity pair and a connected component of redundant relations.
    """
    pair, relation = _index_pairs(triples), triples[:, 1].numpy()
    redundancy = _find_redundant_relations(_build_incidence(pair, relation))
    component_count, component = connected_components(redundancy, directed=False)
    return pair * component_count + component[relation]


def has_mirror(triples: Tensor, references: Tensor) -> Tensor:
    """Return whether each of n `triples` has a copy or a mirror among `references`, [n]."""
    combined = torch.cat([references, triples])
    pair, relation, start = _index_pairs(combined), combined[:, 1].numpy(), len(references)
    incidence = _build_incidence(pair, relation)
    redundancy = _find_redundant_relations(incidence)
    referenced = _build_incidence(pair[:start], relation[:start], incidence.shape)
    matches = referenced[pair[start:]].multiply(redundancy[relation[start:]])
    return torch.from_numpy(matches.sum(axis=1) > 0)


def _index_pairs(triples: Tensor) -> IntArray:
    """Return the index of each triple's unordered entity pair among the distinct pairs, [n]."""
    low, high = np.sort(triples[:, ::2].numpy(), axis=1).T
    return np.unique(low * (high.max() + 1) + high, return_inverse=True)[1]


def _build_incidence(
    pair: IntArray, relation: IntArray, shape: tuple[int, ...] | None = None
) -> csr_array:
    """Return the binary matrix [pairs, relations] of the given cells."""
    cells = csr_array((np.ones(len(pair), dtype=bool), (pair, relation)), shape=shape)
    return cells.astype(np.int64)


def _find_redundant_relations(incidence: csr_array) -> csr_array:
    """Return the symmetric matrix [relations, relations] of redundant relations, with diagonal."""
    shared, pair_count = coo_array(incidence.T @ incidence), incidence.sum(axis=0)
    smaller_count = np.minimum(pair_count[shared.row], pair_count[shared.col])
    is_redundant = shared.data >= np.maximum(
        _MIN_SHARED_FRACTION * smaller_count, _MIN_SHARED_PAIRS
    )
    is_redundant |= shared.row == shared.col
    cells = shared.row[is_redundant], shared.col[is_redundant]
    return _build_incidence(*cells, shared.shape)


def split_nodes(
    labels: Tensor, fraction: float | None, seed: int, is_pinned: Tensor
) -> list[Tensor]:
    """Split the labelled nodes of each class in the same proportions.

    Args:
        labels: Each node's class, [N]; negative if it has none.
        fraction: The fraction of a class in each held-out split. None selects
            `DEFAULT_NODE_FRACTION`, up to about `MAX_DEFAULT_HOLDOUT` nodes.
        seed: The random seed.
        is_pinned: Whether a node must stay in training, [N].

    Returns:
        The sorted training, validation and test nodes. Each class keeps a training node.
    """
    if fraction is None:
        fraction = min(DEFAULT_NODE_FRACTION, MAX_DEFAULT_HOLDOUT / int((labels >= 0).sum()))
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(labels)))
    order = order[(~is_pinned[order]).argsort(stable=True)]
    class_splits = []
    for label in labels[labels >= 0].unique():
        members = order[labels[order] == label]
        eligible_count = len(members) - max(1, int(is_pinned[members].sum()))
        size = min(round(fraction * len(members)), eligible_count // 2)
        class_splits.append(members.split([len(members) - 2 * size, size, size]))
    return [torch.cat(split).sort().values for split in zip(*class_splits, strict=True)]
