"""Reads tables of triples and of queries."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from neuralkg_sf.data.io.columns import TripleColumns, locate_columns
from neuralkg_sf.data.io.headers import is_index_heading
from neuralkg_sf.data.io.statistics import check_column_order, check_first_row
from neuralkg_sf.data.io.tables import CsvOptions, Table, TableSource, read_table

if TYPE_CHECKING:
    from pandas import DataFrame

Entity = TypeVar("Entity", str, str | None)


@dataclass(frozen=True, eq=False)
class TripleTable(Generic[Entity]):
    """The rows of a table of triples or queries, as normalized names in input order.

    Attributes:
        heads: The head of each row; `None` where a query asks for it.
        relations: The relation of each row.
        tails: The tail of each row; `None` where a query asks for it.
    """

    heads: list[Entity]
    relations: list[str]
    tails: list[Entity]
    _columns: TripleColumns

    def __len__(self) -> int:
        return len(self.relations)

    @property
    def rows(self) -> list[tuple[Entity, str, Entity]]:
        """The (head, relation, tail) of each row."""
        return list(zip(self.heads, self.relations, self.tails, strict=True))

    @property
    def table(self) -> Table:
        """The cells of the same rows."""
        return self._columns.table

    @property
    def origin(self) -> str:
        """The file's name, `The DataFrame` or `The list`."""
        return self._columns.table.origin

    @property
    def line_numbers(self) -> list[int]:
        """Each row's line in a text file, or else its row number. Both count from 1."""
        return list(self._columns.table.line_numbers.tolist())

    @property
    def warnings(self) -> list[str]:
        """Messages for the user on how the table was read."""
        return self._columns.table.warnings

    @cached_property
    def extra_column_names(self) -> dict[int, str]:
        """The name of every other column by its index, apart from an unnamed row index."""
        table, indices, column_count, is_assumed = self._columns
        headings = table.headings or [f"column_{index + 1}" for index in range(column_count)]
        return {
            index: heading
            for index, heading in enumerate([] if is_assumed else headings)
            if index not in indices and not is_index_heading(heading)
        }

    @cached_property
    def extra_columns(self) -> "DataFrame":
        """The other columns, with one row for each triple and a `RangeIndex`.

        They are text if the source is, and otherwise keep their dtypes.
        """
        from pandas import DataFrame

        table, indices = self._columns.table, list(self.extra_column_names)
        if table.frame is None:
            frame = DataFrame(table.cells[:, indices])
        else:
            frame = table.frame.iloc[:, indices].reindex(table.line_numbers)
        frame = frame.set_axis(list(self.extra_column_names.values()), axis=1)
        return frame.reset_index(drop=True).infer_objects()

    def format_location(self, row: int) -> str:
        """Return the source position of the row at index `row`, such as `facts.csv, line 3`."""
        return self._columns.table.format_location(row)


def read_triples(
    source: TableSource, options: CsvOptions = CsvOptions(), *, is_graph: bool = False
) -> TripleTable[str]:
    """Read a table with a head, a relation and a tail in each row.

    Args:
        source: A path, a DataFrame, or a list of tuples or dicts.
        options: Parser overrides.
        is_graph: Whether the table is a whole graph. The statistics of its columns must then
            agree with the header and column order that are assumed for it.

    Raises:
        UserError: If the table is empty, malformed or ambiguous. It names the line or the option.
    """
    table = read_table(source, options, min_columns=3)
    if _is_openke_file(table):
        table = table.select_rows(slice(1, None))
        options = replace(options, header=False, columns=options.columns or (1, 3, 2))
    return extract_triples(table, options, is_graph=is_graph)


def extract_triples(
    table: Table, options: CsvOptions, *, is_graph: bool = False
) -> TripleTable[str]:
    """Return the triples in a table that is already parsed. See `read_triples`."""
    columns = locate_columns(table, options, min_columns=3)
    table, names = columns.table, _get_names(columns)
    distinct = [set(column) for column in names]
    if any("" in column for column in distinct):
        row = min(column.index("") for column in names if "" in column)
        problem = f"expected a head, a relation and a tail, but found {table.get_row(row)!s:.200}."
        raise table.build_error(row, problem)
    if is_graph and table.headings is None and options.header is None:
        check_first_row(table, names, distinct)
    if is_graph and columns.is_assumed:
        check_column_order(table, [index or 0 for index in columns.indices], distinct)
    return TripleTable(names[0], names[1], names[2], columns)


def read_queries(
    source: TableSource, options: CsvOptions = CsvOptions()
) -> TripleTable[str | None]:
    """Read a table of triples in which one end of each row is empty, `None`, `?` or absent.

    Args:
        source: A path, a DataFrame, or a list of tuples or dicts.
        options: Parser overrides.

    Raises:
        UserError: If the table is empty or ambiguous, or a row is not a query.
    """
    columns = locate_columns(read_table(source, options, min_columns=2), options, min_columns=2)
    head_cells, relations, tail_cells = _get_names(columns)
    heads, tails = (
        [None if cell in ("", "?") else cell for cell in cells]
        for cells in (head_cells, tail_cells)
    )
    for row, (head, relation, tail) in enumerate(zip(heads, relations, tails, strict=True)):
        if relation in ("", "?") or (head is None) == (tail is None):
            problem = "a query needs a relation, and either a head or a tail."
            raise columns.table.build_error(row, problem)
    return TripleTable(heads, relations, tails, columns)


def _get_names(columns: TripleColumns) -> list[list[str]]:
    """Return the three columns. A surplus cell is an error: it may be part of a split name."""
    table, indices, column_count, _ = columns
    if len(rows := np.flatnonzero(table.cells[:, column_count:].astype(bool).any(axis=1))):
        raise table.build_error(
            rows[0],
            f"expected {column_count} cells, but found {table.get_row(rows[0])!s:.200}. Quote a "
            "name that contains the delimiter, or set columns to select three.",
        )
    return [[""] * len(table) if index is None else table.get_names(index) for index in indices]


def _is_openke_file(table: Table) -> bool:
    """Recognize OpenKE's `train2id.txt`: a row count, then head, tail and relation ids."""
    if len(table) < 2 or "2id" not in Path(table.origin).name.lower():
        return False
    first_row = table.get_row(0)
    if len(first_row) != 1 or not first_row[0].isdecimal():
        return False
    if first_row[0] != str(len(table) - 1):
        problem = f"the file declares {first_row[0]} triples, but has {len(table) - 1}."
        raise table.build_error(0, problem)
    return True
