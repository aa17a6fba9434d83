"""Recognizes titles, headers and index columns, and the headings of heads, relations and tails."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from neuralkg_sf.data.io.cells import Table
from neuralkg_sf.data.io.names import normalize_name

MAX_TITLE_ROWS = 10
NAME_HEADINGS = ("entity", "entities", "candidate", "candidates", "node", "name", "names")

_ENTITY_SUFFIXES = ("", "id", "name", "entity", "node", "label", "uri", "iri")
_RELATION_SUFFIXES = ("", "id", "name", "type", "label", "uri", "iri")


def _expand_headings(words: str, suffixes: Sequence[str], exact: str = "") -> list[str]:
    return [word + suffix for word in words.split() for suffix in suffixes] + exact.split()


# The headings of the head, relation and tail columns, by priority. `source` comes late, because
# it may also name the provenance of a fact.
HEADINGS = (
    _expand_headings(
        "head subject subj entity1 node1", _ENTITY_SUFFIXES, "h s e1 startid startnode"
    )
    + _expand_headings("from src source", _ENTITY_SUFFIXES),
    _expand_headings("relation predicate relationship rel", _RELATION_SUFFIXES, "pred r p")
    + _expand_headings("property edge", _RELATION_SUFFIXES, "metaedge type label"),
    _expand_headings("tail object obj entity2 node2", _ENTITY_SUFFIXES, "t o e2 endid endnode")
    + _expand_headings("to dst destination target", _ENTITY_SUFFIXES),
)
# Neo4j writes `name:START_ID(Person)`, and its APOC export `_start`.
_NEO4J_HEADING = re.compile(r".*:(START_ID|END_ID|TYPE)(?:\(.*\))?|_(start|end)")
_INDEX_HEADING = re.compile(r"|Unnamed: \d+|__index_level_\d+__|\.\.\.1")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")


def is_number(cell: str) -> bool:
    """Return whether `cell` is a decimal number, and so probably not a heading."""
    return bool(_NUMBER.fullmatch(cell))


def normalize_heading(heading: str) -> str:
    """Return `heading` in lowercase, without punctuation and spaces."""
    if match := _NEO4J_HEADING.fullmatch(heading):
        heading = match[1] or f"{match[2]}_id"
    return re.sub(r"[\W_]+", "", normalize_name(heading).casefold())


def is_index_heading(heading: str) -> bool:
    """Return whether `heading` is what pandas or R writes above the row index."""
    return bool(_INDEX_HEADING.fullmatch(heading))


def find_index_columns(table: Table) -> list[int]:
    """Return the columns that have no name in the header and hold only row numbers."""
    unnamed = (i for i, heading in enumerate(table.headings or ()) if is_index_heading(heading))
    return [index for index in unnamed if all(map(str.isdecimal, table.cells[:, index]))]


def find_column(table: Table, known_headings: Sequence[str]) -> int | None:
    """Return the column with the earliest of the normalized `known_headings`, if there is one."""
    words = [normalize_heading(heading) for heading in table.headings or ()]
    return next((words.index(word) for word in known_headings if word in words), None)


def is_default_header(cells: Sequence[str]) -> bool:
    """Return whether `cells` are 0, 1, 2, ..., which pandas writes for unnamed columns."""
    return bool(cells) and list(cells) == [str(index) for index in range(len(cells))]


def count_title_rows(table: Table) -> int:
    """Count the leading rows that have a single cell or start with `# `."""
    if table.is_structured:
        return 0
    for row, cells in enumerate(table.cells[: MAX_TITLE_ROWS + 1]):
        if np.count_nonzero(cells) > 1 and not cells[0].startswith("# "):
            return row
    return 0


def drop_title_rows(table: Table, row_count: int) -> Table:
    """Return the table without its first `row_count` rows, with a warning for each."""
    for row in range(row_count):
        title = " ".join(table.get_row(row)).strip()
        table.warnings.append(f"{table.format_location(row)} is skipped as a title: {title!r:.60}")
    return table.select_rows(slice(row_count, None))


def promote_header(table: Table) -> Table:
    """Return the table with its first row as the headings.

    Later copies of that row, which concatenated files have, are removed.
    """
    headings = [normalize_name(cell) for cell in table.get_row(0)]
    last = len(headings) - 1
    matches = np.flatnonzero(table.cells[:, last] == table.cells[0, last]).tolist()
    copies = [row for row in matches if list(map(normalize_name, table.get_row(row))) == headings]
    rows = np.delete(np.arange(len(table)), copies) if len(copies) > 1 else slice(1, None)
    return replace(table.select_rows(rows), headings=headings)
