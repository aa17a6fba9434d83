"""NBFNet's neighbour term: compose, aggregate, scale by degree and project."""

import torch
from torch import Tensor

from neuralkg_sf.ops.backend import recompute_in_backward, select_backend
from neuralkg_sf.ops.constants import MIN_VARIANCE
from neuralkg_sf.ops.linear import linear
from neuralkg_sf.ops.query_layout import LayerSubgraph


def aggregate_project(
    subgraph: LayerSubgraph,
    messages: Tensor,
    relations: Tensor,
    boundary: Tensor,
    scalers: Tensor,
    weight: Tensor,
) -> Tensor:
    """For each output row (c, v): Σ_s scalers[degree(v), s] · Σ_t statistic_t @ weight[t, :, s].

    The statistics aggregate messages[c, u] ⊙ relations[group(c), r] over the edges (u, r, v), and
    one more message: boundary[c] if v is the source of c, or else zero. With T = 4 they are PNA's
    mean, maximum, minimum and standard deviation; with T = 1, the sum a; with T = 2,
    sign(a) · log(1 + |a|) and the mean.

    Shapes: messages [input rows, d], relations [groups, R, d], boundary [C, d],
    scalers [degrees, S] (no gradient), weight [T, d, S, d], the result [output rows, d].
    """
    inputs = (messages, relations, boundary, scalers, weight)
    backend = select_backend(*inputs)
    if backend == "numba":
        from neuralkg_sf.ops.cpu.aggregate_project import AggregateProject

        return AggregateProject.apply(subgraph, *inputs)
    if backend == "triton":
        from neuralkg_sf.ops.gpu import aggregate_project as gpu

        return gpu.aggregate_project(subgraph, *inputs)
    # Otherwise every layer would keep tensors of edges × width.
    return recompute_in_backward(_aggregate_project, subgraph, *inputs)


def _aggregate_project(subgraph: LayerSubgraph, *inputs: Tensor) -> Tensor:
    messages, relations, boundary, scalers, weight = inputs
    graph, layout, outputs = subgraph.graph, subgraph.layout, subgraph.outputs
    is_source = layout.source[outputs.instance] == outputs.node
    own = boundary.index_select(0, outputs.instance) * is_source[:, None]
    row, edge = graph.find_incoming_edges(outputs.node)
    instance = outputs.instance[row]
    sender = subgraph.find_input_rows(instance, graph.source[edge])
    relation = layout.group[instance] * relations.shape[1] + graph.relation[edge]
    sent = messages.index_select(0, sender) * relations.flatten(0, 1).index_select(0, relation)
    statistics, degree = own.index_add(0, row, sent), graph.degree[outputs.node]
    if len(weight) == 2:
        sign = torch.where(statistics < 0, -1, 1)  # Unlike `abs`, it keeps the slope 1 at 0.
        compressed = sign * (sign * statistics).log1p()
        statistics = torch.cat([compressed, statistics / (degree[:, None] + 1)], dim=1)
    elif len(weight) == 4:
        count, index = degree[:, None] + 1, row[:, None].expand_as(sent)
        mean = statistics / count
        variance = own.square().index_add(0, row, sent.square()) / count - mean.square()
        extremes = [own.scatter_reduce(0, index, sent, reduce) for reduce in ("amax", "amin")]
        statistics = torch.cat([mean, *extremes, variance.clamp(min=MIN_VARIANCE).sqrt()], dim=1)
    projected = linear(statistics, weight.flatten(0, 1).flatten(1)).unflatten(1, weight.shape[2:])
    return (projected * scalers[degree, :, None]).sum(1)
