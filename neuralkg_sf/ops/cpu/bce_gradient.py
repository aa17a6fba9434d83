"""`ops.bce_gradient` in one pass over memory, with one exponential for each score."""

import math

import torch
from torch import Tensor

from neuralkg_sf.ops.cpu.launch import Kernel, Pointer, get_thread_count, get_thread_range
from neuralkg_sf.ops.cpu.simd import (
    LANES,
    fma,
    load_masked,
    select_greater,
    shift_to_exponent,
    splat,
    store_masked,
    sum_lanes,
)

_MAX_MAGNITUDE = 80.0  # exp(-80) is still a normal float32.
_LOG_2_HIGH = 0.693359375  # Its products with small integers are exact.
_LOG_2_LOW, _LOG2_E = math.log(2) - _LOG_2_HIGH, math.log2(math.e)
_ROUNDING_OFFSET = 1.5 * 2**23 + 127  # Adding it leaves round(x) + 127 in the lowest bits.
# Taylor coefficients, highest first: of exp(r) in r, and of 2 · atanh(w) / w in w².
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(7, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(13, 0, -2))


def replace_with_bce_gradient(scores: Tensor, label: float) -> Tensor:
    """See `ops.bce_gradient`. `scores` must be contiguous."""
    totals = scores.new_empty(len(scores), dtype=torch.float64)
    _apply.launch(
        get_thread_count(), scores, scores.new_tensor([label]), scores.new_ones(LANES), totals
    )
    return totals.sum().float()


@Kernel
def _apply(thread: int, thread_count: int, pointer: Pointer) -> None:
    scores, labels, ones, totals = pointer[0]
    zero, one, label, width = splat(0.0), splat(1.0), splat(labels[0]), scores.shape[1]
    start, stop = get_thread_range(len(scores), thread, thread_count)
    for row in range(start, stop):
        total = zero
        for k in range(0, width, LANES):
            score = load_masked(scores, row * width + k, width - k)
            exponent = select_greater(score, zero, zero - score, score)
            floor = splat(-_MAX_MAGNITUDE)
            exponent = select_greater(floor, exponent, floor, exponent)
            # z = exp(-|score|) = 2ⁿ · exp(r), with |r| ≤ log(2) / 2.
            shifted = fma(exponent, splat(_LOG2_E), splat(_ROUNDING_OFFSET))
            n = shifted - splat(_ROUNDING_OFFSET)
            r = fma(n, splat(-_LOG_2_LOW), fma(n, splat(-_LOG_2_HIGH), exponent))
            z = series = zero
            for coefficient in _EXP_SERIES:
                z = fma(z, r, splat(coefficient))
            z = z * shift_to_exponent(shifted)
            # log(1 + z) = 2 · atanh(w). The floor keeps w² a normal number.
            w = z / (z + splat(2.0))
            clamped = select_greater(splat(1e-9), w, splat(1e-9), w)
            for coefficient in _ATANH_SERIES:
                series = fma(series, clamped * clamped, splat(coefficient))
            softplus = fma(clamped, series, select_greater(score, zero, score, zero))
            total = fma(softplus - label * score, load_masked(ones, 0, width - k), total)
            sigmoid = select_greater(score, zero, one, z) / (one + z)
            store_masked(scores, row * width + k, width - k, sigmoid - label)
        totals[row] = sum_lanes(total)
