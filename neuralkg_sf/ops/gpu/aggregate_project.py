"""`ops.aggregate_project`, without an edges × width tensor.

A program takes one output row, and reads its edges a tile at a time. A second launch with larger
tiles takes the rows of hubs, which would otherwise finish long after all others.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.ops import constants
from neuralkg_sf.ops.backend import get_product_dtype
from neuralkg_sf.ops.gpu.launch import (
    define_gradient,
    define_operator,
    get_block_size,
    launch,
    make_shards,
)
from neuralkg_sf.ops.gpu.scaled_linear import scaled_linear
from neuralkg_sf.ops.query_layout import LayerSubgraph

HUB_DEGREE = 256
_MIN_VARIANCE = tl.constexpr(constants.MIN_VARIANCE)
_MIN_STD = tl.constexpr(constants.MIN_VARIANCE**0.5 * (1 + 1e-6))  # With a margin for rounding.
# The elements of a tile of edges, and the warps that hold them.
_ROW_TILE, _HUB_TILE = (256, 1), (2048, 8)
_hubs: WeakKeyDictionary[Graph, Tensor] = WeakKeyDictionary()


def aggregate_project(subgraph: LayerSubgraph, *inputs: Tensor) -> Tensor:
    messages, relations, boundary, scalers, weight = inputs
    graph, layout, outputs = subgraph.graph, subgraph.layout, subgraph.outputs
    statistics = aggregate_messages(
        messages, relations, boundary,
        graph.offsets, graph.source, graph.relation, graph.is_kept, graph.degree,
        layout.group, layout.source, outputs.instance, outputs.node,
        subgraph.inputs.get_row_table(layout, graph.num_nodes),
        outputs.get_row_table(layout, graph.num_nodes),
        _find_hubs(graph.unmasked or graph), subgraph.is_first, len(weight),
    )  # fmt: skip
    rounded = get_product_dtype() is not None
    return scaled_linear(
        statistics, weight.flatten(0, 1), scalers, graph.degree, outputs.node, rounded
    )


def _find_hubs(graph: Graph) -> Tensor:
    """Return the nodes with more than `HUB_DEGREE` edges, the largest first."""
    if graph not in _hubs:
        degree, nodes = graph.degree.sort(descending=True)
        _hubs[graph] = nodes[degree > HUB_DEGREE]
    return _hubs[graph]


@define_operator
def aggregate_messages(
    messages: Tensor,
    relations: Tensor,
    boundary: Tensor,
    offsets: Tensor,
    source: Tensor,
    relation: Tensor,
    mask: Tensor,
    degree: Tensor,
    group: Tensor,
    query_source: Tensor,
    instance: Tensor,
    node: Tensor,
    input_table: Tensor,
    output_table: Tensor,
    hubs: Tensor,
    is_first: bool,
    statistic_count: int,
) -> Tensor:
    """Return each output row's statistics, [rows, statistic_count · d]."""
    output = messages.new_empty(node.shape[0], statistic_count * messages.shape[1])
    inputs = (
        messages, relations, boundary, offsets, source, relation, mask, degree, group,
        query_source, instance, node, input_table, output_table, hubs, is_first, statistic_count,
    )  # fmt: skip
    _launch(inputs, output, None, None, None, None, 1)
    return output


@define_gradient(aggregate_messages, needs_output=True)
def aggregate_messages_backward(grad_output: Tensor, output: Tensor, *inputs: Any) -> list[Tensor]:
    grad_messages, grad_boundary = torch.zeros_like(inputs[0]), torch.zeros_like(inputs[2])
    shards = make_shards(inputs[1])
    _launch(inputs, output, grad_output, grad_messages, shards, grad_boundary, shards.shape[0])
    return [grad_messages, shards.sum(0), grad_boundary]


