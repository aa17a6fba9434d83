"""Stores a calibration with a checksum of the weights and the triples that it is valid for."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

import torch
from platformdirs import user_cache_path, user_data_path
from pydantic import BaseModel, ValidationError
from torch import nn

from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.errors import UserError
from neuralkg_sf.files import read_bytes, write_atomically
from neuralkg_sf.inference.calibration import Calibration

FILE_NAME = "calibration.json"
_VERSION = 1  # Increase it when the features or the examples change.


class _Record(BaseModel):
    checksum: str
    calibration: Calibration


class CalibrationStore:
    """The files of one model on one graph.

    Args:
        model: The weights that the metrics describe.
        dataset: The graph and its validation split.
        run_path: The run directory if `dataset` is its own graph, and otherwise None.

    Attributes:
        path: The file that `calibrate` writes: in the run, or else in the user's data directory.
    """

    def __init__(self, model: nn.Module, dataset: Dataset, run_path: Path | None) -> None:
        digest = hashlib.sha256(json.dumps([_VERSION, dataset.relations]).encode())
        for tensor in (dataset.train, dataset.valid, *model.state_dict().values()):
            digest.update(repr(tensor.shape).encode())
            digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
        self._checksum = digest.hexdigest()
        name = Path("calibrations", f"{self._checksum}.json")
        self.path = run_path / FILE_NAME if run_path else user_data_path("neuralkg_sf") / name
        self._cache_path = user_cache_path("neuralkg_sf") / name

    def load(self) -> Calibration | None:
        """Return the calibration that the user requested, if there is one for these weights.

        Raises:
            UserError: If its file is damaged.
        """
        return self._read(self.path)

    def save(self, calibration: Calibration) -> None:
        """Store a calibration that the user requested.

        Raises:
            UserError: If the file cannot be written.
        """
        self._write(self.path, calibration)

    def load_cached(self) -> Calibration | None:
        """Return the automatic calibration, if the cache has a readable one."""
        with suppress(UserError):
            return self._read(self._cache_path)
        return None

    def save_cached(self, calibration: Calibration) -> None:
        """Store the automatic calibration, if the cache is writable."""
        with suppress(UserError):
            self._write(self._cache_path, calibration)

    def _read(self, path: Path) -> Calibration | None:
        if not os.path.exists(path):
            return None
        try:
            record = _Record.model_validate_json(read_bytes(path))
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise UserError(f"{path} is damaged: {reason}. Run calibrate again.") from error
        return record.calibration if record.checksum == self._checksum else None

    def _write(self, path: Path, calibration: Calibration) -> None:
        with suppress(OSError):  # The write reports the cause.
            path.parent.mkdir(parents=True, exist_ok=True)
        record = _Record(checksum=self._checksum, calibration=calibration)
        write_atomically(path, record.model_dump_json(indent=2) + "\n")
