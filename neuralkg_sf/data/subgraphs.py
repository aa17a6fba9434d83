"""Random subgraphs and variations of a graph, for pretraining. All `triples` are [n, 3]."""

import numpy as np
from numpy.random import Generator

_MIN_SEED_NODES = 20
_MAX_CRAWL_ROUNDS = 200


def thin_triples(triples: np.ndarray, generator: Generator, minimum: int) -> np.ndarray:
    """Sometimes keep only some relations, and sometimes only some triples; at least `minimum`."""
    has_relation = generator.random(triples[:, 1].max() + 1) < generator.uniform(0.15, 0.9)
    if generator.random() < 0.45 and (is_kept := has_relation[triples[:, 1]]).sum() > minimum:
        triples = triples[is_kept]
    is_kept = generator.random(len(triples)) < generator.uniform(0.3, 1)
    return triples[is_kept] if generator.random() < 0.25 and is_kept.sum() > minimum else triples


def grow_subgraph(triples: np.ndarray, count: int, generator: Generator) -> np.ndarray:
    """Add nodes along random edges, until the nodes span at least `count` triples."""
    if count >= len(triples):
        return triples
    heads, tails = triples[:, 0].copy(), triples[:, 2].copy()
    is_inside, growth_rate = np.zeros(triples[:, ::2].max() + 1, bool), generator.uniform(0.05, 0.4)
    while True:
        has_head, has_tail, node_count = is_inside[heads], is_inside[tails], is_inside.sum()
        if np.count_nonzero(is_spanned := has_head & has_tail) >= count:
            return triples[is_spanned]
        frontier = np.flatnonzero(has_head ^ has_tail)
        if not len(frontier) or node_count < _MIN_SEED_NODES:
            frontier = np.flatnonzero(~is_spanned)
        chosen = generator.choice(frontier, 5 + int(growth_rate * node_count))
        is_inside[heads[chosen]] = is_inside[tails[chosen]] = True


def crawl_subgraph(triples: np.ndarray, count: int, generator: Generator) -> np.ndarray:
    """Return a sparse sample of up to 2 · `count` triples, in which most nodes are leaves.

    It has some of the relations, and the nodes within two hops of random seeds, with a limited
    number of neighbours for each node.
    """
    has_relation = generator.random(triples[:, 1].max() + 1) < generator.uniform(0.1, 0.7)
    if (is_kept := has_relation[triples[:, 1]]).sum() > count:
        triples = triples[is_kept]
    sources, targets = _list_directed_edges(triples)
    degree = np.bincount(sources)
    follow_probability = (generator.uniform(10, 60) / degree.clip(min=1))[sources]
    nodes, is_inside = np.flatnonzero(degree), np.zeros(len(degree), bool)
    for round_index in range(_MAX_CRAWL_ROUNDS):
        frontier = generator.choice(nodes, 1 + round_index // 4)
        is_inside[frontier] = True
        for _ in range(2):
            edges = np.flatnonzero(np.isin(sources, frontier))
            frontier = targets[edges[generator.random(len(edges)) < follow_probability[edges]]]
            is_inside[frontier] = True
        if (is_spanned := is_inside[triples[:, ::2]].all(1)).sum() >= min(count, len(triples)):
            break
    triples_per_node = 1.6 * 3 ** generator.random()
    limit = min(int(is_inside.sum() * triples_per_node), 2 * count)
    return generator.permutation(triples[is_spanned])[:limit]


def find_bfs_tree(triples: np.ndarray) -> np.ndarray:
    """Return which triples first reach a node in a breadth-first search from the first head."""
    sources, targets = _list_directed_edges(triples)
    visit_order = np.full(sources.max() + 1, -1)
    visit_order[sources[0]], is_tree_edge = 0, np.zeros(len(triples), bool)
    while len(edges := np.flatnonzero((visit_order[sources] >= 0) & (visit_order[targets] < 0))):
        edges = edges[visit_order[sources[edges]].argsort(kind="stable")]
        edges = edges[np.sort(np.unique(targets[edges], return_index=True)[1])]
        visit_order[targets[edges]] = visit_order.max() + 1 + np.arange(len(edges))
        is_tree_edge[edges % len(triples)] = True
    return is_tree_edge


def select_first_triples(triples: np.ndarray, count: int) -> np.ndarray:
    """Return a mask of the first `count` triples."""
    return np.arange(len(triples)) < count


def select_triples_outside_tree(triples: np.ndarray, count: int) -> np.ndarray:
    """Return a mask of up to `count` triples outside the BFS tree, or else of the first."""
    is_outside = ~find_bfs_tree(triples)
    if not is_outside.any():
        return select_first_triples(triples, 1)
    return is_outside & (is_outside.cumsum() <= count)


def select_pairs(triples: np.ndarray, count: int) -> np.ndarray:
    """Return a mask of about `count` triples, which has all or none of those between two nodes."""
    ends = np.sort(triples[:, ::2], axis=1)
    keys = ends[:, 0] * (ends.max() + 1) + ends[:, 1]
    first_index, pair = np.unique(keys, return_index=True, return_inverse=True)[1:]
    priority = first_index[pair]
    return priority <= np.partition(priority, count - 1)[count - 1]


def merge_relations(triples: np.ndarray, generator: Generator) -> np.ndarray:
    """Sometimes map the relations to fewer, so that dense graphs with few relations occur."""
    if generator.random() >= 0.1:
        return triples
    relation_count = triples[:, 1].max() + 1
    merged = generator.integers(generator.integers(4, 24), size=relation_count)[triples[:, 1]]
    return np.unique(np.insert(triples[:, ::2], 1, merged, axis=1), axis=0)


def corrupt_tails(messages: np.ndarray, facts: np.ndarray, generator: Generator) -> np.ndarray:
    """Return up to a tenth as many triples as `messages`, with random tails and not in `facts`."""
    noise = generator.choice(messages, int(len(messages) * generator.uniform(0, 0.1)))
    noise[:, 2] = generator.choice(messages[:, 2], len(noise))
    shape = facts.max(0) + 1
    noise_keys, fact_keys = (np.ravel_multi_index(tuple(each.T), shape) for each in (noise, facts))
    return noise[~np.isin(noise_keys, fact_keys)]


def _list_directed_edges(triples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sources and the targets of `triples` followed by their inverses, each [2n]."""
    heads, tails = triples[:, 0], triples[:, 2]
    return np.concatenate([heads, tails]), np.concatenate([tails, heads])
