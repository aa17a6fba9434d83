"""`ops.receptive_field` on bitsets: a node has one bit for each instance, 32 to a word."""

from itertools import pairwise

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.ops.gpu.launch import ceil_div, launch
from neuralkg_sf.ops.gpu.tiles import get_rows
from neuralkg_sf.ops.query_layout import LayerSubgraph, QueryLayout, TabulatedNodeIndex

_BLOCK, _NODES = 512, 64


def plan_subgraphs(
    graph: Graph, layout: QueryLayout, targets: Tensor | None, num_layers: int
) -> list[LayerSubgraph]:
    computed = _mark_rows(graph, layout, targets, num_layers)
    level_count, instance_count, num_nodes = computed.shape
    position = computed.flatten().cumsum(0, dtype=torch.int32)
    boundaries = F.pad(position[num_nodes - 1 :: num_nodes].long(), (1, 0))
    offsets = boundaries.unfold(0, instance_count + 1, instance_count)
    starts = boundaries[::instance_count].tolist()  # The plan's one synchronization.
    columns = layout.source.new_empty(3, starts[-1])
    tables = torch.empty_like(computed, dtype=torch.int32)
    launch(
        _list_rows, (ceil_div(num_nodes, _BLOCK) * instance_count, level_count),
        computed, position, boundaries, layout.base, tables, *columns, instance_count, num_nodes,
        BLOCK=_BLOCK,
    )  # fmt: skip
    offsets = offsets - offsets[:, :1]
    instance, node, input_row = (
        column.split([end - start for start, end in pairwise(starts)]) for column in columns
    )
    levels = map(TabulatedNodeIndex, offsets, node, instance, tables)
    return [
        LayerSubgraph(graph, layout, inputs, outputs, rows)
        for (inputs, outputs), rows in zip(pairwise(levels), input_row[1:], strict=True)
    ]


def _mark_rows(
    graph: Graph, layout: QueryLayout, targets: Tensor | None, num_layers: int
) -> Tensor:
    """Return which (instance, node) pairs have a row at each level, [layers + 1, C, N]."""
    queries, num_nodes, instance_count = layout.query_instance, graph.num_nodes, len(layout.base)
    word_count = ceil_div(instance_count, 32)
    shape = (3, num_layers + 1, num_nodes, word_count)
    reached, needed, computed_bits = queries.new_zeros(shape, dtype=torch.int32)
    members = reached.new_zeros(instance_count, word_count)  # Each base instance's queries.
    computed = queries.new_empty(num_layers + 1, instance_count, num_nodes, dtype=torch.bool)

    def set_bits(bits: Tensor, rows: Tensor) -> None:
        count, per_query = rows.numel(), rows.numel() // len(queries)
        arguments = (bits, rows.contiguous(), queries, count, per_query, word_count)
        launch(_set_bits, (ceil_div(count, _BLOCK),), *arguments, BLOCK=_BLOCK)

    def expand(bits: Tensor, expanded: Tensor, start: Tensor, end: Tensor) -> None:
        grid = (ceil_div((len(start) + num_nodes) * word_count, _BLOCK),)
        arguments = (bits, expanded, start, end, graph.is_kept, len(start), num_nodes, word_count)
        launch(_expand_one_hop, grid, *arguments, BLOCK=_BLOCK)

    set_bits(members, layout.base[queries])
    set_bits(reached[0], layout.source[queries])
    for before, after in pairwise(reached):
        expand(before, after, graph.source, graph.target)
    if targets is None:
        needed[-1] = members.sum(0, dtype=torch.int32)
    else:
        set_bits(needed[-1], targets)
    for level in range(num_layers, -1, -1):
        launch(
            _select_rows, (ceil_div(num_nodes, _NODES), word_count),
            needed[level], reached[level], members, layout.base, computed[level],
            computed_bits[level], instance_count, num_nodes, word_count, NODES=_NODES,
        )  # fmt: skip
        if level:
            expand(computed_bits[level], needed[level - 1], graph.target, graph.source)
    return computed


