"""The optional file of a run that holds its labels and types."""

import json
from dataclasses import asdict

from pydantic import TypeAdapter, ValidationError

from neuralkg_sf.data.io.entity_tables import EntityTable
from neuralkg_sf.errors import UserError
from neuralkg_sf.files import read_bytes, write_atomically
from neuralkg_sf.runs.directory import RunDirectory

_FILE_NAME = "entities.json"


def load_entity_table(directory: RunDirectory) -> EntityTable | None:
    """Return the run's table, or None if it has none.

    Raises:
        UserError: If the file is damaged.
    """
    if not (path := directory.path / _FILE_NAME).exists():
        return None
    try:
        return TypeAdapter(EntityTable).validate_json(read_bytes(path))
    except ValidationError as error:
        raise UserError(f"{path} is damaged: {error.errors()[0]['msg']}.") from error


def store_entity_table(directory: RunDirectory, table: EntityTable | None) -> None:
    """Write `table` to the run, unless it is None."""
    if table is not None:
        write_atomically(directory.path / _FILE_NAME, json.dumps(asdict(table), ensure_ascii=False))


def copy_entity_table(source: RunDirectory, target: RunDirectory) -> None:
    """Give `target` the table of `source`, if that has one."""
    store_entity_table(target, load_entity_table(source))
