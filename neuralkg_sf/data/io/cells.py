"""The format-independent table of text cells, and the options for reading one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from neuralkg_sf.data.io.limits import check_size
from neuralkg_sf.data.io.names import normalize_name
from neuralkg_sf.errors import UserError

if TYPE_CHECKING:
    from pandas import DataFrame

# Stands for a nested or binary value, which is an error only in a column that is used. Like a
# lone surrogate from any other source, it cannot be encoded and so cannot be a name.
NON_TEXT_CELL = "\ud800"
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class CsvOptions:
    """Parser overrides, named as the command-line options. `None` means the default rule.

    Attributes:
        delimiter: `tab`, `comma`, `semicolon`, `pipe` or `space`.
        header: Whether the first row of a text file or worksheet is a header.
        columns: The head, relation and tail columns, by heading or by position from 1.
        encoding: The Python codec of a text file that is not Unicode.
    """

    delimiter: str | None = None
    header: bool | None = None
    columns: Sequence[str | int] | None = None
    encoding: str | None = None


@dataclass(frozen=True, eq=False)
class Table:
    """The non-blank rows of a table, as text without padding.

    Attributes:
        origin: The file's name, or a description of an in-memory source.
        cells: Strings of shape [rows, columns]. A missing cell is empty.
        line_numbers: The position of each row in the source, from 1. Shape [rows].
        row_unit: What `line_numbers` count: `line`, `row` or `triple`.
        headings: The column names, if they are known.
        is_structured: Whether the format separates headings from data. If not, `cells` may start
            with titles and a header.
        frame: A structured source with its original dtypes, indexed by `line_numbers`.
        warnings: Messages for the user on how the table was read.
    """

    origin: str
    cells: NDArray[np.object_]
    line_numbers: NDArray[np.int64]
    row_unit: str = "line"
    headings: list[str] | None = None
    is_structured: bool = False
    frame: "DataFrame | None" = None
    warnings: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def column_count(self) -> int:
        return int(self.cells.shape[1])

    def find_filled_columns(self) -> list[int]:
        """Return the indices of the columns that have a non-empty cell."""
        return [index for index, cells in enumerate(self.cells.T) if any(cells)]

    def get_row(self, row: int) -> list[str]:
        """Return the cells of a row, up to its last non-empty one."""
        return list(self.cells[row, : np.flatnonzero(self.cells[row]).max(initial=-1) + 1])

    def get_names(self, column: int) -> list[str]:
        """Return a column as normalized names. A column past the last one is empty.

        Raises:
            UserError: If a cell holds a nested or binary value.
        """
        if column >= self.column_count:
            return [""] * len(self)
        names: list[str] = self.cells[:, column].tolist()
        non_ascii = {name: normalize_name(name) for name in set(filterfalse(str.isascii, names))}
        if invalid := set(filter(_SURROGATE.search, non_ascii)):
            problem = f"the value in column {column + 1} is neither UTF-8 text nor a number."
            raise self.build_error(next(i for i, n in enumerate(names) if n in invalid), problem)
        changed = {name: normalized for name, normalized in non_ascii.items() if name != normalized}
        return list(map(changed.get, names, names)) if changed else names

    def get_numbers(self, columns: Sequence[int]) -> NDArray[np.float32]:
        """Return `columns` as an array of shape [rows, len(columns)].

        Raises:
            UserError: If a cell is not a finite number.
        """
        numbers = np.empty((len(self), len(columns)), np.float32)
        selection = np.array(columns, np.intp)
        with np.errstate(over="ignore"):
            for row, cells in enumerate(self.cells):
                try:
                    numbers[row] = np.asarray_chkfinite(cells[selection], np.float32)
                except ValueError as error:
                    problem = f"expected finite numbers with a decimal point: {error}."
                    raise self.build_error(row, problem) from error
        return numbers

    def select_rows(self, rows: slice | NDArray[Any]) -> "Table":
        """Return the rows that a slice, an index array or a mask selects."""
        return replace(self, cells=self.cells[rows], line_numbers=self.line_numbers[rows])

    def drop_first_column(self) -> "Table":
        """Return the table without its first column."""
        return replace(
            self,
            cells=self.cells[:, 1:],
            headings=self.headings and self.headings[1:],
            frame=None if self.frame is None else self.frame.iloc[:, 1:],
        )

    def format_location(self, row: int) -> str:
        """Return the source position of the row at index `row`, such as `facts.csv, line 3`."""
        return f"{self.origin}, {self.row_unit} {self.line_numbers[row]}"

    def build_error(self, row: int, problem: str) -> UserError:
        """Return an error that reports `problem` at the row with index `row`."""
        return UserError(f"{self.format_location(row)}: {problem}")


def pad_rows(origin: str, cells: list[str], row_lengths: Sequence[int]) -> NDArray[np.object_]:
    """Arrange the concatenated `cells` of rows with `row_lengths` as an array [rows, columns].

    Raises:
        UserError: If the array would exceed a size limit. It names `origin`.
    """
    lengths = np.array(row_lengths, np.int64)
    column_count = int(lengths.max(initial=0))
    check_size(origin, row_count=len(lengths), cell_count=len(lengths) * column_count)
    values = np.fromiter(cells, object, len(cells))
    if len(values) == len(lengths) * column_count:
        return values.reshape(len(lengths), column_count)
    padded = np.full((len(lengths), column_count), "", object)
    padded[np.arange(column_count) < lengths[:, None]] = values
    return padded


def build_table(
    origin: str,
    cells: NDArray[np.object_],
    line_numbers: Sequence[int] | None = None,
    **attributes: Any,
) -> Table:
    """Build a table without the blank rows of `cells`.

    Args:
        origin: See `Table`.
        cells: Stripped strings, of shape [rows, columns].
        line_numbers: The position of each row in the source. The default counts from 1.
        **attributes: Further attributes of `Table`.
    """
    positions = np.arange(1, len(cells) + 1) if line_numbers is None else np.array(line_numbers)
    table = Table(origin, cells, positions, **attributes)
    candidates = np.flatnonzero(~cells[:, :1].astype(bool).any(axis=1))
    blank_rows = candidates[~cells[candidates].astype(bool).any(axis=1)]
    if not len(blank_rows):
        return table
    return table.select_rows(np.delete(np.arange(len(cells)), blank_rows))
