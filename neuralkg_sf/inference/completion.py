"""Finds the unknown triples with the highest mean log rate over their two directions.

That mean is at most the higher direction's log rate, which is at most its query's expected number
of missing answers. The search therefore asks the queries in decreasing order of that number, rates
the other direction only of answers above the current k-th result, and ends when no remaining query
can reach that result.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from neuralkg_sf.evaluation.ranking import ProgressCallback
from neuralkg_sf.inference.deadline import Deadline
from neuralkg_sf.inference.priors import Domains
from neuralkg_sf.inference.rates import RateEstimator, Ratings

_FIRST_ROUND_QUERIES = 128
_MAX_ROUND_QUERIES = 4096
_MIN_PENDING_CAPACITY = 2**17
_SEARCH_TIME_FRACTION = 0.7  # The remaining time is for the other direction of the best answers.
# With one entity's queries alone, the other direction may have the higher log rate. Answers this
# far below the k-th result are then rated too.
_ONE_SIDED_MARGIN = 1.5


class Scope(NamedTuple):
    """The triples that a request is about.

    Attributes:
        relations: Their relation ids, without inverses.
        entity: An id that one end must have, or None.
        is_selected: A mask [N] that one end must be in, or None.
    """

    relations: Sequence[int]
    entity: int | None = None
    is_selected: Tensor | None = None

    def contains(self, triples: Tensor) -> Tensor:
        """Return which of `triples` [n, 3] are in the scope."""
        is_in_scope = torch.isin(triples[:, 1], torch.tensor(self.relations, dtype=torch.long))
        if self.entity is not None:
            is_in_scope &= (triples[:, ::2] == self.entity).any(1)
        if self.is_selected is not None:
            is_in_scope &= self.is_selected[triples[:, ::2]].any(1)
        return is_in_scope


def list_plausible_queries(domains: Domains, scope: Scope, relation_count: int) -> Tensor:
    """Return each (entity, role) of `scope` whose entity is in the role's domain, [n, 2]."""
    parts = [torch.empty(0, 2, dtype=torch.long)]
    for role in (*scope.relations, *(relation + relation_count for relation in scope.relations)):
        entities = domains[role].nonzero()
        if scope.entity is not None:
            entities = entities[entities[:, 0] == scope.entity]
        parts.append(torch.cat([entities, torch.full_like(entities, role)], dim=1))
    return torch.cat(parts)


