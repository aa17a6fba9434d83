"""Decides whether `backend: auto` may use Triton on a GPU."""

import hashlib
import sys
import threading
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import platformdirs
import torch

from neuralkg_sf.console import log_message
from neuralkg_sf.ops.compilation import record_compilation

_MIN_CAPABILITY = (8, 0)
_lock = threading.Lock()


def passes_triton_check(device: torch.device) -> bool:
    """Return whether all kernels compile for `device` and match their references there.

    A pass is cached on disk, by device and by the versions of torch, Triton and the kernels. A
    failure is reported on stderr, and is checked again by the next process.
    """
    with _lock:
        return _check_device(device)


@cache
def _check_device(device: torch.device) -> bool:
    try:
        problem = _find_problem(device)
    except Exception as error:  # Any compiler or driver failure means the same.
        problem = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
    if problem:
        log_message(f"Triton failed its check ({problem}). Using backend torch.")
    return not problem


def _find_problem(device: torch.device) -> str | None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _MIN_CAPABILITY:
        return "it needs compute capability 8.0"
    marker = _get_marker_path(device)
    if marker.exists():
        return None
    with (
        record_compilation(),
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
    ):
        problem = import_module("neuralkg_sf.ops.parity").find_mismatch(device)
    if problem is None:
        with suppress(OSError):  # With a read-only cache, each process checks.
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    return problem


def _get_marker_path(device: torch.device) -> Path:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    versions = (name, torch.__version__, import_module("triton").__version__, sys.prefix)
    digest = hashlib.sha256(repr(versions).encode())
    for path in sorted(Path(__file__).with_name("gpu").glob("*.py")):
        digest.update(path.read_bytes())
    return platformdirs.user_cache_path("neuralkg_sf") / f"triton-{digest.hexdigest()[:16]}"
