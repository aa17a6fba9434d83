"""Splits the output rows of a `LayerSubgraph` among threads and into tiles, and lists their edges.

A tile has rows of one instance and, unless its class is `MIXED`, of one degree.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from neuralkg_sf.data.graph import Graph, compute_offsets
from neuralkg_sf.ops.cpu.buffers import allocate_indices
from neuralkg_sf.ops.cpu.jit import Array, subroutine
from neuralkg_sf.ops.cpu.launch import Kernel, Pointer
from neuralkg_sf.ops.cpu.row_table import switch_instance
from neuralkg_sf.ops.cpu.simd import LANES, prefetch
from neuralkg_sf.ops.cpu.tiles import REGISTER_ROWS, TILE_ROWS
from neuralkg_sf.ops.query_layout import LayerSubgraph

MIXED = 128  # The class of this and all higher degrees, and of any that too few rows have.
PREFETCH_DISTANCE = 32  # In edges.
_MIN_CLASS_ROWS = 12  # Fewer rows do not amortize the folding of a matrix for their degree.
_SORTED_ROWS = 2**14  # Rows are sorted by degree within blocks, which keeps accesses local.
_TILE_EDGES = 2048  # A tile ends soon after this many edges, so that its messages stay cached.
_ROW_COST = 24  # Projecting a row takes about as long as aggregating this many edges.

_packed_edges: WeakKeyDictionary[Graph, tuple[Tensor, Tensor]] = WeakKeyDictionary()


class SubgraphArgs(NamedTuple):
    """The tensors of a `LayerSubgraph`. `edges` is each edge's (source, relation), [E, 2]."""

    edge_offsets: Array
    edges: Array
    group: Array
    base: Array
    source: Array
    sends_zeros: Array
    in_offsets: Array
    in_node: Array
    out_offsets: Array
    out_node: Array


class Tile(NamedTuple):
    """One thread's current tile, and the state of its iteration.

    Attributes:
        cursor: Scalars, indexed by the constants below.
        rows: The tile's rows, [3, TILE_ROWS], indexed by the constants below.
        edges: The element offsets of each edge's message and relation, in the order of the rows.
        grad_edges: The element offsets of their gradients. Both are [capacity, 2].
        table: For `switch_instance`.
        order: The current block's rows sorted by class, as (row, first edge, end of edges, class).
        class_counts: For the counting sort, [2, MIXED + 1].
    """

    cursor: Array
    rows: Array
    edges: Array
    grad_edges: Array
    table: Array
    order: Array
    class_counts: Array


# The tile's instance, class and edge count; the next index in `order` and its length; the next
# unsorted row, the end of the thread's rows, and the row of the instance's source.
INSTANCE, DEGREE_CLASS, EDGE_COUNT, _ORDER_INDEX, _ORDER_LENGTH = range(5)
_NEXT_ROW, _STOP_ROW, _SOURCE_ROW = range(5, 8)
OUTPUT_ROW, DEGREE, IS_SOURCE = range(3)


def build_subgraph_args(subgraph: LayerSubgraph) -> SubgraphArgs:
    """Collect the tensors of `subgraph`, without masked edges."""
    graph, layout = subgraph.graph, subgraph.layout
    if (packed := _packed_edges.get(graph)) is None:
        packed = _packed_edges[graph] = _pack_edges(graph.compact())
    return SubgraphArgs(
        *(*packed, layout.group, layout.base, layout.source, subgraph.sends_zeros),
        *(subgraph.inputs.offsets, subgraph.inputs.node),
        *(subgraph.outputs.offsets, subgraph.outputs.node),
    )


def _pack_edges(graph: Graph) -> tuple[Tensor, Tensor]:
    """Return the graph's offsets and 32-bit edges. A node's edges of one relation are adjacent."""
    buffer, edges = (allocate_indices(len(graph.source), size) for size in (3, 2))
    starts = compute_offsets(graph.relation.bincount()), graph.offsets.clone()
    _sort_edges.launch(1, (graph.source, graph.relation, graph.target), *starts, buffer, edges)
    return graph.offsets, edges


def partition_rows(subgraph: SubgraphArgs, thread_count: int) -> Tensor:
    """Return the bounds of one range of output rows for each thread, of equal cost."""
    bounds = torch.from_numpy(np.array([0] + [len(subgraph.out_node)] * thread_count, np.int64))
    if thread_count > 1:
        _partition_rows.launch(1, subgraph, bounds)
    return bounds


def allocate_thread_tiles(graph: Graph, bounds: Tensor) -> Tile:
    """Return a `Tile` for each range of `bounds`, stacked along a new first axis."""
    thread_count = len(bounds) - 1
    cursor = np.zeros((thread_count, 16), np.int64)  # Threads share no cache line.
    cursor[:, INSTANCE] = cursor[:, _SOURCE_ROW] = -1
    cursor[:, _NEXT_ROW], cursor[:, _STOP_ROW] = bounds.numpy()[:-1], bounds.numpy()[1:]
    edge_capacity = _TILE_EDGES + REGISTER_ROWS * graph.max_degree + PREFETCH_DISTANCE
    shapes = [(3, TILE_ROWS), (edge_capacity, 2), (edge_capacity, 2), (2, graph.num_nodes)]
    shapes += [(_SORTED_ROWS, 4), (2, MIXED + 1)]
    buffers = (allocate_indices(thread_count, *shape) for shape in shapes)
    return Tile(torch.from_numpy(cursor), *buffers)


@subroutine
def select_tile(tiles: Tile, i: int) -> Tile:
    """Return thread `i`'s part of the result of `allocate_thread_tiles`."""
    cursor, rows, edges, grad_edges, table, order, counts = tiles
    return Tile(cursor[i], rows[i], edges[i], grad_edges[i], table[i], order[i], counts[i])


