"""`ops.rule_evidence`. A thread follows one query's paths at a time, into a table of all nodes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuralkg_sf.data.grouped_edges import GroupedEdges
from neuralkg_sf.ops.constants import RULE_PRIOR_COUNT, SIMILARITY_PRIOR
from neuralkg_sf.ops.cpu.jit import Array, inlined, subroutine
from neuralkg_sf.ops.cpu.launch import Kernel, Pointer, get_thread_count
from neuralkg_sf.ops.query_layout import LayerSubgraph


class _Rows(NamedTuple):
    """The instances and their output rows, each thread's table [N, features], and the result."""

    source: Array
    group: Array
    offsets: Array
    node: Array
    tables: Array
    out: Array


def compute_path_evidence(
    subgraph: LayerSubgraph, edges: GroupedEdges, tables: Any, feature_count: int
) -> Tensor:
    """See `ops.rule_evidence.compute_path_evidence`."""
    rows = _allocate_rows(subgraph, feature_count)
    thread_count, relation_count = len(rows.tables), tables.pair_precision.shape[1]
    first_keys = torch.arange(tables.pair_precision.numel() + 1) * relation_count
    rules = torch.searchsorted(tables.rule_keys, first_keys), tables.rule_keys % relation_count
    weights = rows.out.new_zeros(thread_count, relation_count, 2)
    _sum_paths.launch(thread_count, rows, edges, tables, rules, weights)
    return rows.out.to(subgraph.input_row.device)


def compute_analogy_evidence(
    subgraph: LayerSubgraph, edges: GroupedEdges, tables: Any, feature_count: int
) -> Tensor:
    """See `ops.rule_evidence.compute_analogy_evidence`."""
    rows = _allocate_rows(subgraph, feature_count)
    shape = (len(rows.tables), 2, max(subgraph.graph.num_nodes, len(edges.group_source)))
    counters = rows.out.new_zeros(shape), rows.node.new_empty(shape)
    _sum_analogies.launch(len(rows.tables), rows, edges, tables.answer_groups, counters)
    return rows.out.to(subgraph.input_row.device)


def _allocate_rows(subgraph: LayerSubgraph, feature_count: int) -> _Rows:
    layout, outputs = subgraph.layout, subgraph.outputs
    indices = (each.cpu() for each in (layout.source, layout.group, outputs.offsets, outputs.node))
    shape = (get_thread_count(), subgraph.graph.num_nodes, feature_count)
    out = torch.zeros(len(outputs.node), feature_count, dtype=torch.float32)
    return _Rows(*indices, out.new_empty(shape), out)  # type: ignore[call-arg]


@subroutine
def _start_next_query(rows: _Rows, previous: int, thread: int, thread_count: int) -> int:
    """Copy the rows of `previous`, clear the table, and return the thread's next query or -1."""
    table, skip_count = rows.tables[thread], thread
    if previous >= 0:
        skip_count = thread_count - 1
        for row in range(rows.offsets[previous], rows.offsets[previous + 1]):
            for k in range(table.shape[1]):
                rows.out[row, k] = table[np.uint64(rows.node[row]), k]
    for instance in range(previous + 1, len(rows.source)):
        skip_count -= rows.source[instance] >= 0
        if skip_count < 0:
            for node in range(len(table)):
                for k in range(table.shape[1]):
                    table[node, k] = 0
            return instance
    return -1


@inlined
def _get_range(offsets: Array, index: int) -> range:
    return range(np.uint64(offsets[index]), np.uint64(offsets[index + 1]))


@inlined
def _count(offsets: Array, index: int) -> Any:
    return np.float32(offsets[index + 1] - offsets[index])


@inlined
def _increment(counts: Array, keys: Array, key_count: int, key: int, amount: Any) -> int:
    """Add to counts[key], list the key if it is new, and return the new number of keys."""
    is_new = counts[np.uint64(key)] == 0
    counts[np.uint64(key)] += amount
    if is_new:
        keys[key_count] = key
    return key_count + is_new


@Kernel
def _sum_paths(thread: int, thread_count: int, pointer: Pointer) -> None:
    rows, edges, tables, (rule_offsets, rule_second), all_weights = pointer[0]
    table, weights = rows.tables[thread], all_weights[thread]
    instance = _start_next_query(rows, np.int64(-1), thread, thread_count)
    while instance >= 0:
        query = rows.group[instance]
        for group in _get_range(edges.node_groups, rows.source[instance]):
            relation = edges.group_relation[group]
            rules = _get_range(rule_offsets, query * len(weights) + relation)
            for rule in rules:
                for k in range(2):
                    weights[rule_second[rule], k] = tables.rule_weights[rule, k]
            for edge in _get_range(edges.group_offsets, np.int64(group)):
                middle = edges.target[edge]
                table[middle, 0] = max(table[middle, 0], tables.pair_precision[query, relation])
                if len(rules):
                    _follow_second_hop(edges, weights, middle, table)
            for rule in rules:
                weights[rule_second[rule], 0] = 0
        instance = _start_next_query(rows, instance, thread, thread_count)


