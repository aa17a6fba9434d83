"""The run directory. It is self-contained and holds no pickles, so loading it runs no code."""

import hashlib
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self, get_args

import torch
import yaml
from filelock import FileLock, Timeout
from torch import Tensor

from neuralkg_sf.config.options import Config
from neuralkg_sf.config.sources import read_yaml
from neuralkg_sf.data.dataset import SPLITS, Dataset
from neuralkg_sf.data.nodes import NodeDataset
from neuralkg_sf.errors import UserError
from neuralkg_sf.files import read_bytes, write_atomically
from neuralkg_sf.models.configuration import build_config
from neuralkg_sf.runs.migrations import IMPLICIT_OPTIONS, migrate_weight_keys
from neuralkg_sf.runs.tensor_files import read_tensor_file, write_tensor_file

FORMAT = 2
DEFAULT_ROOT = Path("output")
PRETRAINED_NAME = "pretrained"
PRETRAINED_PATH = Path(__file__).parent.parent / PRETRAINED_NAME
# Distinguishes a run that was killed before it had a run.json from a user's own files.
_SETUP_MARKER = ".unfinished"
Record = dict[str, Any]
TensorFile = Literal["graph", "best", "last", "refit", "refit_last"]


def find_run_path(path: str | Path) -> Path:
    """Expand `path`. `pretrained` is the package's own run, unless a directory has that name."""
    path = Path(path).expanduser()
    return PRETRAINED_PATH if path == Path(PRETRAINED_NAME) and not path.is_dir() else path


