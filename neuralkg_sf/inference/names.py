"""Converts between a graph's names and its ids."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from pandas import DataFrame, concat
from torch import Tensor

from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.io.entity_tables import EntityTable
from neuralkg_sf.data.io.triples import TripleTable
from neuralkg_sf.errors import UserError
from neuralkg_sf.inference.explanations import SupportingPath
from neuralkg_sf.inference.labels import LabelIndex, TypeIndex
from neuralkg_sf.inference.predictor import Answers

TRIPLE_COLUMNS = ["head", "relation", "tail"]
ANSWER_COLUMNS = ("entity", "score", "rank", "known")
_MISSING = -1  # The id of the end that a query asks for.


class Vocabulary:
    """Looks up a dataset's names and labels. An unknown or ambiguous one raises `UserError`."""

    def __init__(self, dataset: Dataset, table: EntityTable) -> None:
        self.table = table
        self.entities = LabelIndex(dataset.entities, table)
        self.relations = LabelIndex(dataset.relations, table)
        self._entity_names, self._inverse_offset = dataset.entities, len(dataset.relations)

    @cached_property
    def types(self) -> TypeIndex:
        """The entities' types."""
        return TypeIndex(self._entity_names, self.table)

    def encode_entity(self, name: str) -> int:
        """Return the id of an entity."""
        return _find_id("entity", name, self.entities)

    def encode_relation(self, name: str) -> int:
        """Return the id of a relation."""
        return _find_id("relation", name, self.relations)

    def encode_candidates(self, names: Iterable[str]) -> Tensor:
        """Return the ids of entities, [n]."""
        ids = [_find_id("candidate entity", name, self.entities) for name in names]
        return torch.tensor(ids, dtype=torch.long)

    def encode_query(self, head: str | None, relation: str | None, tail: str | None) -> Tensor:
        """Return (entity, directed relation), [2]. A head query uses the inverse relation."""
        if relation is None:
            raise UserError("Give a relation.")
        if (head is None) == (tail is None):
            raise UserError("Give either a head or a tail.")
        return self.to_queries(torch.tensor([self._encode_row(head, relation, tail)]))[0]

    def encode_triple(self, head: str, relation: str, tail: str) -> Tensor:
        """Return (head, relation, tail), [3]."""
        return torch.tensor(self._encode_row(str(head), relation, str(tail)))

    def encode_triples(self, table: TripleTable[Any], rows: Iterable[int] | None = None) -> Tensor:
        """Return the ids of `rows`, by default all: [n, 3]. An error names the unknown rows."""
        names, indexes = table.rows, (self.entities, self.relations, self.entities)
        ids = {
            row: [find_cell_id(table, row, *cell) for cell in zip(names[row], indexes, strict=True)]
            for row in (range(len(names)) if rows is None else rows)
        }
        if not (invalid := [row for row, values in ids.items() if None in values]):
            return torch.tensor(list(ids.values()))
        lines = table.line_numbers
        others = [f"{lines[i]} ({names[i][ids[i].index(None)]!r:.60})" for i in invalid[1:6]]
        column = ids[invalid[0]].index(None)
        kind = "relation" if column == 1 else "entity"
        message = _describe_unknown(kind, names[invalid[0]][column], indexes[column])
        if others:
            listed = ", ".join(others) + (", …" if len(invalid) > 6 else "")
            message += f" {len(invalid):,} rows have unknown names, also at {listed}."
        raise UserError(f"{table.format_location(invalid[0])}: {message}")

    def format_path(self, path: SupportingPath) -> str:
        """Return the labels of a path as `a -r-> b <-s- c`."""
        text, *entities = select_names(self.entities.labels, path.nodes)
        for directed_relation, entity in zip(path.relations.tolist(), entities, strict=True):
            is_inverse, relation = divmod(directed_relation, self._inverse_offset)
            arrow = " <-{}- " if is_inverse else " -{}-> "
            text += arrow.format(self.relations.labels[relation]) + entity
        return text

    def _encode_row(self, head: str | None, relation: str, tail: str | None) -> list[int]:
        head_id, tail_id = (
            _MISSING if name is None else self.encode_entity(name) for name in (head, tail)
        )
        return [head_id, self.encode_relation(relation), tail_id]

    def to_queries(self, triples: Tensor) -> Tensor:
        """Return (entity, directed relation), [n, 2], for encoded rows that lack one end."""
        heads, relations, tails = triples.unbind(1)
        is_inverse = heads == _MISSING
        entities = torch.where(is_inverse, tails, heads)
        return torch.stack([entities, relations + is_inverse * self._inverse_offset], dim=1)


