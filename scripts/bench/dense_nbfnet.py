"""NBFNet in plain torch, with a state for every node under every query.

It is the benchmark's baseline and the tests' reference. It reads a model's weights and shares none
of its code: the layer runs on h and on g · h, as Eq. 3 and 4 are written.
"""

from typing import Any

import torch
from torch import Tensor

from neuralkg_sf.data.graph import Graph


def compute_dense_scores(
    model: Any,
    graph: Graph,
    heads: Tensor,
    relations: Tensor,
    targets: Tensor | None = None,
    noise: Tensor | None = None,
) -> Tensor:
    """Score `targets` [B, k], or all nodes. Training needs the gate's `noise` [layers, N]."""
    layers, gate, batch = model.stack.layers, model.stack.gate, torch.arange(len(heads))
    query = model.query_embeddings[relations]
    boundary = query.new_zeros(graph.num_nodes, *query.shape).index_put((heads, batch), query)
    reached = query.new_zeros(boundary.shape[:2]).index_put((heads, batch), query.new_ones(()))

    def decode(states: Tensor) -> Tensor:
        hidden = model.decoder.hidden(torch.cat([states, query.expand_as(states)], dim=-1))
        return model.decoder.output(hidden.relu()).squeeze(-1)

    def compute_gate(depth: int, states: Tensor) -> Tensor:
        logit = states.new_zeros(states.shape[:2])
        if gate.mode == "closed":
            return logit
        if gate.mode != "random":
            with torch.set_grad_enabled(gate.quality_gradient and torch.is_grad_enabled()):
                quality = decode(states)
            logit = gate.w[depth] * quality - (0 if gate.b is None else gate.b[depth])
        if noise is None:
            return logit.sigmoid()
        soft = (logit + noise[depth, :, None]).sigmoid()
        return (soft > 0.5) + (soft - soft.detach())

    state = message = boundary
    for depth, layer in enumerate(layers):
        if isinstance(layer.relations, torch.nn.Linear):
            table = layer.relations(query).view(len(query), -1, query.shape[1]).transpose(0, 1)
        else:
            table = layer.relations.weight[:, None]
        sent = message.index_select(0, graph.source) * table.index_select(0, graph.relation)
        aggregated = _aggregate(graph, sent, boundary, layer.neighbours) + layer.bias
        message = updated = layer.norm(aggregated + state @ layer.self_loop).relu() + state
        if gate.mode != "open" and depth < len(layers) - 1:
            value = compute_gate(depth, state)
            if not model.options.gate_unreached:
                value = torch.where(reached > 0, value, 1)
                reached = reached.index_add(0, graph.target, reached[graph.source]).clamp(max=1)
            message = torch.lerp(layer.norm(aggregated).relu(), updated, value[..., None])
        state = updated
    return decode(state if targets is None else state[targets.T, batch]).T


def _aggregate(graph: Graph, sent: Tensor, boundary: Tensor, weight: Tensor) -> Tensor:
    """Pool [E, B, d] and the boundary [N, B, d], and apply `weight` [statistics, d, scalers, d]."""
    total = boundary.index_add(0, graph.target, sent)
    if len(weight) == 1:
        return total @ weight[0, :, 0]
    count = (graph.degree + 1).to(sent)[:, None, None]
    mean = total / count
    variance = boundary.square().index_add(0, graph.target, sent * sent) / count - mean.square()
    index = graph.target[:, None, None].expand_as(sent)
    high, low = (boundary.scatter_reduce(0, index, sent, kind) for kind in ("amax", "amin"))
    statistics = torch.cat([mean, high, low, variance.clamp(min=1e-6).sqrt()], dim=-1)
    # Scaling after the product, not before, keeps the widest tensor a third as large.
    identity, amplified, attenuated = (statistics @ weight.flatten(0, 1).flatten(1)).chunk(
        3, dim=-1
    )
    scale = count.log() / count.log().mean().clamp(min=1e-12)
    return identity + amplified * scale + attenuated / scale.clamp(min=0.01)
