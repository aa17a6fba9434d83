"""Rates known facts as if they were missing, and finds a better candidate for the worst.

Facts leave the graph in random folds, each with its copies and mirrors. The lowest-rated are then
rated again, on a graph that lacks only a few of them, so that no fact is listed merely because its
evidence was in its fold.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuralkg_sf.data.answer_index import AnswerIndex
from neuralkg_sf.data.splitting import find_mirror_groups
from neuralkg_sf.evaluation.ranking import ProgressCallback
from neuralkg_sf.inference.deadline import Deadline
from neuralkg_sf.inference.explanations import SupportingPath
from neuralkg_sf.inference.priors import Domains
from neuralkg_sf.inference.rates import QueryGroups, RateEstimator, Ratings

_FOLD_COUNT = 16
_SUSPECT_FACTOR = 3
_MIN_SUSPECT_COUNT = 64
_TIMED_STEP_FACTS = 64
_SCREENING_TIME_FRACTION = 0.6
_REVIEW_TIME_FRACTION = 0.85
# A query that has one answer admits no second if it expects fewer missing answers than this.
_EXCLUSIVE_MISSING_COUNT = 0.1
_MAX_EXPLAINED_ROWS = 100


class Findings(NamedTuple):
    """The least probable facts, in order. Each tensor is [n], or [n, 3] for triples.

    Attributes:
        facts: (head, relation, tail).
        logits: The log-odds of each fact.
        candidates: A directed triple that replaces one end of the fact by its tail.
        candidate_logits: Its log-odds, or NaN if no candidate is more probable than the fact.
        paths: The best path of each candidate, or None.
    """

    facts: Tensor
    logits: Tensor
    candidates: Tensor
    candidate_logits: Tensor
    paths: list[SupportingPath | None]


class Audit:
    """One audit of some facts.

    Args:
        rates: The model on the whole graph.
        domains: The plausible candidates.
        compute_logits: Maps ratings to log-odds.
        facts: The distinct known triples, [n, 3].
        is_in_scope: Which of them to audit, [n].

    Attributes:
        checkable: The indices of those facts whose ends both have another fact.
        skipped_count: The number of the others.
    """

    def __init__(
        self,
        rates: RateEstimator,
        domains: Domains,
        compute_logits: Callable[[Ratings], Tensor],
        facts: Tensor,
        is_in_scope: Tensor,
    ) -> None:
        self._rates, self._domains, self._facts = rates, domains, facts
        self._compute_logits = compute_logits
        groups = np.unique(find_mirror_groups(facts), return_inverse=True)[1]
        self._group = torch.from_numpy(np.random.default_rng(0).permutation(len(facts))[groups])
        # An entity whose facts are all in one group has no edge left when that group is removed.
        keys = (facts[:, ::2] * len(facts) + self._group[:, None]).unique()
        is_linked = ((keys // len(facts)).bincount()[facts[:, ::2]] > 1).all(1)
        self.checkable = (is_in_scope & is_linked).nonzero()[:, 0]
        self.skipped_count = int((is_in_scope & ~is_linked).sum())

    def run(
        self, top_k: int, deadline: Deadline, on_progress: ProgressCallback, with_paths: bool
    ) -> tuple[Findings, int]:
        """Return the `top_k` least probable facts, and the number of facts that were rated."""
        facts, selected = self._facts, self.checkable
        logits, candidate_logits = torch.full((2, len(facts)), math.nan, dtype=torch.float64)
        candidates = facts.clone()
        suspect_count = max(_SUSPECT_FACTOR * top_k, _MIN_SUSPECT_COUNT)
        needs_screening = len(selected) > suspect_count
        completed, total = 0, len(selected) + suspect_count * needs_screening
        if needs_screening:
            for members, rates in self._iterate_folds(selected, deadline):
                ratings = rates.rate(facts[members], _shift(on_progress, completed, total))
                logits[members] = self._compute_logits(ratings)
                completed += len(members)
                if deadline.has_passed(_SCREENING_TIME_FRACTION):
                    break
            selected = _find_lowest(logits, suspect_count)
        for members, rates in self._iterate_folds(selected, deadline):
            results = self._rate_with_candidates(facts[members], rates)
            logits[members], candidates[members], candidate_logits[members] = results
            completed += len(members)
            on_progress(completed, total)
            if deadline.has_passed(_REVIEW_TIME_FRACTION):
                break
        rows = selected[_find_lowest(logits[selected], top_k)]
        candidate_logits[~(candidate_logits > logits)] = math.nan
        paths: list[SupportingPath | None] = [None] * len(rows)
        if with_paths and self._rates.predictor.model.explanation == "paths":
            for index, row in enumerate(rows[:_MAX_EXPLAINED_ROWS].tolist()):
                if candidate_logits[row].isfinite() and not deadline.has_passed():
                    paths[index] = self._find_path(row, candidates[row])
                    on_progress(completed, total)
        findings = Findings(
            facts[rows], logits[rows], candidates[rows], candidate_logits[rows], paths
        )
        return findings, int(logits.isfinite().sum())

    def _find_path(self, row: int, candidate: Tensor) -> SupportingPath | None:
        """Return a candidate's best path on the graph without the fact at index `row`."""
        predictor = self._rates.predictor.without_facts(
            self._facts[self._group == self._group[row]]
        )
        return next(iter(predictor.explain_paths(candidate, top_k=1)), None)

    def _iterate_folds(
        self, selected: Tensor, deadline: Deadline
    ) -> Iterator[tuple[Tensor, RateEstimator]]:
        """Yield parts of the fact indices `selected`, each with the model on a graph without it."""
        folds = self._group[selected].unique(return_inverse=True)[1] % _FOLD_COUNT
        for fold in folds.unique().tolist():
            members = selected[folds == fold]
            is_removed = torch.isin(self._group, self._group[members])
            removed = torch.cat(
                [self._facts[is_removed], self._find_conflicting_facts(self._facts[members])]
            )
            rates = RateEstimator(self._rates.predictor.without_facts(removed))
            for part in members.split(_TIMED_STEP_FACTS if deadline.is_set else len(members)):
                yield part, rates

    def _find_conflicting_facts(self, facts: Tensor) -> Tensor:
        """Return the only other answer of each query of `facts` that admits one answer, directed.

        Such a conflicting fact is removed too, so that the model chooses between the two.
        """
        prior, directed = self._rates.prior, torch.cat([facts, self._rates.invert(facts)])
        queries, is_own = directed[:, :2], prior.answers.contains(*directed.T)
        is_exclusive = prior.estimate_missing(queries, is_own) < math.log(_EXCLUSIVE_MISSING_COUNT)
        directed = directed[is_exclusive & (prior.count_answers(queries) - is_own.long() == 1)]
        rows, answers = prior.answers.find_answers(directed[:, 0], directed[:, 1])
        conflicts = torch.cat([directed[rows, :2], answers[:, None]], dim=1)
        return conflicts[answers != directed[rows, 2]]

    def _rate_with_candidates(
        self, facts: Tensor, rates: RateEstimator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the log-odds of `facts`, their best directed candidates, and those log-odds."""
        directed = torch.cat([facts, rates.invert(facts)])
        conflicts = self._find_conflicting_facts(facts)
        conflict_index = AnswerIndex(
            conflicts, rates.predictor.graph.num_nodes, 2 * rates.predictor.num_relations
        )
        groups, start = QueryGroups(directed), 0
        own_scores, best_scores, offsets = torch.empty(3, len(directed))
        answers = torch.empty_like(directed[:, 2])
        for queries, scores, row_offsets in rates.iterate_rows(groups.queries):
            members, rows = groups.find_members(start, start + len(queries))
            own_scores[members] = scores[rows, directed[members, 2]]
            is_candidate = self._domains.find_candidates(queries)
            is_candidate[rates.predictor.known.find_answers(*queries.T)] = False
            is_candidate[conflict_index.find_answers(*queries.T)] = True
            values, entities = scores.masked_fill_(~is_candidate, -math.inf).max(1)
            best_scores[members], answers[members] = values[rows], entities[rows]
            offsets[members] = row_offsets[rows]
            start += len(queries)
        best_scores[answers == directed[:, 2]] = -math.inf  # It conflicts with another fact.
        ratings = rates.build_ratings(
            facts, own_scores.view(2, -1), (own_scores + offsets).view(2, -1)
        )
        best_rates, direction = (best_scores + offsets).view(2, -1).max(0)
        rows = direction * len(facts) + torch.arange(len(facts))
        candidates = torch.cat([directed[rows, :2], answers[rows, None]], dim=1)
        has_candidate = best_rates.isfinite()
        candidate_logits = torch.full((len(facts),), math.nan, dtype=torch.float64)
        candidate_ratings = rates.rate(rates.orient(candidates[has_candidate]))
        candidate_logits[has_candidate] = self._compute_logits(candidate_ratings)
        return self._compute_logits(ratings), candidates, candidate_logits


def _find_lowest(values: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` lowest values that are not NaN, in order."""
    return values.argsort(stable=True)[: min(count, int(values.isfinite().sum()))]


def _shift(on_progress: ProgressCallback, offset: int, total: int) -> ProgressCallback:
    return lambda completed, _: on_progress(offset + completed, total)