@triton.jit(do_not_specialize=["bits", "rows", "count", "per_query", "word_count"])
def _set_bits(bits, rows, query_instance, count, per_query, word_count, BLOCK: tl.constexpr):
    """Set each query's bit in its `per_query` `rows`."""
    index, is_valid = get_rows(tl.program_id(0), count, BLOCK)
    instance = tl.load(query_instance + index // per_query, is_valid, 0).to(tl.int32)
    word = bits + tl.load(rows + index, is_valid, 0) * word_count + instance // 32
    tl.atomic_or(word, tl.full((BLOCK,), 1, tl.int32) << (instance % 32), is_valid, sem="relaxed")


@triton.jit(
    do_not_specialize=["bits", "expanded", "start", "end", "edge_count", "num_nodes", "word_count"]
)
def _expand_one_hop(
    bits, expanded, start, end, is_kept, edge_count, num_nodes, word_count, BLOCK: tl.constexpr
):
    """OR `bits` into `expanded` along each edge, and along a loop at each node."""
    count = (edge_count.to(tl.int64) + num_nodes) * word_count
    index, is_valid = get_rows(tl.program_id(0), count, BLOCK)
    edge, word = index // word_count, index % word_count
    is_edge = edge < edge_count
    sender = tl.where(is_edge, tl.load(start + edge, is_edge, 0), edge - edge_count)
    receiver = tl.where(is_edge, tl.load(end + edge, is_edge, 0), edge - edge_count)
    is_valid &= tl.load(is_kept + edge, is_edge, 1) != 0
    value = tl.load(bits + sender * word_count + word, is_valid, 0)
    tl.atomic_or(expanded + receiver * word_count + word, value, value != 0, sem="relaxed")


@triton.jit(
    do_not_specialize=[
        "needed", "reached", "computed", "computed_bits", "instance_count", "num_nodes",
        "word_count",
    ]
)  # fmt: skip
def _select_rows(
    needed, reached, members, bases, computed, computed_bits, instance_count, num_nodes,
    word_count, NODES: tl.constexpr,
):  # fmt: skip
    """A query computes its needed nodes that it has reached, and its base instance the others."""
    node, is_node = get_rows(tl.program_id(0), num_nodes, NODES)
    instance, is_instance = get_rows(tl.program_id(1), instance_count, 32)
    bit, own_word = tl.arange(0, 32)[:, None], node * word_count + tl.program_id(1)
    is_base = (tl.load(bases + instance, is_instance, -1) == instance).to(tl.int32)[:, None]
    own = (tl.load(reached + own_word, is_node, 0)[None, :] >> bit) | is_base
    hits, word = (tl.load(needed + own_word, is_node, 0)[None, :] >> bit) & own & 1, 0
    while word < word_count:
        offset = node * word_count + word
        unreached = tl.load(needed + offset, is_node, 0) & ~tl.load(reached + offset, is_node, 0)
        group = tl.load(members + instance * word_count + word, is_instance, 0)
        hits |= unreached[None, :] & group[:, None]
        word += 1
    offsets = instance[:, None] * num_nodes + node[None, :]
    tl.store(computed + offsets, hits != 0, is_instance[:, None] & is_node[None, :])
    tl.store(computed_bits + own_word, tl.sum((hits != 0).to(tl.int32) << bit, 0), is_node)


@triton.jit
def _find_row(computed, position, boundaries, level, instance, base, node, mask, sizes):
    """The row within `level` of the instance's own state, or else its base's, or else -1."""
    instance_count, num_nodes = sizes
    cell = (level * instance_count + instance) * num_nodes + node
    is_own = tl.load(computed + cell, mask, 0) != 0
    cell = tl.where(is_own, cell, (level * instance_count + base) * num_nodes + node)
    exists = tl.load(computed + cell, mask, 0) != 0
    level_start = tl.load(boundaries + level * instance_count)
    return tl.where(exists, tl.load(position + cell, exists, 0) - 1 - level_start, -1), is_own


@triton.jit(do_not_specialize=["instances", "nodes", "input_rows", "instance_count", "num_nodes"])
def _list_rows(
    computed, position, boundaries, bases, tables, instances, nodes, input_rows,
    instance_count, num_nodes, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write the row tables, and each row's instance, node and row in the level before."""
    block_count, level = (num_nodes + BLOCK - 1) // BLOCK, tl.program_id(1).to(tl.int64)
    node, is_node = get_rows(tl.program_id(0) % block_count, num_nodes, BLOCK)
    instance, sizes = (tl.program_id(0) // block_count).to(tl.int64), (instance_count, num_nodes)
    base = tl.load(bases + instance)
    row, is_own = _find_row(
        computed, position, boundaries, level, instance, base, node, is_node, sizes
    )
    cell = (level * instance_count + instance) * num_nodes + node
    tl.store(tables + cell, row.to(tl.int32), is_node)
    input_row, _is_own_input = _find_row(
        computed,
        position,
        boundaries,
        tl.maximum(level - 1, 0),
        instance,
        base,
        node,
        is_own,
        sizes,
    )
    index = row + tl.load(boundaries + level * instance_count)
    tl.store(instances + index, instance, is_own)
    tl.store(nodes + index, node, is_own)
    tl.store(input_rows + index, input_row, is_own)
