"""Reads a file's bytes within the size limits, and decodes them."""

import codecs
import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from neuralkg_sf.data.io.limits import build_line_length_error, check_size
from neuralkg_sf.errors import UserError

_BLOCK_SIZE = 2**19  # more bytes than a line of MAX_LINE_LENGTH characters can have
_BOM_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")


def read_content(path: Path, is_delimited: bool) -> bytes:
    """Return the content of a file, decompressed if its name ends in `.gz`.

    Args:
        path: The file.
        is_delimited: Whether the file is delimited text, whose line length is limited.

    Raises:
        UserError: If the file cannot be read or exceeds a size limit.
    """
    try:
        check_size(path, byte_count=path.stat().st_size)
        if path.suffix.lower() == ".gz" and path.is_file():
            _check_gzip_size(path, is_delimited)
        return b"".join(_read_blocks(path))
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {reason}.") from error


def decode_text(content: bytes, origin: str, encoding: str | None) -> str:
    """Decode `content` strictly, and translate every line ending to a line feed.

    Args:
        content: The bytes of a file.
        origin: The file's name, for error messages.
        encoding: A Python codec, or `None` for Unicode. A byte-order mark takes precedence.

    Raises:
        UserError: If `encoding` is unknown or a byte does not decode. It names the line.
    """
    codec: str = json.detect_encoding(content)
    try:
        if encoding and codec not in _BOM_ENCODINGS:
            requested = codecs.lookup(encoding).name
            codec = codec if codec.startswith(requested) else requested  # keeps the byte order
        return _translate_newlines(content.decode(codec))
    except LookupError as error:
        raise UserError(f"Unknown encoding {encoding!r}. Use a Python codec name.") from error
    except UnicodeDecodeError as error:
        prefix = _translate_newlines(error.object[: error.start].decode(codec, "replace"))
        line_number = prefix.count("\n") + 1
        raise UserError(
            f"{origin}, line {line_number}: cannot decode byte {error.object[error.start]:#04x} as "
            f"{codec}. Save the file as UTF-8, or set encoding (cp1252 for Windows-1252)."
        ) from error


def _translate_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _read_blocks(path: Path) -> Iterator[bytes]:
    byte_count = 0
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        while block := file.read(_BLOCK_SIZE):
            byte_count += len(block)
            check_size(path, byte_count=byte_count)
            yield block


def _check_gzip_size(path: Path, is_delimited: bool) -> None:
    """Check the limits in constant memory, before any decompressed data is retained."""
    line_count = 0
    delimiter_counts = dict.fromkeys(b",;|\t" if is_delimited else b"", 0)
    for block in _read_blocks(path):
        block_line_count = _count_byte(block, ord("\n")) or _count_byte(block, ord("\r"))
        if is_delimited and not block_line_count and len(block) == _BLOCK_SIZE:
            raise build_line_length_error(path, line_count + 1)
        line_count += block_line_count
        for delimiter in delimiter_counts:
            delimiter_counts[delimiter] += _count_byte(block, delimiter)
        check_size(path, row_count=line_count, cell_count=max(delimiter_counts.values(), default=0))


def _count_byte(block: bytes, value: int) -> int:
    """Count a byte value, several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == value)) if value in block else 0
