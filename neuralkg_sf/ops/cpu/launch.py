"""Runs a kernel once on each of several threads.

A kernel is a serial C function of (thread, thread_count, pointer), where `pointer[0]` is the tuple
of its arguments. One `prange` loop calls every kernel through its address, because Numba takes
seconds to compile each parallel loop.
"""

import ctypes
import os
import threading
from array import array
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from neuralkg_sf.ops.cpu.jit import KERNEL_OPTIONS, compile_c_function, inlined

Pointer = Any

_KernelPrototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_DATA_FIELD = 4  # See `_describe_array`.
_ELEMENT_TYPES = {
    torch.bool: types.boolean,
    torch.uint32: types.uint32,
    torch.int64: types.int64,
    torch.float32: types.float32,
    torch.float64: types.float64,
}

# Numba's workqueue threading layer aborts the process if two threads start parallel loops at once.
_parallel_lock = threading.Lock()
_is_forked = False


def get_thread_count() -> int:
    """Return the number of threads for a kernel: torch's, or 1 in a forked process."""
    if _is_forked:  # Numba's OpenMP threading layer terminates such a process.
        return 1
    return min(torch.get_num_threads(), int(numba.config.NUMBA_NUM_THREADS))


class Kernel:
    """Decorates a function of (thread, thread_count, pointer), which compiles on first launch."""

    def __init__(self, function: Callable[[int, int, Pointer], None]) -> None:
        self._function = function
        self._compiled: dict[Any, tuple[Any, Any]] = {}

    def launch(self, thread_count: int, *arguments: Any) -> None:
        """Call the kernel for each thread index below `thread_count`, without the GIL.

        Args:
            thread_count: The number of calls, of which at most `get_thread_count()` run at once.
            *arguments: Integers, CPU tensors, and tuples or named tuples of them. A tensor that
                is not contiguous is copied, so an output must be contiguous.
        """
        words, copies = array("q"), list[Tensor]()
        key = _pack_arguments(arguments, words, copies)
        compiled, call = self._compiled.get(key) or self._compile(key)
        pointer = words.buffer_info()[0]
        if min(thread_count, get_thread_count()) > 1:
            _run_parallel(compiled.address, thread_count, pointer)
        else:
            for thread in range(thread_count):
                call(thread, thread_count, pointer)

    def _compile(self, key: Any) -> tuple[Any, Any]:
        argument_types = (types.int64, types.int64, types.CPointer(_build_type(key)))
        compiled = compile_c_function(self._function, argument_types, **KERNEL_OPTIONS)
        return self._compiled.setdefault(key, (compiled, _KernelPrototype(compiled.address)))


def _pack_arguments(values: tuple[Any, ...], words: "array[int]", copies: list[Tensor]) -> Any:
    """Append `values` to `words` in Numba's memory layout, and return a key for their type.

    `copies` keeps the contiguous copies of other tensors alive.
    """
    keys: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            if not value.is_contiguous():
                copies.append(value := value.contiguous())
            key, descriptor = _describe_array(value.dtype, value.shape)
            descriptor_start = len(words)
            words += descriptor
            words[descriptor_start + _DATA_FIELD] = value.data_ptr()
        elif isinstance(value, tuple):
            key = _pack_arguments(value, words, copies)
        else:
            key = None
            words.append(value)
        keys.append(key)
    return type(values), tuple(keys)


@lru_cache(maxsize=1024)
def _describe_array(dtype: torch.dtype, shape: torch.Size) -> tuple[Any, "array[int]"]:
    """Return a type key, and Numba's (owner, object, size, item size, data, shape, strides)."""
    strides = [shape[axis + 1 :].numel() * dtype.itemsize for axis in range(len(shape))]
    fields = [0, 0, shape.numel(), dtype.itemsize, 0, *shape, *strides]
    return (dtype, len(shape)), array("q", fields)


def _build_type(key: Any) -> Any:
    """Return the Numba type for a key from `_pack_arguments`."""
    if key is None:
        return types.int64
    if isinstance(key[0], torch.dtype):
        return types.Array(_ELEMENT_TYPES[key[0]], key[1], "C")
    return types.BaseTuple.from_types([_build_type(item) for item in key[1]], key[0])


@intrinsic
def _call_kernel(typing: Any, address: Any, thread: Any, thread_count: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 3)
        builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), arguments[1:])

    return types.void(*[types.int64] * 4), emit


def _call_on_threads(address: int, thread_count: int, pointer: int) -> None:
    for thread in numba.prange(thread_count):
        _call_kernel(address, thread, thread_count, pointer)


@cache
def _compile_parallel_loop() -> Any:
    return compile_c_function(_call_on_threads, (types.int64,) * 3, parallel=True)


def _run_parallel(address: int, thread_count: int, pointer: int) -> None:
    with _parallel_lock:
        torch_count, numba_count = torch.get_num_threads(), numba.get_num_threads()
        if torch.get_num_threads() != torch_count:  # Starting Numba's pool resets OpenMP's count.
            torch.set_num_threads(torch_count)
        numba.set_num_threads(min(thread_count, get_thread_count()))
        try:
            _compile_parallel_loop().ctypes(address, thread_count, pointer)
        finally:
            numba.set_num_threads(numba_count)


def _register_fork_handlers() -> None:
    """Keep a forked process from waiting for OpenMP threads that exist only in its parent."""
    pause_openmp = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)

    def mark_forked() -> None:
        global _is_forked
        _is_forked = True
        if pause_openmp is None:
            torch.set_num_threads(1)

    os.register_at_fork(after_in_child=mark_forked)
    if pause_openmp is not None:  # 1 is omp_pause_soft: the threads restart on demand.
        os.register_at_fork(before=lambda: pause_openmp(1))


if hasattr(os, "register_at_fork"):
    _register_fork_handlers()


@inlined
def get_thread_range(count: int, thread: int, thread_count: int) -> tuple[int, int]:
    """Return the start and stop of `thread`'s contiguous part of `range(count)`."""
    return count * thread // thread_count, count * (thread + 1) // thread_count


@inlined
def get_owner_thread(row: int, thread_count: int) -> int:
    """Return the only thread that may add to `row`. A hash balances the load without sorting."""
    return ((row * 2654435761) & 0xFFFFFFFF) * thread_count >> 32
