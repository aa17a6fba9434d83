"""Reads a table of triples in which a column may say which of them are true."""

from neuralkg_sf.data.io import headers
from neuralkg_sf.data.io.tables import CsvOptions, TableSource
from neuralkg_sf.data.io.triples import TripleTable, read_triples

DECISION_COLUMN = "decision"
ACCEPTED = "accepted"
REJECTED = "rejected"
_SPELLINGS = {
    "": "",
    **dict.fromkeys((ACCEPTED, "accept", "true", "yes"), ACCEPTED),
    **dict.fromkeys((REJECTED, "reject", "false", "no"), REJECTED),
}


def read_decided_triples(
    source: TableSource, decision: str, options: CsvOptions = CsvOptions()
) -> tuple[TripleTable[str], list[int]]:
    """Read triples, and select those with one decision. A triple's last decision applies.

    Args:
        source: A path, a DataFrame, or a list of tuples or dicts.
        decision: `ACCEPTED` or `REJECTED`. Without a decision column, every row has it.
        options: Parser overrides.

    Returns:
        The table, and the indices of the selected rows.

    Raises:
        UserError: If the table is malformed, or a decision is unknown.
    """
    triples = read_triples(source, options)
    table = triples.table
    if (column := _find_decision_column(triples)) is None:
        return triples, list(range(len(triples)))
    last_decisions = {}
    for row, (triple, cell) in enumerate(zip(triples.rows, table.get_names(column), strict=True)):
        if (value := _SPELLINGS.get(cell.casefold())) is None:
            problem = (
                f"expected the decision {ACCEPTED}, {REJECTED} or none, but found {cell!r:.60}."
            )
            raise table.build_error(row, problem)
        if value:
            last_decisions[triple] = row, value
    return triples, sorted(row for row, value in last_decisions.values() if value == decision)


def _find_decision_column(triples: TripleTable[str]) -> int | None:
    """Find the column by its heading, or else by its values: no rejected row may pass as true."""
    table = triples.table
    if (column := headers.find_column(table, (DECISION_COLUMN, "decisions"))) is not None:
        return column
    for column in triples.extra_column_names:
        if {cell.casefold() for cell in table.get_names(column)} & {REJECTED, "reject"}:
            return column
    return None
