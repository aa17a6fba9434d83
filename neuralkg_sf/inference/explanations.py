"""Attributes a triple's score to edges and paths, and reads a forward pass's gates.

An edge's *support* is its integrated gradient (Sundararajan et al. 2017): its contribution to the
score as all edge weights go from 0 to 1. Unlike a plain gradient or an ablation, this also credits
an edge whose evidence is redundant.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.models.base import LinkPredictor
from neuralkg_sf.nn.stack import StackTrace

_INTEGRATION_STEPS = 8
_MAX_SEARCH_EDGES = 2000  # The path search uses only the edges with the highest support.


class SupportingPath(NamedTuple):
    """A path from a triple's head to its tail.

    Attributes:
        nodes: Its entity ids, [hops + 1].
        relations: Its edges' directed relation ids, [hops].
        support: The minimum support of its edges.
        gates: Each node's probability of an open gate, averaged over the layers, [hops + 1].
    """

    nodes: Tensor
    relations: Tensor
    support: float
    gates: Tensor


def compute_edge_support(model: LinkPredictor, graph: Graph, triple: Tensor) -> Tensor:
    """Return each edge's support for the directed `triple` [3], as [E] on the CPU."""
    support = torch.zeros(len(graph.source), device=triple.device)
    for step in range(_INTEGRATION_STEPS if len(support) else 0):
        weight = torch.full_like(support, (step + 0.5) / _INTEGRATION_STEPS, requires_grad=True)
        with torch.enable_grad():
            scorer = model.encode(graph, None, weight)
            score = scorer.score(triple[:1], triple[1:2], triple[None, 2:])
        support += torch.autograd.grad(score, weight)[0] / _INTEGRATION_STEPS
    return support.cpu()


def collect_gate_columns(trace: StackTrace, num_nodes: int) -> dict[str, Tensor]:
    """Return `quality_1`, `gate_1`, …, each [N]. An ungated node has gate 1 and quality NaN."""
    return {
        f"{name}_{index + 1}": column
        for index, gates in trace.gates.items()
        for name, column in gates.to_node_columns(num_nodes).items()
    }


def find_supporting_paths(
    graph: Graph,
    support: Tensor,
    node_gates: Tensor,
    endpoints: tuple[int, int],
    max_hops: int,
    top_k: int,
) -> list[SupportingPath]:
    """Return the `top_k` paths between `endpoints`, given `support` [E] and `node_gates` [N]."""
    paths = []
    for width, edges in islice(_search_widest_paths(graph, support, *endpoints, max_hops), top_k):
        nodes = torch.cat([graph.source[edges[:1]], graph.target[edges]])
        paths.append(SupportingPath(nodes, graph.relation[edges], width, node_gates[nodes]))
    return paths


def _search_widest_paths(
    graph: Graph, support: Tensor, start: int, end: int, max_hops: int
) -> Iterator[tuple[float, list[int]]]:
    """Yield (width, edges) for each simple path, widest first. Width is the minimum support."""
    values, top_edges = support.topk(min(_MAX_SEARCH_EDGES, int((support > 0).sum())))
    columns = (column[top_edges] for column in (graph.source, graph.relation, graph.target))
    rows = zip(*(column.tolist() for column in (top_edges, values, *columns)), strict=True)
    outgoing: dict[int, dict[tuple[int, int], tuple[int, float]]] = defaultdict(dict)
    for edge, value, source, relation, target in rows:
        outgoing[source].setdefault((relation, target), (edge, value))  # Skips duplicate edges.
    # The A* heuristic: bounds[i][v] is the greatest width from v to `end` in at most i hops.
    bounds: list[dict[int, float]] = [{end: torch.inf}]
    for _ in range(max_hops - 1):
        widths = {
            node: max(
                min(value, bounds[-1].get(target, 0)) for (_, target), (_, value) in edges.items()
            )
            for node, edges in outgoing.items()
        }
        bounds.append(widths | bounds[0])
    queue: list[tuple[float, int, float, list[int], list[int]]] = [(0, 0, torch.inf, [start], [])]
    while queue:
        _, hops, width, nodes, edges = heapq.heappop(queue)
        if edges and nodes[-1] == end:
            yield width, edges
            continue
        for (_, target), (edge, value) in outgoing[nodes[-1]].items():
            bound = min(width, value, bounds[max_hops - hops - 1].get(target, 0))
            if bound > 0 and (target == end or target not in nodes):
                extended = (hops + 1, min(width, value), [*nodes, target], [*edges, edge])
                heapq.heappush(queue, (-bound, *extended))
