"""Runs a sweep, with its trials stored by Optuna. Workers may share one, and may be killed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import optuna
from optuna.storages.journal import JournalStorage
from optuna.trial import FrozenTrial, TrialState
from pandas import DataFrame
from sqlalchemy.exc import SQLAlchemyError

from neuralkg_sf.config.options import TrainerOptions
from neuralkg_sf.console import format_metrics, log_status
from neuralkg_sf.errors import UserError
from neuralkg_sf.experiments.journal import Journal
from neuralkg_sf.experiments.strict_file import MAX_RUN_COUNT
from neuralkg_sf.experiments.sweep_file import Metric, Sweep
from neuralkg_sf.experiments.sweep_search import (
    create_trial,
    get_losses,
    get_swept_values,
    get_trial_result,
)
from neuralkg_sf.experiments.workers import (
    PLAN_LOCK,
    create_shared_directory,
    get_lock,
    try_acquire_lock,
    try_train,
)
from neuralkg_sf.runs.directory import Record, RunDirectory

_DEFAULT_TRIAL_COUNT = 20
_STATE_LABELS = {
    TrialState.COMPLETE: "finished",
    TrialState.PRUNED: "stopped early",
    TrialState.FAIL: "failed",
    TrialState.RUNNING: "running",
}


def run_sweep(
    sweep: Sweep,
    output_dir: str | None = None,
    storage: str | None = None,
    count: int | None = None,
) -> DataFrame:
    """Run the trials that are neither finished nor held by another worker.

    Args:
        sweep: The result of `read_sweep`.
        output_dir: The sweep's directory; by default `output/sweeps/<name>`.
        storage: The URL of an Optuna database, instead of `trials.log` in that directory.
        count: The maximum number of trials of all workers, instead of the file's `run_cap`.

    Returns:
        A row for each trial, best first: `trial`, the varied parameters, the metric, `state` and
        `directory`.

    Raises:
        UserError: If a grid without a cap exceeds the limit, if the directory or the storage
            cannot be opened, or if it holds a different sweep.
    """
    trial_limit = _get_trial_limit(sweep, count)
    directory = create_shared_directory(output_dir or Path("output", "sweeps", sweep.name))
    with get_lock(directory, PLAN_LOCK):
        study = _open_study(sweep, directory, storage)
    while True:
        with _claim_trial(study, sweep, directory, trial_limit) as trial:
            if trial is None:
                return _build_trial_table(study, sweep, directory)
            _run_trial(study, sweep, trial, directory)


def report_best(sweep: Sweep, trials: DataFrame) -> None:
    """Print the best finished trial in the table from `run_sweep`, and its test metrics.

    Raises:
        UserError: If no trial has finished, and none is running.
    """
    finished = trials[trials["state"] == "finished"]
    if (trials["state"] == "running").any():
        log_status("Note", "other workers are still running trials, so the best one may change")
    elif finished.empty:
        raise UserError("No trial finished.")
    if not finished.empty:
        run = RunDirectory(finished["directory"].iloc[0])
        log_status("Best", f"{run.path}, selected on {sweep.metric.name}")
        log_status("Test", format_metrics(run.read_json("metrics.json"), "Test"))


def _get_trial_limit(sweep: Sweep, count: int | None) -> int:
    if count is not None and count < 1:
        raise UserError(f"Bad value {count} for count: expected at least 1.")
    cap = count or sweep.file.run_cap
    if sweep.file.method != "grid":
        return cap or _DEFAULT_TRIAL_COUNT
    point_count = sweep.file.count_grid_points()
    if cap is None and point_count > MAX_RUN_COUNT:
        raise UserError(
            f"The grid exceeds the limit of {MAX_RUN_COUNT:,} trials. Set run_cap or --count."
        )
    return min(point_count, cap or point_count)


def _open_storage(directory: Path, url: str | None) -> optuna.storages.BaseStorage:
    if url is None:
        return JournalStorage(Journal(directory))
    try:
        return optuna.storages.RDBStorage(url)
    except (SQLAlchemyError, ImportError) as error:
        raise UserError(f"Cannot open the storage: {str(error).splitlines()[0]}") from error


def _open_study(sweep: Sweep, directory: Path, storage: str | None) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        storage=_open_storage(directory, storage),
        sampler=optuna.samplers.RandomSampler(),
        study_name=directory.resolve().name,
        direction=sweep.metric.goal,
        load_if_exists=True,
    )
    plan = _serialize_plan(sweep)
    if study.user_attrs.get("plan", plan) != plan:
        raise UserError(f"{directory} holds a sweep with other options. Choose another output_dir.")
    study.set_user_attr("plan", plan)
    return study


def _serialize_plan(sweep: Sweep) -> str:
    """Return what all workers must agree on. It is stored, so a change orphans existing sweeps."""
    range_keys = {"value", "values", "min", "max", "q", "distribution"}
    parameters = {
        name: range_keys | parameter.model_fields_set
        for name, parameter in sweep.file.parameters.items()
    }
    search = sweep.file.model_dump_json(
        include={"method": True, "parameters": parameters, "metric": {"name", "goal", "target"}}
    )
    return search + str([sorted(source.items()) for source in sweep.get_sources({})])


@contextmanager
def _claim_trial(
    study: optuna.Study, sweep: Sweep, directory: Path, trial_limit: int
) -> Iterator[optuna.Trial | None]:
    """Lock and yield a trial whose worker has died, or else a new one; None if there is neither."""
    with get_lock(directory, PLAN_LOCK):
        started, lock = _list_started_trials(study), None
        for stored in (each for each in started if each.state == TrialState.RUNNING):
            if lock := try_acquire_lock(directory, str(stored.number)):
                trial = optuna.Trial(study, stored._trial_id)
                break
        else:
            if len(started) < trial_limit and not _is_target_reached(sweep.metric, started):
                trial = create_trial(study, sweep)
                lock = try_acquire_lock(directory, str(trial.number))
    if lock is None:
        yield None
        return
    try:
        yield trial
    finally:
        lock.release()


def _list_started_trials(study: optuna.Study) -> list[FrozenTrial]:
    return study.get_trials(deepcopy=False, states=tuple(_STATE_LABELS))


def _is_target_reached(metric: Metric, trials: list[FrozenTrial]) -> bool:
    values = (trial.value for trial in trials if trial.state == TrialState.COMPLETE)
    return metric.target is not None and any(
        metric.sign * (value - metric.target) <= 0 for value in values if value is not None
    )


def _get_trial_path(directory: Path, number: int) -> Path:
    return directory / f"trial-{number}"


def _run_trial(study: optuna.Study, sweep: Sweep, trial: optuna.Trial, directory: Path) -> None:
    metric, hyperband = sweep.metric, sweep.file.early_terminate
    values = get_swept_values(sweep, trial)
    run = RunDirectory(_get_trial_path(directory, trial.number))
    log_status("Trial", f"{trial.number}: {', '.join(f'{k} {v}' for k, v in values.items())}")

    def record_validation(record: Record, best: Record) -> None:
        if metric.name not in best:
            raise UserError(f"metric.name is {metric.name}; expected one of {', '.join(best)}.")
        trial.report(record[metric.name], record["validation"])
        if hyperband is None:
            return
        histories = {each.number: get_losses(each, metric) for each in _list_started_trials(study)}
        losses = histories[trial.number]
        if hyperband.should_stop(losses, list(histories.values())):
            best_loss = metric.sign * best[metric.name]
            best_validation = min((i for i in losses if losses[i] == best_loss), default=1)
            if not _is_last_validation(run.read_config().trainer, record, best_validation):
                raise optuna.TrialPruned

    try:
        sources = sweep.get_sources(values)
        if try_train(sources, run.path, record_validation, reraise=(optuna.TrialPruned,)):
            study.tell(trial, run.read_json("metrics.json")[metric.name])
        else:
            study.tell(trial, state=TrialState.FAIL)
    except optuna.TrialPruned:
        study.tell(trial, state=TrialState.PRUNED)


def _is_last_validation(options: TrainerOptions, record: Record, best_validation: int) -> bool:
    """Return whether training ends at `record` anyway, so stopping it would save nothing."""
    max_time = options.max_time
    return (
        options.test_only
        or record["step"] == options.max_steps
        or record["epoch"] == options.max_epochs
        or record["validation"] - best_validation >= options.early_stop_patience
        or (max_time is not None and record["seconds"] >= max_time.total_seconds())
    )


def _build_trial_table(study: optuna.Study, sweep: Sweep, directory: Path) -> DataFrame:
    metric = sweep.metric
    varied = [name for name, each in sweep.file.parameters.items() if len(each.choices) != 1]
    rows = [
        {"trial": trial.number}
        | {name: trial.user_attrs.get("swept", {}).get(name) for name in varied}
        | {metric.name: get_trial_result(trial, metric), "state": _STATE_LABELS[trial.state]}
        | {"directory": _get_trial_path(directory, trial.number)}
        for trial in _list_started_trials(study)
    ]
    table = DataFrame(rows).astype({metric.name: float})
    return table.sort_values(metric.name, ascending=metric.goal == "minimize", kind="stable")
