"""`ops.receptive_field` on bitsets, [words, N]: a node has one bit for each instance."""

from itertools import pairwise

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.ops.cpu.buffers import allocate_indices
from neuralkg_sf.ops.cpu.launch import Kernel, Pointer
from neuralkg_sf.ops.cpu.row_table import switch_instance
from neuralkg_sf.ops.query_layout import LayerSubgraph, NodeIndex, QueryLayout


def plan_subgraphs(
    graph: Graph, layout: QueryLayout, targets: Tensor | None, num_layers: int
) -> list[LayerSubgraph]:
    """See `ops.receptive_field.plan_subgraphs`. `graph` must have no mask."""
    sources = layout.source[layout.query_instance, None]
    reached = [_build_bitsets(layout, sources, graph.num_nodes)]
    for _ in range(num_layers):
        reached.append(_expand_one_hop(reached[-1], graph, is_reversed=False))

    if targets is None:
        needed = _build_bitsets(layout, torch.zeros_like(sources), 1).repeat(1, graph.num_nodes)
    else:
        needed = _build_bitsets(layout, targets, graph.num_nodes)
    levels, group_bits = list[NodeIndex](), torch.empty_like(layout.base)
    for depth in range(num_layers, -1, -1):
        computed = needed & reached[depth]
        _mark_base_rows.launch(1, needed ^ computed, layout.base, group_bits, computed)
        levels.insert(0, _index_rows(computed, len(layout.base)))
        if depth:
            needed = _expand_one_hop(computed, graph, is_reversed=True)
    return [_build_subgraph(graph, layout, *pair) for pair in pairwise(levels)]


def _build_bitsets(layout: QueryLayout, nodes: Tensor, num_nodes: int) -> Tensor:
    """Set each query's bit at its `nodes`, [B, k]."""
    bitsets = np.zeros(((len(layout.base) + 63) // 64, num_nodes), np.int64)
    instance = layout.query_instance.numpy()[:, None]
    np.bitwise_or.at(bitsets, (instance >> 6, nodes.numpy()), np.left_shift(1, instance & 63))
    return torch.from_numpy(bitsets)


def _expand_one_hop(bitsets: Tensor, graph: Graph, is_reversed: bool) -> Tensor:
    out = bitsets.clone()
    _propagate_bits.launch(1, bitsets, graph.offsets, graph.source, is_reversed, out)
    return out


def _index_rows(bitsets: Tensor, instance_count: int) -> NodeIndex:
    offsets = bitsets.new_zeros(instance_count + 1)
    _compute_offsets.launch(1, bitsets, offsets)
    nodes = bitsets.new_empty(offsets.numpy()[-1])
    _list_nodes.launch(1, bitsets, offsets.clone(), nodes)
    return NodeIndex(offsets, nodes)


def _build_subgraph(
    graph: Graph, layout: QueryLayout, inputs: NodeIndex, outputs: NodeIndex
) -> LayerSubgraph:
    input_row, table = torch.empty_like(outputs.node), allocate_indices(2, graph.num_nodes)
    rows = inputs.offsets, inputs.node, outputs.offsets, outputs.node
    _find_input_rows.launch(1, table, layout.base, *rows, input_row)
    return LayerSubgraph(graph, layout, inputs, outputs, input_row)


@Kernel
def _propagate_bits(thread: int, thread_count: int, pointer: Pointer) -> None:
    """Copy bits along the edges, or against them. Skip nodes that can gain or give none."""
    bitsets, offsets, source, is_reversed, out = pointer[0]
    for word in range(len(bitsets)):
        before, after, all_bits = bitsets[word], out[word], 0
        for node in range(len(before)):
            all_bits |= before[node]
        for node in range(len(before)):
            bits, start, stop = before[node], np.uint64(offsets[node]), np.uint64(offsets[node + 1])
            if is_reversed and bits:
                for edge in range(start, stop):
                    after[np.uint64(source[edge])] |= bits
            elif not is_reversed and bits != all_bits:
                for edge in range(start, stop):
                    bits |= before[np.uint64(source[edge])]
                after[node] = bits


@Kernel
def _mark_base_rows(thread: int, thread_count: int, pointer: Pointer) -> None:
    """For each bit of `unreached`, set the bit of its base instance in `computed`."""
    unreached, base, group_bits, computed = pointer[0]
    for word in range(len(unreached)):
        instances = range(64 * word, min(64 * word + 64, len(base)))
        for instance in instances:
            group_bits[base[instance]] = 0
        for instance in instances:
            group_bits[base[instance]] |= 1 << (instance & 63)
        for node in range(unreached.shape[1]):
            bits = unreached[word, node]
            while bits:
                base_instance = base[64 * word + trailing_zeros(bits)]
                computed[base_instance >> 6, node] |= 1 << (base_instance & 63)
                bits &= ~group_bits[base_instance]


@Kernel
def _compute_offsets(thread: int, thread_count: int, pointer: Pointer) -> None:
    bitsets, offsets = pointer[0]
    for word in range(len(bitsets)):
        for node in range(bitsets.shape[1]):
            bits = bitsets[word, node]
            while bits:
                offsets[np.uint64(64 * word + trailing_zeros(bits) + 1)] += 1
                bits &= bits - 1
    for instance in range(1, len(offsets)):
        offsets[instance] += offsets[instance - 1]


@Kernel
def _list_nodes(thread: int, thread_count: int, pointer: Pointer) -> None:
    bitsets, next_row, nodes = pointer[0]
    for word in range(len(bitsets)):
        for node in range(bitsets.shape[1]):
            bits = bitsets[word, node]
            while bits:
                instance = np.uint64(64 * word + trailing_zeros(bits))
                nodes[np.uint64(next_row[instance])] = node
                next_row[instance] += 1
                bits &= bits - 1


@Kernel
def _find_input_rows(thread: int, thread_count: int, pointer: Pointer) -> None:
    table, base, in_offsets, in_node, out_offsets, out_node, input_row = pointer[0]
    for instance in range(len(base)):
        switch_instance(table, base, in_offsets, in_node, instance - 1, instance)
        for row in range(out_offsets[instance], out_offsets[instance + 1]):
            input_row[row] = table[0, out_node[row]]
