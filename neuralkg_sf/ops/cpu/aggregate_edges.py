"""The statistics of the messages that the rows of a tile receive, and their gradients.

A large graph's messages do not fit a core's cache, so each loop prefetches those of later edges.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from neuralkg_sf.ops.constants import MIN_VARIANCE
from neuralkg_sf.ops.cpu.aggregate_tiles import (
    DEGREE,
    EDGE_COUNT,
    INSTANCE,
    IS_SOURCE,
    PREFETCH_DISTANCE,
    Tile,
)
from neuralkg_sf.ops.cpu.jit import Array, inlined, subroutine
from neuralkg_sf.ops.cpu.simd import (
    LANES,
    convert_counts,
    count_equal,
    fma,
    load,
    load_index,
    prefetch,
    round_to_power_of_two,
    select_equal,
    select_greater,
    splat,
    sqrt,
    store,
)

_SQRT_2, _LOG_2 = math.sqrt(2), math.log(2)
_ATANH_SERIES = (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0)  # Of 2 · atanh(w) / w in w², highest first.


class EdgeOperands(NamedTuple):
    """The inputs from which messages are composed, or their gradients. Each is [rows, width]."""

    messages: Array
    relations: Array
    boundary: Array


class TieBuffers(NamedTuple):
    """For counting ties.

    Attributes:
        counts: How many of a row's messages equal its maximum and its minimum, [rows, 2 · width].
        values: Scratch space for one vector of each message of one row.
    """

    counts: Array
    values: Array


@subroutine
def aggregate(
    operands: EdgeOperands, tile: Tile, row_count: int, statistics: Array, ties: TieBuffers | None
) -> None:
    """Store each row's 1, 2 or 4 statistics, as `ops.aggregate_project` defines them."""
    (messages, relations, boundary), edges = operands, tile.edges
    width, stop, zero = messages.shape[1], 0, splat(0.0)
    for k in range(0, width, LANES):
        for edge in range(min(PREFETCH_DISTANCE, tile.cursor[EDGE_COUNT])):
            prefetch(messages, load_index(edges, 2 * edge) + k)
    for i in range(row_count):
        degree = tile.rows[DEGREE, i]
        start, stop = stop, stop + (degree if tile.cursor[EDGE_COUNT] else 0)
        mean_factor = splat(np.float32(1) / np.float32(degree + 1))
        for k in range(0, width, LANES):
            # Adding zero turns -0.0 into 0.0, so that equal values have the same bits.
            initial = zero
            if tile.rows[IS_SOURCE, i]:
                initial = load(boundary, tile.cursor[INSTANCE] * width + k) + zero
            offset = i * statistics.shape[1] + k
            if statistics.shape[1] < 4 * width:
                total = _sum_messages(operands, edges, start, stop, k) + initial
                if statistics.shape[1] > width:
                    store(statistics, offset + width, total * mean_factor)
                    total = _compute_signed_log(total)
                store(statistics, offset, total)
                continue
            total, squares, maximum, minimum = initial, initial * initial, initial, initial
            value_count = 0
            for index in range(2 * start, 2 * stop, 2):
                prefetch(messages, load_index(edges, index + 2 * PREFETCH_DISTANCE) + k)
                message = load(messages, load_index(edges, index) + k)
                value = fma(message, load(relations, load_index(edges, index + 1) + k), zero)
                total, squares = total + value, fma(value, value, squares)
                maximum = select_greater(maximum, value, maximum, value)
                minimum = select_greater(value, minimum, minimum, value)
                if ties is not None:
                    store(ties.values, value_count * LANES, value)
                    value_count += 1
            mean, floor = total * mean_factor, splat(MIN_VARIANCE)
            variance = squares * mean_factor - mean * mean
            variance = select_greater(floor, variance, floor, variance)
            store(statistics, offset, mean)
            store(statistics, offset + width, maximum)
            store(statistics, offset + 2 * width, minimum)
            store(statistics, offset + 3 * width, sqrt(variance))
            if ties is not None:
                maximum_count = count_equal(zero, initial, maximum)
                minimum_count = count_equal(zero, initial, minimum)
                for j in range(value_count):
                    value = load(ties.values, j * LANES)
                    maximum_count = count_equal(maximum_count, value, maximum)
                    minimum_count = count_equal(minimum_count, value, minimum)
                store(ties.counts, 2 * i * width + k, convert_counts(maximum_count))
                store(ties.counts, (2 * i + 1) * width + k, convert_counts(minimum_count))


@inlined
def _sum_messages(operands: EdgeOperands, edges: Array, start: int, stop: int, k: int) -> Any:
    total = splat(0.0)
    for index in range(2 * start, 2 * stop, 2):
        prefetch(operands.messages, load_index(edges, index + 2 * PREFETCH_DISTANCE) + k)
        message = load(operands.messages, load_index(edges, index) + k)
        total = fma(message, load(operands.relations, load_index(edges, index + 1) + k), total)
    return total


