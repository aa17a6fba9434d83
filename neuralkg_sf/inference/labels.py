"""The labels and types of a graph's names."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from pandas import DataFrame
from scipy.sparse import csr_array
from torch import Tensor

from neuralkg_sf.data.io.entity_tables import EntityTable
from neuralkg_sf.data.io.names import NameIndex, normalize_name, unescape_formula
from neuralkg_sf.errors import UserError, format_suggestions

# The column that holds the labels of each column of names.
LABEL_COLUMNS = {
    "head": "head_label",
    "relation": "relation_label",
    "tail": "tail_label",
    "entity": "label",
    "candidate": "candidate_label",
}
_MAX_LISTED_IDS = 10


class LabelIndex(NameIndex):
    """Maps names and labels to ids. A name has priority over a label.

    Attributes:
        labels: The label of each id: its name, if it has no other.
    """

    def __init__(self, names: Sequence[str], table: EntityTable) -> None:
        super().__init__(names)
        self._names, self._table = names, table
        self.labels = [table.labels.get(name, name) for name in names] if table.labels else names

    def find_id(self, name: str) -> int | None:
        """Return the id of a name or a label, or `None` if it is unknown.

        Raises:
            UserError: If several ids have that label.
        """
        if (found := super().find_id(name)) is not None:
            return found
        ids = self._label_ids.get(unescape_formula(normalize_name(name)), ())
        if len(ids) <= 1:
            return next(iter(ids), None)
        listed = [self._describe(self._names[index]) for index in ids[:_MAX_LISTED_IDS]]
        raise UserError(
            f"The label {name!r} is ambiguous. Use one of its {len(ids):,} ids: "
            f"{', '.join(listed)}{', …' * (len(ids) > len(listed))}."
        )

    def suggest_names(self, name: str) -> str:
        """Return a sentence with the names and labels that are closest to `name`, if any are."""
        return format_suggestions(name, [*self.ids, *self._label_ids], limit=3)

    def find_matches(self, text: str) -> Tensor:
        """Rate each id against `text`: 3 if equal, 2 for a prefix, 1 for a part, or else 0."""
        text = normalize_name(text).casefold()
        grades = [
            [(text in each) + each.startswith(text) + (each == text) for each in spellings]
            for spellings in self._casefolded
        ]
        return torch.tensor(grades, dtype=torch.long).amax(0)

    @cached_property
    def _label_ids(self) -> Mapping[str, list[int]]:
        ids = defaultdict(list)
        for index, name in enumerate(self._names if self._table.labels else ()):
            if name in self._table.labels:
                ids[self._table.labels[name]].append(index)
        return dict(ids)

    @cached_property
    def _casefolded(self) -> list[list[str]]:
        columns = [self._names] if self.labels is self._names else [self._names, self.labels]
        return [[normalize_name(name).casefold() for name in names] for names in columns]

    def _describe(self, name: str) -> str:
        types = self._table.types.get(name)
        return f"{name} ({types[0]})" if types else name


class TypeIndex:
    """The types of a graph's entities.

    Attributes:
        names: The sorted names of the types.
        matrix: Which entity has which type, [N, types].
    """

    def __init__(self, entities: Sequence[str], table: EntityTable) -> None:
        types = [table.types.get(name, ()) for name in entities]
        self.names = sorted({name for names in types for name in names})
        self._index = NameIndex(self.names)
        columns = np.array([self._index.ids[name] for names in types for name in names], int)
        rows = np.repeat(np.arange(len(types)), list(map(len, types)))
        shape = (len(types), len(self.names))
        self.matrix = csr_array((np.ones(len(rows), int), (rows, columns)), shape=shape)

    def build_mask(self, entity_type: str) -> Tensor:
        """Return which entities have `entity_type`, [N].

        Raises:
            UserError: If none has.
        """
        if not self.names:
            raise UserError("entity_type needs types. Give --entity_table with a column type.")
        if (column := self._index.find_id(str(entity_type))) is None:
            suggestions = format_suggestions(str(entity_type), self.names, limit=3)
            raise UserError(f"No entity has the type {entity_type!r}.{suggestions}")
        return torch.from_numpy(self.matrix @ (np.arange(len(self.names)) == column) > 0)


def append_labels(frame: DataFrame, labels: Mapping[str, str], columns: Sequence[str]) -> DataFrame:
    """Append a label column for each of the `columns` of names, unless `labels` is empty."""
    if not labels:
        return frame
    return frame.assign(
        **{
            LABEL_COLUMNS[column]: frame[column].map(lambda name: labels.get(name, name))
            for column in columns
        }
    )
