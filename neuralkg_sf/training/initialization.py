"""Resolves the config, the dataset and the initial weights of a new run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from neuralkg_sf.bridge.checkpoints import load_stock_checkpoint
from neuralkg_sf.bridge.options import apply_stock_block_count
from neuralkg_sf.bridge.weights import Weights
from neuralkg_sf.config.options import Config, DataOptions
from neuralkg_sf.config.sources import DATA_SOURCE_OPTIONS, Source
from neuralkg_sf.data.batch_size import check_batch_size
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.io.tables import CsvOptions, TableSource
from neuralkg_sf.data.io.vectors import read_vectors
from neuralkg_sf.data.lineage import collect_fingerprints
from neuralkg_sf.data.loading import load_task_dataset
from neuralkg_sf.data.nodes import NodeDataset
from neuralkg_sf.errors import UserError
from neuralkg_sf.models.registry import MODELS
from neuralkg_sf.runs.checkpoint import remove_edge_caches
from neuralkg_sf.runs.directory import RunDirectory, find_run_path
from neuralkg_sf.runs.weight_transfer import transfer_weights
from neuralkg_sf.training.default_model import select_default_checkpoint
from neuralkg_sf.training.options import merge_options, resolve_options

# Options that describe the earlier run's execution, and not its model.
_NOT_INHERITED = (
    "initial_vectors",
    "entity_table",
    "max_steps",
    "max_time",
    "test_only",
    "use_wandb",
    "engine",
    "backend",
    "devices",
    "num_nodes",
    "accelerator",
)


@dataclass
class Initialization:
    """What a run starts from.

    Attributes:
        config: The resolved options.
        dataset: A `Dataset` or a `NodeDataset`.
        weights: The weights of `checkpoint_dir`, if it is set.
    """

    config: Config
    dataset: Any
    weights: Weights | None = None

    def apply(self, model: nn.Module, vectors: "TableSource | None") -> list[str]:
        """Load `weights` and the table of initial `vectors` into a new model.

        Returns:
            A line for the run's summary about each of the two that was loaded.

        Raises:
            UserError: If the weights or the vectors do not match the model.
        """
        notes = [] if self.weights is None else [_load_weights(model, self.weights, self.config)]
        if vectors is not None and MODELS[self.config.model_name].has_entity_embeddings:
            options = CsvOptions(encoding=self.config.data.encoding)
            ids, values = map(
                torch.from_numpy,
                read_vectors(vectors, self.dataset.entities, self.config.model.emb_dim, options),
            )
            with torch.no_grad():
                # In both engines, the first parameter is the entity embedding matrix.
                next(model.parameters())[ids] = values
            notes.append(
                f"{len(ids):,} of {self.dataset.num_entities:,} entities from initial_vectors"
            )
        return notes


def resolve_initialization(*sources: Source, frame: "TableSource | None") -> Initialization:
    """Resolve a new run's options, and load its dataset and its checkpoint.

    Args:
        *sources: The user's options; the last source wins.
        frame: A DataFrame that replaces `data_path`.

    Raises:
        UserError: If an option, the data or the checkpoint is invalid.
    """
    sources = (*sources, select_default_checkpoint(*sources))
    config = resolve_options(*sources)
    if not config.trainer.checkpoint_dir:
        dataset = load_task_dataset(config.data, config.task, frame)
        config = apply_derived_defaults(config, dataset, *sources)
        result = Initialization(apply_stock_block_count(config, dataset, sources), dataset)
    else:
        if config.trainer.test_only:  # The native engine evaluates the weights of both engines.
            sources = (*sources, {"engine": "native"})
        path = Path(config.trainer.checkpoint_dir).expanduser()
        is_run = find_run_path(path).is_dir()
        initialize = _initialize_from_run if is_run else _initialize_from_neuralkg
        result = initialize(path, sources, frame)
    trainer = result.config.trainer
    if not (result.config.classifies_nodes or trainer.test_only or trainer.max_steps == 0):
        check_batch_size(result.dataset, result.config.loss, trainer.train_bs)
    return result


def check_trainable(config: Config, path: Path) -> None:
    """Raise `UserError` if the run in `path`, whose options are `config`, cannot be trained."""
    if not MODELS.is_trainable(config.model_name):
        raise UserError(
            f"{path} has model_name {config.model_name}, which cannot be trained. Train its "
            "members further, and combine them again."
        )


def apply_derived_defaults(config: Config, dataset: Any, *sources: Source) -> Config:
    """Return `config` with the model's size-dependent defaults, except where `sources` set one."""
    derived, given = _derive_defaults(config, dataset), merge_options(*sources)
    return config.replace(**{key: value for key, value in derived.items() if key not in given})