@inlined
def _get_magnitude(value: Any) -> Any:
    return select_greater(value, splat(0.0), value, splat(0.0) - value)


@inlined
def _compute_signed_log(value: Any) -> Any:
    """Return sign(a) · log(x) for x = 1 + |a|, from log(x) = log(2ⁿ) + 2 · atanh(w)."""
    x, series = _get_magnitude(value) + splat(1.0), splat(0.0)
    power = round_to_power_of_two(x * splat(_SQRT_2))
    w = (x - power) / (x + power)
    for coefficient in _ATANH_SERIES:
        series = fma(series, w * w, splat(coefficient))
    exponent = fma(convert_counts(power), splat(2.0**-23), splat(-127.0))
    magnitude = fma(exponent, splat(_LOG_2), series * w)
    return select_greater(splat(0.0), value, splat(0.0) - magnitude, magnitude)


@subroutine
def aggregate_backward(
    operands: EdgeOperands, grads: EdgeOperands, tile: Tile, row_count: int, buffers: Any
) -> None:
    """Add the gradients of `aggregate` to `grads`, at the offsets in `tile.grad_edges`.

    A message x gets intercept + slope · x. Messages that tie for an extreme split its gradient.
    `buffers` are the statistics, their gradients, and the tie counts.
    """
    messages, relations, boundary = operands
    grad_messages, grad_relations, grad_boundary = grads
    statistics, grad_statistics, tie_counts = buffers
    edges = tile.edges
    grad_edges = tile.grad_edges
    width, stop, zero = messages.shape[1], 0, splat(0.0)
    is_pna = statistics.shape[1] == 4 * width
    for i in range(row_count):
        degree = tile.rows[DEGREE, i]
        start, stop = stop, stop + degree
        mean_factor = splat(np.float32(1) / np.float32(degree + 1))
        for k in range(0, width, LANES):
            offset = i * statistics.shape[1] + k
            intercept = load(grad_statistics, offset)
            slope = maximum = minimum = grad_maximum = grad_minimum = zero
            if statistics.shape[1] == 2 * width:
                total = _get_magnitude(load(statistics, offset + width)) / mean_factor
                grad_mean = load(grad_statistics, offset + width)
                intercept = fma(grad_mean, mean_factor, intercept / (total + splat(1.0)))
            elif is_pna:
                maximum = load(statistics, offset + width)
                minimum = load(statistics, offset + 2 * width)
                deviation = load(statistics, offset + 3 * width)
                slope = load(grad_statistics, offset + 3 * width) * mean_factor / deviation
                slope = select_greater(deviation, sqrt(splat(MIN_VARIANCE)), slope, zero)
                intercept = intercept * mean_factor - slope * load(statistics, offset)
                grad_maximum = load(grad_statistics, offset + width)
                grad_minimum = load(grad_statistics, offset + 2 * width)
                grad_maximum = grad_maximum / load(tie_counts, 2 * i * width + k)
                grad_minimum = grad_minimum / load(tie_counts, (2 * i + 1) * width + k)
            grad_maximum = grad_maximum + select_equal(maximum, minimum, grad_minimum, zero)
            at_maximum, at_minimum = intercept + grad_maximum, intercept + grad_minimum
            terms = (intercept, slope, maximum, at_maximum, minimum, at_minimum)
            if tile.rows[IS_SOURCE, i]:
                offset = tile.cursor[INSTANCE] * width + k
                value = load(boundary, offset) + zero
                store(grad_boundary, offset, _compute_gradient(value, terms))
            for index in range(2 * start, 2 * stop, 2):
                prefetch(grad_messages, load_index(grad_edges, index + 2 * PREFETCH_DISTANCE) + k)
                prefetch(messages, load_index(edges, index + PREFETCH_DISTANCE) + k)
                message = load(messages, load_index(edges, index) + k)
                relation = load(relations, load_index(edges, index + 1) + k)
                grad = intercept
                if is_pna:
                    grad = _compute_gradient(fma(message, relation, zero), terms)
                offset = load_index(grad_edges, index + 1) + k
                store(grad_relations, offset, fma(grad, message, load(grad_relations, offset)))
                offset = load_index(grad_edges, index) + k
                store(grad_messages, offset, fma(grad, relation, load(grad_messages, offset)))


@inlined
def _compute_gradient(value: Any, terms: Any) -> Any:
    intercept, slope, maximum, maximum_intercept, minimum, minimum_intercept = terms
    intercept = select_equal(value, minimum, minimum_intercept, intercept)
    return fma(slope, value, select_equal(value, maximum, maximum_intercept, intercept))
