"""Reads a graph for node classification from tables of edges, features and labels."""

import itertools
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from neuralkg_sf.data.io import headers
from neuralkg_sf.data.io.graphs import find_file
from neuralkg_sf.data.io.names import NameIndex
from neuralkg_sf.data.io.tables import CsvOptions, Table, read_table
from neuralkg_sf.errors import UserError, format_suggestions

_LABEL_HEADINGS = ("label", "class", "category", "y")
# What R, pandas, SQL and spreadsheets write for a missing value.
_MISSING_LABELS = {"NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}


class NodeTables(NamedTuple):
    """A graph for node classification, as it was read.

    Attributes:
        nodes: The node names, in id order.
        features: Shape [nodes, features].
        edges: Source and target ids, of shape [2, edges].
        edge_features: Shape [edges, edge features]. The second dimension may be 0.
        labels: The class name of each labelled node, by node id.
        warnings: Messages for the user on how the tables were read.
    """

    nodes: list[str]
    features: NDArray[np.float32]
    edges: NDArray[np.int64]
    edge_features: NDArray[np.float32]
    labels: dict[int, str]
    warnings: list[str]


def read_node_tables(directory: Path, options: CsvOptions = CsvOptions()) -> NodeTables:
    """Read the `edges`, `features` and `labels` tables of a directory.

    The first column of a table names a node, and in `edges` the first two do, unless a header gives
    another order. Headers are optional, and a saved row index is ignored.

    Raises:
        UserError: If a table is missing or malformed, or names a node that has no features.
    """
    if not directory.is_dir():
        raise UserError(
            f"data_path {directory} must be a directory with edges, features and labels tables."
        )
    edges, features, labels = (
        _read_node_table(directory, stem, options) for stem in ("edges", "features", "labels")
    )
    mentioned = {name for t in (edges, labels) for i in range(3) for name in t.get_names(i)[1:]}
    features = _split_header(features, options, lambda table: _is_feature_header(table, mentioned))
    name_column = _find_name_column(features, edges)
    nodes = features.get_names(name_column)
    index = NameIndex(nodes)
    for row, name in enumerate(nodes):
        if not name:
            raise features.build_error(row, "the node has no name.")
        if index.ids[name] != row:
            raise features.build_error(row, f"{name!r} has features on a later line too.")

    edges = _split_header(edges, options, lambda table: _is_edge_header(table, index))
    labels = _split_header(labels, options, lambda table: _is_label_header(table, index))
    endpoints = _find_column_pair(edges, headers.HEADINGS[0], headers.HEADINGS[2])
    label_by_node = _extract_labels(labels, index)
    return NodeTables(
        nodes,
        _extract_numbers(features, [name_column]),
        np.array([_find_node_ids(edges, column, index) for column in endpoints], np.int64),
        _extract_numbers(edges, endpoints),
        label_by_node,
        [*edges.warnings, *features.warnings, *labels.warnings],
    )


def _read_node_table(directory: Path, stem: str, options: CsvOptions) -> Table:
    if (path := find_file(directory, [stem])) is None:
        raise UserError(f"{directory} has no {stem}.csv (in any supported format).")
    table = read_table(path, options, min_columns=2)
    while table.column_count > 1 and not table.headings and not any(table.cells[:, 0]):
        table = table.drop_first_column()
    title_count = headers.count_title_rows(table)
    if stem == "labels":  # There, a row with one cell may be a node without a label.
        return table.select_rows(slice(title_count, None))
    return headers.drop_title_rows(table, title_count)


def _split_header(table: Table, options: CsvOptions, is_header: Callable[[Table], bool]) -> Table:
    """Return the data rows. `is_header` decides on the first row if nothing else does."""
    if len(table) and not table.is_structured:
        if is_header(table) if options.header is None else options.header:
            table.warnings.append(f"{table.format_location(0)} is read as a header")
            table = headers.promote_header(table)
    if not len(table):
        raise UserError(f"{table.origin} holds no rows.")
    return table


def _get_first_names(table: Table) -> list[str]:
    """Return the first two cells of the first row, normalized."""
    first_row = table.select_rows(slice(1))
    return [first_row.get_names(column)[0] for column in range(2)]


def _is_feature_header(table: Table, mentioned_nodes: Container[str]) -> bool:
    name, cells = _get_first_names(table)[0], table.get_row(0)[1:]
    if name and name in mentioned_nodes:
        return False
    is_default = headers.is_default_header(cells) and not headers.is_number(name)
    return not name or is_default or not all(map(headers.is_number, filter(None, cells)))


def _is_edge_header(table: Table, nodes: NameIndex) -> bool:
    names = _get_first_names(table)
    return not names[0] or all(nodes.find_id(name) is None for name in names)


def _is_label_header(table: Table, nodes: NameIndex) -> bool:
    name, label = _get_first_names(table)
    if not name or headers.is_default_header([name, label]):
        return nodes.find_id(name) is None
    return nodes.find_id(name) is None and label not in table.get_names(1)[1:]


def _find_name_column(features: Table, edges: Table) -> int:
    """Return the first column, unless the header shows that another one has the node names."""
    if (column := headers.find_column(features, headers.NAME_HEADINGS)) is not None:
        return column
    index_columns = headers.find_index_columns(features)
    column = next(i for i in itertools.count() if i not in index_columns)
    if column == 0 or column >= features.column_count:
        return 0
    # The saved index holds the names itself, unless the column after it can.
    names = set(features.get_names(column))
    first_row = int(edges.headings is None)  # skips a possible header
    edge_columns = (set(edges.get_names(i)[first_row:]) for i in range(edges.column_count))
    has_names = len(names) == len(features) and sum(c <= names for c in edge_columns) >= 2
    return column if has_names else 0


def _find_column_pair(table: Table, first: Sequence[str], second: Sequence[str]) -> list[int]:
    """Return the columns with the `first` and `second` headings, or else the first two."""
    matches = [headers.find_column(table, headings) for headings in (first, second)]
    if len(columns := [column for column in matches if column is not None]) == 2:
        return columns
    index_columns = headers.find_index_columns(table)
    columns = [i for i in range(len(table.headings or ())) if i not in index_columns]
    return columns[:2] if len(columns) >= 2 else [0, 1]


def _find_node_ids(table: Table, column: int, nodes: NameIndex) -> list[int]:
    names = table.get_names(column)
    ids = {}
    for name in dict.fromkeys(names):
        if (node := nodes.find_id(name)) is None:
            problem = f"the node {name!r} has no features.{format_suggestions(name, nodes.ids)}"
            raise table.build_error(names.index(name), problem)
        ids[name] = node
    return [ids[name] for name in names]


def _extract_labels(table: Table, nodes: NameIndex) -> dict[int, str]:
    """Return the label of each labelled node. Formats with a null value need no missing marker."""
    columns = _find_column_pair(table, (*headers.NAME_HEADINGS, "nodeid", "id"), _LABEL_HEADINGS)
    other_columns = _find_other_columns(table, columns)
    if other_columns and headers.find_column(table, _LABEL_HEADINGS) == columns[1]:
        table.warnings.append(f"{table.origin}: only the label in column {columns[1] + 1} is read")
    elif other_columns:
        row = int(table.cells[:, other_columns].astype(bool).any(axis=1).argmax())
        raise table.build_error(row, f"{table.cells[row, columns[0]]!r} has more than one label.")
    labels = table.get_names(columns[1])
    markers = set() if table.is_structured else _MISSING_LABELS.intersection(labels)
    if markers:
        table.warnings.append(f"{table.origin}: {', '.join(sorted(markers))} means a missing label")
    table = table.select_rows(np.array([bool(label) and label not in markers for label in labels]))
    label_by_node: dict[int, str] = {}
    pairs = zip(_find_node_ids(table, columns[0], nodes), table.get_names(columns[1]), strict=True)
    for row, (node, label) in enumerate(pairs):
        if label_by_node.setdefault(node, label) != label:
            raise table.build_error(
                row, f"{table.cells[row, columns[0]]!r} has more than one label."
            )
    return label_by_node


def _extract_numbers(table: Table, name_columns: list[int]) -> NDArray[np.float32]:
    return table.get_numbers(_find_other_columns(table, name_columns))


def _find_other_columns(table: Table, name_columns: list[int]) -> list[int]:
    """Return the filled columns, apart from `name_columns` and a saved index to their left."""
    index_columns = [i for i in headers.find_index_columns(table) if i < min(name_columns)]
    return [i for i in table.find_filled_columns() if i not in (*name_columns, *index_columns)]
