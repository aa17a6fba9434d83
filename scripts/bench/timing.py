"""Timers that wait for the GPU."""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch

from neuralkg_sf.ops.compilation import get_compile_seconds

# Warm-up and measurement each last for at least this many calls and seconds. The heap grows in
# the first few steps, and fresh pages are slow.
WARMUP_CALLS, MEASURED_CALLS, MIN_SECONDS = 3, 3, 1.5
# A call that takes longer than the first is warmed up once and measured once. One that takes
# longer than the second needs no warm-up.
_LONG_CALL_SECONDS, _VERY_LONG_CALL_SECONDS = 6, 20


class Timing(NamedTuple):
    """The `seconds` for a whole workload, extrapolated from the `fraction` of it that was run."""

    seconds: float
    fraction: float = 1.0


def time_call(function: Callable[[], object]) -> float:
    """Return the seconds of one call."""
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def time_median(function: Callable[[], object]) -> float:
    """Return the median seconds of the calls that follow a warm-up."""
    compile_seconds = get_compile_seconds()
    if (first := time_call(function)) > _VERY_LONG_CALL_SECONDS:
        if get_compile_seconds() == compile_seconds:
            return first
    warmup = _repeat(function, WARMUP_CALLS - 1)
    return (
        warmup[0] if warmup[0] > _LONG_CALL_SECONDS else median(_repeat(function, MEASURED_CALLS))
    )


def _repeat(function: Callable[[], object], min_calls: int) -> list[float]:
    times = [time_call(function)]
    while times[0] <= _LONG_CALL_SECONDS and (len(times) < min_calls or sum(times) < MIN_SECONDS):
        times.append(time_call(function))
    return times
