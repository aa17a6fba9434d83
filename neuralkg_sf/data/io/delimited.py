"""Parses delimited text: CSV, TSV and their variants."""

import contextlib
import csv
import functools
import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neuralkg_sf.data.io import limits
from neuralkg_sf.data.io.cells import CsvOptions, Table, build_table, pad_rows
from neuralkg_sf.data.io.text import decode_text
from neuralkg_sf.errors import UserError

DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
_SAMPLE_SIZE = 200
_MIN_ARROW_LENGTH = 2**20  # characters; below this, importing Arrow costs more than it saves
_FIRST_DATA_LINE = re.compile(r"^[^#\n]", re.MULTILINE)
_FILLED_LINE = re.compile(r"^[^\S\n]*+\S.*", re.MULTILINE)
_QUOTED_CELL = r'"(?:[^"]++|"")*+"'


def parse_delimited(content: bytes, origin: str, options: CsvOptions, min_columns: int) -> Table:
    """Parse delimited text. Comment lines at the top are skipped.

    Args:
        content: The bytes of the file.
        origin: The file's name, for messages.
        options: The delimiter and the encoding.
        min_columns: The expected minimum number of columns, which selects the default delimiter.

    Raises:
        UserError: If the text does not decode, is ambiguous or malformed, or exceeds a limit.
    """
    if options.delimiter not in (None, *DELIMITERS):
        raise UserError(f"delimiter must be one of {', '.join(DELIMITERS)}: {options.delimiter!r}.")
    text = decode_text(content, origin, options.encoding)
    line_count = _check_text(text, origin)
    preamble_end = match.start() if (match := _FIRST_DATA_LINE.search(text)) else 0
    sample = [match[0] for match in islice(_FILLED_LINE.finditer(text, preamble_end), _SAMPLE_SIZE)]
    delimiter = DELIMITERS[options.delimiter or select_delimiter(sample, min_columns, origin)]
    is_quoted = '"' in text and (delimiter != "\t" or _has_csv_quoting(text[preamble_end:], sample))
    column_count = _find_mode(_count_cells(sample, delimiter, is_quoted)) or 1
    if len(text) > limits.MAX_CELLS:
        limits.check_size(origin, cell_count=text.count(delimiter))

    preamble = text[:preamble_end].split("\n")
    kept = [
        "" if _is_comment(line, delimiter, column_count, min_columns) else line for line in preamble
    ]
    warnings = []
    if comment_count := kept.count("") - preamble.count(""):
        warnings.append(f"{origin}: comment lines skipped: {comment_count:,}")
        text = "\n".join(kept) + text[preamble_end:]

    if len(text) >= _MIN_ARROW_LENGTH and delimiter != " ":
        limits.check_size(origin, cell_count=line_count * column_count)
        if (cells := _parse_with_arrow(text, delimiter, is_quoted, column_count)) is not None:
            return build_table(origin, cells, warnings=warnings)
    cells, line_numbers = _parse_with_csv(text, delimiter, is_quoted, origin)
    return build_table(origin, cells, line_numbers, warnings=warnings)


def select_delimiter(lines: Sequence[str], min_columns: int, origin: str) -> str:
    """Return the name of the delimiter that gives the most `lines` at least `min_columns` cells.

    Tab wins a tie, because names rarely contain it. Space is the last resort.

    Raises:
        UserError: If two delimiters fit equally well.
    """

    def count_full_lines(delimiter: str, is_quoted: bool = True) -> int:
        return sum(count >= min_columns for count in _count_cells(lines, delimiter, is_quoted))

    row_counts = {name: count_full_lines(delimiter) for name, delimiter in DELIMITERS.items()}
    tab_count = max(row_counts.pop("tab"), count_full_lines("\t", is_quoted=False))
    space_count, best_count = row_counts.pop("space"), max(row_counts.values())
    if tab_count >= max(best_count, len(lines) / 2):
        return "tab"
    if 2 * best_count < len(lines) and space_count > best_count:
        # Rows with too few cells are malformed, and must not be split at the spaces in names.
        used = (n for n in ("tab", *row_counts) if all(DELIMITERS[n] in line for line in lines))
        return next(used, "tab" if any("\t" in line for line in lines) else "space")
    best, *tied = (name for name, count in row_counts.items() if count == best_count)
    if tied and best_count:
        raise UserError(f"{origin} could be split at each {best} or {tied[0]}. Set delimiter.")
    return best


def _check_text(text: str, origin: str) -> int:
    """Check `text` for NUL characters and against the limits, and return its number of lines."""
    if (index := text.find("\0")) >= 0:
        line_number = text.count("\n", 0, index) + 1
        raise UserError(
            f"{origin}, line {line_number}: found a NUL character. Set encoding if this is text."
        )
    start = 0
    while (end := start + limits.MAX_LINE_LENGTH) < len(text):
        if (newline := text.rfind("\n", start, end + 1)) < 0:
            raise limits.build_line_length_error(origin, text.count("\n", 0, start) + 1)
        start = newline + 1
    line_count = text.count("\n")
    limits.check_size(origin, row_count=line_count)
    return line_count


