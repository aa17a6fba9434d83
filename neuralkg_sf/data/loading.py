"""Loads and splits the dataset that `dataset_name` or `data_path` selects, and summarizes it."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from neuralkg_sf.config.options import CSV_OPTIONS, DataOptions
from neuralkg_sf.config.sections import LINK_PREDICTION, NODE_CLASSIFICATION
from neuralkg_sf.data.dataset import SPLITS, Dataset
from neuralkg_sf.data.demo import build_demo_dataset
from neuralkg_sf.data.downloads import GRAPHS, read_known_graph
from neuralkg_sf.data.io.graphs import read_graph
from neuralkg_sf.data.io.tables import CsvOptions, TableSource
from neuralkg_sf.data.lineage import find_inherited_triples
from neuralkg_sf.data.node_benchmarks import NODE_GRAPHS
from neuralkg_sf.data.node_loading import load_node_dataset
from neuralkg_sf.data.nodes import NodeDataset
from neuralkg_sf.data.splitting import (
    compute_row_ids,
    find_mirror_groups,
    has_mirror,
    split_triples,
)
from neuralkg_sf.errors import UserError, format_suggestions


def load_task_dataset(
    options: DataOptions,
    task: str,
    source: "TableSource | None" = None,
    inherited: Tensor | None = None,
) -> Dataset | NodeDataset:
    """Return the split dataset of `task`. The other arguments are those of `load_dataset`."""
    if task == NODE_CLASSIFICATION:
        name = get_dataset_label(options, task)
        return load_node_dataset(options, name, get_csv_options(options), inherited)
    return load_dataset(options, source, inherited=inherited)


def load_dataset(
    options: DataOptions,
    source: "TableSource | None" = None,
    split: bool = True,
    inherited: Tensor | None = None,
) -> Dataset:
    """Load a knowledge graph.

    Args:
        options: The graph, its file format and its split.
        source: A path or a DataFrame that replaces `options.data_path`.
        split: Whether to draw the held-out splits that the data lacks from its training triples.
        inherited: The fingerprints of the triples that a model was trained on, from
            `collect_fingerprints`. These triples and their mirrors are not held out.

    Raises:
        UserError: If the data cannot be read, or if `split` is set and a held-out split is empty.
    """
    source = options.data_path if source is None else source
    dataset = replace(_read_dataset(options, source), inherited=inherited)
    missing_splits = [name for name in SPLITS if not len(getattr(dataset, name))]
    trained = find_inherited_triples(dataset)
    if len(trained) and len(dataset.valid) + len(dataset.test):
        dataset = _move_trained_triples(dataset, trained)
    if not split:
        return dataset
    if missing_splits:
        dataset = _generate_splits(dataset, missing_splits, options, trained)
    if len(dataset.valid) and len(dataset.test):
        return dataset
    if len(trained):
        raise UserError(
            "Too few triples to hold any out: the run's weights were trained on the others, or on "
            "their mirrors. Add triples that the run has not seen."
        )
    raise UserError(
        "Too few triples to hold any out: each one is the only occurrence of an entity or a "
        "relation. Add triples, or give a directory with train, valid and test files."
    )


def get_csv_options(options: DataOptions) -> CsvOptions:
    """Return the parser overrides among `options`."""
    return CsvOptions(**options.model_dump(include=set(CSV_OPTIONS)))


def _read_dataset(options: DataOptions, source: "TableSource | None") -> Dataset:
    if source is not None:
        graph = read_graph(source, get_csv_options(options))
    elif (name := _find_dataset_name(options, LINK_PREDICTION)) == "demo":
        return build_demo_dataset()
    else:
        graph = read_known_graph(name)
    dataset = Dataset.from_names(graph.splits, graph.entities, graph.relations)
    return replace(dataset, warnings=tuple(graph.warnings))


def _generate_splits(
    dataset: Dataset, names: list[str], options: DataOptions, trained: Tensor
) -> Dataset:
    splits = split_triples(dataset.train, options.holdout, len(names), options.split_seed, trained)
    warning = f"{' and '.join(names)} triples drawn with split_seed {options.split_seed}"
    return replace(
        dataset,
        warnings=(*dataset.warnings, warning),
        generated_splits=tuple(names),
        **dict(zip(["train", *names], splits, strict=True)),  # type: ignore[arg-type]
    )


def _move_trained_triples(dataset: Dataset, trained: Tensor) -> Dataset:
    """Move the given held-out triples that leak through `trained` to the training split.

    A leak through the dataset's own training split is kept, as it is part of that benchmark.
    """
    splits = [dataset.train, dataset.valid, dataset.test, trained]
    combined, boundaries = torch.cat(splits), np.cumsum([len(split) for split in splits[:-1]])
    _, valid_group, test_group, trained_group = np.split(find_mirror_groups(combined), boundaries)
    train_ids, _, _, trained_ids = np.split(compute_row_ids(combined), boundaries)
    leaked_groups = trained_group[~np.isin(trained_ids, train_ids)]
    in_valid, in_test = (
        torch.from_numpy(np.isin(group, leaked_groups)) for group in (valid_group, test_group)
    )
    moved = torch.cat([dataset.valid[in_valid], dataset.test[in_test]])
    if not len(moved):
        return dataset
    warning = f"held-out triples that the run was trained on: {len(moved):,} (moved to training)"
    return replace(
        dataset,
        train=torch.cat([dataset.train, moved]),
        valid=dataset.valid[~in_valid],
        test=dataset.test[~in_test],
        warnings=(*dataset.warnings, warning),
    )


def get_dataset_label(options: DataOptions, task: str) -> str:
    """Return a short name for the data. With `data_path`, `dataset_name` is only this label.

    Raises:
        UserError: If `dataset_name` selects the data and is unknown for `task`.
    """
    if options.data_path is None:
        return _find_dataset_name(options, task)
    name = Path(options.dataset_name or Path(options.data_path).expanduser().resolve()).name
    return name.split(".")[0] or "data"


def _find_dataset_name(options: DataOptions, task: str) -> str:
    given = str(options.dataset_name)
    known = ["demo", *(NODE_GRAPHS if task == NODE_CLASSIFICATION else GRAPHS)]
    for name in known:
        if re.sub("[-_]", "", given).lower() == re.sub("[-_]", "", name).lower():
            return name
    raise UserError(
        f"Unknown dataset_name {given!r} for {task.replace('_', ' ')}."
        f"{format_suggestions(given, known)} Known datasets: {', '.join(known)}. "
        "For your own, use data_path."
    )


def summarize_dataset(dataset: Dataset | NodeDataset) -> list[str]:
    """Return a line of counts, then a line for each property that affects the metrics."""
    if isinstance(dataset, NodeDataset):
        return dataset.format_summary()
    train, held_out = dataset.train, torch.cat([dataset.valid, dataset.test])
    train_index, held_out_index = map(dataset.build_answer_index, (train, held_out))
    is_copy = train_index.contains(*held_out.T)
    is_mirrored = has_mirror(held_out, train) & ~is_copy
    is_unseen = dataset.graph.degree[held_out[:, ::2]] == 0
    counts: dict[str, int | Tensor] = {
        "duplicate training triples": len(train) - len(train_index) // 2,
        "duplicate held-out triples": len(held_out) - len(held_out_index) // 2,
        "held-out triples that are also in training": is_copy.sum(),
        "held-out triples with a mirror in training": is_mirrored.sum(),
        "held-out triples with an entity unseen in training": is_unseen.any(1).sum(),
    }
    findings = (f"{label}: {int(count):,} (kept)" for label, count in counts.items() if count)
    return [dataset.format_counts(), *dataset.warnings, *findings]
