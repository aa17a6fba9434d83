"""Detects that the data in `data_path` is no longer the graph that a run has stored."""

import hashlib
from pathlib import Path

import torch

from neuralkg_sf.config.options import Config
from neuralkg_sf.data.dataset import SPLITS, Dataset
from neuralkg_sf.data.io.tables import TableSource
from neuralkg_sf.data.loading import load_dataset, load_task_dataset
from neuralkg_sf.data.nodes import UNLABELLED, NodeDataset
from neuralkg_sf.errors import UserError
from neuralkg_sf.runs.directory import RunDirectory


def compute_data_checksum(config: Config, frame: "TableSource | None") -> str | None:
    """Return the SHA-256 of the file `data_path`, or of the files directly in that directory.

    Returns:
        None for a DataFrame, a known dataset, or a path with no readable regular file.
    """
    if frame is not None or config.data.data_path is None:
        return None
    path, digest = Path(config.data.data_path).expanduser(), hashlib.sha256()
    try:
        files = sorted(filter(Path.is_file, path.iterdir() if path.is_dir() else [path]))
        for file in files:
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
            digest.update(file.name.encode(errors="surrogateescape"))
    except OSError:
        return None
    return digest.hexdigest() if files else None


def check_data_unchanged(
    directory: RunDirectory,
    config: Config,
    stored: Dataset | NodeDataset,
    frame: "TableSource | None",
) -> None:
    """Compare a resumed run's data with its stored graph. Data that is absent is not needed.

    The data is parsed only if its checksum differs, or if the run has none.

    Args:
        directory: The run.
        config: Its options.
        stored: Its dataset.
        frame: A DataFrame that replaces `data_path`.

    Raises:
        UserError: If the data has changed.
    """
    data_path = config.data.data_path
    if frame is None:
        path = Path(data_path or "").expanduser()
        if data_path is None or not (path.is_file() or path.is_dir()):
            return
        stored_checksum = directory.read_metadata().get("data_sha256")
        if stored_checksum and stored_checksum == compute_data_checksum(config, frame):
            return
    try:
        if isinstance(stored, NodeDataset):
            is_same = _has_same_nodes(load_task_dataset(config.data, config.task), stored)
        else:
            current = load_dataset(config.data, frame, split=False)
            is_same = _has_same_triples(current.align_ids(stored, False), stored)
    except UserError:  # It is no longer readable, or has new names.
        is_same = False
    if not is_same:
        raise UserError(
            f"data_path {data_path} has changed since the run in {directory.path} stored its "
            "graph. To resume on the stored graph, restore the data or move it away. To train on "
            f"the new data, start a new run with --checkpoint_dir {directory.path} and --data_path."
        )


def _has_same_triples(current: Dataset, stored: Dataset) -> bool:
    """Compare all triples, and each held-out split that `current` gives. Order is ignored."""
    groups: list[tuple[str, ...]] = [SPLITS]
    if stored.inherited is None:  # Otherwise the run has moved triples to its training split.
        groups += [(split,) for split in ("valid", "test") if len(getattr(current, split))]

    def collect_triples(dataset: Dataset, splits: tuple[str, ...]) -> torch.Tensor:
        return torch.cat([getattr(dataset, split) for split in splits]).unique(dim=0)

    return all(collect_triples(current, g).equal(collect_triples(stored, g)) for g in groups)


def _has_same_nodes(current: Dataset | NodeDataset, stored: NodeDataset) -> bool:
    def list_labels(dataset: NodeDataset) -> list[str | None]:
        return [None if i == UNLABELLED else dataset.classes[i] for i in dataset.labels.tolist()]

    def is_close(first: torch.Tensor, second: torch.Tensor) -> bool:
        return first.shape == second.shape and first.allclose(second, atol=1e-5)

    return (
        isinstance(current, NodeDataset)
        and current.nodes == stored.nodes
        and list_labels(current) == list_labels(stored)
        and current.edges.equal(stored.edges)
        and is_close(current.features, stored.features)
        and is_close(current.edge_features, stored.edge_features)
    )
