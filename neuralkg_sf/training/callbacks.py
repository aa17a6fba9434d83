"""The Lightning callbacks that run between training steps.

Lightning's `ModelCheckpoint` writes pickles, and its `EarlyStopping` keeps its state in them, so
those two are replaced here.
"""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Timer
from torch import Tensor, nn

from neuralkg_sf import distributed
from neuralkg_sf.console import format_duration, format_metrics, log_status
from neuralkg_sf.errors import STOP_SIGNALS, DivergedError, InterruptedRun
from neuralkg_sf.models.registry import MODELS
from neuralkg_sf.runs.checkpoint import copy_to_cpu, copy_weights
from neuralkg_sf.runs.directory import Record, RunDirectory, TensorFile
from neuralkg_sf.training.module import TrainingModule
from neuralkg_sf.training.state import TrainingState

# Reading the loss waits for the GPU. It is read when either interval has passed.
LOSS_READ_STEPS = 50
LOSS_READ_SECONDS = 1.0

# Receives a validation's record, and the `Eval|` metrics of the best validation so far.
ValidationHook = Callable[[Record, Record], None]


class LossMonitor(Callback):
    """Sums the loss on its device, and periodically reads it to detect divergence.

    Attributes:
        show_progress: Receives the step, the total steps and the recent loss at each read.
    """

    def __init__(self, task: TrainingModule) -> None:
        self._task = task
        self.show_progress: Callable[[int, int, str], None] = lambda *_: None
        self._unread_sum: Tensor | float = 0.0
        self._unread_count = 0
        self._read_time = -math.inf
        self._sum, self._count = 0.0, 0

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        self._unread_sum = self._unread_sum + outputs["loss"]
        self._unread_count += 1
        is_overdue = time.monotonic() - self._read_time >= LOSS_READ_SECONDS
        if self._unread_count >= LOSS_READ_STEPS or is_overdue:
            self.check_loss()

    def check_loss(self) -> None:
        """Read the losses since the last call.

        Raises:
            DivergedError: If one is not finite.
        """
        if not self._unread_count:
            return
        step, loss_sum = self._task.step, float(self._unread_sum)
        if not math.isfinite(loss_sum):
            raise DivergedError(
                f"Training diverged: the loss is {loss_sum} at step {step}. Lower lr."
            )
        self.show_progress(
            step, self._task.total_steps, f"loss {loss_sum / self._unread_count:.4f}"
        )
        self._sum += loss_sum
        self._count += self._unread_count
        self._unread_sum, self._unread_count, self._read_time = 0.0, 0, time.monotonic()

    def pop_statistics(self) -> Record:
        """Return the mean loss since the last call as `Train|loss`, if there was a step."""
        self.check_loss()
        statistics = {"Train|loss": self._sum / self._count} if self._count else {}
        self._sum, self._count = 0.0, 0
        return statistics


class CheckpointWriter(Callback):
    """Writes a run's changed files every `checkpoint_seconds`, and on request.

    Validation results are written before any later checkpoint, so a kill between two files loses
    nothing.

    Args:
        state: Its current step and history must be in `directory` already.
        loss_monitor: Checked before each checkpoint, so that no diverged state is written.
        directory: None in a worker process, which writes nothing.
        checkpoint_name: The file of the checkpoint.
    """

    def __init__(
        self,
        state: TrainingState,
        loss_monitor: LossMonitor,
        directory: RunDirectory | None,
        checkpoint_name: TensorFile = "last",
    ) -> None:
        self._checkpoint_name = checkpoint_name
        self._state = state
        self._loss_monitor = loss_monitor
        self._directory = directory
        self._save_time = time.monotonic()
        self._saved_step = state.task.step
        self._saved_record_count = len(state.history)
        self._unsaved_best_weights: dict[str, Tensor] | None = None

    def on_train_batch_end(self, *_: Any) -> None:
        if time.monotonic() - self._save_time > self._state.task.config.runtime.checkpoint_seconds:
            self.save_checkpoint()

    def set_best_weights(self, model: nn.Module) -> None:
        """Copy the weights of `model`, for the next `save_results`."""
        if self._directory:
            self._unsaved_best_weights = copy_weights(model, self._state.task.step)

    def save_results(self) -> None:
        """Write the best weights and the history, if they have changed."""
        if self._directory is None or self._saved_record_count == len(self._state.history):
            return
        if self._unsaved_best_weights is not None:
            # A resumed run's earlier metrics and refit describe the weights that are replaced now.
            (self._directory.path / "metrics.json").unlink(missing_ok=True)
            self._directory.remove_tensors("refit_last")
            self._directory.remove_tensors("refit")
            self._directory.write_tensors("best", self._unsaved_best_weights)
            self._unsaved_best_weights = None
        self._directory.write_json("history.json", self._state.history)
        self._saved_record_count = len(self._state.history)

    def save_checkpoint(self) -> None:
        """Write the results and the `last` checkpoint, if they have changed."""
        self._loss_monitor.check_loss()
        self.save_results()
        if self._directory and self._saved_step != self._state.task.step:
            self._directory.write_tensors(self._checkpoint_name, self._state.build_checkpoint())
        self._saved_step, self._save_time = self._state.task.step, time.monotonic()


