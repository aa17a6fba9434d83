"""The sums and counts of `ops.incident_mean`, without a gradient."""

import triton
import triton.language as tl
from torch import Tensor

from neuralkg_sf.ops.gpu.launch import ceil_div, define_operator, launch
from neuralkg_sf.ops.gpu.tiles import get_rows

_EDGES = 256


@define_operator
def incident_sums(
    values: Tensor, source: Tensor, target: Tensor, mask: Tensor, num_nodes: int
) -> Tensor:
    """Return each node's sum of `values` and its number of edges, [2, N]."""
    sums, edge_count = values.new_zeros(2, num_nodes), values.shape[0]
    grid = (ceil_div(edge_count, _EDGES),)
    launch(
        _add_edges, grid, values, source, target, mask, sums, edge_count, num_nodes, EDGES=_EDGES
    )
    return sums


@triton.jit(do_not_specialize=["edge_count", "num_nodes"])
def _add_edges(values, source, target, mask, sums, edge_count, num_nodes, EDGES: tl.constexpr):
    edge, is_edge = get_rows(tl.program_id(0), edge_count, EDGES)
    is_edge &= tl.load(mask + edge, is_edge, 0) != 0
    value, one = tl.load(values + edge, is_edge, 0.0), tl.full((EDGES,), 1.0, tl.float32)
    start, end = tl.load(source + edge, is_edge, 0), tl.load(target + edge, is_edge, 0)
    tl.atomic_add(sums + end, value, is_edge, sem="relaxed")
    tl.atomic_add(sums + num_nodes + end, one, is_edge, sem="relaxed")
    tl.atomic_add(sums + start, value, is_edge & (start != end), sem="relaxed")
    tl.atomic_add(sums + num_nodes + start, one, is_edge & (start != end), sem="relaxed")
