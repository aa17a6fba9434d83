"""Decides whether a command may write a file, before the command does any long work."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from neuralkg_sf.errors import UserError
from neuralkg_sf.output import EMPTY_TABLE

_LABELS = "(,head_label,relation_label,tail_label)?"
# The comma-separated column names of each command's tables, as regular expressions.
_OUTPUT_COLUMNS = {
    "evaluate": "head,relation,tail,direction,rank,candidates",
    "predict": (
        "(head,relation,tail,.*)?(entity,score,rank,(known|correct)|score,inverse_score,known)"
        f"(,probability)?{_LABELS}(,label)?|node,label,probability(,known)?"
    ),
    "explain": f"path,support,hops,gates|head,relation,tail,support{_LABELS}",
    "calibrate": "probability,frequency,share",
    "complete": f"head,relation,tail,probability{_LABELS}",
    "audit": (
        "head,relation,tail,probability,replaces,candidate,candidate_probability,evidence"
        f"{_LABELS}(,candidate_label)?"
    ),
    "export": r"name(,(quality_|gate_|x)\d+)+",
}
# The files of a run or a study, which may not all exist yet.
_RUN_MARKERS = ("run.json", "study.json", ".unfinished")
_RUN_FILE = re.compile(
    r"(run|study|names|metrics|history|entities|calibration)\.json|config\.yaml|.*\.safetensors|\..*",
    re.I,
)
_MAX_HEADER_BYTES = 2**20


def check_output_path(path: str, command: str, input_paths: Iterable[str]) -> None:
    """Allow `path` only if it is new, empty, or a table that `command` wrote earlier.

    Raises:
        UserError: Otherwise; or if `path` is an input or a run's file under any spelling or link,
            or is not a regular file in an existing directory.
    """
    try:
        problem = _find_problem(Path(path).expanduser().resolve(), command, input_paths)
    except OSError as error:
        problem = error.strerror
    if problem:
        raise UserError(f"Cannot write {path}: {problem}.")


def _find_problem(target: Path, command: str, input_paths: Iterable[str]) -> str | None:
    if not target.parent.is_dir():
        return "its directory does not exist"
    is_in_run = any((target.parent / marker).exists() for marker in _RUN_MARKERS)
    if is_in_run and _RUN_FILE.fullmatch(target.name):
        return f"it is a file of the run in {target.parent}"
    if not target.exists():
        return None
    if not target.is_file():
        return "it is not a regular file"
    for input_path in input_paths:
        source = Path(input_path).expanduser()
        files = source.iterdir() if source.is_dir() else [source]
        if any(file.exists() and file.samefile(target) for file in files):
            return f"it would replace the input {input_path}. Choose another path"
    columns = _read_column_names(target)
    if columns is None or (columns and not re.fullmatch(_OUTPUT_COLUMNS[command], columns)):
        return f"it exists, and is not an earlier output of {command}. Delete it, or choose another"
    return None


def _read_column_names(path: Path) -> str | None:
    """Return a table's comma-separated column names: "" if it is empty, None if it is no table."""
    with path.open("rb") as file:
        start = file.read(_MAX_HEADER_BYTES)
    with suppress(ValueError):
        if start.startswith(b"PAR1"):
            from pyarrow.parquet import read_schema

            return ",".join(read_schema(path).names)
        if start.startswith(b"PK"):
            return _read_workbook_columns(path)
        text = start.decode("utf-8-sig", errors="replace").strip()
        if text in ("", "[]", EMPTY_TABLE):
            return ""
        if text.startswith("[\n  {"):
            return ",".join(json.JSONDecoder().raw_decode(text, text.index("{"))[0]) or None
        return re.sub(r'[\s,"]+', ",", text.partition("\n")[0]).strip(",") or None
    return None


def _read_workbook_columns(path: Path) -> str | None:
    """Return the first row of a workbook that has one sheet, and None for any other file."""
    import openpyxl

    with path.open("rb") as file, suppress(Exception):  # openpyxl has no type for a corrupt file.
        sheet: Any
        (sheet,) = openpyxl.load_workbook(file, read_only=True).worksheets
        sheet.reset_dimensions()
        return ",".join(map(str, next(sheet.iter_rows(values_only=True)))) or None
    return None
