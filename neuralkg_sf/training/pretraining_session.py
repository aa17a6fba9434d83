"""Creates or resumes a pretraining run, whose directory holds weights and no graph."""

import hashlib
from pathlib import Path
from typing import Any

import torch

from neuralkg_sf.config.options import Config
from neuralkg_sf.config.pretraining import PretrainingOptions
from neuralkg_sf.config.sources import DATA_SOURCE_OPTIONS, Source, merge_sources
from neuralkg_sf.console import log_status
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.episodes import Corpus
from neuralkg_sf.data.loading import load_dataset
from neuralkg_sf.errors import UserError, check_known_options
from neuralkg_sf.evaluation.splits import choose_device
from neuralkg_sf.memory import reuse_freed_memory, translate_oom_error
from neuralkg_sf.models.configuration import build_config, list_options
from neuralkg_sf.models.registry import MODELS
from neuralkg_sf.ops.backend import use_backend
from neuralkg_sf.runs.directory import Record, RunDirectory
from neuralkg_sf.runs.migrations import IMPLICIT_PRETRAINING_OPTIONS
from neuralkg_sf.training import fit, launch, session
from neuralkg_sf.training.devices import get_process_device, resolve_devices, use_device
from neuralkg_sf.training.initialization import Initialization
from neuralkg_sf.training.resume import find_run_to_resume, resolve_resumed_config
from neuralkg_sf.training.state import TrainingState

_LABEL = "pretraining"
_DEFAULTS = {
    "model_name": "RuleNBFNet",
    "optimizer": "soap",
    "lr": 0.002,
    "warmup_epoch": 0.2,
    "max_epochs": 10,
    "check_per_epoch": 1,
}
# Episodes replace one graph's sampler, so these options would have no effect.
_FIXED_OPTIONS = {
    **dict.fromkeys(DATA_SOURCE_OPTIONS),
    "loss_name": "all_softmax",
    "message_graph": "without_batch",
    "answers_compete": False,
    "engine": "native",
    "test_only": False,
}


def pretrain(*sources: Source) -> Path:
    """Pretrain a model on several graphs, and return the run directory.

    Args:
        *sources: Mappings of training options and `PretrainingOptions`; the last wins.

    Raises:
        UserError: If an option or a graph is invalid, memory runs out, or training diverges.
        InterruptedRun: On SIGINT or SIGTERM.
    """
    given = merge_sources(*sources)
    check_known_options(given, [*list_options(), *PretrainingOptions.model_fields])
    own = {key: given.pop(key) for key in PretrainingOptions.model_fields if key in given}
    config = _resolve_config(given)
    reuse_freed_memory()
    if launch.is_worker():
        fit.run_worker(choose_device(config.runtime.accelerator).type)
        raise SystemExit(0)
    directory, stored, weights = find_run_to_resume(config), None, None
    if directory:
        if (stored := directory.read_metadata().get(_LABEL)) is None:
            raise UserError(f"{directory.path} is not a pretraining run. Resume it with train.")
        stored["options"] = IMPLICIT_PRETRAINING_OPTIONS | stored["options"]
        config, own = resolve_resumed_config(directory, given), stored["options"] | own
    elif config.trainer.checkpoint_dir:
        parent = RunDirectory.open(config.trainer.checkpoint_dir)
        config = _resolve_config(dict(parent.read_config().model) | given)
        weights = parent.read_tensors("best")
    corpus = _load_corpus(PretrainingOptions.from_options(own), config)
    description = _describe_corpus(corpus)
    if directory and description != stored:
        raise UserError(
            f"Cannot resume {directory.path}: its graphs or its pretraining options have changed."
        )
    device_type = choose_device(config.runtime.accelerator).type
    start = Initialization(resolve_devices(config, device_type), Dataset.from_names({}), weights)
    return _run_pretraining(start, corpus, description, directory, device_type)


def _resolve_config(given: dict[str, Any]) -> Config:
    for key, value in _FIXED_OPTIONS.items():
        if given.get(key, value) != value:
            advice = "List the data in graphs." if value is None else f"It is always {value}."
            raise UserError(f"pretrain does not take {key}. {advice}")
    config = build_config(_DEFAULTS, given)
    if not MODELS[config.model_name].accepts_new_relations:
        raise UserError(
            f"{config.model_name} has weights for one graph's relations. Pretrain RuleNBFNet."
        )
    return config


def _load_corpus(options: PretrainingOptions, config: Config) -> Corpus:
    """Load the graphs. Triples are held out only of those that are also validated."""
    validated = options.validation_graphs or options.graphs

    def load_graph(name: str) -> Dataset:
        is_path = Path(name).expanduser().exists() or Path(name).suffix or "/" in name
        source = {"data_path" if is_path else "dataset_name": name}
        return load_dataset(config.replace(**source).data, split=name in validated)

    graphs = {name: load_graph(name) for name in dict.fromkeys([*options.graphs, *validated])}
    triples = [graphs[name].train.unique(dim=0) for name in options.graphs]
    return Corpus(options, triples, {name: graphs[name] for name in validated})


def _describe_corpus(corpus: Corpus) -> Record:
    """Return the options, and the size and checksum of each graph's training triples."""
    data = [
        {"triples": len(each), "sha256": hashlib.sha256(each.numpy().tobytes()).hexdigest()}
        for each in corpus.triples
    ]
    graphs = dict(zip(corpus.options.graphs, data, strict=True))
    return {"options": corpus.options.model_dump(), "data": graphs}


def _run_pretraining(
    start: Initialization,
    corpus: Corpus,
    description: Record,
    directory: RunDirectory | None,
    device_type: str,
) -> Path:
    config = start.config
    device = get_process_device(config.runtime, device_type)
    with (
        translate_oom_error("train_bs, max_triples or emb_dim"),
        use_device(device),
        use_backend(config.runtime.backend),
        torch.random.fork_rng([device] if device_type == "cuda" else []),
    ):
        metadata = {"dataset": _LABEL, _LABEL: description, **session.describe_environment(device)}
        state = TrainingState(fit.build_task(config, corpus, device))
        start.apply(state.task.model, None)
        directory = directory or RunDirectory.create(config, _LABEL)
        with directory.lock():
            session.prepare_directory(directory, state, start, metadata)
            for name, data in description["data"].items():
                log_status("Data", f"{name}: {data['triples']:,} training triples")
            log_status("Run", f"{directory.path}, {state.task.total_steps:,} steps")
            session.train_and_record(
                state, Initialization(config, corpus), directory, _LABEL, lambda *_: None
            )
    return directory.path