def _derive_defaults(config: Config, dataset: Any) -> dict[str, Any]:
    return MODELS[config.model_name].derive_defaults(config, dataset)


def _initialize_from_run(
    path: Path, sources: tuple[Source, ...], frame: "TableSource | None"
) -> Initialization:
    """The run's stored options and dataset are the defaults."""
    directory = RunDirectory.open(path)
    stored_config, dataset = directory.read_config(), directory.read_dataset()
    check_trainable(stored_config, path)
    weights = directory.read_tensors("best")
    if len(dataset.train):
        stored, derived = stored_config.as_options(), _derive_defaults(stored_config, dataset)
    else:  # Of pretraining's options, only the model's apply to one graph.
        stored, derived = {"model_name": stored_config.model_name, **dict(stored_config.model)}, {}
    # A value that the run derived from its graph is derived again.
    inherited = {
        key: value
        for key, value in stored.items()
        if key not in _NOT_INHERITED and (key, value) not in derived.items()
    }
    config = resolve_options(inherited, *sources)
    if config.runtime.engine == "neuralkg":
        raise UserError("A run directory holds native weights. Start from it with engine native.")
    if merge_options(*sources).keys() & DATA_SOURCE_OPTIONS:
        loaded = load_task_dataset(config.data, config.task, frame, collect_fingerprints(dataset))
        if isinstance(loaded, NodeDataset):
            dataset = loaded.with_classes(dataset.classes)
        elif MODELS[config.model_name].accepts_new_relations:
            dataset = loaded
        else:
            stored_dataset, dataset = dataset, _align_grown_dataset(loaded, dataset, config)
            weights = transfer_weights(stored_config, weights, stored_dataset, dataset)
    elif not len(dataset.train):
        raise UserError(f"{path} is pretrained and has no graph. Give data_path or dataset_name.")
    else:
        for key in DataOptions.model_fields:
            if key in stored and config.as_options().get(key) != stored[key]:
                raise UserError(
                    f"{key} cannot change the graph that {path} has stored. To read the data "
                    "again, also give dataset_name or data_path."
                )
    config = apply_derived_defaults(config, dataset, inherited, *sources)
    return Initialization(config, dataset, weights)


def _align_grown_dataset(loaded: Dataset, stored: Dataset, config: Config) -> Dataset:
    """Return `loaded` under the ids of `stored`, with further ids for its new names.

    Raises:
        UserError: If a name is new, and the run does not train or the graphs are unrelated.
    """
    is_inductive, grown = MODELS[config.model_name].is_inductive, stored.add_names(loaded)
    new_entity_count = 0 if is_inductive else grown.num_entities - stored.num_entities
    new_relation_count = len(grown.relations) - len(stored.relations)
    is_unrelated = new_entity_count == loaded.num_entities or (
        is_inductive and new_relation_count == len(loaded.relations)
    )
    trains = not config.trainer.test_only and config.trainer.max_steps != 0
    aligned = loaded.align_ids(grown if trains and not is_unrelated else stored, is_inductive)
    new_counts = {"entities": new_entity_count, "relations": new_relation_count}
    warnings = (
        f"{kind} that are new to checkpoint_dir: {count:,} (initialized at random)"
        for kind, count in new_counts.items()
        if count
    )
    return replace(aligned, warnings=(*aligned.warnings, *warnings))


def _initialize_from_neuralkg(
    path: Path, sources: tuple[Source, ...], frame: "TableSource | None"
) -> Initialization:
    config, dataset, weights = load_stock_checkpoint(path, sources, resolve_options, frame)
    return Initialization(apply_derived_defaults(config, dataset, *sources), dataset, weights)


def _load_weights(model: nn.Module, weights: Weights, config: Config) -> str:
    path, expected = config.trainer.checkpoint_dir, model.state_dict()
    given = remove_edge_caches(weights)
    for key, tensor in list(given.items()):
        if key in expected and tensor.shape == expected[key].shape:
            continue
        if not key.startswith("stack.gate."):  # The gate may have another depth or mode.
            model_shape = list(expected[key].shape) if key in expected else "none"
            raise UserError(
                f"{path} does not fit these options and this graph. Shape of {key}: checkpoint "
                f"{list(tensor.shape)}, model {model_shape}. Use the options that it was trained "
                "with."
            )
        del given[key]
    optional = ("quality.", "stack.gate")
    missing = [key for key in expected if key not in given and not key.startswith(optional)]
    if missing and config.trainer.test_only:
        raise UserError(
            f"{path} does not fit these options: it lacks {missing[0]}, which test_only needs. "
            "Use the options that it was trained with."
        )
    model.load_state_dict(given, strict=False)
    return f"from {path}" + ("; the further layers start at random" if missing else "")
