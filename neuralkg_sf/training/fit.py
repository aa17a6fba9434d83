"""Trains a task on Lightning's Trainer and tests its best weights, in every process of a run."""

import logging
import os
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from neuralkg_sf import distributed
from neuralkg_sf.config.options import Config
from neuralkg_sf.console import format_duration, format_metrics, log_status, track_progress
from neuralkg_sf.data.dataset import Dataset, merge_generated_splits
from neuralkg_sf.data.episodes import Corpus
from neuralkg_sf.errors import ignore_stop_signals
from neuralkg_sf.evaluation.frequency import evaluate_frequency_baseline, log_baseline
from neuralkg_sf.memory import get_peak_memory_gb
from neuralkg_sf.models.registry import build_model
from neuralkg_sf.ops.backend import use_backend
from neuralkg_sf.runs.checkpoint import copy_weights, load_weights, remove_edge_caches
from neuralkg_sf.runs.directory import Record, RunDirectory
from neuralkg_sf.training import launch
from neuralkg_sf.training.callbacks import (
    CheckpointWriter,
    EarlyStopping,
    LossMonitor,
    SignalHandler,
    TimeLimit,
    ValidationHook,
    Validator,
)
from neuralkg_sf.training.devices import get_process_device, use_device
from neuralkg_sf.training.link_prediction import LinkPrediction
from neuralkg_sf.training.module import TrainingModule
from neuralkg_sf.training.neuralkg_task import build_neuralkg_task
from neuralkg_sf.training.node_classification import NodeClassification
from neuralkg_sf.training.pretraining import Pretraining
from neuralkg_sf.training.refit import build_refit_config
from neuralkg_sf.training.state import TrainingState


def build_task(config: Config, dataset: Any, device: torch.device) -> TrainingModule:
    """Return the LightningModule for the task and engine of `config`, with a new model."""
    if isinstance(dataset, Corpus):
        model = build_model(config, Dataset.from_names({}))
        return Pretraining(model, dataset, config, device).to(device)
    if config.runtime.engine == "neuralkg" and not config.classifies_nodes:
        return build_neuralkg_task(config, dataset).to(device)
    task_class = NodeClassification if config.classifies_nodes else LinkPrediction
    return task_class(build_model(config, dataset), dataset.to(device), config).to(device)


def run_main_process(
    state: TrainingState, dataset: Any, directory: RunDirectory, hooks: Sequence[ValidationHook]
) -> Record:
    """Train and test, together with any worker processes, and return the run's metrics.

    Args:
        state: The task, on its device. Its current step must be stored in `directory`.
        dataset: The task's dataset, on the CPU.
        directory: The locked run directory.
        hooks: Called after each validation.
    """
    config = state.task.config
    with launch.start_process_group(config.runtime, state.task.device.type):
        if distributed.get_world_size() > 1:
            distributed.broadcast_object((config, dataset, state.build_checkpoint(), state.history))
        state.start_clock()
        return _fit_and_test(state, dataset, directory, hooks)


def run_worker(device_type: str) -> None:
    """Receive a run from the main process, which alone prints, writes files and handles signals."""
    ignore_stop_signals()
    with launch.join_process_group(device_type), open(os.devnull, "w") as null_file:
        received: Any = distributed.broadcast_object(None)
        config, dataset, checkpoint, history = received
        device = get_process_device(config.runtime, device_type)
        with use_device(device), use_backend(config.runtime.backend), redirect_stdout(null_file):
            state = TrainingState(build_task(config, dataset, device))
            state.restore(checkpoint, history)
            state.start_clock()
            _fit_and_test(state, dataset, directory=None, hooks=())


def _fit_and_test(
    state: TrainingState,
    dataset: Any,
    directory: RunDirectory | None,
    hooks: Sequence[ValidationHook],
) -> Record:
    task = state.task
    loss_monitor, early_stopping = LossMonitor(task), EarlyStopping(state)
    writer = CheckpointWriter(state, loss_monitor, directory)
    signal_handler = SignalHandler(writer, directory)
    validator = Validator(state, dataset, loss_monitor, writer, signal_handler, hooks)
    callbacks = [loss_monitor, validator, writer, signal_handler, early_stopping]
    if task.config.trainer.max_time is not None:
        callbacks.append(TimeLimit(state))
    with signal_handler.catch_signals():
        if task.step:
            log_status("Resume", f"from step {task.step:,} of {task.total_steps:,}")
        validator.validate_if_due()  # The run may have been killed during this validation.
        if _get_stop_reason(task, early_stopping) is None:
            with track_progress("Training") as loss_monitor.show_progress:
                _run_trainer(task, callbacks)
        stop_reason = _get_stop_reason(task, early_stopping) or "max_time"
        validator.validate()
        writer.save_checkpoint()
        metrics = _test_best_weights(state, dataset, directory, signal_handler, stop_reason)
    _refit(state, dataset, directory)
    log_status("Done", f"in {format_duration(state.seconds)}")
    return metrics