class RunDirectory:
    """Reads and writes the files of one run. Every write is atomic.

    A method raises `UserError` if its file is unreadable, damaged or cannot be written.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_new = False

    @staticmethod
    def exists(path: str | Path) -> bool:
        """Return whether `path` holds a run."""
        return (Path(path).expanduser() / "run.json").is_file()

    @classmethod
    def create(cls, config: Config, dataset_label: str) -> Self:
        """Create the directory of a new run: `output_dir`, or a new one under output/.

        Raises:
            UserError: If `output_dir` is not empty or cannot be created.
        """
        try:
            if config.runtime.output_dir is None:
                parent = DEFAULT_ROOT / config.task / dataset_label / config.model_name
                return cls(_create_timestamped_directory(parent))
            directory = cls(Path(config.runtime.output_dir).expanduser())
            directory.path.mkdir(parents=True, exist_ok=True)
            if any(directory.path.iterdir()) and not (directory.path / _SETUP_MARKER).exists():
                raise directory._build_not_empty_error()
            (directory.path / _SETUP_MARKER).touch()
        except OSError as error:
            raise UserError(f"Cannot create {error.filename}: {error.strerror}.") from error
        directory._is_new = True
        return directory

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Open an existing run.

        Raises:
            UserError: If `path` holds no run, or one of a later format.
        """
        directory = cls(find_run_path(path))
        if not cls.exists(directory.path):
            raise UserError(f"{path} is not a run directory: it has no run.json.")
        if (run_format := directory.read_metadata().get("format")) not in range(1, FORMAT + 1):
            raise UserError(
                f"{path} has run format {run_format}; this release reads up to {FORMAT}. Upgrade."
            )
        return directory

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other processes from training in this directory.

        Raises:
            UserError: If another process holds the lock, or has created a run here meanwhile.
        """
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise UserError(f"Another process is training in {self.path}.") from error
        except OSError as error:
            raise UserError(f"Cannot write in {self.path}: {error.strerror}.") from error
        with lock:
            if self._is_new and self.exists(self.path):
                raise self._build_not_empty_error()
            yield

    def finish_setup(self, dataset: Dataset | NodeDataset, metadata: Record) -> None:
        """Store the graph, and then `metadata` in run.json, which marks the directory as a run."""
        if isinstance(dataset, NodeDataset):
            names = {"nodes": dataset.nodes, "classes": dataset.classes}
            tensors = dataset.get_tensors()
        else:
            names = {"entities": dataset.entities, "relations": dataset.relations}
            tensors = {split: getattr(dataset, split) for split in SPLITS}
            if dataset.inherited is not None:
                tensors["inherited"] = dataset.inherited
        names["generated_splits"] = list(dataset.generated_splits)
        write_atomically(self.path / "names.json", json.dumps(names, ensure_ascii=False))
        self.write_tensors("graph", tensors)
        checksum = _compute_names_checksum(names)
        self.write_json("run.json", {"format": FORMAT, **metadata, "names_sha256": checksum})
        (self.path / _SETUP_MARKER).unlink(missing_ok=True)

    def upgrade_format(self) -> None:
        """Rewrite a run of an earlier format in the current one. A kill at any point is safe."""
        if self.read_metadata()["format"] == FORMAT:
            return
        for name in filter(self.has_tensors, get_args(TensorFile)):
            self.write_tensors(name, self.read_tensors(name))
        checksum = _compute_names_checksum(self.read_json("names.json"))
        self.update_metadata(format=FORMAT, names_sha256=checksum)

    def read_json(self, name: str) -> Any:
        """Return the content of the JSON file `name`."""
        try:
            return json.loads(read_bytes(self.path / name))
        except ValueError as error:
            raise UserError(f"{self.path / name} is damaged: {error}.") from error

    def write_json(self, name: str, content: Any) -> None:
        """Replace the JSON file `name`."""
        write_atomically(self.path / name, json.dumps(content, indent=2) + "\n")

    def read_metadata(self) -> Record:
        """Return the content of run.json."""
        if not isinstance(metadata := self.read_json("run.json"), dict):
            raise UserError(f"{self.path / 'run.json'} is damaged: expected a JSON object.")
        return metadata

    def update_metadata(self, **entries: Any) -> None:
        """Add or replace entries of run.json."""
        self.write_json("run.json", self.read_metadata() | entries)

    def read_config(self) -> Config:
        """Return the run's options."""
        return build_config(IMPLICIT_OPTIONS, read_yaml(self.path / "config.yaml"))

    def write_config(self, config: Config) -> None:
        """Store the options, without those that refer to this directory."""
        options = config.as_options() | {"output_dir": None, "resume": False}
        write_atomically(self.path / "config.yaml", yaml.safe_dump(options, sort_keys=False))

    def read_dataset(self) -> Any:
        """Return the stored `Dataset` or `NodeDataset`."""
        names, metadata = self.read_json("names.json"), self.read_metadata()
        expected_checksum = metadata.get("names_sha256")
        if metadata["format"] > 1 and expected_checksum != _compute_names_checksum(names):
            raise UserError(
                f"{self.path / 'names.json'} is damaged: run.json has another checksum."
            )
        fields = names | self.read_tensors("graph")
        dataset: Dataset | NodeDataset
        if "nodes" in fields:
            dataset = NodeDataset(**fields)
            ids, limits = dataset.edges, torch.tensor(len(dataset.nodes))
        else:
            dataset = Dataset(**fields)
            ids = torch.cat([fields[split] for split in SPLITS])
            limits = torch.tensor(
                [dataset.num_entities, len(dataset.relations), dataset.num_entities]
            )
        if ((ids < 0) | (ids >= limits)).any():  # The kernels do not check bounds.
            raise UserError(f"{self.path} is damaged: its graph has ids that names.json lacks.")
        return dataset

    def read_history(self) -> list[Record]:
        """Return one record for each validation so far."""
        return self.read_json("history.json") if (self.path / "history.json").exists() else []

    def has_metrics(self) -> bool:
        """Return whether metrics.json exists, which marks a finished run."""
        return (self.path / "metrics.json").exists()

    def has_tensors(self, name: TensorFile) -> bool:
        """Return whether the tensor file `name` exists."""
        return self._get_tensor_path(name).exists()

    def read_tensors(self, name: TensorFile) -> dict[str, Tensor]:
        """Return the CPU tensors of the file `name`, under the current format's keys."""
        path = self._get_tensor_path(name)
        # Format 1 has no checksums. The test is per file, since an upgrade may be incomplete.
        is_format_1 = self.read_metadata()["format"] == 1
        tensors, has_checksum = read_tensor_file(path)
        if has_checksum:
            return tensors
        if not is_format_1:
            raise UserError(f"{path} is damaged: it has no checksum.")
        return tensors if name == "graph" else migrate_weight_keys(tensors)

    def write_tensors(self, name: TensorFile, tensors: Mapping[str, Tensor]) -> None:
        """Replace the tensor file `name`."""
        write_tensor_file(self._get_tensor_path(name), tensors)

    def remove_tensors(self, name: TensorFile) -> None:
        """Delete the tensor file `name`, if it exists."""
        self._get_tensor_path(name).unlink(missing_ok=True)

    def _get_tensor_path(self, name: TensorFile) -> Path:
        return self.path / f"{name}.safetensors"

    def _build_not_empty_error(self) -> UserError:
        return UserError(
            f"output_dir {self.path} is not empty. Choose another, or add --resume to resume "
            "the run in it."
        )


def _compute_names_checksum(names: Record) -> str:
    return hashlib.sha256(json.dumps(names, sort_keys=True).encode()).hexdigest()


def _create_timestamped_directory(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in count(1):
        with suppress(FileExistsError):
            (path := parent / (timestamp if attempt == 1 else f"{timestamp}-{attempt}")).mkdir()
            break
    return path
