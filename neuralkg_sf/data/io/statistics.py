"""Checks the default reading of a graph without a header against the statistics of its columns."""

import re
from collections.abc import Sequence

from neuralkg_sf.data.io.cells import Table
from neuralkg_sf.data.io.columns import COLUMNS_ADVICE
from neuralkg_sf.errors import UserError

_MIN_ROWS = 20  # Smaller tables give no reliable counts.


def check_first_row(table: Table, columns: Sequence[list[str]], distinct: list[set[str]]) -> None:
    """Raise a `UserError` if the first row looks like a header with unknown headings.

    It does if none of its names occurs again, although some column repeats its names, and
    its names do not have the form of their columns' identifiers.

    Args:
        table: The data rows.
        columns: Their heads, relations and tails.
        distinct: The set of names in each of `columns`.
    """
    first_row = [column[0] for column in columns]
    if len(table) <= 2 * min(map(len, distinct)):
        return
    if _has_identifier_form(columns[0]) and _has_identifier_form(columns[2]):
        return
    for name in set(first_row):
        if any(name in names and name in c[1:] for c, names in zip(columns, distinct, strict=True)):
            return
    raise table.build_error(
        0,
        f"{first_row!s:.200} looks like a header, as none of its names occurs again. If it is one, "
        "set columns to the headings of the head, relation and tail. If it is a fact, set header "
        "to false.",
    )


def check_column_order(table: Table, indices: Sequence[int], distinct: list[set[str]]) -> None:
    """Raise a `UserError` if the first or last column fits the relation better than the middle.

    Two columns of entities share names. If no columns do, the relation has the fewest names.

    Args:
        table: The data rows.
        indices: The columns that are assumed to hold the heads, relations and tails.
        distinct: The set of names in each of those columns.
    """
    assumed_overlap = _compute_jaccard(distinct[0], distinct[2])
    is_large = len(table) >= _MIN_ROWS
    for relation, entity in ((2, 0), (0, 2)):
        overlap = _compute_jaccard(distinct[entity], distinct[1])
        shares_names = overlap > max(2 * assumed_overlap, 0.1) and (
            is_large or (not assumed_overlap and len(distinct[entity] & distinct[1]) >= 3)
        )
        smallest_other = min(len(distinct[1]), len(distinct[entity]))
        has_fewest_names = is_large and 2 * len(distinct[relation]) < smallest_other
        # Numeric ids of entities and relations overlap by coincidence.
        is_disjoint = not assumed_overlap or all(map(str.isdecimal, distinct[relation]))
        if shares_names or (has_fewest_names and is_disjoint and assumed_overlap < 0.1):
            order = (0, 2, 1) if relation == 2 else (1, 0, 2)
            counts = ", ".join(f"{len(names):,}" for names in distinct)
            raise UserError(
                f"{table.origin}: column {indices[relation] + 1} looks like the relation (the "
                f"columns have {counts} distinct names). {COLUMNS_ADVICE} That is "
                f"{' '.join(str(indices[index] + 1) for index in order)} if so, and otherwise "
                f"{' '.join(str(index + 1) for index in indices)}."
            )


def _has_identifier_form(column: list[str]) -> bool:
    """Return whether the first name is like most others, as `Q42` is among Wikidata ids."""
    sample = column[:100]
    is_like_first = [
        name[0] == column[0][0] and bool(re.search(r"[\d/:]", name)) for name in sample
    ]
    return is_like_first[0] and 2 * sum(is_like_first) > len(sample)


def _compute_jaccard(first: set[str], second: set[str]) -> float:
    shared_count = len(first & second)
    return shared_count / (len(first) + len(second) - shared_count)
