"""A loaded link-prediction run: names and DataFrames on top of `Predictor`."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from pandas import DataFrame
from torch import Tensor

from neuralkg_sf.console import log_warnings, track_progress
from neuralkg_sf.data.io.tables import CsvOptions, TableSource
from neuralkg_sf.data.io.triples import TripleTable, read_queries, read_triples
from neuralkg_sf.evaluation.ranking import ignore_progress
from neuralkg_sf.inference.explaining_run import ExplainingRun
from neuralkg_sf.inference.graph_run import Candidates
from neuralkg_sf.inference.labels import LABEL_COLUMNS
from neuralkg_sf.inference.names import (
    ANSWER_COLUMNS,
    answers_to_frame,
    table_to_frame,
    triples_to_frame,
)
from neuralkg_sf.inference.ranking_run import RankingRun
from neuralkg_sf.inference.review_run import ReviewRun

_SCORE_COLUMNS = ("score", "inverse_score", "known")
_MAX_UNTRACKED_ANSWERS = 100  # For one query with so few, a progress bar would add to the latency.


class Run(ReviewRun, ExplainingRun, RankingRun):
    """A link-prediction run, as `train` and `load` return it. Threads may share one.

    Scores are logits. A label may replace any name. A method raises `UserError` for an unknown or
    ambiguous name, and for an unreadable file. `candidates` is always a list of entity names, or a
    file with one name on each line.
    """

    def predict(
        self,
        head: str | None = None,
        relation: str | None = None,
        tail: str | None = None,
        top_k: int = 10,
        keep_known: bool = False,
        candidates: Candidates = None,
        entity_type: str | None = None,
        probability: bool = True,
    ) -> DataFrame:
        """Predict the tails of `head`, or the heads of `tail`.

        Args:
            head: The query's head; give this or `tail`.
            relation: The query's relation.
            tail: The query's tail.
            top_k: The maximum number of answers.
            keep_known: Include the facts of all splits, scored as by `score`.
            candidates: The entities that may be answers; by default all.
            entity_type: The type that an answer must have.
            probability: Add that column, which needs the other direction's query for each answer.

        Returns:
            The columns entity, score, rank, known and probability, by decreasing score.
        """
        query = self._vocabulary.encode_query(head, relation, tail)[None]
        candidate_ids = self._encode_candidates(candidates, entity_type)
        return self._predict(query, top_k, keep_known, candidate_ids, probability)

    def predict_many(
        self,
        queries: TableSource,
        top_k: int = 10,
        keep_known: bool = False,
        candidates: Candidates = None,
        layout: CsvOptions = CsvOptions(),
        entity_type: str | None = None,
        probability: bool = True,
    ) -> DataFrame:
        """Answer a table of queries, each as `predict` does.

        Args:
            queries: A file, a DataFrame, or a list of tuples or dicts. Each row is (head,
                relation, tail), with one end None, empty or `?`.
            top_k: The maximum number of answers for each query.
            keep_known: Include the facts of all splits, scored as by `score`.
            candidates: The entities that may be answers; by default all.
            layout: Overrides for the table's delimiter, header, columns and encoding.
            entity_type: The type that an answer must have.
            probability: As for `predict`.

        Returns:
            The columns head, relation and tail, the table's other columns, and those of `predict`.

        Raises:
            UserError: If a row is malformed or has an unknown name. The message gives the row.
        """
        vocabulary, table = self._vocabulary, read_queries(queries, layout)
        log_warnings(table.warnings)
        ids = vocabulary.encode_triples(table)
        inputs = self._format_inputs(table, ids, ANSWER_COLUMNS, probability)
        options = (top_k, keep_known, self._encode_candidates(candidates, entity_type), probability)
        return self._predict(vocabulary.to_queries(ids), *options, inputs)

    def score(
        self, triples: TableSource, layout: CsvOptions = CsvOptions(), probability: bool = True
    ) -> DataFrame:
        """Score given triples. A fact of the graph is scored without its own edges.

        Args:
            triples: A file, a DataFrame, or a list of tuples or dicts, of (head, relation, tail).
            layout: Overrides for the table's delimiter, header, columns and encoding.
            probability: Add that column, which needs every entity's score for both queries.

        Returns:
            The columns head, relation and tail, the table's other columns, score (of the tail as
            an answer), inverse_score (of the head), known and probability.

        Raises:
            UserError: If a row is malformed or has an unknown name. The message gives the row.
        """
        vocabulary, table = self._vocabulary, read_triples(triples, layout)
        log_warnings(table.warnings)
        ids, extra_columns = vocabulary.encode_triples(table), {}
        with track_progress("Scoring") as update:
            if probability:
                ratings = self._rates.rate(ids, update)
                scores = ratings.scores
            else:
                scores = self.predictor.score(self.dataset.add_inverse_triples(ids), update)
        if probability:
            extra_columns["probability"] = self._compute_logits(ratings).sigmoid().numpy()
        values = (*scores.view(2, -1).numpy(), self.predictor.known.contains(*ids.T).numpy())
        columns = dict(zip(_SCORE_COLUMNS, values, strict=True)) | extra_columns
        inputs = self._format_inputs(table, ids, _SCORE_COLUMNS, probability)
        return self.add_labels(inputs.assign(**columns))

    def _predict(
        self,
        queries: Tensor,
        top_k: int,
        keep_known: bool,
        candidates: Tensor | None,
        probability: bool,
        inputs: DataFrame | None = None,
    ) -> DataFrame:
        """Return a row for each answer, after the columns of its query's row in `inputs`."""
        if probability:
            _ = self.calibration  # Its progress bar must end before the next one starts.
        is_quick = len(queries) == 1 and not keep_known and top_k <= _MAX_UNTRACKED_ANSWERS
        with nullcontext(ignore_progress) if is_quick else track_progress("Queries") as update:
            answers = self.predictor.predict(queries, top_k, keep_known, candidates, None, update)
            table = answers_to_frame(self.dataset, answers, inputs)
            if probability:
                triples = torch.cat([queries[answers.query_index], answers.entity[:, None]], dim=1)
                ratings = self._rates.rate(self._rates.orient(triples), update)
                table["probability"] = self._compute_logits(ratings).sigmoid().numpy()
        return self._append_labels(table if inputs is None else self.add_labels(table), "entity")

    def _format_inputs(
        self, table: TripleTable[Any], ids: Tensor, columns: Iterable[str], probability: bool
    ) -> DataFrame:
        """Return the input's rows under the graph's names, with no column that the result has."""
        result_columns = [*columns, *["probability"] * probability]
        if not self.has_labels:
            return table_to_frame(table, result_columns)
        frame = table_to_frame(table, [*result_columns, *LABEL_COLUMNS.values()])
        for column, names in triples_to_frame(self.dataset, ids.clamp(min=0)).items():
            frame[column] = names.where(frame[column].notna(), None)
        return frame