def _launch(inputs: Any, output: Tensor, *gradient_arguments: Any) -> None:
    *tensors, hubs, is_first, statistic_count = inputs
    (group_count, relation_count, width), row_count = inputs[1].shape, output.shape[0]
    instance_count, num_nodes = tensors[-1].shape
    block = get_block_size(width)
    for grid, hub_list, (elements, warps) in (
        ((instance_count * hubs.shape[0] if row_count else 0,), hubs, _HUB_TILE),
        ((row_count,), None, _ROW_TILE),
    ):
        launch(
            _aggregate, grid, *tensors, hub_list, output, *gradient_arguments,
            int(is_first), instance_count, num_nodes, group_count, relation_count,
            STATISTICS=statistic_count, HUB_DEGREE=HUB_DEGREE, WIDTH=width, BLOCK=block,
            EDGES=max(1, elements // block), num_warps=warps,
        )  # fmt: skip


@triton.jit
def _load_edges(first, edges, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EDGES: tl.constexpr):
    """A tile's mask, the offsets of its messages and relation vectors, and their values."""
    end, source, relation, is_kept, input_rows, first_relation, messages, relations = edges
    edge, k = first + tl.arange(0, EDGES), tl.arange(0, BLOCK)[None, :]
    is_edge = edge < end
    sender = tl.load(input_rows + tl.load(source + edge, is_edge, 0), is_edge, 0).to(tl.int64)
    relation_offset = (first_relation + tl.load(relation + edge, is_edge, 0))[:, None] * WIDTH + k
    is_edge &= tl.load(is_kept + edge, is_edge, 0) != 0
    message_offset, mask = sender[:, None] * WIDTH + k, is_edge[:, None] & (k < WIDTH)
    message = tl.load(messages + message_offset, mask, 0.0)
    vector = tl.load(relations + relation_offset, mask, 0.0)
    return mask, message_offset, relation_offset, message, vector


@triton.jit
def _write_statistics(
    output, own, count, first, edges,
    STATISTICS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EDGES: tl.constexpr,
):  # fmt: skip
    # Each position in the tile has its own statistics, so threads exchange values only at the end.
    total = tl.zeros((EDGES, BLOCK), tl.float32)
    squares, high, low = total, total + own, total + own
    while first < edges[0]:
        mask, _message_offset, _relation_offset, message, vector = _load_edges(
            first, edges, WIDTH, BLOCK, EDGES
        )
        value = message * vector
        total += value
        if STATISTICS == 4:
            squares += value * value
            high = tl.where(mask, tl.maximum(high, value), high)
            low = tl.where(mask, tl.minimum(low, value), low)
        first += EDGES
    k = tl.arange(0, BLOCK)[None, :]
    summed = own + tl.sum(total, 0)[None, :]
    if STATISTICS == 1:
        tl.store(output + k, summed, k < WIDTH)
    elif STATISTICS == 2:
        magnitude = tl.log(1 + tl.abs(summed))
        tl.store(output + k, tl.where(summed < 0, -magnitude, magnitude), k < WIDTH)
        tl.store(output + WIDTH + k, summed / count, k < WIDTH)
    else:
        mean = summed / count
        variance = (own * own + tl.sum(squares, 0)[None, :]) / count - mean * mean
        tl.store(output + k, mean, k < WIDTH)
        tl.store(output + WIDTH + k, tl.max(high, 0)[None, :], k < WIDTH)
        tl.store(output + 2 * WIDTH + k, tl.min(low, 0)[None, :], k < WIDTH)
        tl.store(output + 3 * WIDTH + k, tl.sqrt(tl.maximum(variance, _MIN_VARIANCE)), k < WIDTH)


@triton.jit
def _find_gradient_terms(
    output, grad_output, own, count, first, edges,
    STATISTICS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EDGES: tl.constexpr,
):  # fmt: skip
    """The terms of `_compute_message_gradient` for one row, each [1, BLOCK]."""
    k = tl.arange(0, BLOCK)[None, :]
    intercept = tl.load(grad_output + k, k < WIDTH, 0.0)
    slope = tl.zeros((1, BLOCK), tl.float32)
    high, grad_high, low, grad_low = slope, slope, slope, slope
    if STATISTICS == 2:
        intercept /= 1 + tl.abs(tl.load(output + WIDTH + k, k < WIDTH, 0.0)) * count
        intercept += tl.load(grad_output + WIDTH + k, k < WIDTH, 0.0) / count
    if STATISTICS == 4:
        high = tl.load(output + WIDTH + k, k < WIDTH, 0.0)
        low = tl.load(output + 2 * WIDTH + k, k < WIDTH, 0.0)
        std = tl.load(output + 3 * WIDTH + k, k < WIDTH, 1.0)
        slope = tl.load(grad_output + 3 * WIDTH + k, k < WIDTH, 0.0) / (count * std)
        slope = tl.where(std > _MIN_STD, slope, 0.0)
        intercept = intercept / count - slope * tl.load(output + k, k < WIDTH, 0.0)
        high_ties = tl.zeros((EDGES, BLOCK), tl.float32)
        low_ties = high_ties
        while first < edges[0]:
            mask, _message_offset, _relation_offset, message, vector = _load_edges(
                first, edges, WIDTH, BLOCK, EDGES
            )
            high_ties += (mask & (message * vector == high)).to(tl.float32)
            low_ties += (mask & (message * vector == low)).to(tl.float32)
            first += EDGES
        grad_high = tl.load(grad_output + WIDTH + k, k < WIDTH, 0.0)
        grad_high /= tl.sum(high_ties, 0)[None, :] + (own == high).to(tl.float32)
        grad_low = tl.load(grad_output + 2 * WIDTH + k, k < WIDTH, 0.0)
        grad_low /= tl.sum(low_ties, 0)[None, :] + (own == low).to(tl.float32)
    return intercept, slope, high, grad_high, low, grad_low


@triton.jit
def _compute_message_gradient(value, terms):
    """intercept + slope · value, plus an equal share of each extreme that `value` attains."""
    intercept, slope, high, grad_high, low, grad_low = terms
    extremes = tl.where(value == high, grad_high, 0.0) + tl.where(value == low, grad_low, 0.0)
    return intercept + slope * value + extremes


@triton.jit(
    do_not_specialize=[
        "instance", "node", "input_table", "output_table", "shard_count", "is_first",
        "instance_count", "num_nodes", "group_count", "relation_count",
    ]
)  # fmt: skip
def _aggregate(
    messages, relations, boundary, offsets, source, relation, mask, degree, group, query_source,
    instance, node, input_table, output_table, hubs, output,
    grad_output, grad_messages, grad_relations, grad_boundary, shard_count,
    is_first, instance_count, num_nodes, group_count, relation_count,
    STATISTICS: tl.constexpr, HUB_DEGREE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    EDGES: tl.constexpr,
):  # fmt: skip
    """Write one row of `output`; or, given `grad_output`, add that row's gradients."""
    program = tl.program_id(0).to(tl.int64)
    if hubs is None:
        row, own_instance, target = program, tl.load(instance + program), tl.load(node + program)
    else:
        own_instance, target = program % instance_count, tl.load(hubs + program // instance_count)
        row = tl.load(output_table + own_instance * num_nodes + target).to(tl.int64)
    first, end = tl.load(offsets + target), tl.load(offsets + target + 1)
    if hubs is None:
        is_skipped = end - first > HUB_DEGREE
    else:  # The table may give the base instance's row, or -1.
        is_skipped = tl.load(instance + row, row >= 0, -1) != own_instance
    if is_skipped:
        return

    start_node, k = tl.load(query_source + own_instance), tl.arange(0, BLOCK)[None, :]
    end = tl.where((is_first != 0) & (start_node < 0), first, end)
    own_mask = k < tl.where(start_node == target, WIDTH, 0)
    own = tl.load(boundary + own_instance * WIDTH + k, own_mask, 0.0)
    count = (tl.load(degree + target) + 1).to(tl.float32)
    first_relation = tl.load(group + own_instance) * relation_count
    input_rows = input_table + own_instance * num_nodes
    edges = (end, source, relation, mask, input_rows, first_relation, messages, relations)
    row_offset = row * (STATISTICS * WIDTH)
    if grad_output is None:
        _write_statistics(
            output + row_offset, own, count, first, edges, STATISTICS, WIDTH, BLOCK, EDGES
        )
    else:
        terms = _find_gradient_terms(
            output + row_offset, grad_output + row_offset, own, count, first, edges,
            STATISTICS, WIDTH, BLOCK, EDGES,
        )  # fmt: skip
        grad_own = _compute_message_gradient(own, terms)
        tl.store(grad_boundary + own_instance * WIDTH + k, grad_own, own_mask)
        shard = grad_relations + row % shard_count * group_count * relation_count * WIDTH
        while first < end:
            is_valid, message_offset, relation_offset, message, vector = _load_edges(
                first, edges, WIDTH, BLOCK, EDGES
            )
            grad = _compute_message_gradient(message * vector, terms)
            tl.atomic_add(grad_messages + message_offset, grad * vector, is_valid, sem="relaxed")
            tl.atomic_add(shard + relation_offset, grad * message, is_valid, sem="relaxed")
            first += EDGES
