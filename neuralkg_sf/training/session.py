"""Creates or resumes a run, and trains it."""

import platform
from pathlib import Path

import torch

from neuralkg_sf import __version__
from neuralkg_sf.bridge.engine_options import select_engine_device_type
from neuralkg_sf.config.options import Config
from neuralkg_sf.config.sources import Source
from neuralkg_sf.data.io.entity_tables import EntityTable
from neuralkg_sf.data.io.tables import TableSource
from neuralkg_sf.data.labels import resolve_entity_table
from neuralkg_sf.data.loading import get_dataset_label
from neuralkg_sf.evaluation.splits import choose_device
from neuralkg_sf.memory import reuse_freed_memory, translate_oom_error
from neuralkg_sf.ops.backend import get_backend_name, use_backend
from neuralkg_sf.runs.directory import Record, RunDirectory
from neuralkg_sf.runs.entity_file import load_entity_table, store_entity_table
from neuralkg_sf.runs.revision import get_code_revision
from neuralkg_sf.training import fit, launch
from neuralkg_sf.training.callbacks import ValidationHook
from neuralkg_sf.training.data_changes import check_data_unchanged, compute_data_checksum
from neuralkg_sf.training.devices import (
    get_launched_process_count,
    get_process_device,
    resolve_devices,
    use_device,
)
from neuralkg_sf.training.initialization import Initialization, resolve_initialization
from neuralkg_sf.training.options import find_unused_options, merge_options, resolve_options
from neuralkg_sf.training.resume import (
    check_not_pretraining,
    find_run_to_resume,
    resolve_resumed_config,
)
from neuralkg_sf.training.state import TrainingState
from neuralkg_sf.training.summary import log_run_summary
from neuralkg_sf.training.tracking import track_run

_MEMORY_OPTIONS = ("train_bs", "num_neg", "emb_dim", "num_layers")


def train(
    *sources: Source,
    frames: "dict[str, TableSource] | None" = None,
    on_validation: ValidationHook = lambda record, best: None,
) -> Path:
    """Train and test a model. This tunes the process's allocator with `reuse_freed_memory`.

    Args:
        *sources: Mappings of options; the last wins.
        frames: DataFrames that replace the files in the options of the same name.
        on_validation: Called with each validation's record and the best `Eval|` metrics so far.
            Its exception stops the run, which stays resumable, and reaches the caller.

    Returns:
        The run directory.

    Raises:
        UserError: If an option or the data is invalid, memory runs out, or training diverges.
        InterruptedRun: On SIGINT or SIGTERM.
    """
    frames, requested = frames or {}, resolve_options(*sources)
    reuse_freed_memory()
    if launch.is_worker():
        fit.run_worker(_select_device_type(requested))
        raise SystemExit(0)
    directory, frame = find_run_to_resume(requested), frames.get("data_path")
    if directory is None:
        start = resolve_initialization(*sources, frame=frame)
    else:
        check_not_pretraining(directory)
        stored_config = resolve_resumed_config(directory, merge_options(*sources))
        start = Initialization(stored_config, directory.read_dataset())
        check_data_unchanged(directory, start.config, start.dataset, frame)
    # torchrun's workers select the device type without the stored options, and all must agree.
    device_type = _select_device_type(requested if get_launched_process_count() else start.config)
    config, dataset = resolve_devices(start.config, device_type), start.dataset
    device = get_process_device(config.runtime, device_type)
    label = get_dataset_label(config.data, config.task)
    *memory_options, last_option = (key for key in _MEMORY_OPTIONS if key in config.option_names)
    with (
        translate_oom_error(f"{', '.join(memory_options)} or {last_option}"),
        use_device(device),
        use_backend(config.runtime.backend),
        torch.random.fork_rng([device] if device_type == "cuda" else []),
    ):
        metadata = {"dataset": label, **describe_environment(device)}
        if directory is None:
            metadata["data_sha256"] = compute_data_checksum(config, frame)
        task = fit.build_task(config, dataset, device)
        vectors = frames.get("initial_vectors", config.trainer.initial_vectors)
        start_notes = [] if directory else start.apply(task.model, vectors)
        entity_table = None if directory else _find_entity_table(start, label, frames, sources)
        directory = directory or RunDirectory.create(config, label)
        with directory.lock():
            state = TrainingState(task)
            store_entity_table(directory, entity_table)
            prepare_directory(directory, state, start, metadata)
            unused = find_unused_options(task.config, *sources)
            model = task.get_native_model()
            log_run_summary(task.config, label, dataset, model, directory.path, start_notes, unused)
            train_and_record(state, start, directory, label, on_validation)
    return directory.path


def _find_entity_table(
    start: Initialization, label: str, frames: "dict[str, TableSource]", sources: tuple[Source, ...]
) -> EntityTable | None:
    """Return a new run's labels and types: the user's, a known dataset's, or `checkpoint_dir`'s."""
    config = start.config
    if config.classifies_nodes:
        return None
    source = frames.get("entity_table", merge_options(*sources).get("entity_table"))
    dataset_name = label if config.data.data_path is None else None
    table = resolve_entity_table(source, start.dataset, dataset_name, config.data.encoding)
    if table is None and (path := config.trainer.checkpoint_dir) and RunDirectory.exists(path):
        return load_entity_table(RunDirectory.open(path))
    return table


def prepare_directory(
    directory: RunDirectory, state: TrainingState, start: Initialization, metadata: Record
) -> None:
    """Restore `state` from an existing run, or write the files of a new one."""
    if RunDirectory.exists(directory.path):
        state.restore(directory.read_tensors("last"), directory.read_history())
        directory.upgrade_format()
        directory.write_config(state.task.config)
    else:
        directory.write_config(state.task.config)
        directory.write_tensors("last", state.build_checkpoint())
        directory.finish_setup(start.dataset, metadata)


def train_and_record(
    state: TrainingState,
    start: Initialization,
    directory: RunDirectory,
    label: str,
    on_validation: ValidationHook,
) -> None:
    """Train `state` on the dataset of `start`, and write metrics.json."""
    with track_run(state.task.config, label, directory) as log_metrics:
        hooks = [log_metrics, on_validation]
        metrics = fit.run_main_process(state, start.dataset, directory, hooks)
        directory.write_json("metrics.json", metrics)
        log_metrics({key: v for key, v in metrics.items() if key.startswith("Test|")}, metrics)


def _select_device_type(config: Config) -> str:
    return select_engine_device_type(config, choose_device(config.runtime.accelerator).type)


def describe_environment(device: torch.device) -> Record:
    """Return the entries of run.json about the software and the hardware."""
    return {
        "neuralkg_sf": __version__,
        "revision": get_code_revision(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "device": device.type,
        "threads": torch.get_num_threads(),
        "backend": get_backend_name(device),
    }
