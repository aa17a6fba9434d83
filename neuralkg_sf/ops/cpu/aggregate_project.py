"""`ops.aggregate_project` in one pass: each tile of rows is aggregated, then projected in cache.

Neither messages nor statistics are stored; the backward pass aggregates again. Rows of one degree
have the same scalers, so they take one folded matrix instead of one matrix for each scaler.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuralkg_sf.errors import UserError
from neuralkg_sf.ops.cpu.aggregate_edges import (
    EdgeOperands,
    TieBuffers,
    aggregate,
    aggregate_backward,
)
from neuralkg_sf.ops.cpu.aggregate_tiles import (
    DEGREE,
    DEGREE_CLASS,
    EDGE_COUNT,
    INSTANCE,
    MIXED,
    OUTPUT_ROW,
    SubgraphArgs,
    Tile,
    advance_tile,
    allocate_thread_tiles,
    build_subgraph_args,
    partition_rows,
    select_tile,
)
from neuralkg_sf.ops.cpu.buffers import allocate_output, pad_to_lanes, strip_padding
from neuralkg_sf.ops.cpu.jit import Array, subroutine
from neuralkg_sf.ops.cpu.launch import Kernel, Pointer, get_thread_count
from neuralkg_sf.ops.cpu.simd import LANES, fma, load, prefetch, splat, store
from neuralkg_sf.ops.cpu.tiles import TILE_ROWS, add_outer, allocate_tiles, multiply
from neuralkg_sf.ops.query_layout import LayerSubgraph

_MAX_COPIED_ELEMENTS = 2**20  # See `_list_gradient_offsets`.
_MAX_ELEMENTS = 2**32  # A tile's edges are 32-bit element offsets.


class AggregateProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, subgraph: LayerSubgraph, *inputs: Tensor) -> Tensor:
        rows, thread_count = build_subgraph_args(subgraph), get_thread_count()
        ctx.save_for_backward(*inputs)
        ctx.graph, ctx.rows, ctx.bounds = subgraph.graph, rows, partition_rows(rows, thread_count)
        operands, scalers, weight = _pad_inputs(*inputs)
        _, depth, width = weight.shape
        _check_size(max(len(operands.messages), len(operands.relations)), width)
        shapes = (TILE_ROWS, depth), (TILE_ROWS, width), (depth, width)
        buffers = tuple(allocate_tiles(thread_count, *shape) for shape in shapes)
        tiles = allocate_thread_tiles(ctx.graph, ctx.bounds)
        out = allocate_output(len(rows.out_node), width)
        _forward.launch(
            thread_count, rows, tiles, inputs[1].shape[1], operands, scalers, weight, buffers, out
        )
        return strip_padding(out, inputs[0].shape[1])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        operands, scalers, weight = _pad_inputs(*ctx.saved_tensors)
        group_count, relation_count, channel_count = ctx.saved_tensors[1].shape
        (_, depth, width), thread_count = weight.shape, len(ctx.bounds) - 1
        input_count, scratch_ranges = len(operands.messages), _plan_scratch(ctx.rows, ctx.bounds)
        scratch_count = int(scratch_ranges[:, :, 1].sum())
        _check_size(input_count + scratch_count, width)
        grad_messages = allocate_output(input_count + scratch_count, width).zero_()
        copy_count = 2 if operands.relations.numel() <= _MAX_COPIED_ELEMENTS else 1
        grad_relations = weight.new_zeros(thread_count, copy_count, *operands.relations.shape)
        grad_boundary = weight.new_zeros(operands.boundary.shape)
        grad_weight = allocate_tiles(thread_count * len(weight), depth, width)
        grad_weight = grad_weight.unflatten(0, (thread_count, -1))
        shapes = [(TILE_ROWS, depth), (TILE_ROWS, depth), (TILE_ROWS, width), (width, depth)]
        shapes += [(depth, width), (TILE_ROWS, 2 * width), (ctx.graph.max_degree, LANES)]
        _backward.launch(
            thread_count,
            (ctx.rows, allocate_thread_tiles(ctx.graph, ctx.bounds), relation_count),
            (operands, scalers, weight.transpose(1, 2), pad_to_lanes(grad_output)),
            tuple(allocate_tiles(thread_count, *shape) for shape in shapes),
            scratch_ranges,
            (grad_messages, grad_relations, grad_boundary, grad_weight),
        )
        for start, size, scratch_start in scratch_ranges.flatten(0, 1).tolist():
            if size:
                grad_messages[start : start + size] += grad_messages[scratch_start:][:size]
        grad_weight = grad_weight.sum(0)[:, :depth].transpose(0, 1).unflatten(0, (-1, width))
        return (
            None,
            grad_messages[:input_count, :channel_count],
            grad_relations.sum((0, 1)).view(group_count, relation_count, width)[
                ..., :channel_count
            ],
            grad_boundary[:, :channel_count],
            None,
            grad_weight[:, :channel_count, :, :channel_count],
        )


def _check_size(row_count: int, width: int) -> None:
    if row_count * width > _MAX_ELEMENTS:
        raise UserError(
            f"An NBFNet layer of {row_count:,} rows and width {width} exceeds the limit of "
            f"{_MAX_ELEMENTS:,} elements. Lower emb_dim."
        )


def _pad_inputs(*inputs: Tensor) -> tuple[EdgeOperands, Tensor, Tensor]:
    """Return the padded operands, the scalers, and the padded weight as [S, T · width, width]."""
    messages, relations, boundary, scalers, weight = inputs
    operands = EdgeOperands(*map(pad_to_lanes, (messages, relations.flatten(0, 1), boundary)))
    return operands, scalers, pad_to_lanes(weight, -1, -3).flatten(0, 1).transpose(0, 1)


def _plan_scratch(subgraph: SubgraphArgs, bounds: Tensor) -> Tensor:
    """Return the input rows whose gradients a thread accumulates in scratch rows, after all others.

    Rows are sorted by group and instance. So a thread shares with earlier threads only the input
    rows of its first instance and of that instance's base.

    Returns:
        For each thread, two ranges as (first row, size, first scratch row): [threads, 2, 3].
    """
    in_offsets, base = subgraph.in_offsets.numpy(), subgraph.base.numpy()
    first = np.searchsorted(subgraph.out_offsets.numpy(), bounds.numpy()[:-1], side="right") - 1
    first = first.clip(max=len(base) - 1)
    instances = np.stack([base[first], first], axis=1)
    sizes = np.diff(in_offsets)[instances]
    sizes[0] = 0
    sizes[base[first] == first, 1] = 0
    scratch_starts = in_offsets[-1] + sizes.cumsum().reshape(-1, 2) - sizes
    return torch.from_numpy(np.stack([in_offsets[instances], sizes, scratch_starts], axis=2))


@subroutine
def _fold_matrices(folded: Array, matrices: Array, scalers: Array) -> None:
    """Store Σ_s scalers[s] · matrices[s] in `folded`."""
    size = matrices.shape[1] * matrices.shape[2]
    for offset in range(0, size, LANES):
        value = splat(0.0)
        for s in range(len(scalers)):
            value = fma(splat(scalers[s]), load(matrices, s * size + offset), value)
        store(folded, offset, value)


@subroutine
def _unfold_gradient(grad_folded: Array, grad_matrices: Array, scalers: Array) -> None:
    """Add scalers[s] · grad_folded to each grad_matrices[s], and zero `grad_folded`."""
    size = grad_matrices.shape[1] * grad_matrices.shape[2]
    for offset in range(0, size, LANES):  # All are tiles of one shape.
        grad = load(grad_folded, offset)
        store(grad_folded, offset, splat(0.0))
        for s in range(len(scalers)):
            total = fma(splat(scalers[s]), grad, load(grad_matrices, s * size + offset))
            store(grad_matrices, s * size + offset, total)


@subroutine
def _prefetch_rows(values: Array, tile: Tile, row_count: int) -> None:
    width = values.shape[1]
    for i in range(row_count):
        for k in range(0, width, LANES):
            prefetch(values, tile.rows[OUTPUT_ROW, i] * width + k)


@Kernel
def _forward(thread: int, thread_count: int, pointer: Pointer) -> None:
    subgraph, tiles, relation_count, operands, scalers, weight, buffers, out = pointer[0]
    statistics, projected, folded = buffers[0][thread], buffers[1][thread], buffers[2][thread]
    tile, width, folded_class = select_tile(tiles, thread), out.shape[1], MIXED
    while True:
        row_count = advance_tile(subgraph, tile, relation_count, width)
        if not row_count:
            break
        degree_class = tile.cursor[DEGREE_CLASS]
        is_mixed = degree_class == MIXED
        # Rows of one degree that receive only zeros have the same result.
        is_uniform = subgraph.sends_zeros[tile.cursor[INSTANCE]] and not is_mixed
        distinct_count = 1 if is_uniform else row_count
        aggregate(operands, tile, distinct_count, statistics, None)
        _prefetch_rows(out, tile, row_count)
        if not is_mixed and degree_class != folded_class:
            _fold_matrices(folded, weight, scalers[degree_class])
            folded_class = degree_class
        for s in range(len(weight) if is_mixed else 1):
            matrix = weight[s] if is_mixed else folded
            multiply(projected, statistics, matrix, distinct_count, False)
            for i in range(row_count):
                scale = splat(scalers[tile.rows[DEGREE, i], s] if is_mixed else np.float32(1))
                out_start = tile.rows[OUTPUT_ROW, i] * width
                tile_start = 0 if is_uniform else i * width
                for k in range(0, width, LANES):
                    total = load(out, out_start + k) if s else splat(0.0)
                    store(out, out_start + k, fma(scale, load(projected, tile_start + k), total))


@Kernel
def _backward(thread: int, thread_count: int, pointer: Pointer) -> None:
    (subgraph, tiles, relation_count), inputs, buffers, scratch_ranges, all_grads = pointer[0]
    operands, scalers, transposed, grad_output = inputs
    grads = EdgeOperands(all_grads[0], all_grads[1][thread], all_grads[2])
    statistics, grad_statistics = buffers[0][thread], buffers[1][thread]
    grad_tile, folded, grad_folded = buffers[2][thread], buffers[3][thread], buffers[4][thread]
    tile, grad_weight = select_tile(tiles, thread), all_grads[3][thread]
    ties = TieBuffers(buffers[5][thread], buffers[6][thread])
    width, folded_class = grad_output.shape[1], MIXED
    while True:
        row_count = advance_tile(subgraph, tile, relation_count, width)
        degree_class = tile.cursor[DEGREE_CLASS] if row_count else MIXED
        is_mixed = degree_class == MIXED
        if degree_class != folded_class:
            if folded_class != MIXED:
                _unfold_gradient(grad_folded, grad_weight, scalers[folded_class])
            if not is_mixed:
                _fold_matrices(folded, transposed, scalers[degree_class])
            folded_class = degree_class
        if not row_count:
            break
        sends_zeros = subgraph.sends_zeros[tile.cursor[INSTANCE]]
        is_uniform = sends_zeros and not is_mixed
        distinct_count = 1 if is_uniform else row_count
        _prefetch_rows(grad_output, tile, row_count)
        aggregate(operands, tile, distinct_count, statistics, ties)
        for s in range(len(transposed) if is_mixed else 1):
            for i in range(row_count):
                scale = splat(scalers[tile.rows[DEGREE, i], s] if is_mixed else np.float32(1))
                out_start = tile.rows[OUTPUT_ROW, i] * width
                tile_start = 0 if is_uniform else i * width
                for k in range(0, width, LANES):
                    total = load(grad_tile, k) if is_uniform and i else splat(0.0)
                    total = fma(scale, load(grad_output, out_start + k), total)
                    store(grad_tile, tile_start + k, total)
            grad_matrix = grad_weight[s] if is_mixed else grad_folded
            add_outer(grad_matrix, statistics, grad_tile, distinct_count)
            if not sends_zeros:
                matrix = transposed[s] if is_mixed else folded
                multiply(grad_statistics, grad_tile, matrix, row_count, s)
        if not sends_zeros:
            _list_gradient_offsets(tile, scratch_ranges[thread], grads.relations)
            row_buffers = statistics, grad_statistics, ties.counts
            aggregate_backward(operands, grads, tile, row_count, row_buffers)


@subroutine
def _list_gradient_offsets(tile: Tile, ranges: Array, grad_relations: Array) -> None:
    """Fill `tile.grad_edges`, with the input rows in `ranges` redirected to their scratch rows.

    Consecutive edges add to different copies of `grad_relations` [copies, rows, width]: they often
    have one relation, and each addition would wait for the previous one.
    """
    edges = tile.edges
    grad_edges = tile.grad_edges
    copy_count, row_count, width = grad_relations.shape
    base_start, base_size = np.uint32(ranges[0, 0] * width), np.uint32(ranges[0, 1] * width)
    own_start, own_size = np.uint32(ranges[1, 0] * width), np.uint32(ranges[1, 1] * width)
    base_shift = np.uint32((ranges[0, 2] - ranges[0, 0]) * width)
    own_shift = np.uint32((ranges[1, 2] - ranges[1, 0]) * width)
    for edge in range(tile.cursor[EDGE_COUNT]):
        offset = edges[edge, 0]
        shift = base_shift if np.uint32(offset - base_start) < base_size else np.uint32(0)
        shift = own_shift if np.uint32(offset - own_start) < own_size else shift
        grad_edges[edge, 0] = offset + shift
        grad_edges[edge, 1] = edges[edge, 1] + (edge & (copy_count - 1)) * row_count * width
