"""Counts the torch operations and host synchronizations of a training step on the Triton backend.

It needs no GPU: on a CPU the kernels run in Triton's interpreter, which dispatches the same
operations. Views are not counted, as they launch nothing. A fused operator counts once.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from bench.native import build_workload
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.ops.backend import use_backend
from neuralkg_sf.training.options import resolve_options

# The most operations and synchronizations that a model's default step may have.
LIMITS = {"NBFNet": (350, 3), "RGCN": (150, 1), "CompGCN": (150, 1)}
_SYNCHRONIZING_OPERATIONS = {
    "_local_scalar_dense",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
# These copy between the host and the device without a dispatched operation on a CPU.
_TRANSFERS = {"cpu", "new_tensor", "numpy", "tensor", "tolist"}


class DispatchCounts(NamedTuple):
    """How often each operation ran, and how often each made the host wait for the device."""

    operations: Counter[str]
    synchronizations: Counter[str]


class _OperationCounter(TorchDispatchMode):
    def __init__(self, counts: DispatchCounts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if not function.is_view and function.namespace != "profiler":
            self.counts.operations[name] += 1
        uses_mask = name in ("index", "index_put", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        has_unknown_size = name == "repeat_interleave" and kwargs.get("output_size") is None
        if name in _SYNCHRONIZING_OPERATIONS or uses_mask or has_unknown_size:
            self.counts.synchronizations[name] += 1
        with torch._C.DisableTorchFunction():  # The interpreter's own copies are not the step's.
            return function(*args, **kwargs)


class _TransferCounter(TorchFunctionMode):
    def __init__(self, counts: DispatchCounts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in _TRANSFERS:
            self.counts.synchronizations[name] += 1
        return function(*args, **(kwargs or {}))


@contextmanager
def _hide_kernel_internals() -> Iterator[None]:
    """The interpreter runs a kernel on copies of its arguments, which a GPU does not make."""
    from triton.runtime.interpreter import GridExecutor

    run_kernel = GridExecutor.__call__

    def run_uncounted(*arguments: Any, **keywords: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return run_kernel(*arguments, **keywords)

    GridExecutor.__call__ = run_uncounted
    try:
        yield
    finally:
        GridExecutor.__call__ = run_kernel


def count_dispatches(step: Callable[[], object]) -> DispatchCounts:
    """Run `step` once to fill the caches, and count its second call."""
    counts = DispatchCounts(Counter(), Counter())
    step()
    with _hide_kernel_internals(), _TransferCounter(counts), _OperationCounter(counts):
        step()
    return counts


def count_default_step(model_name: str) -> DispatchCounts:
    """Count a step with the model's default options.

    The counts do not depend on the sizes, so the step runs on six triples.
    """
    triples = torch.tensor([[0, 0, 1], [1, 1, 2], [2, 0, 3], [3, 1, 0], [0, 1, 2], [4, 0, 0]])
    dataset = Dataset(list("abcde"), ["r", "s"], triples, triples[:1], triples[:1])
    config = resolve_options({"model_name": model_name, "train_bs": 2, "accelerator": "cpu"})
    with use_backend("triton"):
        return count_dispatches(build_workload("step", config, dataset))
