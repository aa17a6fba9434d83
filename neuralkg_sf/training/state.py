"""The progress of a run, which the callbacks share."""

import time
from collections.abc import Mapping

from torch import Tensor

from neuralkg_sf.ops.compilation import get_compile_seconds
from neuralkg_sf.runs.checkpoint import build_checkpoint, restore_checkpoint
from neuralkg_sf.runs.directory import Record
from neuralkg_sf.training.module import TrainingModule


class TrainingState:
    """A task with its validation history and its training time.

    Attributes:
        history: One record for each validation.
        best_index: The index in `history` of the first record with the highest MRR or accuracy.
    """

    def __init__(self, task: TrainingModule) -> None:
        self.task = task
        self.history: list[Record] = []
        self.best_index = 0
        self._restored_seconds = 0.0
        self._start_time: float | None = None

    @property
    def seconds(self) -> float:
        """The time spent in training and validation, over all resumes, without compilation."""
        elapsed = 0.0 if self._start_time is None else _read_clock() - self._start_time
        return self._restored_seconds + elapsed

    @property
    def best_record(self) -> Record:
        """The best validation so far."""
        return self.history[self.best_index]

    @property
    def best_metrics(self) -> Record:
        """The `Eval|` metrics of `best_record`."""
        return {key: value for key, value in self.best_record.items() if key.startswith("Eval|")}

    def start_clock(self) -> None:
        """Start counting `seconds`, once the run's processes and its logging are ready."""
        self._start_time = _read_clock()

    def add_record(self, record: Record) -> None:
        """Append a validation to the history."""
        self.history.append(record)
        metric = self.task.config.metric
        if record[metric] > self.best_record[metric]:
            self.best_index = len(self.history) - 1

    def build_checkpoint(self) -> dict[str, Tensor]:
        """Return the `last` checkpoint of the current step."""
        return build_checkpoint(self.task.model, self.task.optimizer, self.task.step, self.seconds)

    def restore(self, checkpoint: Mapping[str, Tensor], history: list[Record]) -> None:
        """Load `checkpoint`, and the records of `history` up to its step, into a new state."""
        self.task.step, seconds = restore_checkpoint(
            self.task.model, self.task.optimizer, checkpoint
        )
        for record in history:
            if record["step"] <= self.task.step:
                self.add_record(record)
                seconds = max(seconds, record["seconds"])
        self._restored_seconds = seconds


def _read_clock() -> float:
    return time.monotonic() - get_compile_seconds()
