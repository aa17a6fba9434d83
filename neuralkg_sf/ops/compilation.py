"""Measures the time that this process spends compiling kernels, for any backend."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from neuralkg_sf.console import log_message

_lock = threading.Lock()
_active_count = 0
_start_time: float | None = None  # Of the latest outermost compilation.
_total_seconds = 0.0


def get_compile_seconds() -> float:
    """Return the wall-clock time of this process's finished `record_compilation` contexts."""
    return _total_seconds


@contextmanager
def record_compilation(notify: bool = True) -> Iterator[None]:
    """Add the context's duration to `get_compile_seconds`; print a notice if it is the first.

    `notify` is False for a context that may only load a cached kernel.

    Nested or concurrent contexts count the time in which they overlap once.
    """
    global _active_count, _start_time, _total_seconds
    with _lock:
        if notify and _start_time is None:
            log_message("Compiling kernels; this happens once")
        if _start_time is None or _active_count == 0:
            _start_time = time.monotonic()
        _active_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_count -= 1
            if _active_count == 0:
                _total_seconds += time.monotonic() - _start_time