def find_cell_id(
    table: TripleTable[Any], row: int, name: str | None, index: LabelIndex
) -> int | None:
    """Return the id of a `name` in `row`, or None if it is unknown. An error gives the row."""
    try:
        return _MISSING if name is None else index.find_id(name)
    except UserError as error:
        raise UserError(f"{table.format_location(row)}: {error}") from None


def _find_id(kind: str, name: object, index: LabelIndex) -> int:
    if (found := index.find_id(str(name))) is None:
        raise UserError(_describe_unknown(kind, str(name), index))
    return found


def _describe_unknown(kind: str, name: str, index: LabelIndex) -> str:
    return f"Unknown {kind} {name!r}.{index.suggest_names(name)}"


def table_to_frame(table: TripleTable[Any], result_columns: Iterable[str]) -> DataFrame:
    """Return head, relation, tail and the input's other columns, to precede `result_columns`.

    An extra column whose name is already in use gets the prefix `input_`.
    """
    used_names, extra_names = {*TRIPLE_COLUMNS, *result_columns}, []
    for name in table.extra_columns.columns:
        while name in used_names:
            name = f"input_{name}"
        used_names.add(name)
        extra_names.append(name)
    triples = DataFrame(table.rows, columns=TRIPLE_COLUMNS)
    return triples.join(table.extra_columns.set_axis(extra_names, axis=1))


def select_names(names: Sequence[str], ids: Tensor) -> list[str]:
    """Return the name of each of `ids`, [n]."""
    return [names[index] for index in ids.tolist()]


def triples_to_frame(dataset: Dataset, triples: Tensor) -> DataFrame:
    """Return the columns head, relation and tail for `triples`, [n, 3]."""
    vocabularies = (dataset.entities, dataset.relations, dataset.entities)
    columns = map(select_names, vocabularies, triples.T)
    return DataFrame(dict(zip(TRIPLE_COLUMNS, columns, strict=True)))


def paths_to_frame(vocabulary: Vocabulary, paths: Iterable[SupportingPath]) -> DataFrame:
    """Return the columns path, support, hops and gates."""
    rows = []
    for path in paths:
        gates = [round(gate, 2) for gate in path.gates.tolist()]
        rows.append((vocabulary.format_path(path), path.support, len(path.relations), gates))
    return DataFrame(rows, columns=["path", "support", "hops", "gates"])


def answers_to_frame(
    dataset: Dataset, answers: Answers, queries: DataFrame | None = None
) -> DataFrame:
    """Return `ANSWER_COLUMNS` for each answer, after the columns of its row in `queries`."""
    entities = select_names(dataset.entities, answers.entity)
    values = (column.numpy() for column in (answers.score, answers.rank, answers.is_known))
    table = DataFrame(dict(zip(ANSWER_COLUMNS, (entities, *values), strict=True)))
    if queries is None:
        return table
    repeated = queries.iloc[answers.query_index.numpy()].reset_index(drop=True)
    return concat([repeated, table], axis=1)


def vectors_to_frame(
    names: Sequence[str], vectors: Tensor, columns: dict[str, Tensor]
) -> DataFrame:
    """Return the column name, then `columns` (each [n]), then x0, x1, … for `vectors` [n, d]."""
    leading = DataFrame({"name": names} | {key: value.numpy() for key, value in columns.items()})
    return leading.join(DataFrame(vectors.detach().cpu().numpy(), copy=True).add_prefix("x"))
