"""Converts typed sources to tables: DataFrames, Python lists, JSON, Parquet and Excel."""

import io
import json
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from datetime import datetime, time
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from neuralkg_sf.data.io.cells import NON_TEXT_CELL, Table, build_table, pad_rows
from neuralkg_sf.data.io.limits import check_size
from neuralkg_sf.errors import UserError

if TYPE_CHECKING:
    from pandas import DataFrame, Series


def convert_frame(frame: "DataFrame", origin: str, line_numbers: list[int] | None = None) -> Table:
    """Convert a DataFrame. Its index becomes columns unless it only numbers the rows.

    Args:
        frame: The source. If its column labels are all integers, it has no headings.
        origin: A description of the source, for messages.
        line_numbers: The line of each row, if the source is a text file.
    """
    if frame.index.names != [None] or frame.index.dtype.kind not in "iu":
        labels = ["" if name is None else name for name in frame.index.names]
        # set_index(drop=False) leaves the index among the columns.
        is_duplicate = all(label in frame.columns for label in labels)
        frame = frame.reset_index(drop=is_duplicate, names=labels, allow_duplicates=True)
    check_size(origin, row_count=len(frame), cell_count=frame.size)
    cells = np.empty(frame.shape, object)
    for index, (_, column) in enumerate(frame.items()):
        cells[:, index] = _format_column(column)
    headings = [str(label).strip() for label in frame.columns]
    return build_table(
        origin,
        cells,
        line_numbers,
        row_unit="line" if line_numbers else "row",
        headings=None if all(map(str.isdecimal, headings)) else headings,
        is_structured=True,
        frame=frame.set_axis(line_numbers or range(1, len(frame) + 1)),
    )


def convert_records(
    records: Sequence[Any], origin: str, line_numbers: list[int] | None = None
) -> Table:
    """Convert rows that are all dicts, all sequences or all single values.

    Raises:
        UserError: If the rows are of different kinds, or exceed a size limit.
    """
    from pandas import DataFrame

    kinds = [
        isinstance(row, Mapping) - isinstance(row, list | tuple | np.ndarray) for row in records
    ]
    if len(set(kinds)) > 1:
        index = next(index for index, kind in enumerate(kinds) if kind != kinds[0])
        raise UserError(
            f"{origin}, row {index + 1}: expected a {type(records[0]).__name__} as in row 1, but "
            f"found {records[index]!r:.100}."
        )
    if any(kinds):
        column_count = len(set().union(*records)) if kinds[0] > 0 else max(map(len, records))
        check_size(origin, cell_count=len(records) * column_count)
    return convert_frame(DataFrame(records, dtype=object), origin, line_numbers)


def parse_json(text: str, origin: str) -> Table:
    """Parse a JSON array of objects or of arrays."""
    records = _load_json(text, origin, 1)
    if not isinstance(records, list):
        raise UserError(f"{origin} must hold a JSON array with one object or array for each row.")
    return convert_records(records, origin)


def parse_json_lines(text: str, origin: str) -> Table:
    """Parse JSON Lines: one object or array on each line."""
    check_size(origin, row_count=text.count("\n"))
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    records = [_load_json(line, origin, number) for number, line in lines.items()]
    return convert_records(records, origin, list(lines))


def parse_parquet(content: bytes, origin: str) -> Table:
    """Parse a Parquet file, after checking the sizes that its metadata declares."""
    import pyarrow
    from pyarrow import parquet

    try:
        metadata = parquet.read_metadata(pyarrow.BufferReader(content))
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        columns = range(metadata.num_columns)
        check_size(
            origin,
            byte_count=sum(group.total_byte_size for group in groups),
            row_count=metadata.num_rows,
            cell_count=sum(group.column(index).num_values for group in groups for index in columns),
        )
        # Repeated strings stay dictionary-encoded, since the metadata omits their expanded size.
        flat_columns = [i for i in columns if "." not in metadata.schema.column(i).path]
        file = parquet.ParquetFile(pyarrow.BufferReader(content), read_dictionary=flat_columns)
        frame = file.read().to_pandas(integer_object_nulls=True)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{origin} is not a valid Parquet file: {error}") from error
    return convert_frame(frame, origin)


def parse_workbook(content: bytes, origin: str, min_columns: int) -> Table:
    """Parse the first visible worksheet of an xlsx file that fills `min_columns` columns."""
    import openpyxl

    table = build_table(origin, pad_rows(origin, [], []))
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            check_size(origin, byte_count=sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            for sheet in sheets:
                table = _convert_worksheet(sheet, origin)
                if len(sheets) > 1:
                    table.warnings.append(f"{origin}: only the sheet {sheet.title!r} is read")
                if len(table.find_filled_columns()) >= min_columns:
                    break
    except (UserError, MemoryError):
        raise
    except Exception as error:  # openpyxl has no exception type for a corrupt file.
        raise UserError(f"{origin} is not a valid xlsx file: {error}.") from error
    return table


def _convert_worksheet(sheet: Any, origin: str) -> Table:
    sheet.reset_dimensions()  # Some programs declare wrong dimensions.
    cells: list[str] = []
    row_lengths: list[int] = []
    column_count = 0
    for row in sheet.iter_rows(values_only=True):
        column_count = max(column_count, len(row))
        row_lengths.append(len(row))
        check_size(origin, row_count=len(row_lengths), cell_count=len(row_lengths) * column_count)
        cells += map(_format_cell, row)
    return build_table(origin, pad_rows(origin, cells, row_lengths), row_unit="row")


def _load_json(text: str, origin: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line_number = first_line + getattr(error, "lineno", 1) - 1
        raise UserError(
            f"{origin}, line {line_number}: invalid JSON: {getattr(error, 'msg', error)}. A .json "
            "file holds one array of rows, and a .jsonl file one row on each line."
        ) from error


def _format_column(column: "Series[Any]") -> NDArray[np.object_]:
    """Return a column as text. A missing value is empty."""
    if column.dtype.kind in "iu" or column.dtype.name in ("category", "str", "string"):
        codes, values = column.factorize()  # Each distinct value is formatted once.
        return np.array([*map(_format_cell, values.tolist()), ""], object)[codes]
    cells = np.fromiter(map(_format_cell, column.tolist()), object, len(column))
    cells[column.isna().to_numpy()] = ""
    return cells


def _format_cell(value: Any) -> str:
    """Return a value as text. A whole number has no decimal point, and a date no midnight."""
    if isinstance(value, str):
        return str(value).strip()
    if isinstance(value, float):
        return str(int(value) if value.is_integer() else value)
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape").strip()
    if isinstance(value, dict | list | tuple | set | np.ndarray):
        return NON_TEXT_CELL
    if isinstance(value, datetime):
        return str(value).removesuffix(f" {time()}")
    return "" if value is None else str(value)
