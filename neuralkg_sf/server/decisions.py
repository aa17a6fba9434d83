"""Stores which facts were accepted or rejected."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from platformdirs import user_data_path

from neuralkg_sf.errors import UserError
from neuralkg_sf.runs.directory import PRETRAINED_PATH

Decision = Literal["accepted", "rejected"]
Triple = tuple[str, str, str]
COLUMNS = ("head", "relation", "tail", "decision", "decided_at")
_FILENAME = "decisions.sqlite"
_CREATE_TABLE = """
    CREATE TABLE IF NOT EXISTS decisions (
        head TEXT, relation TEXT, tail TEXT, decision TEXT, decided_at TEXT,
        PRIMARY KEY (head, relation, tail)
    )
"""
_MATCH_TRIPLE = "head = ? AND relation = ? AND tail = ?"


class StorageError(UserError):
    """The decisions file cannot be read or written."""


def choose_decisions_path(run_path: Path, data_path: str | None, dataset_name: str | None) -> Path:
    """Return the default file for the served graph, whatever the working directory is.

    Args:
        run_path: The run directory, which holds the decisions on the run's own graph.
        data_path: Another graph. Its decisions are stored beside it.
        dataset_name: A known dataset. Its decisions are in the user's data directory, because
            the download cache is disposable.
    """
    if data_path is not None:
        return Path(f"{Path(data_path).expanduser().resolve()}.{_FILENAME}")
    if dataset_name is not None:
        return user_data_path("neuralkg-sf") / f"{dataset_name}.{_FILENAME}"
    return run_path / _FILENAME


class DecisionStore:
    """The latest decision on each triple, in an SQLite file that several servers may share.

    A method raises `StorageError` if the file cannot be read or written.

    Args:
        path: The file. It is created, with its directory, if it does not exist.

    Raises:
        UserError: If `path` is in the package's `pretrained` directory, is not writable, or is
            another kind of file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        try:
            if self.path.is_relative_to(PRETRAINED_PATH.resolve()):
                raise StorageError(f"An upgrade of the package would delete {self.path}.")
            with self._connect() as connection:
                # A write that changes nothing detects a read-only file and a foreign table.
                connection.execute("UPDATE decisions SET decided_at = decision WHERE 0")
        except StorageError as error:
            raise UserError(f"{error} Choose another file with --decisions.") from error

    def set_decision(self, triple: Triple, decision: Decision | None) -> None:
        """Store `decision` durably, or delete the triple's decision if it is None."""
        with self._connect() as connection:
            connection.execute(f"DELETE FROM decisions WHERE {_MATCH_TRIPLE}", triple)
            if decision is not None:
                row = (*triple, decision, datetime.now(UTC).isoformat(timespec="seconds"))
                connection.execute("INSERT INTO decisions VALUES (?, ?, ?, ?, ?)", row)

    def find_decisions(self, triples: list[Triple]) -> list[Decision | None]:
        """Return the decision on each of `triples`, or None where there is none."""
        query = f"SELECT decision FROM decisions WHERE {_MATCH_TRIPLE}"
        with self._connect() as connection:
            rows = [connection.execute(query, triple).fetchone() for triple in triples]
        return [row and row[0] for row in rows]

    def list_decisions(self) -> list[dict[str, str]]:
        """Return the `COLUMNS` of every decision, oldest first."""
        with self._connect() as connection:
            rows = connection.execute(f"SELECT {', '.join(COLUMNS)} FROM decisions ORDER BY rowid")
            return [dict(zip(COLUMNS, row, strict=True)) for row in rows]

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """Yield a new connection, and commit its transaction. Threads thus share none."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path)) as connection, connection:
                connection.execute(_CREATE_TABLE)
                yield connection
        except (sqlite3.Error, OSError) as error:
            raise StorageError(f"Cannot keep decisions in {self.path}: {error}.") from error
