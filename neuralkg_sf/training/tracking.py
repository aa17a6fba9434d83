"""Weights & Biases: logging, and trials of a sweep agent. `wandb` is imported only when used."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from neuralkg_sf.bridge.options import NEURALKG_ONLY_KEYS
from neuralkg_sf.config.options import Config
from neuralkg_sf.config.sources import read_yaml
from neuralkg_sf.errors import InterruptedRun, UserError, ignore_stop_signals
from neuralkg_sf.models.configuration import list_options
from neuralkg_sf.runs.directory import DEFAULT_ROOT, Record, RunDirectory

_DEFAULT_PROJECT = "NeuralKG"


def get_agent_options(output_dir: str | None) -> dict[str, Any]:
    """Return the options that a W&B agent implies; none if no agent started this process.

    A trial logs to W&B, and has its own directory, which it resumes when the agent runs it again.

    Args:
        output_dir: The requested directory, which becomes the parent of the trial's.
    """
    if (trial_id := _get_trial_id()) is None:
        return {}
    path = Path(output_dir, trial_id) if output_dir else _find_unfinished_trial(trial_id)
    run_options = {"output_dir": path and str(path), "resume": path is not None}
    return _read_swept_false_values() | run_options | {"use_wandb": True}


@contextmanager
def track_run(
    config: Config, dataset_label: str, directory: RunDirectory
) -> Iterator[Callable[[Record, Record], None]]:
    """Start or resume the W&B run of `directory`, if `use_wandb` is set.

    Yields:
        `log_metrics(record, summary)`, which adds `record` to the history and sets the summary.

    Raises:
        UserError: If W&B does not start.
    """
    if not config.runtime.use_wandb:
        yield lambda record, summary: None
        return
    run = _start_run(config, dataset_label, directory)

    def log_metrics(record: Record, summary: Record) -> None:
        run.log(dict(record))
        # A sweep ranks trials by the summary, which would otherwise hold the last values.
        run.summary.update(summary)

    exit_code = 1
    try:
        if not run.disabled:
            identity = {"id": run.id, "project": run.project, "entity": run.entity}
            directory.update_metadata(wandb={key: v for key, v in identity.items() if v})
        yield log_metrics
        exit_code = 0
    except InterruptedRun as interruption:
        if _get_trial_id():
            # An agent stops a trial with a signal. Any other exit status than 0 would count as a
            # failure, for the agent and for Bayesian search.
            interruption.code = 0
            ignore_stop_signals()  # W&B may send both; the second must not interrupt the exit.
        exit_code = int(interruption.code or 0)
        raise
    finally:
        run.finish(exit_code)


def _start_run(config: Config, dataset_label: str, directory: RunDirectory) -> Any:
    import wandb

    if _get_trial_id():  # The agent's environment variables identify the run.
        settings = {"resume": "allow"}
    else:
        settings = {} if "WANDB_PROJECT" in os.environ else {"project": _DEFAULT_PROJECT}
        if identity := _read_run_identity(directory):
            settings |= identity | {"resume": "allow"}
    try:
        return wandb.init(
            name=f"{config.model_name}_{dataset_label}_{config.trainer.lr}",
            config=config.as_options() | {"output_dir": str(directory.path)},
            dir=directory.path,
            **settings,  # type: ignore[arg-type]
        )
    except wandb.Error as error:
        raise UserError(
            f"W&B did not start: {error} Then resume with --output_dir {directory.path} --resume."
        ) from error


def _read_run_identity(directory: RunDirectory) -> dict[str, str]:
    """Return the `id`, and if known the `project` and `entity`, of the directory's W&B run."""
    if identity := directory.read_metadata().get("wandb"):
        return identity
    # Format 1 did not record it. W&B's own logs are in wandb/run-<time>-<id>/run-<id>.wandb.
    logs = sorted(directory.path.glob("wandb/*run-*-*/run-*.wandb"))
    return {"id": logs[-1].stem.removeprefix("run-")} if logs else {}


def _get_trial_id() -> str | None:
    return (os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID")) or None


def _find_unfinished_trial(trial_id: str) -> Path | None:
    for metadata_path in DEFAULT_ROOT.glob("*/*/*/*/run.json"):
        directory = RunDirectory(metadata_path.parent)
        with suppress(UserError):  # Another run's damaged file is no error of this trial.
            is_same_trial = _read_run_identity(directory).get("id") == trial_id
            if is_same_trial and not directory.has_metrics():
                return directory.path
    return None


def _read_swept_false_values() -> dict[str, bool]:
    """Return the options that are swept to false, which `${args_no_boolean_flags}` omits."""
    path = os.environ.get("WANDB_SWEEP_PARAM_PATH", "")
    parameters = read_yaml(path) if os.path.isfile(path) else {}
    # Any other parameter belongs to the user's own program.
    names = parameters.keys() & {*list_options(), *NEURALKG_ONLY_KEYS}
    return {name: False for name in names if parameters[name]["value"] is False}
