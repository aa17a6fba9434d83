"""Compiles Numba functions, and caches the machine code on disk."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

from neuralkg_sf.ops.compilation import record_compilation

# Annotates what is a tensor in Python and a C-contiguous array inside a kernel.
Array = Any

# Python allocates all memory, so kernels need no reference counting and raise no exception.
KERNEL_OPTIONS = {"error_model": "numpy", "_nrt": False}

# Only kernels call a subroutine, so it needs no wrapper, which would take as long to compile.
subroutine = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **KERNEL_OPTIONS)
inlined = numba.njit(inline="always", **KERNEL_OPTIONS)


@cache
def _hash_sources() -> bytes:
    """Hash every file from which a kernel may take code or constants."""
    directory = Path(__file__).parent
    paths = [*sorted(directory.glob("*.py")), *directory.parent.glob("constants.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


class _CFunction(CFunc):
    @record_compilation()
    def _compile_uncached(self) -> Any:
        return super()._compile_uncached()  # type: ignore[misc]


def compile_c_function(function: Callable[..., None], argument_types: Any, **options: Any) -> Any:
    """Like `numba.cfunc` with `cache=True`, for a `function` that returns nothing.

    Numba's own cache expires only with the file that defines `function`. This one also expires
    with those of its subroutines. It is beside the package, or else in the user's cache directory.
    """
    compiled: Any = _CFunction(function, (argument_types, numba.void), locals={}, options=options)
    with suppress(RuntimeError):  # Neither directory is writable.
        compiled._cache = FunctionCache(function)
        compiled._cache._cache_file._source_stamp = _hash_sources()
    compiled.compile()
    return compiled
