"""Reads a table of entity names and vectors."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from neuralkg_sf.data.io import headers
from neuralkg_sf.data.io.names import NameIndex, unescape_formula
from neuralkg_sf.data.io.tables import CsvOptions, Table, TableSource, read_table
from neuralkg_sf.errors import UserError

_DIAGNOSTIC_HEADING = re.compile(r"(quality|gate)_\d+")  # columns that `export` adds


def read_vectors(
    source: TableSource, entities: Sequence[str], dim: int, options: CsvOptions = CsvOptions()
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Read the vectors of a graph's entities. Rows with other names are ignored.

    Args:
        source: A table whose rows hold a name and then `dim` numbers, such as `export` writes.
        entities: The graph's entity names, in id order.
        dim: The expected length of a vector.
        options: Only `encoding` applies; the other options describe tables of triples.

    Returns:
        The entity ids, of shape [n], and their vectors, of shape [n, dim].

    Raises:
        UserError: If no row names an entity, an entity has two rows, or a vector is invalid.
    """
    table = read_table(source, CsvOptions(encoding=options.encoding), min_columns=2)
    if not table.is_structured:
        table = _split_header(table, dim)
    skipped = {i for i, h in enumerate(table.headings or ()) if _DIAGNOSTIC_HEADING.fullmatch(h)}
    columns = [index for index in table.find_filled_columns() if index not in skipped] or [0]
    if len(columns) > dim + 1:
        columns = sorted(set(columns).difference(headers.find_index_columns(table))) or [0]
    name_column = headers.find_column(table, headers.NAME_HEADINGS)
    name_column = columns.pop(columns.index(name_column) if name_column in columns else 0)

    ids = _find_entity_ids(table.get_names(name_column), NameIndex(entities))
    table, ids = table.select_rows(ids >= 0), ids[ids >= 0]
    if not len(table):
        raise UserError(f"{table.origin} names none of the graph's entities in its first column.")
    if len(repeats := np.delete(np.arange(len(ids)), np.unique(ids, return_index=True)[1])):
        problem = f"{table.cells[repeats[0], name_column]!r} already has a vector."
        raise table.build_error(repeats[0], problem)
    is_filled = table.cells[:, columns].astype(bool)
    if len(invalid := np.flatnonzero(is_filled.sum(axis=1) != dim)):
        problem = f"found {is_filled[invalid[0]].sum()} numbers, but emb_dim is {dim}."
        raise table.build_error(invalid[0], problem)
    return ids, table.get_numbers(np.array(columns)[is_filled.any(axis=0)].tolist())


def _split_header(table: Table, dim: int) -> Table:
    """Remove titles, word2vec's line of counts, and the header."""
    for row in range(min(len(table), headers.MAX_TITLE_ROWS + 1)):
        cells = table.get_row(row)
        if np.count_nonzero(table.cells[row]) >= dim + bool(cells[0]):
            table = headers.drop_title_rows(table, row)
            has_numbers = any(map(headers.is_number, cells[1:]))
            is_index_header = not cells[0] and headers.is_default_header(cells[-dim:])
            is_header = is_index_header or not has_numbers
            return headers.promote_header(table) if is_header else table
    return table


def _find_entity_ids(names: list[str], entities: NameIndex) -> NDArray[np.int64]:
    """Return the id of each name, or -1.

    In an exported CSV file, `'=x` stands for `=x`, even if the graph also has `'=x`.
    """
    is_escaped = not any(name.startswith(("=", "+", "-", "@")) for name in names)
    ids = []
    for name in names:
        spellings = (unescape_formula(name), name) if is_escaped else (name,)
        ids.append(next((i for i in map(entities.find_id, spellings) if i is not None), -1))
    return np.array(ids, np.int64)
