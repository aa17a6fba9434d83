"""Statistics of a message graph's relations, which depend on no name, id or order."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neuralkg_sf.data.graph import Graph, compute_offsets
from neuralkg_sf.data.grouped_edges import GroupedEdges, expand_offsets
from neuralkg_sf.data.rule_cache import RuleCache, RuleCounts

PAIR_FEATURE_COUNT = 42
_SAMPLED_EDGES = 256  # For each relation.
# The sample is smaller if it would have more paths than this: for all relations, and for one.
_MAX_TOTAL_PATHS, _MAX_RELATION_PATHS = 2**28, 2**22
_MAX_RULES = 2048  # For each relation. Those that cover the most sampled edges are kept.
_MAX_CACHED_ELEMENTS = 2**26
_MIN_STORED_EDGES = 100_000  # A smaller graph's rules are counted within about a second.


class RelationProfile(NamedTuple):
    """How a query relation q relates to each of the R relations.

    Attributes:
        features: [R, PAIR_FEATURE_COUNT].
        pair_precision: The precision of the rule q(x, y) ← r(x, y) for each r, [R].
        rule_bodies: r1 · R + r2 for each rule q(x, y) ← r1(x, z), r2(z, y); sorted, [rules].
        rule_weights: Each rule's precision, and its strength √(precision · recall): [rules, 2].
    """

    features: Tensor
    pair_precision: Tensor
    rule_bodies: Tensor
    rule_weights: Tensor


class RelationStatistics:
    """Computes a relation's profile on first use, so no table has a cell for each relation pair.

    Rules are counted on a sample of each relation's edges. The sample is chosen by a hash of each
    edge's neighbourhood, and has all or none of the edges that hash alike. Renumbering the graph
    therefore changes no statistic. Threads may share an instance.

    Args:
        graph: An unmasked graph with inverse edges.
        num_relations: R, inverses included.
        seed: Selects the sample.
        use_disk_cache: Whether to keep a large graph's rule counts in a `RuleCache`.
    """

    def __init__(
        self, graph: Graph, num_relations: int, seed: int = 0, use_disk_cache: bool = False
    ) -> None:
        self.edges = edges = GroupedEdges.from_graph(graph.to(torch.device("cpu")), num_relations)
        self.num_nodes, self.num_relations = graph.num_nodes, num_relations
        self.inverse = torch.arange(num_relations).roll(num_relations // 2)
        self.degree, self.group_sizes = edges.edge_offsets.diff(), edges.group_offsets.diff()
        self._source = edges.group_source[edges.edge_group]
        self._relation = edges.group_relation[edges.edge_group]
        self._edge_counts = self._count_relations(self._relation)
        self._head_counts = self._count_relations(edges.group_relation)
        self._relation_groups = edges.group_relation.argsort(stable=True)
        self._relation_offsets = compute_offsets(self._head_counts)
        pair_keys, order = (self._source * self.num_nodes + edges.target).sort(stable=True)
        self._pair_keys, pair_sizes = pair_keys.unique_consecutive(return_counts=True)
        self._pair_offsets, self._pair_relation = compute_offsets(pair_sizes), self._relation[order]
        neighbours = self._pair_keys // self.num_nodes
        self._multiplicity = self.degree / neighbours.bincount(minlength=self.num_nodes)
        self._node_hashes = self._hash_nodes(seed)
        self._unary_features = self._compute_unary_features()
        self._profiles: dict[int, RelationProfile] = {}
        self._edge_pair_counts: dict[int, Tensor] = {}
        self._rule_cache: RuleCache | None = None
        if use_disk_cache and len(edges.target) >= _MIN_STORED_EDGES:
            # This file is part of the key, so that no other version's counts are read.
            key = [Path(__file__).read_bytes(), repr((num_relations, seed)).encode()]
            columns = (self._source, self._relation, edges.target)
            self._rule_cache = RuleCache(key + [column.numpy().tobytes() for column in columns])

    def get_profile(self, relation: int) -> RelationProfile:
        """Return the profile of the query `relation`."""
        size = self.num_relations * PAIR_FEATURE_COUNT
        return _get_cached(self._profiles, relation, self._compute_profile, size)

    def find_groups(self, relation: int) -> Tensor:
        """Return the groups of `edges` that have `relation`."""
        start, stop = self._relation_offsets[relation : relation + 2].tolist()
        return self._relation_groups[start:stop]

    def build_group_table(self, relations: Tensor) -> Tensor:
        """Return each node's group under each of `relations` [Q], or -1: [Q, N]."""
        rows, index = expand_offsets(self._relation_offsets, relations)
        groups = self._relation_groups[index]
        table = groups.new_full((len(relations), self.num_nodes), -1)
        return table.index_put_((rows, self.edges.group_source[groups]), groups)

    def _count_relations(self, relations: Tensor) -> Tensor:
        return relations.bincount(minlength=self.num_relations)

    def _hash_nodes(self, seed: int) -> Tensor:
        """Run two rounds of Weisfeiler-Leman hashing, from the relations' sizes."""
        relation_hashes = _mix(_mix(self._edge_counts + seed) + self._head_counts)[self._relation]
        hashes = torch.zeros_like(self.degree)
        for _ in range(2):
            edge_hashes = _mix(relation_hashes + hashes[self.edges.target])
            hashes = torch.zeros_like(hashes).index_add_(0, self._source, edge_hashes)
        return hashes

    def _compute_unary_features(self) -> Tensor:
        """Return each relation's size, functionality, coverage and symmetry, [R, 7]."""
        edges, relation_count = self.edges, self.num_relations
        edge_counts, heads = self._edge_counts, self._head_counts
        group_keys = edges.group_source * relation_count + edges.group_relation
        edge_keys = group_keys[edges.edge_group] * self.num_nodes + edges.target
        reversed_keys = (edges.target * relation_count + self._relation) * self.num_nodes
        _, is_symmetric = _find_keys(edge_keys, reversed_keys + self._source)
        inverse_keys = edges.group_source * relation_count + self.inverse[edges.group_relation]
        _, is_tail = _find_keys(group_keys, inverse_keys)
        # Only held-out triples name an isolated node, so it must not count.
        coverage = _scale_log(heads / self.degree.count_nonzero().clamp(min=1))
        features = [
            edge_counts.log1p() / 8,
            (heads + 1) / (edge_counts + 1),
            (heads[self.inverse] + 1) / (edge_counts + 1),
            self._count_relations(self._relation[is_symmetric]) / (edge_counts + 2),
            coverage,
            coverage[self.inverse],
            self._count_relations(edges.group_relation[is_tail]) / (heads + 1),
        ]
        return torch.stack(features, 1).float()

    def _find_sibling_groups(self, relation: int) -> tuple[Tensor, Tensor]:
        """Return all pairs of groups with one source, of which the first has `relation`."""
        edges, groups = self.edges, self.find_groups(relation)
        index, siblings = expand_offsets(edges.node_groups, edges.group_source[groups])
        return groups[index], siblings

    def _count_edge_pairs(self, relation: int) -> Tensor:
        """Count the pairs of an edge of `relation` and an edge with the same source, [R]."""
        groups, siblings = self._find_sibling_groups(relation)
        counts = self.group_sizes[groups] * self.group_sizes[siblings]
        total = counts.new_zeros(self.num_relations)
        return total.index_add_(0, self.edges.group_relation[siblings], counts).float()

    def _find_parallel_edges(self, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return (index of the pair, relation) for every edge from a source to its target."""
        pairs, is_found = _find_keys(self._pair_keys, sources * self.num_nodes + targets)
        found = is_found.nonzero().squeeze(1)
        index, edges = expand_offsets(self._pair_offsets, pairs[found])
        return found[index], self._pair_relation[edges]

    def _compute_profile(self, query: int) -> RelationProfile:
        inverse, relation_count = self.inverse, self.num_relations
        query_edges = self.edges.find_group_edges(self.find_groups(query))[1]
        ends = self._source[query_edges], self.edges.target[query_edges]
        same_pair = self._count_relations(self._find_parallel_edges(*ends)[1]).float()
        same_pair[query] = 0
        pair_precision = same_pair / (self._edge_counts + 2)
        count_rules, cache = partial(self._count_rules, *ends), self._rule_cache
        bodies, precision, recall = cache.get_counts(query, count_rules) if cache else count_rules()
        strength = (precision * recall).sqrt()

        columns = [torch.arange(relation_count) == query]
        columns += [(same_pair / (len(query_edges) + 2)).sqrt(), pair_precision.sqrt()]
        for end in (query, int(inverse[query])):
            siblings = self._find_sibling_groups(end)[1]
            overlap = self._count_relations(self.edges.group_relation[siblings])
            for ratio in (overlap / (self._head_counts + 1), overlap / (overlap[end] + 1)):
                columns += [ratio, _scale_log(ratio)]
        directed = torch.stack(columns, 1).float()
        rule_values = torch.stack([precision, recall, strength], 1).sqrt()
        best_rules = [
            rule_values.new_zeros(relation_count, 3).scatter_reduce_(
                0, relation[:, None].expand(-1, 3), rule_values, "amax"
            )
            for relation in (bodies // relation_count, bodies % relation_count)
        ]
        unary = self._unary_features
        features = [directed, directed[inverse], *best_rules, unary, unary[query].expand_as(unary)]
        weights = torch.stack([precision, strength], 1)
        return RelationProfile(torch.cat(features, 1), pair_precision.float(), bodies, weights)

    def _count_rules(self, sources: Tensor, targets: Tensor) -> RuleCounts:
        """Count the length-2 rules of the relation whose edges have these ends."""
        edges, inverse, relation_count = self.edges, self.inverse, self.num_relations
        is_proper = sources != targets
        sources, targets = sources[is_proper], targets[is_proper]
        is_flipped = self.degree[sources] > self.degree[targets]  # Start at the lower degree.
        starts, ends = targets.where(is_flipped, sources), sources.where(is_flipped, targets)
        sample = self._sample_edges(sources, targets)
        index, first_hop = edges.find_node_edges(starts[sample])
        index, middle = sample[index], edges.target[first_hop]
        path, second = self._find_parallel_edges(middle, ends[index])
        index, middle, first = index[path], middle[path], self._relation[first_hop[path]]
        bodies = torch.where(
            is_flipped[index],
            inverse[second] * relation_count + inverse[first],
            first * relation_count + second,
        )
        is_simple = (middle != starts[index]) & (middle != ends[index])
        keys, path_counts = (bodies * len(sources) + index)[is_simple].unique(return_counts=True)
        bodies, rule, edge_counts = (keys // max(1, len(sources))).unique_consecutive(
            return_inverse=True, return_counts=True
        )
        support = torch.zeros_like(bodies).index_add_(0, rule, path_counts)
        support = support * (len(sources) / max(1, len(sample)))
        if len(bodies) > _MAX_RULES:  # Rules that tie are kept or dropped together.
            is_kept = edge_counts > edge_counts.topk(_MAX_RULES + 1).values[-1]
            bodies, support, edge_counts = bodies[is_kept], support[is_kept], edge_counts[is_kept]
        precision = (support / (self._count_paths(bodies) + 5)).clamp(max=1)
        return RuleCounts(bodies, precision.float(), (edge_counts / (len(sample) + 2)).float())

    def _sample_edges(self, sources: Tensor, targets: Tensor) -> Tensor:
        """Return the indices of the edges with the lowest hashes."""
        hashes = _mix(self._node_hashes[sources] + _mix(self._node_hashes[targets]))
        hashes, order = hashes.sort()
        path_counts = torch.minimum(
            self.degree[sources] * self._multiplicity[targets],
            self.degree[targets] * self._multiplicity[sources],
        )
        max_paths = min(_MAX_RELATION_PATHS, _MAX_TOTAL_PATHS // self.num_relations)
        offsets = compute_offsets(hashes.unique_consecutive(return_counts=True)[1])
        is_affordable = path_counts[order].long().cumsum(0)[offsets[1:] - 1] <= max_paths
        return order[: offsets[(is_affordable & (offsets[:-1] < _SAMPLED_EDGES)).sum()]]

    def _count_paths(self, bodies: Tensor) -> Tensor:
        """Count the paths of each of the sorted `bodies`, but none that returns along its edge."""
        inverse_first = self.inverse[bodies // self.num_relations]
        second = bodies % self.num_relations
        relations, sizes = inverse_first.unique_consecutive(return_counts=True)
        counts = [
            _get_cached(
                self._edge_pair_counts, relation, self._count_edge_pairs, self.num_relations
            )[seconds]
            for relation, seconds in zip(
                relations.tolist(), second.split(sizes.tolist()), strict=False
            )
        ]
        returning = self._edge_counts[second] * (second == inverse_first)
        return torch.cat([torch.empty(0), *counts]) - returning


def _get_cached(cache: dict[int, Any], key: int, compute: Callable[[int], Any], size: int) -> Any:
    """Like `functools.lru_cache` on a method, without the cycle that would keep a graph alive."""
    if (value := cache.get(key)) is None:
        if len(cache) * size > _MAX_CACHED_ELEMENTS:
            cache.clear()
        value = cache[key] = compute(key)
    return value


def _find_keys(sorted_keys: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return an index into `sorted_keys` for each of `keys`, and whether the key is there."""
    index = torch.searchsorted(sorted_keys, keys).clamp_(max=len(sorted_keys) - 1)
    return index, sorted_keys[index] == keys


def _scale_log(ratio: Tensor) -> Tensor:
    """Map [0, 1] to [0, 1], spreading the small values."""
    return (ratio * 1000).log1p() / 6.9


def _mix(values: Tensor) -> Tensor:
    """Hash int64 values by multiplications that wrap around, and shifts."""
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        values = (values + 1) * multiplier
        values ^= values >> 29
    return values
