"""Formats and writes tables. Names stay text in a spreadsheet and in a terminal."""

import csv
import io
import json
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neuralkg_sf.console import CONTROL_CHARACTERS, escape_control_characters
from neuralkg_sf.errors import UserError
from neuralkg_sf.files import atomic_write

if TYPE_CHECKING:
    from pandas import DataFrame

FORMATS = ("table", "csv", "tsv", "json", "parquet", "xlsx")
EMPTY_TABLE = "(no rows)"
_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS, _MAX_CELL_LENGTH = 2**20, 2**14, 2**15 - 1
# The characters that XML cannot hold or preserve, which xlsx writes as _xHHHH_.
_NON_XML_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]")


def choose_format(table_format: str | None, path: str | None) -> str:
    """Return `table_format`, or else the format of the extension of `path`, or else `table`.

    Raises:
        UserError: If the format is unknown, or is a binary one without a `path`.
    """
    table_format = table_format or (Path(path).suffix.lower().lstrip(".") if path else "table")
    if table_format not in FORMATS:
        raise UserError(
            f"Cannot infer the format of {path}. Use the extension .csv, .tsv, .json, .parquet "
            "or .xlsx."
        )
    if path is None and table_format in ("parquet", "xlsx"):
        raise UserError(f"The format {table_format} needs --output FILE.")
    return table_format


def write_table(frame: "DataFrame", table_format: str, path: str | None = None) -> None:
    """Write `frame` to `path` atomically, or to stdout with control characters escaped."""
    if path is None:
        sys.stdout.write(escape_control_characters(format_table(frame, table_format), keep="\t\n"))
        return
    with atomic_write(Path(path).expanduser().resolve()) as temporary_path:
        if table_format == "parquet":
            frame.to_parquet(temporary_path, index=False)
        elif table_format == "xlsx":
            temporary_path.write_bytes(format_workbook(frame))
        else:  # Without the byte-order mark, Excel misreads UTF-8.
            encoding = "utf-8-sig" if table_format == "csv" else "utf-8"
            temporary_path.write_bytes(format_table(frame, table_format).encode(encoding))


def format_json(content: Any) -> str:
    """Return indented JSON, with every control character in a string as a JSON escape."""
    text = json.dumps(content, indent=2, ensure_ascii=False)
    return CONTROL_CHARACTERS.sub(lambda m: m[0] if m[0] == "\n" else f"\\u{ord(m[0]):04x}", text)


def format_table(frame: "DataFrame", table_format: str) -> str:
    """Return `frame` as `table`, `csv`, `tsv` or `json` text."""
    if table_format == "json":
        return format_json(json.loads(frame.to_json(orient="records", double_precision=12))) + "\n"
    if table_format == "table":
        if frame.empty:
            return f"{EMPTY_TABLE}\n"
        escaped = _map_text(frame, escape_control_characters)
        return escaped.to_string(index=False, na_rep="", float_format="{:.4g}".format) + "\n"
    escaped = _map_text(frame, _escape_formula)
    # A spreadsheet that splits at another delimiter would find a formula inside an unquoted name.
    texts = (column for _, column in escaped.select_dtypes(exclude=["number", "bool"]).items())
    needs_quotes = any(
        text.astype(str).str.contains(r"[,;\t]\s*[=+\-@]|\r").any()
        for text in (escaped.columns.to_series(), *texts)
    )
    quoting: Any = csv.QUOTE_NONNUMERIC if needs_quotes else csv.QUOTE_MINIMAL
    separator = "," if table_format == "csv" else "\t"
    return escaped.to_csv(index=False, sep=separator, lineterminator="\n", quoting=quoting)


def format_workbook(frame: "DataFrame") -> bytes:
    """Return `frame` as an xlsx file. A string is a text cell, never a formula, date or number.

    Raises:
        UserError: If the table or a cell exceeds the format's limits.
    """
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from pandas import isna

    longest = max(
        (
            len(value)
            for _, column in frame.select_dtypes(exclude=["number", "bool"]).items()
            for value in column
            if isinstance(value, str)
        ),
        default=0,
    )
    if (
        len(frame) >= _MAX_SHEET_ROWS
        or frame.shape[1] > _MAX_SHEET_COLUMNS
        or longest > _MAX_CELL_LENGTH
    ):
        raise UserError(
            f"An xlsx file holds {_MAX_SHEET_ROWS:,} rows, {_MAX_SHEET_COLUMNS:,} columns and "
            f"{_MAX_CELL_LENGTH:,} characters in a cell. Use .csv or .parquet for this table."
        )
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("Results")
    sheet.freeze_panes = "A2"

    def build_cell(value: Any) -> Any:
        if not isinstance(value, str | list):
            return None if isna(value) else value
        text = _NON_XML_CHARACTERS.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value))
        cell = WriteOnlyCell(sheet, text)
        cell.data_type, cell.number_format = "s", "@"
        return cell

    for row in (frame.columns, *frame.to_numpy(object)):
        sheet.append(list(map(build_cell, row)))
    workbook.save(content := io.BytesIO())
    return content.getvalue()


def _map_text(frame: "DataFrame", function: Callable[[str], str]) -> "DataFrame":
    """Apply `function` to every string cell and column name."""
    mapped, apply = frame.copy(), partial(_apply_to_string, function)
    for name in frame.select_dtypes(exclude=["number", "bool"]).columns:
        mapped[name] = frame[name].map(apply)
    return mapped.rename(columns=apply)


def _apply_to_string(function: Callable[[str], str], value: Any) -> Any:
    return function(value) if isinstance(value, str) else value


def _escape_formula(text: str) -> str:
    return f"'{text}" if text.lstrip("'").startswith(("=", "+", "-", "@")) else text