def _count_cells(lines: Sequence[str], delimiter: str, is_quoted: bool) -> list[int]:
    """Return, for each line, the number of cells in the record that it belongs to."""
    if not is_quoted and delimiter != " ":
        return [line.count(delimiter) + 1 for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    counts: list[int] = []
    with contextlib.suppress(csv.Error):  # An unclosed quote is reported by the parser.
        for row in reader:
            counts += [len(row)] * (reader.line_num - len(counts))
    return counts


def _is_comment(line: str, delimiter: str, column_count: int, min_columns: int) -> bool:
    """Return whether a line that starts with # is a comment, and not a header or a hashtag."""
    (cell_count,) = _count_cells([line], delimiter, is_quoted=True)
    if line.startswith("# "):
        return cell_count != column_count
    return cell_count < min(column_count, min_columns)


def _find_mode(values: list[int]) -> int:
    return Counter(values).most_common(1)[0][0] if values else 0


def _compile_quoted_cell(delimiter: str) -> re.Pattern[str]:
    """Match a whole quoted cell with its padding. Group 1 excludes the padding."""
    other = f"[^{re.escape(delimiter)}\n]"
    return re.compile(f"(?<!{other}) *+({_QUOTED_CELL}) *+(?!{other})")


def _has_csv_quoting(text: str, sample: list[str]) -> bool:
    """Return whether the quotes in tab-separated `text` are CSV quoting, and not part of names.

    They are if all of them enclose whole cells, and they escape a quote, enclose every cell of a
    row, or protect a tab or line break. `sample` holds the first lines.
    """
    lines = [line for line in text.split("\n") if '"' in line]
    quoted_text, pattern = "\n".join(lines), _compile_quoted_cell("\t")
    unquoted_text = pattern.sub("", quoted_text)
    if '"' in unquoted_text:
        return False
    cells = pattern.findall(quoted_text)
    if any("\t" in cell or "\n" in cell for cell in cells):
        tab_count = _find_mode([line.count("\t") for line in sample if '"' not in line])
        return any(line.count("\t") != tab_count for line in lines)
    return any('""' in cell for cell in cells) or not all(map(str.strip, unquoted_text.split("\n")))


def _parse_with_arrow(
    text: str, delimiter: str, is_quoted: bool, column_count: int
) -> NDArray[np.object_] | None:
    """Return the same cells as `_parse_with_csv`, faster, or `None` if `text` is not regular.

    Arrow needs rows of equal length, does not check quotes, and does not report line numbers. So
    each row must be one line, and each quote must enclose a whole cell.
    """
    import pyarrow
    from pyarrow import csv as arrow_csv

    other = f"[^{re.escape(delimiter)}\n]"
    regular_quotes = f'(?:[^"]*+(?<!{other})"(?:[^"\n]++|"")*+"(?!{other}))*+[^"]*+'
    if is_quoted and not re.fullmatch(regular_quotes, text):
        return None
    names = [str(index) for index in range(column_count)]
    try:
        table = arrow_csv.read_csv(
            pyarrow.BufferReader(text.encode()),
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
            arrow_csv.ParseOptions(
                delimiter=delimiter,
                quote_char='"' if is_quoted else False,
                ignore_empty_lines=False,
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(
                    names, pyarrow.dictionary(pyarrow.int32(), pyarrow.string())
                )
            ),
        )
    except pyarrow.ArrowInvalid:
        return None
    cells = np.empty(table.shape, object)
    for index, column in enumerate(table.unify_dictionaries().columns):
        values = np.array(
            [value.strip() for value in column.chunk(0).dictionary.to_pylist()], object
        )
        codes = [np.from_dlpack(chunk.indices) for chunk in column.chunks]
        cells[:, index] = values[np.concatenate(codes)]
    return cells


def _parse_with_csv(
    text: str, delimiter: str, is_quoted: bool, origin: str
) -> tuple[NDArray[np.object_], list[int]]:
    """Return the cells of shape [rows, columns], and the first line number of each row."""
    if is_quoted and '" ' in text and delimiter != " ":
        # csv rejects padding after a quote.
        text = _compile_quoted_cell(delimiter).sub(r"\1", text)
    lines = io.StringIO(text).readlines()
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    get_stripped = functools.cache(str.strip)  # Equal cells share one object.
    cells: list[str] = []
    row_lengths, line_numbers = [], []
    start = 0
    try:
        for row in reader:
            end = reader.line_num
            if end > start + 1 and _joins_separate_rows(row, delimiter):
                raise csv.Error(f"it runs to line {end}")
            cells += map(get_stripped, row)
            row_lengths.append(len(row))
            line_numbers.append(start + 1)
            start = end
    except csv.Error as error:
        raise UserError(
            f"{origin}, line {start + 1}: a quote is not closed as CSV requires ({error}). Enclose "
            "the whole cell in quotes, and double each quote inside it."
        ) from error
    return pad_rows(origin, cells, row_lengths), line_numbers


def _joins_separate_rows(row: list[str], delimiter: str) -> bool:
    """Return whether most lines of a multi-line record are full rows, joined by stray quotes."""
    lines = delimiter.join(cell if "\n" in cell else "" for cell in row).split("\n")
    counts = [line.count(delimiter) + 1 for line in lines]
    mode = _find_mode(counts)
    return mode >= len(row) and 2 * counts.count(mode) > len(lines)
