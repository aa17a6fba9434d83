"""The part of `Run` that lists a whole graph's missing and wrong facts."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from pandas import DataFrame

from neuralkg_sf.console import log_warnings, track_progress
from neuralkg_sf.data.answer_index import AnswerIndex
from neuralkg_sf.data.io.tables import CsvOptions, TableSource
from neuralkg_sf.data.io.triples import read_triples
from neuralkg_sf.errors import UserError
from neuralkg_sf.evaluation.ranking import ProgressCallback
from neuralkg_sf.inference.audit import Audit
from neuralkg_sf.inference.caching import locked_cached_property
from neuralkg_sf.inference.calibrated_run import CalibratedRun
from neuralkg_sf.inference.completion import CompletionSearch, Scope, list_plausible_queries
from neuralkg_sf.inference.deadline import Deadline
from neuralkg_sf.inference.names import TRIPLE_COLUMNS, select_names, triples_to_frame
from neuralkg_sf.inference.predictor import check_top_k
from neuralkg_sf.inference.priors import Domains

Relations = str | Iterable[str] | None
# Where a probability depends on more than the mean log rate, the search finds more than top_k.
_POOL_FACTOR = 3
_MIN_POOL_SIZE = 300


class ReviewRun(CalibratedRun):
    """A run with `complete` and `audit`."""

    @property
    def can_audit(self) -> bool:
        """Whether `audit` accepts the model: one with entity embeddings has memorized its facts."""
        return bool(self.model.is_inductive and not self.model.has_entity_embeddings)

    def complete(
        self,
        top_k: int = 100,
        relation: Relations = None,
        min_probability: float = 0.0,
        *,
        entity: str | None = None,
        entity_type: str | None = None,
        max_seconds: float | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> DataFrame:
        """List the most probable triples that no split has, among those of plausible types.

        Args:
            top_k: The maximum number of triples.
            relation: Only triples of this relation, or of these.
            min_probability: Only triples of at least this probability.
            entity: Only triples with this head or tail.
            entity_type: Only triples whose head or tail has this type.
            max_seconds: Return the best so far after about this long.
            on_progress: Replaces the progress bar. It receives the covered queries and their total.

        Returns:
            The columns head, relation, tail and probability, highest first. `attrs["coverage"]`
            has the `completed` and `total` numbers of queries.
        """
        scope, deadline = self._encode_scope(relation, entity, entity_type), Deadline(max_seconds)
        check_top_k(top_k)
        if not 0 <= min_probability <= 1:
            raise UserError(f"min_probability must be between 0 and 1, not {min_probability}.")
        calibration, count, floor = self.calibration, top_k, -math.inf
        if calibration.coefficients or calibration.slope <= 0:
            count = max(_POOL_FACTOR * top_k, _MIN_POOL_SIZE)
        elif min_probability:
            min_logit = float(torch.tensor(min_probability, dtype=torch.float64).logit(1e-16))
            floor = (min_logit - calibration.intercept) / calibration.slope - 1e-3
        search = CompletionSearch(self._rates, self._domains, scope, count, floor)
        with _track_progress("Queries", on_progress) as update:
            ratings, completed, total = search.run(deadline, update)
        logits, order = self._compute_logits(ratings).sort(descending=True, stable=True)
        count = min(top_k, int((logits.sigmoid() >= min_probability).sum()))
        table = triples_to_frame(self.dataset, ratings.triples[order[:count]])
        table = self.add_labels(table.assign(probability=logits[:count].sigmoid().numpy()))
        return _record_coverage(table, completed, total, "queries")

    def audit(
        self,
        top_k: int = 100,
        relation: Relations = None,
        *,
        entity: str | None = None,
        entity_type: str | None = None,
        triples: "TableSource | None" = None,
        layout: CsvOptions = CsvOptions(),
        max_seconds: float | None = None,
        evidence: bool = True,
        on_progress: ProgressCallback | None = None,
    ) -> DataFrame:
        """List the known facts that are least probable without their own edges and mirrors.

        A fact that is the only one at its head or tail cannot be checked, and is not listed.

        Args:
            top_k: The maximum number of facts.
            relation: Only facts of this relation, or of these.
            entity: Only facts with this head or tail.
            entity_type: Only facts whose head or tail has this type.
            triples: Only these known facts: a file, a DataFrame, or a list of tuples or dicts.
            layout: Overrides for that table's delimiter, header, columns and encoding.
            max_seconds: Return the least probable so far after about this long.
            evidence: Find a path for the candidates of the first 100 rows.
            on_progress: Replaces the progress bar. It receives the rated facts and their total.

        Returns:
            The columns head, relation, tail and probability, lowest first. If another entity makes
            the fact more probable: replaces (`head` or `tail`), candidate, candidate_probability
            and evidence (the candidate's best path). `attrs["coverage"]` has the `completed` and
            `total` numbers of facts.

        Raises:
            UserError: If the model has entity embeddings, or one of `triples` is not known.
        """
        scope, deadline = self._encode_scope(relation, entity, entity_type), Deadline(max_seconds)
        check_top_k(top_k)
        if not self.can_audit:
            raise UserError(
                "audit needs a model without entity embeddings: this one has memorized its "
                "training facts, the wrong ones included. Use an NBFNet run, or: neuralkg-sf audit "
                "pretrained --data_path FILE."
            )
        is_in_scope = scope.contains(self._facts)
        if triples is not None:
            is_in_scope &= self._read_known_triples(triples, layout).contains(*self._facts.T)
        _ = self.calibration  # Its progress bar must end before the next one starts.
        audit = Audit(self._rates, self._domains, self._compute_logits, self._facts, is_in_scope)
        if count := audit.skipped_count:
            log_warnings([f"facts that are an entity's only one: {count:,} (not checked)"])
        with _track_progress("Facts", on_progress) as update:
            findings, completed = audit.run(top_k, deadline, update, evidence)
        candidates = findings.candidates
        has_candidate = findings.candidate_logits.isfinite().numpy()
        ends = np.where(candidates[:, 1] < len(self.dataset.relations), "tail", "head")
        names = np.array(select_names(self.dataset.entities, candidates[:, 2]), object)
        table = triples_to_frame(self.dataset, findings.facts).assign(
            probability=findings.logits.sigmoid().numpy(),
            replaces=np.where(has_candidate, ends, ""),
            candidate=np.where(has_candidate, names, ""),
            candidate_probability=findings.candidate_logits.sigmoid().numpy(),
            evidence=[
                self._vocabulary.format_path(path) if path else "" for path in findings.paths
            ],
        )
        table = self._append_labels(table, *TRIPLE_COLUMNS, "candidate")
        return _record_coverage(table, completed, len(audit.checkable), "facts")

    def list_queries(self, entity: str) -> DataFrame:
        """List the plausible queries about an entity, which `complete` asks.

        Args:
            entity: Their head or their tail.

        Returns:
            The columns head, relation and tail, with None at the end that a query asks for.
        """
        scope, dataset = self._encode_scope(None, entity, None), self.dataset
        rows = []
        for index, role in list_plausible_queries(
            self._domains, scope, len(dataset.relations)
        ).tolist():
            is_inverse, relation = divmod(role, len(dataset.relations))
            row = (dataset.entities[index], dataset.relations[relation], None)
            rows.append(row[::-1] if is_inverse else row)
        return DataFrame(rows, columns=TRIPLE_COLUMNS, dtype=object)

    @locked_cached_property
    def _domains(self) -> Domains:
        types = self._vocabulary.types
        return Domains(self._rates.prior, types.matrix if types.names else None)

    def _read_known_triples(self, triples: TableSource, layout: CsvOptions) -> AnswerIndex:
        table = read_triples(triples, layout)
        log_warnings(table.warnings)
        ids = self._vocabulary.encode_triples(table)
        for row in (~self.predictor.known.contains(*ids.T)).nonzero()[:1, 0].tolist():
            raise UserError(
                f"{table.format_location(row)}: the graph lacks this triple. Add it with "
                "--add_facts, or get its probability with predict --triples."
            )
        return self.dataset.build_answer_index(ids)

    def _encode_scope(
        self, relation: Relations, entity: str | None, entity_type: str | None
    ) -> Scope:
        vocabulary = self._vocabulary
        relations: Iterable[int] = range(len(self.dataset.relations))
        if relation is not None:
            is_list = isinstance(relation, Iterable) and not isinstance(relation, str)
            relations = map(vocabulary.encode_relation, relation if is_list else [str(relation)])
        return Scope(
            sorted(set(relations)),
            None if entity is None else vocabulary.encode_entity(entity),
            None if entity_type is None else vocabulary.types.build_mask(entity_type),
        )


def _track_progress(title: str, callback: ProgressCallback | None) -> AbstractContextManager[Any]:
    return track_progress(title) if callback is None else nullcontext(callback)


def _record_coverage(table: DataFrame, completed: int, total: int, unit: str) -> DataFrame:
    table.attrs["coverage"] = {"completed": completed, "total": total, "unit": unit}
    return table