@subroutine
def advance_tile(subgraph: SubgraphArgs, tile: Tile, relation_count: int, width: int) -> int:
    """Fill `tile` with the thread's next rows and their edges. Return the row count, or 0."""
    cursor, order, input_row, edges = tile.cursor, tile.order, tile.table[0], subgraph.edges
    if cursor[_ORDER_INDEX] == cursor[_ORDER_LENGTH]:
        if cursor[_NEXT_ROW] == cursor[_STOP_ROW]:
            return 0
        _sort_next_block(subgraph, tile)
    instance, first, length = cursor[INSTANCE], cursor[_ORDER_INDEX], cursor[_ORDER_LENGTH]
    first_relation, degree_class = subgraph.group[instance] * relation_count, order[first, 3]
    row_count, edge_count = 0, np.uint64(0)
    for index in range(first, min(first + TILE_ROWS, length)):
        is_full = edge_count >= _TILE_EDGES and row_count % REGISTER_ROWS == 0
        if is_full or order[index, 3] != degree_class:
            break
        row, start, stop = order[index, 0], order[index, 1], order[index, 2]
        tile.rows[OUTPUT_ROW, row_count], tile.rows[DEGREE, row_count] = row, stop - start
        tile.rows[IS_SOURCE, row_count] = row == cursor[_SOURCE_ROW]
        row_count += 1
        if subgraph.sends_zeros[instance]:
            continue
        later = min(index + 4, length - 1)
        for offset in range(2 * order[later, 1], 2 * order[later, 2] + LANES - 1, LANES):
            prefetch(edges, offset)
        for edge in range(np.uint64(start), np.uint64(stop)):
            tile.edges[edge_count, 0] = input_row[edges[edge, 0]] * width
            tile.edges[edge_count, 1] = (first_relation + edges[edge, 1]) * width
            edge_count += np.uint64(1)
    cursor[DEGREE_CLASS], cursor[EDGE_COUNT] = degree_class, edge_count
    cursor[_ORDER_INDEX] += row_count
    return row_count


@subroutine
def _sort_next_block(subgraph: SubgraphArgs, tile: Tile) -> None:
    """Sort the thread's next rows of one instance by class into `tile.order`."""
    cursor, offsets, nodes = tile.cursor, subgraph.edge_offsets, subgraph.out_node
    start, previous = cursor[_NEXT_ROW], cursor[INSTANCE]
    instance = max(previous, 0)
    while subgraph.out_offsets[instance + 1] <= start:
        instance += 1
    if instance != previous:
        in_offsets, in_node = subgraph.in_offsets, subgraph.in_node
        switch_instance(tile.table, subgraph.base, in_offsets, in_node, previous, instance)
    stop = min(subgraph.out_offsets[instance + 1], cursor[_STOP_ROW], start + _SORTED_ROWS)
    cursor[INSTANCE], cursor[_NEXT_ROW] = instance, stop
    cursor[_ORDER_INDEX], cursor[_ORDER_LENGTH] = 0, stop - start

    counts, next_index = tile.class_counts[0], tile.class_counts[1]
    for degree in range(MIXED + 1):
        counts[degree] = 0
    for row in range(start, stop):
        counts[min(offsets[nodes[row] + 1] - offsets[nodes[row]], MIXED)] += 1
    total, source = 0, subgraph.source[instance]
    for degree in range(MIXED + 1):
        if counts[degree] < _MIN_CLASS_ROWS:
            counts[degree] = 0
        next_index[degree] = total
        total += counts[degree]
    for row in range(start, stop):
        first_edge, end_edge = offsets[nodes[row]], offsets[nodes[row] + 1]
        degree = min(end_edge - first_edge, MIXED)
        degree_class = degree if counts[degree] else MIXED
        index = next_index[degree_class]
        tile.order[index, 0], tile.order[index, 1] = row, first_edge
        tile.order[index, 2], tile.order[index, 3] = end_edge, degree_class
        if nodes[row] == source:
            cursor[_SOURCE_ROW] = row
        next_index[degree_class] = index + 1


@Kernel
def _sort_edges(thread: int, thread_count: int, pointer: Pointer) -> None:
    """Radix-sort the edges by target and then by relation."""
    (source, relation, target), next_by_relation, next_by_target, buffer, edges = pointer[0]
    for edge in range(len(source)):
        index = np.uint64(next_by_relation[np.uint64(relation[edge])])
        next_by_relation[np.uint64(relation[edge])] += 1
        buffer[index, 0] = source[edge]
        buffer[index, 1] = relation[edge]
        buffer[index, 2] = target[edge]
    for edge in range(len(source)):
        index = np.uint64(next_by_target[buffer[edge, 2]])
        next_by_target[buffer[edge, 2]] += 1
        edges[index, 0], edges[index, 1] = buffer[edge, 0], buffer[edge, 1]


@Kernel
def _partition_rows(thread: int, thread_count: int, pointer: Pointer) -> None:
    subgraph, bounds = pointer[0]
    offsets, nodes, part_count = subgraph.edge_offsets, subgraph.out_node, len(bounds) - 1
    total_cost = 0
    for pass_index in range(2):  # The first pass only finds `total_cost`.
        cost, part = 0, 1 if pass_index else part_count
        for instance in range(len(subgraph.group)):
            for row in range(subgraph.out_offsets[instance], subgraph.out_offsets[instance + 1]):
                while part < part_count and cost * part_count >= total_cost * part:
                    bounds[part] = row
                    part += 1
                if subgraph.sends_zeros[instance]:
                    cost += _ROW_COST // 4
                else:
                    cost += _ROW_COST + offsets[nodes[row] + 1] - offsets[nodes[row]]
        total_cost = cost
