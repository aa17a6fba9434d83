"""RuleNBFNet's node features: the evidence of counted rules for each answer t to a query (h, q).

Path evidence is zero beyond two hops from h, and analogy evidence beyond three, so neither widens
a receptive field. Both run on the CPU. An `edge_weight` scales the evidence of each path through
its edge, so that its gradient explains a score.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from neuralkg_sf.data.grouped_edges import GroupedEdges, count_range_items
from neuralkg_sf.ops.backend import get_backend_name
from neuralkg_sf.ops.constants import RULE_PRIOR_COUNT, SIMILARITY_PRIOR
from neuralkg_sf.ops.query_layout import LayerSubgraph

PATH_FEATURE_COUNT, ANALOGY_FEATURE_COUNT = 4, 8


class RuleTables(NamedTuple):
    """The rules of the Q query relations of a batch, one for each group of its instances.

    Attributes:
        pair_precision: The precision of q(x, y) ← r(x, y), [Q, R].
        rule_keys: (index of q · R + r1) · R + r2 for q(x, y) ← r1(x, z), r2(z, y); sorted.
        rule_weights: Each rule's precision and strength, [rules, 2].
        answer_groups: Each node's group of edges under q, or -1: [Q, N].
    """

    pair_precision: Tensor
    rule_keys: Tensor
    rule_weights: Tensor
    answer_groups: Tensor


def compute_path_evidence(
    subgraph: LayerSubgraph, edges: GroupedEdges, tables: RuleTables, edge_weight: Tensor | None
) -> Tensor:
    """Return the evidence of rules of length 1 and 2 for each output row, [rows, 4].

    The columns are the highest precision of an edge from h to t; the highest and the total
    precision of the paths h → z → t; and their total strength / √degree(z).
    """
    if _uses_kernel(subgraph, edge_weight):
        from neuralkg_sf.ops.cpu import rule_evidence as cpu

        return cpu.compute_path_evidence(subgraph, edges, tables, PATH_FEATURE_COUNT)
    return _map_queries(_sum_paths, PATH_FEATURE_COUNT, subgraph, edges, tables, edge_weight)


def compute_analogy_evidence(
    subgraph: LayerSubgraph, edges: GroupedEdges, tables: RuleTables, edge_weight: Tensor | None
) -> Tensor:
    """Return the evidence of rules with a constant for each output row, [rows, 8].

    An *attribute* is a relation and an entity, such as (born_in, Oslo). h's *peers* share one with
    it. Columns 0 to 3 are about the peers that have the answer t: their highest share among an
    attribute's peers; the highest share, and the sum of squared shares, among those with any
    answer; and their share of the peers' total similarity to h. Columns 4 to 7 are about the share
    of h's known answers among the entities with an attribute of t: its maximum, its sum of squares,
    its sum weighted by recall, and its mean.
    """
    if _uses_kernel(subgraph, edge_weight):
        from neuralkg_sf.ops.cpu import rule_evidence as cpu

        return cpu.compute_analogy_evidence(subgraph, edges, tables, ANALOGY_FEATURE_COUNT)
    return _map_queries(_sum_analogies, ANALOGY_FEATURE_COUNT, subgraph, edges, tables, edge_weight)


def _uses_kernel(subgraph: LayerSubgraph, edge_weight: Tensor | None) -> bool:
    return edge_weight is None and get_backend_name(subgraph.input_row.device) != "torch"


def _map_queries(
    compute_columns: Callable[..., list[Tensor]],
    column_count: int,
    subgraph: LayerSubgraph,
    edges: GroupedEdges,
    tables: RuleTables,
    edge_weight: Tensor | None,
) -> Tensor:
    """Compute each query's columns for all nodes, and select its rows. A base instance's are 0."""
    layout, outputs = subgraph.layout, subgraph.outputs
    weight = torch.ones(len(edges.target))
    if edge_weight is not None:
        weight = edge_weight.cpu()[edges.graph_edge].float()
    instance_nodes, parts = outputs.node.cpu().split(outputs.offsets.diff().tolist()), []
    for head, group, nodes in zip(layout.source.cpu(), layout.group, instance_nodes, strict=True):
        if head < 0:
            parts.append(weight.new_zeros(len(nodes), column_count))
        else:
            columns = compute_columns(edges, tables, weight, head[None], int(group))
            parts.append(torch.stack(columns, 1)[nodes])
    return torch.cat(parts).to(outputs.node.device)


def _reduce(size: int, index: Tensor, values: Tensor, reduction: str = "sum") -> Tensor:
    return values.new_zeros(size).scatter_reduce(0, index, values, reduction)


def _sum_paths(
    edges: GroupedEdges, tables: RuleTables, weight: Tensor, head: Tensor, query: int
) -> list[Tensor]:
    relation_count, num_nodes = tables.pair_precision.shape[1], tables.answer_groups.shape[1]
    first = edges.find_node_edges(head)[1]
    middle, first_relation = edges.target[first], edges.get_relations(first)
    direct = tables.pair_precision[query, first_relation] * weight[first]
    path, second = edges.find_node_edges(middle)
    keys = (query * relation_count + first_relation[path]) * relation_count
    keys += edges.get_relations(second)
    has_rule = torch.isin(keys, tables.rule_keys)
    path, second = path[has_rule], second[has_rule]
    rule_weights = tables.rule_weights[torch.searchsorted(tables.rule_keys, keys[has_rule])]
    precision, strength = rule_weights.T * weight[first[path]] * weight[second]
    strength = strength * count_range_items(edges.edge_offsets, middle[path]).rsqrt()
    return [
        _reduce(num_nodes, middle, direct, "amax"),
        _reduce(num_nodes, edges.target[second], precision, "amax"),
        _reduce(num_nodes, edges.target[second], precision),
        _reduce(num_nodes, edges.target[second], strength),
    ]


def _sum_analogies(
    edges: GroupedEdges, tables: RuleTables, weight: Tensor, head: Tensor, query: int
) -> list[Tensor]:
    arguments = (edges, tables.answer_groups[query], weight, head)
    return _sum_peer_answers(*arguments) + _sum_answer_attributes(*arguments)


def _sum_peer_answers(
    edges: GroupedEdges, answer_groups: Tensor, weight: Tensor, head: Tensor
) -> list[Tensor]:
    """Follow the paths h → constant → peer → t."""
    num_nodes, first = len(answer_groups), edges.find_node_edges(head)[1]
    peer_counts = count_range_items(edges.group_offsets, edges.inverse_group[first]) - 1
    attribute, second = edges.find_group_edges(edges.inverse_group[first])
    is_kept = (edges.target[second] != head) & (answer_groups[edges.target[second]] >= 0)
    attribute, second = attribute[is_kept], second[is_kept]
    peers, peer_weight = edges.target[second], weight[first[attribute]] * weight[second]
    path, third = edges.find_group_edges(answer_groups[peers])
    cells, cell = (attribute[path] * num_nodes + edges.target[third]).unique(return_inverse=True)
    counts = _reduce(len(cells), cell, peer_weight[path] * weight[third])
    cell_attribute, answers = cells // num_nodes, cells % num_nodes
    share = counts / (peer_counts[cell_attribute] + RULE_PRIOR_COUNT)
    answered_share = counts / (attribute.bincount()[cell_attribute] + RULE_PRIOR_COUNT)

    shared = _reduce(num_nodes, peers, peer_weight * peer_counts[attribute].rsqrt())
    peers = peers.unique()
    similarity = shared[peers].square() / count_range_items(edges.edge_offsets, peers)
    peer, third = edges.find_group_edges(answer_groups[peers])
    votes = _reduce(num_nodes, edges.target[third], similarity[peer] * weight[third])
    return [
        _reduce(num_nodes, answers, share, "amax"),
        _reduce(num_nodes, answers, answered_share, "amax"),
        _reduce(num_nodes, answers, answered_share.square()),
        votes / (similarity.sum() + SIMILARITY_PRIOR),
    ]


def _sum_answer_attributes(
    edges: GroupedEdges, answer_groups: Tensor, weight: Tensor, head: Tensor
) -> list[Tensor]:
    """Follow the paths h → known answer → constant → t."""
    num_nodes, group = len(answer_groups), answer_groups[head]
    first = edges.find_group_edges(group[group >= 0])[1]
    path, second = edges.find_node_edges(edges.target[first])
    attributes, attribute = edges.inverse_group[second].unique(return_inverse=True)
    counts = _reduce(len(attributes), attribute, weight[first[path]] * weight[second])
    share = counts / (count_range_items(edges.group_offsets, attributes) - 1 + RULE_PRIOR_COUNT)
    attribute, third = edges.find_group_edges(attributes)
    share, answers = share[attribute] * weight[third], edges.target[third]
    return [
        _reduce(num_nodes, answers, share, "amax"),
        _reduce(num_nodes, answers, share.square()),
        _reduce(num_nodes, answers, share * counts[attribute] / (len(first) + 1)),
        _reduce(num_nodes, answers, share / count_range_items(edges.edge_offsets, answers)),
    ]
