"""The append-only log of a sweep's trials, which stays readable if a worker is killed."""

import os
from pathlib import Path
from typing import Any, cast

from optuna.storages.journal import JournalFileBackend

from neuralkg_sf.experiments.workers import get_lock


class Journal(JournalFileBackend):
    """Optuna's file backend for `trials.log` in a sweep's `directory`."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / "trials.log"
        # Optuna's own lock is a symbolic link, which outlives a killed worker and blocks the rest.
        self._write_lock = get_lock(directory, "trials")
        super().__init__(str(self._path), lock_obj=cast(Any, self._write_lock))

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self._write_lock:
            self._truncate_partial_record()
            super().append_logs(logs)

    def _truncate_partial_record(self) -> None:
        """Optuna's readers skip a partial record only if it is the last one."""
        with self._path.open("r+b") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 1))
            if log.read() not in (b"", b"\n"):
                log.truncate(self._path.read_bytes().rfind(b"\n") + 1)