class SignalHandler(Callback):
    """Defers SIGINT and SIGTERM to the next point from which the run can resume.

    Args:
        writer: Saves the checkpoint before the run ends.
        directory: None in a worker process, which ignores both signals.
    """

    def __init__(self, writer: CheckpointWriter, directory: RunDirectory | None) -> None:
        self._writer = writer
        self._directory = directory
        self._signal_number: int | None = None

    @contextmanager
    def catch_signals(self) -> Iterator[None]:
        """Install the handlers, and restore the previous ones on exit."""
        previous_handlers = self._install_handlers()
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    def raise_if_signalled(self) -> None:
        """Raise `InterruptedRun` if a signal has arrived."""
        if self._directory and self._signal_number is not None:
            raise InterruptedRun(self._signal_number, self._directory.path)

    def on_train_start(self, *_: Any) -> None:
        self._install_handlers()  # The Trainer has installed its own SIGTERM handler.

    def on_train_batch_end(self, *_: Any) -> None:
        if self._signal_number is not None:
            self._writer.save_checkpoint()
            self.raise_if_signalled()

    def _install_handlers(self) -> dict[int, Any]:
        if threading.current_thread() is not threading.main_thread():
            return {}
        handler = self._handle_signal if self._directory else signal.SIG_IGN
        return {number: signal.signal(number, handler) for number in STOP_SIGNALS}

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        # A repeated signal ends the run at once. W&B stops a trial with one signal of each kind.
        if signal_number == self._signal_number:
            self.raise_if_signalled()
        self._signal_number = signal_number


class Validator(Callback):
    """Validates every `check_per_epoch` epochs, and passes each result to `hooks`.

    An exception from a hook ends the run, after its state has been saved.
    """

    def __init__(
        self,
        state: TrainingState,
        dataset: Any,
        loss_monitor: LossMonitor,
        writer: CheckpointWriter,
        signal_handler: SignalHandler,
        hooks: Sequence[ValidationHook],
    ) -> None:
        self._state = state
        self._dataset = dataset
        self._loss_monitor = loss_monitor
        self._writer = writer
        self._signal_handler = signal_handler
        self._hooks = hooks
        task = state.task
        self._interval = (task.config.trainer.check_per_epoch or 1) * task.steps_per_epoch

    def on_train_batch_end(self, *_: Any) -> None:
        self.validate_if_due()

    def validate_if_due(self) -> None:
        """Validate if the current step ends a validation interval, or starts a fine-tuning.

        Fine-tuning therefore never ends below the pretrained weights' validation result.
        """
        step, config = self._state.task.step, self._state.task.config
        is_pretrained = MODELS[config.model_name].accepts_new_relations
        if step % self._interval == 0 and (step or is_pretrained and config.trainer.checkpoint_dir):
            self.validate()

    def validate(self) -> None:
        """Validate the current step, unless the history has it."""
        state, task = self._state, self._state.task
        if state.history and state.history[-1]["step"] == task.step:
            return
        loss_statistics = self._loss_monitor.pop_statistics()
        if not task.has_fast_validation:
            self._writer.save_checkpoint()
        model = task.get_native_model()
        record = self._evaluate(model) | loss_statistics
        state.add_record(record)
        if state.best_record is record:
            self._writer.set_best_weights(model)
        if not task.has_fast_validation:
            self._writer.save_results()
            position = f"epoch {record['epoch']:.4g}, {format_duration(state.seconds)}"
            log_status("Valid", f"{format_metrics(record, 'Eval')}  [{position}]")
        try:
            for hook in self._hooks:
                hook(record, state.best_metrics)
        except Exception:
            self._writer.save_checkpoint()
            raise

    def _evaluate(self, model: nn.Module) -> Record:
        state, task = self._state, self._state.task
        if distributed.get_world_size() > 1:  # All processes use the main one's BatchNorm buffers.
            buffers = copy_to_cpu(dict(model.named_buffers()))
            model.load_state_dict(distributed.broadcast_object(buffers), strict=False)
        on_batch_end = self._signal_handler.raise_if_signalled
        return {
            "step": task.step,
            "epoch": task.step / task.steps_per_epoch,
            "validation": len(state.history) + 1,
            **task.evaluate(model, self._dataset, "Eval", on_batch_end),
            **({} if task.gate is None else task.gate.get_statistics()),
            "seconds": state.seconds,
        }


class EarlyStopping(Callback):
    """Stops after `early_stop_patience` validations without improvement."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state

    def should_stop(self) -> bool:
        """Return whether the history meets the stopping condition."""
        validations_since_best = len(self._state.history) - 1 - self._state.best_index
        return validations_since_best >= self._state.task.config.trainer.early_stop_patience

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop |= self.should_stop()


class TimeLimit(Timer):
    """Lightning's `Timer` for `max_time`, on the run's own clock."""

    def __init__(self, state: TrainingState) -> None:
        super().__init__(state.task.config.trainer.max_time, verbose=False)
        self._state = state

    def time_elapsed(self, stage: str = "train") -> float:
        return self._state.seconds
