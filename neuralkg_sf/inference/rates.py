"""Makes scores comparable across queries.

A directed triple's *rate* is its tail's softmax share among the entities that are no answer in the
graph, times the query's expected number of missing answers. Both directions of a triple estimate
the same quantity: how likely the triple is to be missing, up to one factor for the whole graph.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from neuralkg_sf.data.graph import find_unique_queries
from neuralkg_sf.evaluation.ranking import ProgressCallback, ignore_progress
from neuralkg_sf.inference.predictor import Predictor
from neuralkg_sf.inference.priors import QueryPrior


class Ratings(NamedTuple):
    """The results for n triples. Each field but `triples` is [2, n]: the tail's, then the head's.

    Attributes:
        triples: (head, relation, tail), [n, 3].
        scores: The model's logits.
        log_rates: The logarithms of the rates.
        answer_counts: The query's other answers in the graph.
        fact_counts: The other facts at the query's entity.
    """

    triples: Tensor
    scores: Tensor
    log_rates: Tensor
    answer_counts: Tensor
    fact_counts: Tensor

    @classmethod
    def concatenate(cls, parts: list["Ratings"]) -> "Ratings":
        """Return the ratings of all `parts`, in order."""
        triples, *fields = zip(*parts, strict=True)
        return cls(torch.cat(triples), *(torch.cat(field, dim=1) for field in fields))

    def select(self, rows: Tensor) -> "Ratings":
        """Return the ratings that an index or a mask selects."""
        return Ratings(self.triples[rows], *(field[:, rows] for field in self[1:]))


class QueryGroups:
    """Groups `directed` triples [n, 3] by their query.

    Attributes:
        queries: The distinct (head, directed relation), sorted by relation, [Q, 2].
    """

    def __init__(self, directed: Tensor) -> None:
        heads, relations = directed[:, 0], directed[:, 1]
        entity_count = int(heads.max()) + 1 if len(heads) else 1
        *columns, query_index = find_unique_queries(heads, relations, entity_count)
        self.queries = torch.stack(columns, dim=1)
        self._query_index, self._order = query_index.sort()

    def find_members(self, start: int, end: int) -> tuple[Tensor, Tensor]:
        """Return the triples of `queries[start:end]` as indices, and each one's row in that."""
        span = slice(*torch.searchsorted(self._query_index, torch.tensor([start, end])))
        return self._order[span], self._query_index[span] - start


class RateEstimator:
    """Rates triples with a predictor. Only its message graph counts: no held-out triple does."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self.prior = QueryPrior(predictor.graph, predictor.num_relations)

    def invert(self, triples: Tensor) -> Tensor:
        """Map each directed (h, r, t) of `triples` [n, 3] to (t, inverse of r, h)."""
        relation_count = self.predictor.num_relations
        inverses = (triples[:, 1] + relation_count) % (2 * relation_count)
        return torch.stack([triples[:, 2], inverses, triples[:, 0]], dim=1)

    def orient(self, triples: Tensor) -> Tensor:
        """Return directed `triples` [n, 3] under relations that are not inverses."""
        return triples.where(triples[:, 1:2] < self.predictor.num_relations, self.invert(triples))

    def rate(self, triples: Tensor, on_progress: ProgressCallback = ignore_progress) -> Ratings:
        """Rate `triples` [n, 3]. A fact of the graph is rated without its own edges."""
        directed, completed = torch.cat([triples, self.invert(triples)]), 0
        scores, log_rates = torch.empty(2, len(directed))
        for members, predictor in self.predictor.split_by_fold(directed):
            for rows, *values in self.iterate_rates(directed[members], predictor):
                scores[members[rows]], log_rates[members[rows]] = values
                completed += len(rows)
                on_progress(completed // 2, len(triples))
        return self.build_ratings(triples, scores.view(2, -1), log_rates.view(2, -1))

    def build_ratings(self, triples: Tensor, scores: Tensor, log_rates: Tensor) -> Ratings:
        """Add the graph's counts to the `scores` and `log_rates` [2, n] of `triples` [n, 3]."""
        queries = torch.cat([triples, self.invert(triples)])[:, :2]
        counts = self.prior.count_answers(queries), self.prior.count_facts(queries[:, 0])
        own = self.prior.answers.contains(*triples.T).long()
        return Ratings(triples, scores, log_rates, *(each.view(2, -1) - own for each in counts))

    def iterate_rates(
        self, directed: Tensor, predictor: Predictor | None = None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield (indices, scores, log rates) for batches of `directed` triples, [n, 3].

        Each distinct query is scored once, by `predictor` if it is given.
        """
        groups, is_own = QueryGroups(directed), self.prior.answers.contains(*directed.T)
        log_missing = self.prior.estimate_missing(directed[:, :2], is_own)
        for start, scores in (predictor or self.predictor).iterate_scores(groups.queries):
            end = start + len(scores)
            members, rows = groups.find_members(start, end)
            values = scores[rows, directed[members, 2]].float().cpu()
            normalizers = self._normalize(groups.queries[start:end], scores)[rows]
            normalizers = normalizers.logaddexp(values).where(is_own[members], normalizers)
            yield members, values, values - normalizers + log_missing[members]

    def iterate_rows(self, queries: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield batches of `queries` [B, 2], every entity's score [B, N], and offsets [B].

        A score plus its row's offset is a log rate. The graph's answers have the score -inf.
        """
        for start, scores in self.predictor.iterate_scores(queries):
            batch = queries[start : start + len(scores)]
            # A query that every entity answers has the normalizer -inf.
            normalizers = self._normalize(batch, scores).nan_to_num(neginf=0)
            yield batch, scores.float().cpu(), self.prior.estimate_missing(batch) - normalizers

    def _normalize(self, queries: Tensor, scores: Tensor) -> Tensor:
        """Set the graph's answers in `scores` [B, N] to -inf, and return each row's logsumexp."""
        scores[self.prior.answers.find_answers(*queries.T)] = -math.inf
        return scores.logsumexp(1).float().cpu()
