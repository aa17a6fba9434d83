"""Chooses the values of a sweep's trials, and summarizes their results."""

from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from neuralkg_sf.experiments.hyperband import Losses
from neuralkg_sf.experiments.sweep_file import Metric, Sweep

_RANDOM_STARTUP_TRIAL_COUNT = 5


def create_trial(study: optuna.Study, sweep: Sweep) -> optuna.Trial:
    """Start a new trial. The caller must hold the sweep's plan lock."""
    trials = study.get_trials(deepcopy=False)
    if not any(trial.state == TrialState.WAITING for trial in trials):
        if sweep.file.method == "grid":
            study.enqueue_trial({}, user_attrs={"swept": sweep.file.get_grid_point(len(trials))})
        elif sweep.file.method == "bayes":
            study.enqueue_trial(_propose_coordinates(sweep, trials))
    return study.ask()


def get_swept_values(sweep: Sweep, trial: optuna.Trial) -> dict[str, Any]:
    """Return a trial's value for each parameter. A resumed trial gets the same values."""
    if "swept" not in trial.user_attrs:
        trial.set_user_attr("swept", _suggest_values(sweep, trial))
    return trial.user_attrs["swept"]


def get_losses(trial: FrozenTrial, metric: Metric) -> Losses:
    """Return a trial's metric at each validation, negated if higher is better."""
    return {step: metric.sign * value for step, value in trial.intermediate_values.items()}


def get_trial_result(trial: FrozenTrial, metric: Metric) -> float | None:
    """Return a finished trial's metric, or a stopped trial's best; None for any other trial."""
    if trial.state == TrialState.PRUNED:
        return metric.sign * min(get_losses(trial, metric).values())
    return trial.value


def list_observations(trials: list[FrozenTrial], metric: Metric) -> list[tuple[FrozenTrial, float]]:
    """Return the trials that Bayesian search learns from, each with its loss.

    A failed trial's loss is imputed as `metric.impute` says, and is the worst loss of any trial if
    it has no validation. With `metric.impute_while_running`, a running trial has its best so far.
    """
    histories = [get_losses(trial, metric) for trial in trials]
    worst_loss = max((loss for losses in histories for loss in losses.values()), default=None)
    includes_running = metric.impute_while_running not in ("false", False)
    observations = []
    for trial, losses in zip(trials, histories, strict=True):
        best_loss, loss = min(losses.values(), default=worst_loss), None
        if (result := get_trial_result(trial, metric)) is not None:
            loss = metric.sign * result
        elif trial.state == TrialState.FAIL:
            latest_loss = losses[max(losses)] if losses else worst_loss
            loss = {"worst": worst_loss, "best": best_loss, "latest": latest_loss}[metric.impute]
        elif trial.state == TrialState.RUNNING and includes_running:
            loss = best_loss
        if loss is not None:
            observations.append((trial, loss))
    return observations


def _suggest_values(sweep: Sweep, trial: optuna.Trial) -> dict[str, Any]:
    return {name: each.suggest_value(trial, name) for name, each in sweep.file.parameters.items()}


def _propose_coordinates(sweep: Sweep, trials: list[FrozenTrial]) -> dict[str, Any]:
    """Run TPE on a temporary study, since it ignores failed trials and ranks stopped ones last."""
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_STARTUP_TRIAL_COUNT)
    surrogate = optuna.create_study(sampler=sampler, direction="minimize")
    surrogate.add_trials(
        optuna.create_trial(params=trial.params, distributions=trial.distributions, value=loss)
        for trial, loss in list_observations(trials, sweep.metric)
    )
    proposal = surrogate.ask()
    _suggest_values(sweep, proposal)
    return proposal.params