def _refit(trained: TrainingState, dataset: Any, directory: RunDirectory | None) -> None:
    """Train the best weights on the generated splits too, and store the result as `refit`."""
    config = build_refit_config(trained, dataset)
    if config is None or distributed.broadcast_object(directory and directory.has_tensors("refit")):
        return
    task = build_task(config, merge_generated_splits(dataset), trained.task.device)
    state, checkpoint = TrainingState(task), None
    if directory and directory.has_tensors("refit_last"):
        checkpoint = directory.read_tensors("refit_last")
    if checkpoint := distributed.broadcast_object(checkpoint):
        state.restore(checkpoint, [])
    else:
        best_weights = distributed.broadcast_object(
            directory.read_tensors("best") if directory else {}
        )
        task.model.load_state_dict(remove_edge_caches(best_weights), strict=False)
    log_status("Refit", f"{task.total_steps:,} steps with the held-out data, for predictions only")
    loss_monitor = LossMonitor(task)
    writer = CheckpointWriter(state, loss_monitor, directory, "refit_last")
    signal_handler = SignalHandler(writer, directory)
    if task.step < task.total_steps:
        with signal_handler.catch_signals(), track_progress("Refit") as loss_monitor.show_progress:
            _run_trainer(task, [loss_monitor, writer, signal_handler])
    loss_monitor.check_loss()
    if directory:
        directory.write_tensors("refit", copy_weights(task.model, task.step))
        directory.remove_tensors("refit_last")


def _get_stop_reason(task: TrainingModule, early_stopping: EarlyStopping) -> str | None:
    """Return the option, other than `max_time`, that ends training at the current step."""
    if task.config.trainer.test_only:
        return "test_only"
    if task.step >= task.total_steps:
        return "max_steps" if task.step == task.config.trainer.max_steps else "max_epochs"
    return "early_stop_patience" if early_stopping.should_stop() else None


def _run_trainer(task: TrainingModule, callbacks: list[Callback]) -> None:
    """Run the remaining steps as one Lightning epoch."""
    device = task.device
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        # Advice on data loaders and devices, which does not apply to a sequence of step indices.
        warnings.filterwarnings("ignore", module="pytorch_lightning|neuralkg[.]")
        Trainer(
            **launch.get_trainer_settings(task.config.runtime, device.type),
            max_epochs=1,
            limit_val_batches=0,
            callbacks=callbacks,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        ).fit(task, datamodule=task.data)
    task.to(device)  # The Trainer moves it to the CPU.


def _test_best_weights(
    state: TrainingState,
    dataset: Any,
    directory: RunDirectory | None,
    signal_handler: SignalHandler,
    stop_reason: str,
) -> Record:
    task, config, best = state.task, state.task.config, state.best_record
    model = task.get_native_model()
    best_weights = directory.read_tensors("best") if directory else {}
    load_weights(model, distributed.broadcast_object(best_weights))
    best_result = f"{config.metric} {best[config.metric]:.4f} at epoch {best['epoch']:.4g}"
    log_status("Best", f"{best_result}; training was ended by {stop_reason}")
    if test := task.evaluate(model, dataset, "Test", signal_handler.raise_if_signalled):
        log_status("Test", format_metrics(test, "Test"))
    if isinstance(dataset, Dataset):
        test |= evaluate_frequency_baseline(dataset, config.evaluation)
        log_baseline(test)
    metrics = state.best_metrics | test
    metrics |= {"best_step": best["step"], "steps": task.step, "ended_by": stop_reason}
    if task.device.type == "cuda":
        metrics["peak_gpu_memory_gb"] = torch.cuda.max_memory_allocated(task.device) / 1e9
    return metrics | {"seconds": state.seconds, "peak_memory_gb": get_peak_memory_gb()}
