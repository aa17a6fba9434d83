"""Reads a list of entity names."""

import csv

from neuralkg_sf.data.io import headers
from neuralkg_sf.data.io.cells import build_table, pad_rows
from neuralkg_sf.data.io.delimited import DELIMITERS, select_delimiter
from neuralkg_sf.data.io.names import NameIndex
from neuralkg_sf.data.io.tables import CsvOptions, Table, TableSource, read_table
from neuralkg_sf.errors import UserError


def read_candidates(
    source: TableSource, entities: NameIndex, options: CsvOptions = CsvOptions()
) -> list[str]:
    """Read one name from each row: from the column called entity or name, or else the first.

    Args:
        source: A path, a DataFrame or a list of names.
        entities: The graph's entities. A line that is the name of one is never split or skipped.
        options: Only `encoding` applies; the other options describe tables of triples.

    Returns:
        The normalized names in input order, including unknown ones.

    Raises:
        UserError: If the source cannot be read or holds no names.
    """
    table = read_table(source, CsvOptions("tab", encoding=options.encoding), min_columns=1)
    if not table.is_structured and len(table):
        if table.column_count == 1 and table.row_unit == "line":
            table = _split_unknown_lines(table, entities)
        for row in range(min(len(table), headers.MAX_TITLE_ROWS + 1)):
            cells = table.get_row(row)
            if any(cell and entities.find_id(cell) is not None for cell in cells):
                break
            if any(headers.normalize_heading(cell) in headers.NAME_HEADINGS for cell in cells):
                table = headers.promote_header(headers.drop_title_rows(table, row))
                break
    if (column := headers.find_column(table, headers.NAME_HEADINGS)) is None:
        column = min(table.find_filled_columns(), default=0)
    if not (names := list(filter(None, table.get_names(column)))):
        raise UserError(f"{table.origin} holds no names.")
    return names


def _split_unknown_lines(table: Table, entities: NameIndex) -> Table:
    """Parse each line as CSV, unless the whole line is the name of an entity."""
    lines = table.get_names(0)
    unknown_lines = [line for line in lines if entities.find_id(line) is None]
    delimiter = DELIMITERS[select_delimiter(unknown_lines[:200], 2, table.origin)]
    delimiter = delimiter if delimiter in ";|" else ","
    parsed = {line: next(csv.reader([line], delimiter=delimiter)) for line in unknown_lines}
    if len(unknown_lines) < len(lines):
        # The file has one column, so a delimiter is part of a name.
        parsed = {line: row for line, row in parsed.items() if len(row) == 1}
    rows = [parsed.get(line, [line]) for line in lines]
    cells = pad_rows(
        table.origin, [cell.strip() for row in rows for cell in row], [*map(len, rows)]
    )
    return build_table(table.origin, cells, table.line_numbers.tolist())
