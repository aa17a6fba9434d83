"""Combines runs on one graph into the run of an `Ensemble`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from neuralkg_sf.config.options import Config, EvaluationOptions
from neuralkg_sf.console import format_metrics, log_status, track_progress
from neuralkg_sf.data.dataset import SPLITS, Dataset, merge_generated_splits
from neuralkg_sf.errors import UserError, check_known_options
from neuralkg_sf.evaluation.frequency import evaluate_frequency_baseline, log_baseline
from neuralkg_sf.evaluation.ranking import limit_batch_size, sample_triples
from neuralkg_sf.evaluation.splits import choose_device, evaluate_split, select_triples
from neuralkg_sf.inference.ensemble_weights import compute_margins, fit_member_weights
from neuralkg_sf.memory import get_peak_memory_gb, translate_oom_error
from neuralkg_sf.models.configuration import build_config
from neuralkg_sf.models.ensemble import Ensemble
from neuralkg_sf.models.registry import build_model, get_model_options
from neuralkg_sf.ops.backend import use_backend
from neuralkg_sf.runs.checkpoint import copy_to_cpu, load_weights
from neuralkg_sf.runs.directory import Record, RunDirectory
from neuralkg_sf.runs.entity_file import copy_entity_table
from neuralkg_sf.runs.weight_transfer import transfer_weights
from neuralkg_sf.training.session import describe_environment

_OPTION_NAMES = ("accelerator", "backend", *EvaluationOptions.model_fields)
_MAX_FITTED_TRIPLES = 5000


@dataclass(frozen=True)
class _Member:
    """A member's run. `label` is its path as the user gave it."""

    label: str
    directory: RunDirectory
    config: Config
    dataset: Dataset

    @classmethod
    def open(cls, path: str | Path) -> Self:
        directory = RunDirectory.open(path)
        config = directory.read_config()
        if config.classifies_nodes:
            raise UserError(f"{path} classifies nodes, and an ensemble needs link-prediction runs.")
        if not directory.has_tensors("best"):
            raise UserError(f"{path} has not been validated yet. Continue it with --resume.")
        return cls(str(path), directory, config, directory.read_dataset())

    @property
    def has_graph(self) -> bool:
        """False for a pretrained model, which takes the other members' graph."""
        return len(self.dataset.train) > 0

    def read_weights(self, dataset: Dataset, prefers_refit: bool) -> dict[str, Tensor]:
        """Return the best weights, or the refit if it is preferred and exists, for `dataset`."""
        has_refit = prefers_refit and self.directory.has_tensors("refit")
        weights = self.directory.read_tensors("refit" if has_refit else "best")
        source = self.dataset if self.has_graph else dataset
        return transfer_weights(self.config, weights, source, dataset)


def create_ensemble(runs: Sequence[str | Path], output_dir: str | Path, **options: Any) -> Path:
    """Implement `neuralkg_sf.ensemble`, and return the new run's directory."""
    check_known_options(options, _OPTION_NAMES)
    if isinstance(runs, str | Path) or len(runs) < 2:
        raise UserError("An ensemble needs at least two runs.")
    members = [_Member.open(path) for path in runs]
    reference = next((member for member in members if member.has_graph), None)
    if reference is None:
        raise UserError("These runs are pretrained and have no graph. Add a run that has one.")
    dataset = _build_shared_dataset(reference, members)
    config = _build_ensemble_config(reference, members, options | {"output_dir": output_dir})
    device, label = choose_device(config.runtime.accelerator), _read_dataset_label(reference)
    directory = RunDirectory.create(config, label)
    with directory.lock(), use_backend(config.runtime.backend), translate_oom_error("eval_bs"):
        log_status("Data", f"{label}: {dataset.format_counts()}")
        start_time = time.monotonic()
        model = _build_ensemble(config, members, dataset).to(device)
        model.member_weights.copy_(_fit_weights(model, dataset, config.evaluation))
        for member, weight in zip(members, model.member_weights.tolist(), strict=True):
            log_status("Member", f"weight {weight:.3g}: {member.config.model_name}, {member.label}")
        _write_results(directory, model, dataset, config, start_time)
        _write_refit(directory, model, members, dataset, config)
        directory.write_config(config)
        sources = [member.label for member in members]
        metadata = {"dataset": label, **describe_environment(device), "members": sources}
        for member in reversed(members):  # The first member that has labels supplies them.
            copy_entity_table(member.directory, directory)
        directory.finish_setup(dataset, metadata)
    log_status("Run", str(directory.path))
    return directory.path


def _read_dataset_label(member: _Member) -> str:
    return member.directory.read_metadata()["dataset"]


