"""Reads a table of labels and types."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from neuralkg_sf.data.io import headers
from neuralkg_sf.data.io.names import NameIndex, unescape_formula
from neuralkg_sf.data.io.tables import CsvOptions, Table, TableSource, read_table
from neuralkg_sf.errors import UserError

_ID_HEADINGS = ("id", "entityid", "nodeid", "identifier", "qid", "uri", "iri", "entity", "node")
_LABEL_HEADINGS = ("label", "entitylabel", "name", "entityname", "title")
_TYPE_HEADINGS = ("type", "types", "entitytype", "nodetype", "class", "category")
_TYPE_SEPARATOR = re.compile(r"\s*[;|]\s*")


@dataclass(frozen=True)
class EntityTable:
    """Labels and types, by the name that an entity or a relation has in a graph.

    Attributes:
        labels: The label of each name that has one.
        types: The types of each name that has any.
    """

    labels: dict[str, str] = field(default_factory=dict)
    types: dict[str, list[str]] = field(default_factory=dict)


def read_entity_table(
    source: TableSource, entities: Sequence[str], encoding: str | None = None
) -> tuple[EntityTable, list[str]]:
    """Read the columns id, label and type, by their headings or else in that order.

    One of label and type may be absent. An id has several types if it is on several rows, or if
    its cell separates them with `;` or `|`.

    Args:
        source: A path, a DataFrame, or a list of tuples or dicts.
        entities: The graph's entities. Rows for other names are kept.
        encoding: The codec of a text file that is not Unicode.

    Returns:
        The table, and warnings on how it was read.

    Raises:
        UserError: If the table is malformed, gives an id two labels, or has none of `entities`.
    """
    index = NameIndex(entities)
    table = _split_header(read_table(source, CsvOptions(encoding=encoding), min_columns=2), index)
    ids, labels, types = (
        [""] * len(table) if column is None else table.get_names(column)
        for column in _locate_columns(table)
    )
    result, has_entity = EntityTable(), False
    for row, (name, label, type_cell) in enumerate(zip(ids, labels, types, strict=True)):
        if not name:
            raise table.build_error(row, f"expected an id, but found {table.get_row(row)!s:.200}.")
        if (entity := index.find_id(name)) is not None:
            name, has_entity = entities[entity], True
        if (label := unescape_formula(label)) and result.labels.setdefault(name, label) != label:
            problem = f"{name!r:.60} already has the label {result.labels[name]!r:.60}."
            raise table.build_error(row, problem)
        for type_name in filter(None, _TYPE_SEPARATOR.split(unescape_formula(type_cell))):
            if type_name not in result.types.setdefault(name, []):
                result.types[name].append(type_name)
    if not has_entity:
        raise UserError(
            f"{table.origin}: no id is an entity of the graph, such as {entities[0]!r:.60}. "
            "Expected the columns id, label and type."
        )
    return result, table.warnings


def _split_header(table: Table, entities: NameIndex) -> Table:
    """Return the data rows, with the headings if a row above the first entity has them."""
    if table.is_structured:
        return table
    known_headings = {*_ID_HEADINGS, *_LABEL_HEADINGS, *_TYPE_HEADINGS}
    for row in range(min(len(table), headers.MAX_TITLE_ROWS + 1)):
        cells = list(filter(None, table.get_row(row)))
        heading_count = sum(headers.normalize_heading(cell) in known_headings for cell in cells)
        has_entity = entities.find_id(cells[0]) is not None
        if heading_count > 1 or (heading_count and len(cells) > 1 and not has_entity):
            return headers.promote_header(headers.drop_title_rows(table, row))
        if has_entity:
            break
    return headers.drop_title_rows(table, headers.count_title_rows(table))


def _locate_columns(table: Table) -> Sequence[int | None]:
    """Return the id, label and type columns."""
    if not len(table):
        raise UserError(f"{table.origin} holds no labels or types.")
    columns: Sequence[int | None]
    if table.headings is None:
        start = min(table.find_filled_columns())
        columns, column_count = range(start, start + 3), start + 3
    else:
        columns, column_count = _match_headings(table, table.headings), len(table.headings)
    if len(rows := np.flatnonzero(table.cells[:, column_count:].astype(bool).any(axis=1))):
        raise table.build_error(
            rows[0],
            f"expected at most {column_count} cells, but found {table.get_row(rows[0])!s:.200}. "
            "Quote a label that contains the delimiter, or add the header id, label, type.",
        )
    if not {*columns[1:]} & {*table.find_filled_columns()}:
        raise UserError(f"{table.origin} has no label and no type. Expected id, label and type.")
    return columns


def _match_headings(table: Table, headings: list[str]) -> list[int | None]:
    id_column, label_column, type_column = (
        headers.find_column(table, known)
        for known in (_ID_HEADINGS, _LABEL_HEADINGS, _TYPE_HEADINGS)
    )
    if id_column is None:
        index_columns = headers.find_index_columns(table)
        filled = (i for i in table.find_filled_columns() if i not in index_columns)
        others = (i for i in filled if i not in (label_column, type_column))
        id_column = next(others, label_column)
    if label_column == id_column:
        label_column = None
    if id_column is None or label_column is type_column is None:
        raise UserError(
            f"{table.origin}: the header {headings!s:.200} does not identify the columns. Call "
            "them id, label and type."
        )
    return [id_column, label_column, type_column]
