"""The part of `Run` that gives probabilities."""

import copy
import time
from typing import Self

import torch
from torch import Tensor

from neuralkg_sf.console import log_warnings, track_progress
from neuralkg_sf.data.dataset import merge_generated_splits
from neuralkg_sf.data.io.decisions import REJECTED, read_decided_triples
from neuralkg_sf.data.io.tables import CsvOptions, TableSource
from neuralkg_sf.errors import UserError
from neuralkg_sf.inference.caching import locked_cached_property
from neuralkg_sf.inference.calibration import Calibration, compute_logits, fit_calibration
from neuralkg_sf.inference.calibration_examples import (
    DEFAULT_POSITIVE_COUNT,
    MAX_EXAMPLE_COUNT,
    MIN_EXAMPLE_COUNT,
    choose_quick_count,
    ensure_validation_split,
    rate_examples,
    sample_rows,
    select_positives,
)
from neuralkg_sf.inference.calibration_files import CalibrationStore
from neuralkg_sf.inference.graph_run import GraphRun
from neuralkg_sf.inference.predictor import Predictor
from neuralkg_sf.inference.rates import RateEstimator, Ratings

_MIN_CACHED_SECONDS = 0.5  # A quicker calibration is not worth a file.


class CalibratedRun(GraphRun):
    """A run with a `Calibration`."""

    @locked_cached_property
    def calibration(self) -> Calibration:
        """The calibration from `calibrate`, or else a quick one that is fitted on first use."""
        self.check_graph()
        store = self._open_store()
        if stored := store.load():
            return stored
        parent = self._parent if self._parent and len(self._parent.dataset.train) else None
        if parent and self._extends_parent and parent.calibration.positive_count:
            return parent.calibration
        if cached := store.load_cached():
            return cached
        start, count = time.monotonic(), choose_quick_count(self.dataset, self.model)
        if (fitted := self._fit_calibration(self.dataset.train[:0], count)) is None:
            return parent.calibration if parent else Calibration()
        if time.monotonic() - start > _MIN_CACHED_SECONDS:
            store.save_cached(fitted)
        return fitted

    def calibrate(
        self,
        negatives: "TableSource | None" = None,
        *,
        save: bool = True,
        layout: CsvOptions = CsvOptions(),
    ) -> Self:
        """Fit the probabilities on 1,000 validation facts, or one for each false fact up to 4,000.

        A graph without a validation split holds out facts that the weights were not trained on.

        Args:
            negatives: False facts: a file, a DataFrame, or a list of tuples or dicts. If it has a
                column `decision`, only the `rejected` rows count. By default, corruptions.
            save: Store the result for later loads: in the run directory, or for another graph, in
                the user's data directory.
            layout: Overrides for the table's delimiter, header, columns and encoding.

        Returns:
            This run with the new `calibration`.

        Raises:
            UserError: If `negatives` has an unknown name or no false fact, or if too few facts can
                be held out.
        """
        vocabulary, ids = self._vocabulary, self.dataset.train[:0]
        if negatives is not None:
            table, rows = read_decided_triples(negatives, REJECTED, layout)
            log_warnings(table.warnings)
            if not rows:
                raise UserError(f"{table.origin} has no row with the decision {REJECTED}.")
            ids = sample_rows(
                vocabulary.encode_triples(table, rows).unique(dim=0), MAX_EXAMPLE_COUNT
            )
        if (fitted := self._fit_calibration(ids, max(len(ids), DEFAULT_POSITIVE_COUNT))) is None:
            raise UserError(
                f"calibrate needs {MIN_EXAMPLE_COUNT} held-out facts that are not among the "
                "negatives, and as many corruptions. This graph has too few."
            )
        if save:
            self._open_store().save(fitted)
        run = copy.copy(self)
        run.calibration = fitted
        return run

    @locked_cached_property
    def _rates(self) -> RateEstimator:
        return RateEstimator(self.predictor)

    def _compute_logits(self, ratings: Ratings) -> Tensor:
        return compute_logits(self.calibration, ratings, self.dataset.relations)

    def _open_store(self) -> CalibrationStore:
        return CalibrationStore(
            self.model, self.dataset, self.path if self._has_stored_graph else None
        )

    def _fit_calibration(self, negatives: Tensor, count: int) -> Calibration | None:
        """Fit on up to `count` positives, with the weights and the graph that lack them."""
        dataset = self.dataset
        if not self._has_stored_graph:  # The weights were trained on all of a stored graph.
            dataset = ensure_validation_split(dataset)
        if dataset is self.dataset and self.predictor is self.metrics_predictor:
            rates = self._rates
        else:
            backend = self.config.runtime.backend
            rates = RateEstimator(Predictor.from_dataset(self.model, dataset, backend))
        if len(positives := select_positives(dataset, rates, negatives, count)) < MIN_EXAMPLE_COUNT:
            return None
        # A test split that the user gave is not read.
        true = torch.cat([merge_generated_splits(dataset).train, dataset.valid])
        with track_progress("Calibrating") as on_progress:
            arguments = (dataset.build_answer_index(true), positives, negatives, on_progress)
            examples = rate_examples(rates, *arguments)
        if len(examples.corruptions.triples) < MIN_EXAMPLE_COUNT:
            return None
        return fit_calibration(examples, dataset.relations)