def _build_shared_dataset(reference: _Member, members: Sequence[_Member]) -> Dataset:
    """Return the dataset of `reference`, with the inherited fingerprints of all members.

    Raises:
        UserError: If a member has other names or splits.
    """
    for member in members:
        if member.has_graph and (difference := _find_difference(member.dataset, reference.dataset)):
            raise UserError(
                f"{member.label} and {reference.label} have different {difference}, so one may "
                "have been trained on what the other holds out. Train every member on the same "
                "data, with the same holdout and split_seed."
            )
    inherited = [m.dataset.inherited for m in members if m.dataset.inherited is not None]
    return replace(
        reference.dataset, inherited=torch.cat(inherited).unique(dim=0) if inherited else None
    )


def _find_difference(dataset: Dataset, reference: Dataset) -> str | None:
    """Return what differs between two datasets, apart from their ids and their triples' order."""
    for kind in ("entities", "relations"):
        if set(getattr(dataset, kind)) != set(getattr(reference, kind)):
            return kind
    aligned = dataset.align_ids(reference, new_entities=False)
    for split in SPLITS:
        is_same_origin = (split in dataset.generated_splits) == (
            split in reference.generated_splits
        )
        first, second = (
            each.build_answer_index(getattr(each, split)) for each in (aligned, reference)
        )
        is_subset = second.contains(*getattr(aligned, split).T).all()
        if not (is_same_origin and is_subset and len(first) == len(second)):
            return f"{split} splits"
    return None


def _build_ensemble_config(
    reference: _Member, members: Sequence[_Member], options: dict[str, Any]
) -> Config:
    configs = [member.config for member in members]
    model_options = {
        "model_name": Ensemble.__name__,
        "num_layers": max(config.model.num_layers for config in configs),
        "emb_dim": sum(config.model.width for config in configs),
        "member_options": [
            {"model_name": config.model_name, **get_model_options(config)} for config in configs
        ],
    }
    return build_config(reference.config.data.model_dump(), model_options, options)


def _build_ensemble(
    config: Config, members: Sequence[_Member], dataset: Dataset, prefers_refit: bool = False
) -> Ensemble:
    ensemble = build_model(config, dataset)
    for model, member in zip(ensemble.members, members, strict=True):
        # The caches of edge scores are read only in training, so they stay empty.
        load_weights(model, model.state_dict() | member.read_weights(dataset, prefers_refit))
    return ensemble.eval()


@torch.no_grad()
def _fit_weights(model: Ensemble, dataset: Dataset, options: EvaluationOptions) -> Tensor:
    selected = sample_triples(select_triples(dataset, "valid", options), _MAX_FITTED_TRIPLES, 1)
    triples = dataset.add_inverse_triples(selected)
    triples = triples[triples[:, 1].argsort(stable=True)]  # Queries of one relation share work.
    scorer = model.encode(dataset.graph.to(model.member_weights.device))
    max_queries = min(options.eval_bs, scorer.max_queries)
    batch_size = limit_batch_size(max_queries, dataset.num_entities, scorer.device)
    with track_progress("Fitting") as on_progress:
        margins = compute_margins(scorer.members, dataset.known, triples, batch_size, on_progress)
    return fit_member_weights(margins)


def _write_results(
    directory: RunDirectory, model: Ensemble, dataset: Dataset, config: Config, start_time: float
) -> None:
    """Evaluate `model`, and store its weights, its one validation and its metrics."""
    validation = evaluate_split(model, dataset, config, "Eval")
    log_status("Valid", format_metrics(validation, "Eval"))
    test = evaluate_split(model, dataset, config, "Test")
    log_status("Test", format_metrics(test, "Test"))
    log_baseline(baseline := evaluate_frequency_baseline(dataset, config.evaluation))
    cost: Record = {"seconds": time.monotonic() - start_time}
    position = {"step": 0, "epoch": 0.0, "validation": 1}
    directory.write_tensors("best", copy_to_cpu(model.state_dict()))
    directory.write_json("history.json", [position | validation | cost])
    cost["peak_memory_gb"] = get_peak_memory_gb()
    directory.write_json("metrics.json", validation | test | baseline | cost)


def _write_refit(
    directory: RunDirectory,
    model: Ensemble,
    members: Sequence[_Member],
    dataset: Dataset,
    config: Config,
) -> None:
    """Store the ensemble of the members' refits, under the weights that were fitted without."""
    directory.remove_tensors("refit")  # An interrupted command may have left one.
    if any(member.directory.has_tensors("refit") for member in members):
        refit = _build_ensemble(config, members, merge_generated_splits(dataset), True)
        refit.member_weights.copy_(model.member_weights)
        directory.write_tensors("refit", copy_to_cpu(refit.state_dict()))
