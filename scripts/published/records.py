"""Measured runs, stored as one JSON line each in results/<study>.jsonl."""

import json
from pathlib import Path
from typing import Any

from neuralkg_sf.config.sections import Section
from neuralkg_sf.config.sources import Source
from neuralkg_sf.models.registry import MODELS
from neuralkg_sf.runs.directory import Record
from neuralkg_sf.training.options import resolve_options


def resolve_non_default_options(*sources: Source) -> dict[str, Any]:
    """Return `model_name` and the resolved options that differ from that model's defaults."""
    config = resolve_options(*sources)
    model_class = MODELS[config.model_name]
    sections = [type(section) for section in vars(config).values() if isinstance(section, Section)]
    defaults = {name: info.default for each in sections for name, info in each.model_fields.items()}
    defaults |= model_class.get_defaults() | {"model_name": None}
    return {key: value for key, value in config.as_options().items() if value != defaults[key]}


def read_records(path: Path) -> list[Record]:
    """Read the records of one JSON Lines file."""
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def find_records(path: Path, **fields: Any) -> list[Record]:
    """Return the records of `path` that have these `fields`; none if the file does not exist."""
    records = read_records(path) if path.exists() else []
    return [record for record in records if fields.items() <= record.items()]


def append_record(path: Path, record: Record) -> None:
    """Append `record` to a JSON Lines file."""
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


class RecordStore:
    """The records of all studies, keyed by options, so that studies share identical runs.

    Args:
        directory: The directory of the JSON Lines files.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        paths = sorted(directory.glob("*.jsonl"))
        self.records = [record for path in paths for record in read_records(path)]

    def find_record(self, *sources: Source) -> Record | None:
        """Return the record of the run that `sources` configure, if there is one."""
        options = resolve_non_default_options(*sources)
        return next((record for record in self.records if record["options"] == options), None)

    def add_record(self, study_name: str, record: Record) -> None:
        """Append `record` to the file of `study_name`."""
        append_record(self.directory / f"{study_name}.jsonl", record)
        self.records.append(record)
