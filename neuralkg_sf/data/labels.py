"""Finds the labels and types of a graph."""

from neuralkg_sf.console import log_warnings
from neuralkg_sf.data.codex import read_codex_labels
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.downloads import CODEX_GRAPHS
from neuralkg_sf.data.io.entity_tables import EntityTable, read_entity_table
from neuralkg_sf.data.io.tables import TableSource


def resolve_entity_table(
    source: "TableSource | None",
    dataset: Dataset,
    dataset_name: str | None = None,
    encoding: str | None = None,
) -> EntityTable | None:
    """Read `source`, or else the table that the known dataset `dataset_name` comes with, if any.

    Raises:
        UserError: If the table is malformed, or has no entity of `dataset`.
    """
    if source is None and dataset_name in CODEX_GRAPHS:
        source = read_codex_labels(dataset_name)
    if source is None:
        return None
    table, warnings = read_entity_table(source, dataset.entities, encoding)
    log_warnings(warnings)
    return table
