"""Finds the run that `resume` refers to, and checks that its options are unchanged."""

from typing import Any

from neuralkg_sf.config.options import ALL_DEVICES, Config
from neuralkg_sf.errors import UserError
from neuralkg_sf.runs.directory import RunDirectory
from neuralkg_sf.training.initialization import check_trainable
from neuralkg_sf.training.options import resolve_options

# Options that change neither the steps of a run nor which of its states is best.
_CHANGEABLE_OPTIONS = {
    "output_dir",
    "resume",
    "accelerator",
    "backend",
    "checkpoint_seconds",
    "max_time",
    "early_stop_patience",
    "limit_test_batches",
    "use_wandb",
}


def find_run_to_resume(config: Config) -> RunDirectory | None:
    """Return the run in `output_dir` if `resume` is set; None if a new run starts.

    Raises:
        UserError: If `resume` is set without `output_dir`.
    """
    if not config.runtime.resume:
        return None
    if (output_dir := config.runtime.output_dir) is None:
        raise UserError("resume needs output_dir: the directory of the run to resume.")
    return RunDirectory.open(output_dir) if RunDirectory.exists(output_dir) else None


def check_not_pretraining(directory: RunDirectory) -> None:
    """Raise `UserError` if `directory` holds a pretraining run, which `train` cannot resume."""
    if "pretraining" in directory.read_metadata():
        raise UserError(f"{directory.path} is a pretraining run. Resume it with pretrain.")


def resolve_resumed_config(directory: RunDirectory, given: dict[str, Any]) -> Config:
    """Return a stored run's options, overridden by those in `given`.

    Raises:
        UserError: If an option in `given` would change the run's result.
    """
    stored_config = directory.read_config()
    check_trainable(stored_config, directory.path)
    stored = stored_config.as_options()
    # An option that is left to be resolved again keeps the value that the run resolved.
    resolved = {key: stored[key] for key in ("max_epochs", "check_per_epoch") if not given.get(key)}
    config = resolve_options(stored, given, resolved)
    if config.runtime.devices == ALL_DEVICES:
        config = config.replace(devices=stored_config.runtime.local_process_count)
    changeable = set(_CHANGEABLE_OPTIONS)
    if config.runtime.local_process_count == stored_config.runtime.local_process_count:
        changeable.add("devices")  # Other GPUs, but as many.
    changes = [
        f"{key} ({stored.get(key)} → {value})"
        for key, value in config.as_options().items()
        if key not in changeable and stored.get(key) != value
    ]
    if changes:
        raise UserError(f"Cannot resume {directory.path} with a changed {', '.join(changes)}.")
    return config
