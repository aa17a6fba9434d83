"""Allocator tuning, peak memory, and out-of-memory errors."""

import ctypes
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from neuralkg_sf.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.
# The messages of torch's CPU and CUDA allocators, of Triton, and of cuBLAS and cuDNN.
_OOM_PATTERN = re.compile(
    "out of memory|allocate memory|not enough memory|calculation overflowed|ALLOC(ATION)?_FAILED"
)


def reuse_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, for the rest of this process.

    Otherwise every large tensor starts on fresh pages, and faulting those in takes several times
    as long as an elementwise operation on them.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """Release the heap's free pages, which on a very large graph can exceed those in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def get_peak_memory_gb() -> float | None:
    """Return this process's peak resident memory; None on Windows."""
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # On Linux, getrusage includes the parent process's peak.
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024e-9
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


@contextmanager
def translate_oom_error(options: str) -> Iterator[None]:
    """Turn a failed allocation, in main or GPU memory, into an error that names `options`.

    Raises:
        UserError: If the body runs out of memory.
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        message = str(error)
        if isinstance(error, RuntimeError) and not _OOM_PATTERN.search(message):
            raise
        is_gpu = re.search("CUDA|CUBLAS|CUDNN|CUSPARSE|HIP", message)
        raise UserError(f"Out of {'GPU ' if is_gpu else ''}memory. Lower {options}.") from error