class CompletionSearch:
    """One search for the `count` best triples of `scope` with a mean log rate above `floor`."""

    def __init__(
        self, rates: RateEstimator, domains: Domains, scope: Scope, count: int, floor: float
    ) -> None:
        self._rates, self._domains, self._scope = rates, domains, scope
        self._count, self._floor = count, floor
        self._margin = 0.0 if scope.entity is None else _ONE_SIDED_MARGIN
        # Directed triples with the score and log rate of that direction, by decreasing log rate.
        self._pending, self._pending_values = torch.empty(0, 3, dtype=torch.long), torch.empty(0, 2)
        self._best = rates.build_ratings(self._pending, *torch.empty(2, 2, 0))

    def run(self, deadline: Deadline, on_progress: ProgressCallback) -> tuple[Ratings, int, int]:
        """Return the best triples in order, the number of covered queries, and that of all.

        A query is covered if it was asked, or could not have changed the result.
        """
        relation_count = self._rates.predictor.num_relations
        queries = list_plausible_queries(self._domains, self._scope, relation_count)
        bounds = torch.cat([self._rates.prior.estimate_missing(q) for q in queries.split(2**18)])
        bounds, order = bounds.sort(descending=True, stable=True)
        asked_count, needed_count, round_size = 0, len(queries), _FIRST_ROUND_QUERIES
        while asked_count < needed_count:
            selected = queries[order[asked_count : min(asked_count + round_size, needed_count)]]
            # A model shares work among the queries of one relation.
            for batch in self._rates.iterate_rows(selected[selected[:, 1].argsort(stable=True)]):
                self._collect_answers(*batch)
                asked_count += len(batch[0])
                on_progress(asked_count + len(queries) - needed_count, len(queries))
                if is_late := deadline.has_passed(_SEARCH_TIME_FRACTION):
                    break
            self._rate_pending(deadline)
            needed_count = max(asked_count, int((bounds >= self._threshold).sum()))
            round_size = min(2 * round_size, _MAX_ROUND_QUERIES)
            if is_late:
                break
        covered_count = asked_count + len(queries) - needed_count
        while len(self._pending) and not deadline.has_passed():
            self._rate_pending(deadline)
            on_progress(covered_count, len(queries))
        # A query is incomplete while one of its answers awaits the other direction.
        covered_count -= len(self._pending[:, :2].unique(dim=0))
        on_progress(covered_count, len(queries))
        return self._best, covered_count, len(queries)

    @property
    def _threshold(self) -> float:
        """The log rate that one direction of a further result must reach."""
        if len(self._best.triples) < self._count:
            return self._floor - self._margin
        return float(self._best.log_rates[:, -1].mean()) - self._margin

    def _collect_answers(self, queries: Tensor, scores: Tensor, offsets: Tensor) -> None:
        """Add a batch's plausible, unknown answers above the threshold to the pending triples."""
        log_rates = scores + offsets[:, None]
        is_kept = self._domains.find_candidates(queries) & (log_rates > self._threshold)
        is_kept[self._rates.predictor.known.find_answers(*queries.T)] = False
        if (is_selected := self._scope.is_selected) is not None:
            is_kept &= is_selected[queries[:, :1]] | is_selected
        capacity = max(_MIN_PENDING_CAPACITY, 16 * self._count)
        log_rates = log_rates.masked_fill_(~is_kept, -math.inf).flatten()
        cells = is_kept.flatten().nonzero()[:, 0]
        if len(cells) > capacity:
            cells = log_rates.topk(capacity, sorted=False).indices
        rows, answers = cells // scores.shape[1], cells % scores.shape[1]
        triples = torch.cat([self._pending, torch.cat([queries[rows], answers[:, None]], dim=1)])
        values = torch.stack([scores[rows, answers], log_rates[cells]], dim=1)
        values = torch.cat([self._pending_values, values])
        order = values[:, 1].argsort(descending=True, stable=True)[:capacity]
        self._pending, self._pending_values = triples[order], values[order]

    def _rate_pending(self, deadline: Deadline) -> None:
        """Rate the other direction of the best pending triples, and update the results."""
        inverses = self._rates.invert(self._pending)
        keys = self._rates.prior.answers.compute_query_keys(inverses[:, 0], inverses[:, 1])
        # One query serves all pending triples that need it.
        step_size = _FIRST_ROUND_QUERIES if deadline.is_set else max(self._count // 2, 32)
        selected = torch.isin(keys, keys[:step_size]).nonzero()[:, 0]
        is_pending, parts = torch.ones(len(keys), dtype=torch.bool), [self._best]
        for members, *other_values in self._rates.iterate_rates(inverses[selected]):
            rows = selected[members]
            directed, is_pending[rows] = self._pending[rows], False
            values = torch.stack([self._pending_values[rows].T, torch.stack(other_values)], dim=1)
            values = values.where(directed[:, 1] < inverses[rows, 1], values.flip(1))
            parts.append(self._rates.build_ratings(self._rates.orient(directed), *values))
            if deadline.has_passed():
                break
        self._best = self._select_best(Ratings.concatenate(parts))
        is_pending &= self._pending_values[:, 1] > self._threshold
        self._pending = self._pending[is_pending]
        self._pending_values = self._pending_values[is_pending]

    def _select_best(self, ratings: Ratings) -> Ratings:
        """Return the best distinct triples. Both directions may have found the same one."""
        heads, relations, tails = ratings.triples.T
        keys = self._rates.prior.answers.compute_query_keys(heads, relations) + tails
        keys, order = keys.sort(stable=True)
        ratings = ratings.select(order[keys.diff(prepend=keys[:1] - 1) > 0])
        means, order = ratings.log_rates.mean(0).sort(descending=True, stable=True)
        return ratings.select(order[means >= self._floor][: self._count])
