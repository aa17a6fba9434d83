"""Selects the implementation and the precision of the operations, for the current thread."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from neuralkg_sf.config.options import Backend
from neuralkg_sf.errors import UserError
from neuralkg_sf.ops.triton_check import passes_triton_check

_backend: ContextVar[Backend] = ContextVar("backend", default="auto")
_product_dtype: ContextVar[torch.dtype | None] = ContextVar("product_dtype", default=None)


@contextmanager
def _set_variable(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def use_backend(backend: Backend) -> AbstractContextManager[None]:
    """Return a context in which the operations use `backend`.

    Raises:
        UserError: If `backend` is `triton` and that package is missing.
    """
    if backend == "triton" and find_spec("triton") is None:
        raise UserError("backend triton needs the triton package, which comes with torch for CUDA.")
    return _set_variable(_backend, backend)


def autocast(dtype: torch.dtype | None) -> AbstractContextManager[None]:
    """Return a context that rounds the factors of large matrix products to `dtype`.

    Unlike with `torch.autocast`, the results stay float32, and so do all statistics.
    """
    return _set_variable(_product_dtype, dtype)


def get_product_dtype() -> torch.dtype | None:
    """Return the dtype of the enclosing `autocast`, if any."""
    return _product_dtype.get()


def get_backend_name(device: torch.device) -> str:
    """Return `numba`, `triton` or `torch`: the implementation that runs on `device`.

    On a GPU, `auto` is Triton if it passes its check there.

    Raises:
        UserError: If `triton` is requested for a CPU outside Triton's interpreter.
    """
    backend, is_cpu = _backend.get(), device.type == "cpu"
    if backend == "triton" and is_cpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise UserError("backend triton needs a GPU. Use auto.")
    if backend == "auto":
        if not _is_gpu(device):
            return "numba" if is_cpu else "torch"
        return "triton" if passes_triton_check(device) else "torch"
    return backend


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def select_backend(*tensors: Tensor) -> str:
    """Like `get_backend_name`, but `torch` unless all floating-point `tensors` are float32."""
    is_supported = all(t.dtype == torch.float32 or not t.is_floating_point() for t in tensors)
    return get_backend_name(tensors[0].device) if is_supported else "torch"


def recompute_in_backward(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call the deterministic `function` without keeping its intermediate tensors.

    The recomputation uses the present backend and precision, even on autograd's own thread.
    """
    context = copy_context()
    return checkpoint(
        lambda *inputs: context.copy().run(function, *inputs),
        *arguments,
        use_reentrant=False,
        preserve_rng_state=False,
    )
