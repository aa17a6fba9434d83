"""Decides which columns of a table hold the head, the relation and the tail."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from neuralkg_sf.data.io import headers
from neuralkg_sf.data.io.cells import CsvOptions, Table
from neuralkg_sf.data.io.headers import HEADINGS, normalize_heading
from neuralkg_sf.errors import UserError, format_suggestions

COLUMNS_ADVICE = "Set columns to the head, relation and tail columns, by name or position from 1."
_GEPHI_HEADINGS = {"", "source", "target", "type", "id", "label", "weight", "timeset"}
_GEPHI_EDGE_TYPES = {"", "directed", "undirected", "mixed"}
_BOOLEAN_LABELS = {"", "0", "1", "-1", "true", "false"}
_AMBIGUOUS_HEAD_HEADINGS = ("source", "src", "from")


class TripleColumns(NamedTuple):
    """A table's data rows, with the meaning of its columns.

    Attributes:
        table: The rows below any title and header.
        indices: The head, relation and tail columns. A query table may lack one end.
        column_count: The number of columns that a row may fill.
        is_assumed: Whether the order is the default one, which no header or option confirms.
    """

    table: Table
    indices: Sequence[int | None]
    column_count: int
    is_assumed: bool = False


def locate_columns(table: Table, options: CsvOptions, min_columns: int) -> TripleColumns:
    """Remove titles and the header, and find the three columns.

    Args:
        table: A table as `read_table` returns it.
        options: `header` and `columns`.
        min_columns: 3 for triples; 2 for queries, where the head or tail column may be absent.

    Raises:
        UserError: If the table has no data, or a header that does not identify the columns.
    """
    columns = [str(column) for column in options.columns or ()]
    if len(columns) not in (0, 3):
        raise UserError(f"columns needs three values, not {columns}. {COLUMNS_ADVICE}")
    if len(table) and not table.is_structured:
        table = _split_header(table, options.header, columns)
    if not len(table):
        raise UserError(f"{table.origin} holds no {'triples' if min_columns == 3 else 'queries'}.")
    headings = table.headings
    if columns:
        indices = [_resolve_column(column, table) for column in columns]
        if len(set(indices)) < 3:
            raise UserError(f"columns must be three different columns, not {columns}.")
        return TripleColumns(
            table, indices, max(len(headings or table.get_row(0)), max(indices) + 1)
        )
    if headings is None:  # Spreadsheets may leave empty columns on the left.
        filled = np.flatnonzero(table.cells[: headers.MAX_TITLE_ROWS].astype(bool).any(axis=0))
        start = max(0, min(int(filled[0]), int(filled[-1]) - 2))
        return TripleColumns(table, range(start, start + 3), start + 3, is_assumed=True)

    matches = _match_headings(table, headings)
    named = [
        index for index, heading in enumerate(headings) if not headers.is_index_heading(heading)
    ]
    if matches[1] is not None and matches.count(None) <= 3 - min_columns:
        # A query table with an unknown column may hold its other end there.
        if None not in matches or len(named) != 3 or named[1] != matches[1]:
            return TripleColumns(table, matches, len(headings))
    is_consistent = len(named) == 3 and all(
        m in (i, None) for m, i in zip(matches, named, strict=True)
    )
    if is_consistent and (matches[1] is not None or matches.count(None) == 1):
        described = ", ".join(headings[index] for index in named)
        table.warnings.append(f"{table.origin}: {described} are read as head, relation, tail")
        return TripleColumns(table, named, len(headings))
    raise UserError(
        f"{table.origin}: the header {headings!s:.200} does not identify the head, relation and "
        f"tail. {COLUMNS_ADVICE}"
    )


def _split_header(table: Table, header: bool | None, columns: list[str]) -> Table:
    """Return the data rows of a text file or worksheet, with its headings if it has a header."""
    column_names = {normalize_heading(column) for column in columns if not column.isdecimal()}
    if header is not False:
        for row in range(min(len(table), headers.MAX_TITLE_ROWS + 1)):
            words = {normalize_heading(cell) for cell in table.get_row(row)}
            if column_names <= words if column_names else _is_header(table, row):
                return headers.promote_header(headers.drop_title_rows(table, row))
            is_comment = table.cells[row, 0].startswith("# ")
            if np.count_nonzero(table.cells[row]) >= 3 and not column_names and not is_comment:
                break  # Rows below a full row are data.
    table = headers.drop_title_rows(table, headers.count_title_rows(table))
    if header is None and table.get_row(0) == ["", "0", "1", "2"] and not columns:
        return table.select_rows(slice(1, None)).drop_first_column()  # a pandas index
    if header or (column_names and header is None):
        table = headers.promote_header(table)
        if headers.is_default_header(table.headings or ()):
            return replace(table, headings=None)
    return table


def _is_header(table: Table, row: int) -> bool:
    """Return whether a row has known headings that are not names in the rows below it."""
    cells = table.get_row(row)
    words = [normalize_heading(cell) for cell in cells]
    known = [[i for i, word in enumerate(words) if word in headings] for headings in HEADINGS]
    role_count = sum(map(bool, known))
    if not role_count or np.count_nonzero(table.cells[row]) < 2:
        return False
    sample = table.cells[row + 1 : row + 1000]
    sample = sample[(sample != table.cells[row])[:, 1:].any(axis=1)]  # without repeated headers
    recurring_count = len(set(sample.ravel().tolist()).intersection(filter(None, cells)))
    if role_count == 3 or (known[1] and role_count == np.count_nonzero(table.cells[row]) == 2):
        return recurring_count < 2 or not (sample[:, known[1]] == table.cells[row, known[1]]).any()
    # One or two known headings may be a coincidence, as in the fact `Rex, type, dog`.
    words = [words[index] for indices in known for index in indices]
    is_distinctive = any(word.startswith(("relation", "predicate")) for word in words)
    is_distinctive |= role_count == 2 and all(len(word) > 2 or word == "to" for word in words)
    return is_distinctive and not recurring_count and len(sample) > 0


def _match_headings(table: Table, headings: list[str]) -> list[int | None]:
    """Return the head, relation and tail columns by their headings, with `None` for no match."""
    words = [normalize_heading(heading) for heading in headings]
    matches: list[int | None] = []
    for role, known in enumerate(HEADINGS):
        candidates = [
            i for word in known if word in words for i, w in enumerate(words) if w == word
        ]
        if role == 1:
            candidates = [i for i in candidates if _holds_relations(table, words, i)]
        elif len(candidates) > 1 and words[candidates[0]] not in ("head", "tail"):
            candidates = [i for i in candidates if any(table.cells[:, i])] or candidates
        if candidates and words.count(words[candidates[0]]) > 1:
            raise UserError(
                f"{table.origin}: two columns are called {words[candidates[0]]}. Set columns by "
                "position."
            )
        matches.append(candidates[0] if candidates else None)
    head, relation, _ = matches
    # In `drug, relation, target, source`, the head is not the column called source.
    if head and relation and head > relation and words[head] in _AMBIGUOUS_HEAD_HEADINGS:
        if relation - 1 not in matches and words[relation - 1] not in {*_GEPHI_HEADINGS, "key"}:
            matches[0] = None
    return matches


def _holds_relations(table: Table, words: list[str], column: int) -> bool:
    """Exclude an empty column, Gephi's edge direction, and a label that may mean anything else."""
    if words[column] not in ("type", "label"):
        return any(table.cells[:, column])
    values = {value.casefold() for value in set(table.cells[:, column].tolist())}
    if words[column] == "type":
        return not values <= _GEPHI_EDGE_TYPES
    return not values <= _BOOLEAN_LABELS and set(words) <= {*_GEPHI_HEADINGS, "node1", "node2"}


def _resolve_column(column: str, table: Table) -> int:
    """Return the index of a column that the user gave by position or by heading."""
    if column.isdecimal() and 1 <= int(column) <= table.column_count:
        return int(column) - 1
    headings = table.headings or []
    matches = [index for index, heading in enumerate(headings) if heading == column] or [
        index
        for index, heading in enumerate(headings)
        if normalize_heading(heading) == normalize_heading(column)
    ]
    if len(matches) > 1:
        raise UserError(
            f"{table.origin}: two columns are called {column}. Set columns by position."
        )
    if not matches:
        suggestion = format_suggestions(column, headings)
        raise UserError(f"{table.origin} has no column {column!r}.{suggestion} {COLUMNS_ADVICE}")
    return matches[0]
