"""File reads with one-line errors, and atomic writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from neuralkg_sf.errors import UserError


def read_bytes(path: Path) -> bytes:
    """Return the content of `path`.

    Raises:
        UserError: If the file cannot be read.
    """
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which replaces `path` once it is fully written.

    Raises:
        UserError: If writing fails. `path` is then unchanged.
    """
    temporary_path = path.with_name(f".partial.{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` by a file with `content`; text is encoded as UTF-8."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
