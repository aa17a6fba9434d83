"""Writes a link-prediction table, with labels in place of names on a terminal."""

from typing import TYPE_CHECKING

from neuralkg_sf.output import write_table

if TYPE_CHECKING:
    from pandas import DataFrame

    from neuralkg_sf import Run


def write_answers(run: "Run", table: "DataFrame", table_format: str, output: str | None) -> None:
    """Write `table`. The format `table` on stdout shows an entity as `label (name)`."""
    from neuralkg_sf.inference.labels import LABEL_COLUMNS

    if table_format == "table" and output is None and run.has_labels:
        table = table.copy()
        for column, label_column in LABEL_COLUMNS.items():
            if column in table and label_column in table:
                pairs = zip(table[column], table.pop(label_column), strict=True)
                table[column] = [
                    f"{label} ({name})"
                    if isinstance(name, str) and label != name and column != "relation"
                    else label
                    for name, label in pairs
                ]
    write_table(table, table_format, output)
