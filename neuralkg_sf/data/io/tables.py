"""The one entry point for reading a table, in any supported format."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from neuralkg_sf.data.io import structured
from neuralkg_sf.data.io.cells import CsvOptions, Table
from neuralkg_sf.data.io.delimited import parse_delimited
from neuralkg_sf.data.io.rdf import RDF_FORMATS, parse_rdf
from neuralkg_sf.data.io.text import decode_text, read_content
from neuralkg_sf.errors import UserError

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["TABLE_SUFFIXES", "CsvOptions", "Table", "TableSource", "get_suffix", "read_table"]

TableSource: TypeAlias = "str | Path | DataFrame | Iterable[Any]"

_JSON_PARSERS = {
    ".json": structured.parse_json,
    ".jsonl": structured.parse_json_lines,
    ".ndjson": structured.parse_json_lines,
}
_UNSUPPORTED_SUFFIXES = ".xls .ods .zip .tar .tgz .bz2 .xz .zst .jsonld .graphml .gexf".split()
_NON_DELIMITED_SUFFIXES = (".parquet", ".xlsx", *_JSON_PARSERS, *RDF_FORMATS)
TABLE_SUFFIXES = (".txt", ".tsv", ".csv", *_NON_DELIMITED_SUFFIXES)


def read_table(
    source: TableSource, options: CsvOptions = CsvOptions(), min_columns: int = 3
) -> Table:
    """Read a table as text cells, without interpreting its columns.

    Args:
        source: A path, a DataFrame, or a list of tuples, dicts or single values. A path's suffix
            selects its format; a file with an unknown suffix is delimited text.
        options: The delimiter and the encoding of a text file.
        min_columns: The expected minimum number of columns, which selects the default delimiter
            and the worksheet.

    Returns:
        The non-blank rows. Those of a text file or worksheet include any title and header.

    Raises:
        UserError: If the source cannot be read, is malformed, or exceeds a size limit.
    """
    if isinstance(source, str | Path):
        return _read_file(Path(source).expanduser(), options, min_columns)
    from pandas import DataFrame

    if isinstance(source, DataFrame):
        return structured.convert_frame(source, "The DataFrame")
    is_other_frame = hasattr(source, "columns")  # Iterating one would yield its columns.
    if not isinstance(source, Iterable) or isinstance(source, Mapping | bytes) or is_other_frame:
        raise UserError(
            f"Expected a path, a pandas DataFrame or a list of rows, not {type(source).__name__}."
        )
    return structured.convert_records(list(source), "The list")


def get_suffix(path: Path) -> str:
    """Return the lowercase suffix that selects the format of `path`, ignoring `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path, options: CsvOptions, min_columns: int) -> Table:
    suffix, origin = get_suffix(path), str(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(
            f"Cannot read {path}: {suffix} is not supported. Use CSV, TSV, Parquet, xlsx, JSON "
            "Lines or RDF, optionally compressed with gzip."
        )
    content = read_content(path, is_delimited=suffix not in _NON_DELIMITED_SUFFIXES)
    if suffix == ".parquet":
        return structured.parse_parquet(content, origin)
    if suffix == ".xlsx":
        return structured.parse_workbook(content, origin, min_columns)
    if suffix in _JSON_PARSERS:
        return _JSON_PARSERS[suffix](decode_text(content, origin, options.encoding), origin)
    if suffix in RDF_FORMATS:
        return parse_rdf(decode_text(content, origin, options.encoding), origin, suffix)
    return parse_delimited(content, origin, options, min_columns)
