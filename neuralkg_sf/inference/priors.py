"""What a graph's counts say about a query, before any model scores it.

A *role* is a directed relation: an entity has it if the query (entity, role) has an answer.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from neuralkg_sf.data.answer_index import AnswerIndex
from neuralkg_sf.data.graph import Graph

_PRIOR_QUERY_COUNT = 4  # The weight of the smooth estimate against a relation's histogram.
_MIN_AFFINITY = 1e-3
_MAX_ROLE_ODDS = 20
_PLAUSIBLE_AFFINITY = 0.03
_PLAUSIBLE_TYPE_SHARE = 0.05


class QueryPrior:
    """Counts the distinct answers of every query in a message graph.

    Args:
        graph: A message graph with inverse edges.
        num_relations: The number of relations, inverses excluded.

    Attributes:
        answers: The graph's directed triples.
        has_loops: Whether each role joins some entity to itself, [2R].
    """

    def __init__(self, graph: Graph, num_relations: int) -> None:
        triples = torch.stack([graph.source, graph.relation, graph.target], dim=1).cpu()
        entity_count, role_count = graph.num_nodes, 2 * num_relations
        self.answers = AnswerIndex(triples, entity_count, role_count)
        self.has_loops = torch.zeros(role_count, dtype=torch.bool)
        self.has_loops[triples[triples[:, 0] == triples[:, 2], 1]] = True
        keys = self.answers.compute_query_keys(triples[:, 0], triples[:, 1]) + triples[:, 2]
        entities, roles = np.divmod((keys.unique() // entity_count).numpy(), role_count)
        self._counts = _count_cells(entities, roles, (entity_count, role_count))
        self._roles = self._counts.sign()
        self._cooccurrence = csr_array(self._roles.T @ self._roles)
        self._role_sizes, self._fact_counts = self._roles.sum(axis=0), self._counts.sum(axis=0)
        self._degrees = self._counts.sum(axis=1)
        # The number of a role's queries that have k answers, for k ≥ 1.
        shape = (role_count, self._counts.data.max(initial=0) + 2)
        self._histogram = _count_cells(self._counts.indices, self._counts.data, shape)

    def count_answers(self, queries: Tensor) -> Tensor:
        """Return the number of answers of each (entity, role) of `queries` [n, 2]."""
        return torch.from_numpy(_select_cells(self._counts, *queries.numpy().T))

    def count_facts(self, entities: Tensor) -> Tensor:
        """Return the number of facts at each of `entities`, [n]."""
        return torch.from_numpy(self._degrees[entities.numpy()])

    def estimate_missing(self, queries: Tensor, is_own: Tensor | None = None) -> Tensor:
        """Estimate each query's number of missing answers, up to one factor for the whole graph.

        If facts are missing at random, a query with k answers lacks a number proportional to
        (k + 1) n[k + 1] / n[k], where n[k] of the relation's queries have k answers (Good-Turing).
        For k = 0, the entity's other roles replace n[0].

        Args:
            queries: (entity, role), [n, 2].
            is_own: Where to count as if the graph lacked one of the query's answers, [n].

        Returns:
            The logarithm of the estimates, [n].
        """
        entities, roles = queries.numpy().T
        own = np.zeros_like(roles) if is_own is None else is_own.long().numpy()
        count = _select_cells(self._counts, entities, roles) - own
        is_empty = count == 0
        size, fact_count = self._role_sizes[roles] - own * is_empty, self._fact_counts[roles] - own
        same_count = _select_cells(self._histogram, roles, count) + own
        next_count = _select_cells(self._histogram, roles, count + 1) - own
        smooth = count * (fact_count - size + 0.5) / (fact_count + 1)
        estimate = (count + 1) * next_count + _PRIOR_QUERY_COUNT * smooth
        estimate /= same_count + _PRIOR_QUERY_COUNT
        if is_empty.any():
            affinity = self._compute_affinity(entities[is_empty], roles[is_empty], own[is_empty])
            odds = (affinity + _MIN_AFFINITY) / (1 - affinity + 1 / _MAX_ROLE_ODDS)
            estimate[is_empty] = odds * ((next_count + 1) / (size + 2))[is_empty]
        return torch.from_numpy(np.log(estimate)).float()

    def find_domain(self, role: int, types: csr_array | None = None) -> Tensor:
        """Return which entities may plausibly have `role`, [N].

        Those are the entities that have it, and those whose other roles often occur with it. For
        an entity with types, a type that is common in the role replaces the latter condition.

        Args:
            role: A directed relation.
            types: The binary matrix [N, types], if there are types.
        """
        has_role = self._roles @ (np.arange(len(self._role_sizes)) == role)
        shared = self._cooccurrence[[role]].toarray()[0] / self._role_sizes.clip(min=1)
        affinity = self._roles @ shared / np.diff(self._roles.indptr).clip(min=1)
        is_plausible = affinity >= _PLAUSIBLE_AFFINITY
        if types is not None:
            is_typed = np.diff(types.indptr) > 0
            if typed_count := has_role[is_typed].sum():
                is_common = types.T @ has_role >= _PLAUSIBLE_TYPE_SHARE * typed_count
                is_plausible = np.where(is_typed, types @ is_common > 0, is_plausible)
        return torch.from_numpy(is_plausible | (has_role > 0))

    def _compute_affinity(
        self, entities: NDArray[Any], roles: NDArray[Any], own: NDArray[Any]
    ) -> NDArray[Any]:
        """Return the mean of P(role | other role) over each entity's other roles."""
        rows, others = self._roles[entities].nonzero()
        is_other = others != roles[rows]
        rows, others = rows[is_other], others[is_other]
        shared = _select_cells(self._cooccurrence, others, roles[rows]) - own[rows]
        total = np.bincount(rows, shared / self._role_sizes[others], len(entities))
        other_count = np.bincount(rows, minlength=len(entities))
        base_rate = (self._role_sizes[roles] - own) / self._roles.shape[0]
        return np.where(other_count > 0, total / other_count.clip(min=1), base_rate)


class Domains(dict[int, Tensor]):
    """The plausible entities of each role as a mask [N], computed on first use."""

    _MAX_CELLS = 2**27

    def __init__(self, prior: QueryPrior, types: csr_array | None) -> None:
        self._prior, self._types = prior, types

    def __missing__(self, role: int) -> Tensor:
        domain = self._prior.find_domain(role, self._types)
        if len(self) * len(domain) > self._MAX_CELLS:
            self.clear()
        return self.setdefault(role, domain)

    def find_candidates(self, queries: Tensor) -> Tensor:
        """Return the plausible answers of `queries` [B, 2] as a mask, [B, N]."""
        entities, roles = queries.T
        role_count = len(self._prior.has_loops)
        inverses = (roles + role_count // 2) % role_count
        mask = torch.stack([self[role] for role in inverses.tolist()])
        mask[torch.arange(len(mask)), entities] &= self._prior.has_loops[roles]
        return mask


def _count_cells(rows: NDArray[Any], columns: NDArray[Any], shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows), np.int64), (rows, columns)), shape=shape)


def _select_cells(matrix: csr_array, rows: NDArray[Any], columns: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(matrix[rows, columns]) if len(rows) else np.zeros(0, matrix.dtype)
