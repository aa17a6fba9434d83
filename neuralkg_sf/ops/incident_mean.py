"""The mean of a value over the edges that touch each node."""

import torch
from torch import Tensor

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.ops.backend import select_backend


def incident_mean(graph: Graph, values: Tensor) -> Tensor:
    """Map edge `values` [E] to each node's mean over its incoming and outgoing edges, [N].

    A loop counts once, and a node without edges gets 0.
    """
    if not torch.is_grad_enabled() and select_backend(values) == "triton":
        from neuralkg_sf.ops.gpu import incident_mean as gpu

        edges = (graph.source, graph.target, graph.is_kept, graph.num_nodes)
        totals, counts = gpu.incident_sums(values, *edges)
        return totals / counts.clamp(min=1)
    at_target = graph.apply_mask(values.new_ones(len(values)))
    at_source = at_target * (graph.source != graph.target)
    zeros = values.new_zeros(graph.num_nodes)
    totals = zeros.index_add(0, graph.target, values * at_target)
    totals = totals.index_add(0, graph.source, values * at_source)
    return totals / (zeros.index_add(0, graph.source, at_source) + graph.degree).clamp(min=1)
