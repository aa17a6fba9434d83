"""A link-prediction model on one graph: its predictors, its names, and runs derived from it."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pandas import DataFrame
from torch import Tensor

from neuralkg_sf.config.options import CSV_OPTIONS
from neuralkg_sf.console import log_warnings
from neuralkg_sf.data.dataset import Dataset, merge_generated_splits
from neuralkg_sf.data.io.candidates import read_candidates
from neuralkg_sf.data.io.decisions import ACCEPTED, read_decided_triples
from neuralkg_sf.data.io.entity_tables import EntityTable, read_entity_table
from neuralkg_sf.data.io.tables import CsvOptions, TableSource
from neuralkg_sf.data.labels import resolve_entity_table
from neuralkg_sf.data.lineage import collect_fingerprints
from neuralkg_sf.data.loading import get_dataset_label, load_dataset
from neuralkg_sf.data.splitting import compute_row_ids
from neuralkg_sf.errors import UserError
from neuralkg_sf.inference.caching import locked_cached_property
from neuralkg_sf.inference.labels import append_labels
from neuralkg_sf.inference.names import TRIPLE_COLUMNS, Vocabulary, select_names, triples_to_frame
from neuralkg_sf.inference.new_facts import extend_dataset
from neuralkg_sf.inference.predictor import Predictor, check_top_k
from neuralkg_sf.inference.stored_run import StoredRun
from neuralkg_sf.models.configuration import build_config
from neuralkg_sf.runs.entity_file import load_entity_table

Candidates = Iterable[str] | str | Path | None


class GraphRun(StoredRun):
    """The base of `Run`'s parts."""

    dataset: Dataset
    # The run that `on` or `add_facts` was called on, and whether it was the latter.
    _parent: "Self | None" = None
    _extends_parent = False

    @locked_cached_property
    def metrics_predictor(self) -> Predictor:
        """The `Predictor` of `evaluate`, `ranks` and `predict_split`, on the training graph."""
        self.check_graph()
        return Predictor.from_dataset(self.model, self.dataset, self.config.runtime.backend)

    @locked_cached_property
    def predictor(self) -> Predictor:
        """The `Predictor` of the other methods, on all the facts that were given for training."""
        if not self.dataset.generated_splits and self.prediction_model is self.model:
            return self.metrics_predictor
        self.check_graph()
        dataset = merge_generated_splits(self.dataset)
        return Predictor.from_dataset(self.prediction_model, dataset, self.config.runtime.backend)

    @property
    def has_labels(self) -> bool:
        """Whether an entity table gives labels. Tables then end with label columns."""
        return bool(self._entity_table.labels)

    def check_graph(self) -> None:
        """Check that the run has a graph. A pretrained run has none until `on` gives it one.

        Raises:
            UserError: If it has none. Every method but `on` calls this.
        """
        if not len(self.dataset.train):
            raise UserError(
                "This run is pretrained and has no graph. Give one with --data_path FILE, or in "
                "Python with run.on(data_path)."
            )

    def on(
        self,
        data_path: "TableSource | None" = None,
        *,
        split: bool = False,
        entity_table: "TableSource | None" = None,
        **options: Any,
    ) -> Self:
        """Apply the model to another graph. Names are matched to those it was trained on.

        Args:
            data_path: A file, a directory or a DataFrame of triples.
            split: Hold triples out of a single table, for `evaluate`.
            entity_table: As for `with_entity_table`; by default this run's labels and types.
            **options: Data options, such as `dataset_name`, `columns` or `holdout`.

        Returns:
            A run on that graph, which shares this run's weights.

        Raises:
            UserError: If the model has no weights for a relation or an entity.
        """
        if data_path is None and "dataset_name" not in options:
            raise UserError("Give data_path or dataset_name.")
        config = build_config(self.config.as_options(), dict.fromkeys(CSV_OPTIONS), options)
        dataset = load_dataset(config.data, data_path, split, self._collect_trained_triples())
        if not self.model.accepts_new_relations:
            dataset = dataset.align_ids(self.dataset, new_entities=self.model.is_inductive)
        log_warnings(dataset.warnings)
        # The refit may have been trained on the triples that the user holds out here.
        merged = merge_generated_splits(dataset)
        is_held_out = len(merged.valid) + len(merged.test)
        run = self._derive(dataset, self.model if is_held_out else self.prediction_model)
        run._parent, run._extends_parent, run._has_stored_graph = self, False, False
        dataset_name = get_dataset_label(config.data, config.task) if data_path is None else None
        table = resolve_entity_table(entity_table, dataset, dataset_name, config.data.encoding)
        run._entity_table = table or self._entity_table
        return run

    def add_facts(self, facts: TableSource, layout: CsvOptions = CsvOptions()) -> Self:
        """Extend the graph. Nothing is written, and the weights do not change.

        Args:
            facts: A file, a DataFrame, or a list of tuples or dicts, of (head, relation, tail).
                If it has a column `decision`, only the `accepted` rows are added.
            layout: Overrides for the table's delimiter, header, columns and encoding.

        Returns:
            A run on the extended graph, with this run's labels and calibration.

        Raises:
            UserError: If the model has no weights for a new relation or a new entity.
        """
        vocabulary = self._vocabulary
        table, rows = read_decided_triples(facts, ACCEPTED, layout)
        log_warnings(table.warnings)
        dataset = replace(self.dataset, inherited=self._collect_trained_triples())
        run = self._derive(extend_dataset(dataset, vocabulary, self.model, table, rows))
        run._parent, run._extends_parent, run._has_stored_graph = self, True, False
        return run

    def with_entity_table(self, entity_table: TableSource, encoding: str | None = None) -> Self:
        """Return this run with other labels and types. Nothing is written.

        Args:
            entity_table: A file, a DataFrame or a list, with the columns id, label and type. A row
                whose id is a relation labels that relation.
            encoding: The codec of a text file that is not Unicode.

        Returns:
            A run whose queries accept the labels, and whose tables show them.

        Raises:
            UserError: If the table is malformed, or has no entity of the graph.
        """
        self.check_graph()
        run = self._copy_without_names()
        run._entity_table, warnings = read_entity_table(
            entity_table, self.dataset.entities, encoding
        )
        log_warnings(warnings)
        return run

    def resolve(
        self, head: str | None = None, relation: str | None = None, tail: str | None = None
    ) -> tuple[str | None, str | None, str | None]:
        """Look up names or labels.

        Args:
            head: An entity, or None.
            relation: A relation, or None.
            tail: An entity, or None.

        Returns:
            The names that the three have in the graph.

        Raises:
            UserError: If one is unknown or ambiguous.
        """
        vocabulary, dataset = self._vocabulary, self.dataset
        head, tail = (
            None if name is None else dataset.entities[vocabulary.encode_entity(name)]
            for name in (head, tail)
        )
        if relation is not None:
            relation = dataset.relations[vocabulary.encode_relation(relation)]
        return head, relation, tail

    def add_labels(self, table: DataFrame) -> DataFrame:
        """Append head_label, relation_label and tail_label, if the run has labels.

        Args:
            table: The columns head, relation and tail. A name without a label is its own label.

        Returns:
            The table with those columns.
        """
        return self._append_labels(table, *TRIPLE_COLUMNS)

    def search(self, text: str, top_k: int = 10, entity_type: str | None = None) -> DataFrame:
        """Find the entities whose name or label contains `text`, in any letter case.

        Args:
            text: What to find. Every entity contains the empty text.
            top_k: The maximum number of entities.
            entity_type: Find only entities of this type.

        Returns:
            The columns entity, label, types and facts (their number). Equal names come first, then
            those that start with `text`, each by decreasing number of facts.
        """
        index, counts = self._vocabulary.entities, self._fact_counts
        check_top_k(top_k)
        grades = index.find_matches(str(text))
        if entity_type is not None:
            grades *= self._vocabulary.types.build_mask(entity_type)
        order = (grades * (counts.max() + 1) + counts).argsort(descending=True, stable=True)
        ids = order[: min(top_k, int(grades.count_nonzero()))]
        names = select_names(self.dataset.entities, ids)
        types = [list(self._entity_table.types.get(name, ())) for name in names]
        columns = {"label": select_names(index.labels, ids), "types": types}
        return DataFrame({"entity": names, **columns, "facts": counts[ids].numpy()})

    def list_relations(self) -> DataFrame:
        """Return the columns relation, label and facts (their number)."""
        labels, names = self._vocabulary.relations.labels, self.dataset.relations
        counts = self._facts[:, 1].bincount(minlength=len(names))
        return DataFrame({"relation": names, "label": labels, "facts": counts.numpy()})

    def list_types(self) -> DataFrame:
        """Return the columns type and entities (their number)."""
        types = self._vocabulary.types
        return DataFrame({"type": types.names, "entities": types.matrix.sum(axis=0)})

    def list_facts(self, entity: str) -> DataFrame:
        """List the facts of all splits at an entity.

        Args:
            entity: Their head or their tail.

        Returns:
            The columns head, relation and tail.
        """
        is_incident = self._vocabulary.encode_entity(entity) == self._facts[:, ::2]
        return self.add_labels(triples_to_frame(self.dataset, self._facts[is_incident.any(1)]))

    def without_held_out(self) -> Self:
        """Return this run with the weights and the graph that its metrics describe.

        Returns:
            A run whose predictions, explanations and exports use no held-out data.
        """
        self.check_graph()
        return self._derive(replace(self.dataset, generated_splits=()), self.model)

    @locked_cached_property
    def _entity_table(self) -> EntityTable:
        return load_entity_table(self._directory) or EntityTable()

    @locked_cached_property
    def _vocabulary(self) -> Vocabulary:
        self.check_graph()
        return Vocabulary(self.dataset, self._entity_table)

    @locked_cached_property
    def _facts(self) -> Tensor:
        """The distinct triples of all splits, sorted: [n, 3]."""
        triples = torch.cat([self.dataset.train, self.dataset.valid, self.dataset.test])
        return triples[np.unique(compute_row_ids(triples), return_index=True)[1]]

    @locked_cached_property
    def _fact_counts(self) -> Tensor:
        heads, _, tails = self._facts.T
        ends = torch.cat([heads, tails[tails != heads]])
        return ends.bincount(minlength=self.dataset.num_entities)

    def _describe(self) -> dict[str, str]:
        if not len(self.dataset.train):
            return {"Data": "none; call run.on(data_path)"}
        lines = {"Data": self.dataset.format_counts()}
        return lines | super()._describe() if self._has_stored_graph else lines

    def _derive(self, dataset: Dataset, prediction_model: Any = None) -> Self:
        """Return a run like this one, with empty caches."""
        model = self.prediction_model if prediction_model is None else prediction_model
        run = type(self)(
            self._directory, self.config, dataset, self.model, self._write_report, model
        )
        run._parent, run._extends_parent = self._parent, self._extends_parent
        run._has_stored_graph, run._entity_table = self._has_stored_graph, self._entity_table
        return run

    def _copy_without_names(self) -> Self:
        """Return a copy that shares every cache that does not depend on labels or types."""
        run = copy.copy(self)
        for name in ("_vocabulary", "_domains"):
            vars(run).pop(name, None)
        return run

    def _collect_trained_triples(self) -> Tensor | None:
        """Return the fingerprints of the triples that `model` was trained on."""
        return (
            collect_fingerprints(self.dataset) if self._has_stored_graph else self.dataset.inherited
        )

    def _append_labels(self, table: DataFrame, *columns: str) -> DataFrame:
        return append_labels(table, self._vocabulary.table.labels, columns)

    def _encode_candidates(
        self, candidates: Candidates, entity_type: str | None = None
    ) -> Tensor | None:
        vocabulary = self._vocabulary
        if isinstance(candidates, str | Path | DataFrame):
            candidates = read_candidates(candidates, vocabulary.entities)
        ids = None if candidates is None else vocabulary.encode_candidates(candidates)
        if entity_type is None:
            return ids
        has_type = vocabulary.types.build_mask(entity_type)
        return has_type.nonzero()[:, 0] if ids is None else ids[has_type[ids]]
