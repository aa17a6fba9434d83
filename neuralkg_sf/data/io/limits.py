"""Size limits for one input table."""

from neuralkg_sf.errors import UserError

MAX_BYTES = 2 * 2**30  # after decompression
MAX_ROWS = 50_000_000
MAX_CELLS = 250_000_000
MAX_LINE_LENGTH = 100_000  # characters in a line of delimited text, or in an XML entity


def build_line_length_error(origin: object, line_number: int) -> UserError:
    """Return the error for a line that exceeds `MAX_LINE_LENGTH`."""
    return UserError(
        f"{origin}, line {line_number}: longer than the limit of {MAX_LINE_LENGTH:,} characters."
    )


def check_size(
    origin: object, byte_count: int = 0, row_count: int = 0, cell_count: int = 0
) -> None:
    """Raise a `UserError` that names `origin` and the limit if a count exceeds its limit."""
    for count, limit, unit in (
        (byte_count, MAX_BYTES, "uncompressed bytes"),
        (row_count, MAX_ROWS, "rows"),
        (cell_count, MAX_CELLS, "cells"),
    ):
        if count > limit:
            raise UserError(f"{origin} exceeds the limit of {limit:,} {unit}.")
