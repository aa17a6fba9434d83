"""Collective operations, which are identities outside a process group."""

from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def get_world_size() -> int:
    """Return the number of processes that train together."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    """Return this process's rank; 0 for the main process."""
    return dist.get_rank() if get_world_size() > 1 else 0


def broadcast_object(value: T) -> T:
    """Return the main process's `value` in every process."""
    objects = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(objects)
    return objects[0]


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sum `values` over all processes, in place."""
    if get_world_size() > 1:
        dist.all_reduce(values)
    return values
