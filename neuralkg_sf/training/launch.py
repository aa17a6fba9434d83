"""Starts the processes of a run on several devices, and joins them in a process group.

Lightning's own launchers run the user's script again or pickle the Trainer. Here each worker is a
`neuralkg_sf train` command with torchrun's environment variables, and receives the run from the
main process, so `train()` works in a notebook and in a script with no main guard.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy

from neuralkg_sf import distributed
from neuralkg_sf.config.options import RuntimeOptions
from neuralkg_sf.training.devices import get_gpu_indices, get_launched_process_count, get_local_rank

_INIT_METHOD_VARIABLE = "NEURALKG_SF_INIT_METHOD"


class _ProcessGroupEnvironment(LightningEnvironment):
    """Tells the Trainer that the process group exists already."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return get_local_rank()

    def node_rank(self) -> int:
        return int(os.environ["GROUP_RANK"]) if get_launched_process_count() else 0

    def teardown(self) -> None:
        """Keep WORLD_SIZE, which the base class removes from the environment."""


def is_worker() -> bool:
    """Return whether a launcher started this process with a rank above 0."""
    return get_launched_process_count() is not None and os.environ["RANK"] != "0"


def get_trainer_settings(runtime: RuntimeOptions, device_type: str) -> dict[str, Any]:
    """Return the Trainer's arguments for the devices and the current process group."""
    settings: dict[str, Any] = {
        "accelerator": device_type,
        "devices": runtime.local_process_count
        if device_type == "cpu"
        else get_gpu_indices(runtime),
        "num_nodes": runtime.num_nodes,
        "plugins": _ProcessGroupEnvironment(),
    }
    if distributed.get_world_size() > 1:
        # The last layer's gate has no gradient. Buffers are broadcast before each validation.
        settings["strategy"] = DDPStrategy(find_unused_parameters=True, broadcast_buffers=False)
    return settings


@contextmanager
def start_process_group(runtime: RuntimeOptions, device_type: str) -> Iterator[None]:
    """Be rank 0 of a run's processes, and start the workers unless torchrun has done so."""
    with ExitStack() as stack:
        if runtime.process_count > 1 and get_launched_process_count():
            stack.enter_context(join_process_group(device_type))
        elif runtime.process_count > 1:
            init_method = _start_workers(runtime.process_count, device_type, stack)
            stack.enter_context(_init_group(device_type, init_method, 0, runtime.process_count))
        yield


@contextmanager
def join_process_group(device_type: str) -> Iterator[None]:
    """Join the process group that the environment variables describe."""
    init_method = os.environ.get(_INIT_METHOD_VARIABLE, "env://")
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with _init_group(device_type, init_method, rank, world_size):
        yield


@contextmanager
def _init_group(device_type: str, init_method: str, rank: int, world_size: int) -> Iterator[None]:
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method, rank=rank, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _start_workers(world_size: int, device_type: str, stack: ExitStack) -> str:
    """Start ranks 1 and above, which `stack` ends, and return their rendezvous URL."""
    thread_count = max(1, torch.get_num_threads() // world_size)
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(thread_count)
    if "OMP_NUM_THREADS" not in os.environ:  # Lightning would set it for the rest of the process.
        os.environ["OMP_NUM_THREADS"] = str(thread_count)
        stack.callback(os.environ.pop, "OMP_NUM_THREADS")
    store_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store")
    init_method = f"file://{store_path}"
    accelerator = "cpu" if device_type == "cpu" else "gpu"
    command = [sys.executable, "-m", "neuralkg_sf", "train", f"--accelerator={accelerator}"]
    for rank in range(1, world_size):
        environment = os.environ | {
            _INIT_METHOD_VARIABLE: init_method,
            "WORLD_SIZE": str(world_size),
            "GROUP_RANK": "0",
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "OMP_NUM_THREADS": str(thread_count),
        }
        worker = stack.enter_context(subprocess.Popen(command, env=environment))
        stack.callback(worker.kill)
    return init_method
