"""Resolves the option `devices`, and assigns a device to each process."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from neuralkg_sf.config.options import ALL_DEVICES, Config, RuntimeOptions
from neuralkg_sf.errors import UserError


def get_launched_process_count() -> int | None:
    """Return the number of processes that a launcher such as torchrun started; None without one."""
    return int(os.environ["WORLD_SIZE"]) if "GROUP_RANK" in os.environ else None


def get_local_rank() -> int:
    """Return this process's index among those on its machine."""
    return 0 if get_launched_process_count() is None else int(os.environ["LOCAL_RANK"])


def resolve_devices(config: Config, device_type: str) -> Config:
    """Return `config` with a process count in place of `ALL_DEVICES`, after checking the hardware.

    Args:
        config: The run's options.
        device_type: `cpu` or `cuda`. On the CPU, GPU indices only give the number of processes.

    Raises:
        UserError: If a GPU is missing, or a launcher started another number of processes.
    """
    launched_count = get_launched_process_count()
    gpu_count = torch.cuda.device_count() if device_type == "cuda" else 0
    if config.runtime.devices == ALL_DEVICES:
        if config.classifies_nodes or config.runtime.engine != "native":  # One process only.
            count = 1
        else:
            count = launched_count // config.runtime.num_nodes if launched_count else gpu_count
        config = config.replace(devices=max(1, count))
    runtime = config.runtime
    required_count = (
        runtime.devices if isinstance(runtime.devices, int) else max(runtime.devices) + 1
    )
    if device_type == "cuda" and required_count > gpu_count:
        raise UserError(
            f"devices is {config.as_options()['devices']}; torch finds {gpu_count} GPUs, "
            "whose indices start at 0."
        )
    if launched_count not in (None, runtime.process_count):
        raise UserError(
            f"torchrun started {launched_count} processes, but devices × num_nodes is "
            f"{runtime.process_count}."
        )
    if launched_count is None and runtime.num_nodes > 1:
        raise UserError("num_nodes above 1 needs torchrun, to start the processes on each machine.")
    return config


def get_gpu_indices(runtime: RuntimeOptions) -> list[int]:
    """Return the GPU of each process on a machine, by local rank."""
    if isinstance(runtime.devices, int):
        return list(range(runtime.local_process_count))
    return list(runtime.devices)


def get_process_device(runtime: RuntimeOptions, device_type: str) -> torch.device:
    """Return the device on which this process trains."""
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", get_gpu_indices(runtime)[get_local_rank()])


def use_device(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which `device` is the current GPU, on which Triton and NCCL launch."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