@subroutine
def _follow_second_hop(edges: GroupedEdges, weights: Array, middle: int, table: Array) -> None:
    scale = np.float32(1) / np.sqrt(_count(edges.edge_offsets, middle))
    for group in _get_range(edges.node_groups, middle):
        relation = edges.group_relation[group]
        precision, strength = weights[relation, 0], weights[relation, 1] * scale
        if precision > 0:
            for edge in _get_range(edges.group_offsets, np.int64(group)):
                answer = np.uint64(edges.target[edge])
                table[answer, 1] = max(table[answer, 1], precision)
                table[answer, 2] += precision
                table[answer, 3] += strength


@Kernel
def _sum_analogies(thread: int, thread_count: int, pointer: Pointer) -> None:
    rows, edges, all_answer_groups, (all_counts, all_keys) = pointer[0]
    table, counts, keys = rows.tables[thread], all_counts[thread], all_keys[thread]
    instance = _start_next_query(rows, np.int64(-1), thread, thread_count)
    while instance >= 0:
        head, answer_groups = rows.source[instance], all_answer_groups[rows.group[instance]]
        peer_count = _sum_peer_answers(edges, answer_groups, head, counts, keys, table)
        _sum_peer_votes(edges, answer_groups, peer_count, counts[1], keys[1], table)
        if answer_groups[head] >= 0:
            _sum_answer_attributes(edges, answer_groups[head], counts[0], keys[0], table)
        instance = _start_next_query(rows, instance, thread, thread_count)


@subroutine
def _sum_peer_answers(
    edges: GroupedEdges, answer_groups: Array, head: int, counts: Array, keys: Array, table: Array
) -> int:
    """Also list the peers in keys[1], with their shared weights in counts[1]; return how many."""
    answer_counts, shared, answers, peers = counts[0], counts[1], keys[0], keys[1]
    peer_count, one, prior = 0, np.float32(1), np.float32(RULE_PRIOR_COUNT)
    for first in _get_range(edges.edge_offsets, head):
        attribute = edges.inverse_group[first]
        size = _count(edges.group_offsets, attribute) - one
        weight, answer_count, answered_count = one / np.sqrt(size), 0, prior
        for second in _get_range(edges.group_offsets, attribute):
            peer = edges.target[second]
            if peer != head and answer_groups[peer] >= 0:
                answered_count += one
                peer_count = _increment(shared, peers, peer_count, peer, weight)
                for third in _get_range(edges.group_offsets, answer_groups[peer]):
                    answer = edges.target[third]
                    answer_count = _increment(answer_counts, answers, answer_count, answer, one)
        for index in range(answer_count):
            answer = answers[index]
            share = answer_counts[answer] / answered_count
            table[answer, 0] = max(table[answer, 0], answer_counts[answer] / (size + prior))
            table[answer, 1] = max(table[answer, 1], share)
            table[answer, 2] += share * share
            answer_counts[answer] = 0
    return peer_count


@subroutine
def _sum_peer_votes(
    edges: GroupedEdges, groups: Array, peer_count: int, shared: Array, peers: Array, table: Array
) -> None:
    total = np.float64(SIMILARITY_PRIOR)
    for index in range(peer_count):
        peer = peers[index]
        shared[peer] *= shared[peer] / _count(edges.edge_offsets, peer)
        total += shared[peer]
    for index in range(peer_count):
        peer = peers[index]
        vote = np.float32(shared[peer] / total)
        shared[peer] = 0
        for edge in _get_range(edges.group_offsets, groups[peer]):
            table[np.uint64(edges.target[edge]), 3] += vote


@subroutine
def _sum_answer_attributes(
    edges: GroupedEdges, group: int, counts: Array, attributes: Array, table: Array
) -> None:
    attribute_count, one, prior = 0, np.float32(1), np.float32(RULE_PRIOR_COUNT)
    for first in _get_range(edges.group_offsets, group):
        for second in _get_range(edges.edge_offsets, edges.target[first]):
            attribute = edges.inverse_group[second]
            attribute_count = _increment(counts, attributes, attribute_count, attribute, one)
    for index in range(attribute_count):
        attribute = attributes[index]
        share = counts[attribute] / (_count(edges.group_offsets, attribute) - one + prior)
        recall = counts[attribute] / (_count(edges.group_offsets, group) + one)
        counts[attribute] = 0
        for third in _get_range(edges.group_offsets, attribute):
            answer = edges.target[third]
            table[answer, 4] = max(table[answer, 4], share)
            table[answer, 5] += share * share
            table[answer, 6] += share * recall
            table[answer, 7] += share / _count(edges.edge_offsets, answer)
