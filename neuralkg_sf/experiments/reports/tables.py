"""Formats a report's table as Markdown and LaTeX. Names are escaped, so they stay plain text."""

import html
import re
from typing import Any

from pandas import DataFrame, isna

from neuralkg_sf.console import escape_control_characters

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        # At the start of a row, the preceding \\ or \midrule would take these as its arguments.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)


def format_cells(table: DataFrame) -> DataFrame:
    """Return `table` as display strings: numbers rounded, and control characters escaped."""
    return table.astype(object).map(_format_cell).rename(columns=_format_cell)


def render_markdown(cells: DataFrame) -> str:
    """Return the result of `format_cells` as a Markdown pipe table."""
    escaped = cells.map(_escape_markdown).rename(columns=_escape_markdown)
    return escaped.to_markdown(index=False, disable_numparse=True) + "\n"


def render_latex(cells: DataFrame, is_numeric: list[bool]) -> str:
    """Return the result of `format_cells` as a booktabs table, numeric columns right-aligned."""
    escaped = cells.map(_escape_latex).rename(columns=_escape_latex)
    column_format = "".join("r" if numeric else "l" for numeric in is_numeric)
    return escaped.to_latex(index=False, escape=False, column_format=column_format)


def _format_cell(value: Any) -> str:
    if isna(value):
        return "–"
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 100 else f"{value:,.0f}"
    return escape_control_characters(" ".join(str(value).split()))


def _escape_markdown(text: Any) -> str:
    return re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", html.escape(text, quote=False))


def _escape_latex(text: Any) -> str:
    """Escape special characters, and break the ligatures of `--`, `''` and `,,`."""
    return re.sub(r"([-',])(?=\1)", r"\1{}", text.translate(_LATEX_ESCAPES))
