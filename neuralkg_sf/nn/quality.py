"""The quality of an entity's state, Eq. 11 of SF-GNN."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.nn.decoders import Decoder, Tails
from neuralkg_sf.nn.gate import GateInput
from neuralkg_sf.nn.stack import select_rows
from neuralkg_sf.ops.incident_mean import incident_mean

MAX_QUERY_VECTORS = {"cpu": 2**18, "cuda": 2**21}


def score_edges(decoder: Decoder, tails: Tails, relations: Tensor, graph: Graph) -> Tensor:
    """Return each edge's logit as a triple, [E]. Each unique (entity, relation) is encoded once."""
    heads, relation_ids, query_index = graph.queries
    block_size = MAX_QUERY_VECTORS[heads.device.type]

    def encode_queries(block: slice) -> Tensor:
        def encode(heads: Tensor, relation_ids: Tensor) -> Tensor:
            inputs = select_rows(tails.vectors, heads), select_rows(relations, relation_ids)
            return decoder.encode_query(*inputs, frozen=True)

        columns, size = (heads[block], relation_ids[block]), decoder.get_chunk_size(heads.device)
        if len(columns[0]) <= size:
            return encode(*columns)
        # Preallocated: small results between the decoder's large tensors fragment the heap.
        vectors = relations.new_empty(len(columns[0]), relations.shape[1])
        for start in range(0, len(vectors), size):
            vectors[start : start + size] = encode(*(c[start : start + size] for c in columns))
        return vectors

    if 0 < len(heads) <= block_size:
        return decoder.score_pairs(encode_queries(slice(None)), tails, query_index, graph.target)
    scores = relations.new_zeros(len(query_index))
    for start in range(0, len(heads), block_size):
        block = slice(start, start + block_size)
        edges = ((query_index >= block.start) & (query_index < block.stop)).nonzero().squeeze(1)
        block_scores = decoder.score_pairs(
            encode_queries(block), tails, query_index[edges] - start, graph.target[edges]
        )
        scores = scores.index_copy(0, edges, block_scores)
    return scores


class EdgeScoreCache(nn.Module):
    """Caches each training edge's score at one layer for `lifetime` steps, for costly decoders."""

    scores: Tensor
    steps_left: Tensor

    def __init__(self, num_edges: int, lifetime: int) -> None:
        super().__init__()
        self.lifetime = lifetime
        self.register_buffer("scores", torch.zeros(num_edges))
        self.register_buffer("steps_left", torch.zeros(num_edges, dtype=torch.int32))

    def forward(self, decoder: Decoder, tails: Tails, relations: Tensor, graph: Graph) -> Tensor:
        """`score_edges` for one training step, which computes only the expired scores."""
        expired = graph.select_edges(self.steps_left[graph.edge_id] == 0)
        new_scores = score_edges(decoder, tails, relations, expired)
        scores = self.scores.index_copy(0, expired.edge_id, new_scores.to(self.scores))
        self.scores = scores.detach()
        self.steps_left[expired.edge_id] = self.lifetime
        self.steps_left.sub_(1).clamp_(min=0)
        return scores[graph.edge_id]


class EntityQuality(nn.Module):
    """quality[v] = the mean decoder logit of the edges that touch v, at each layer.

    Args:
        num_layers: The number of layers.
        num_edges: The number of training edges, for the cache.
        refresh_steps: Training steps for which an edge's score is reused; 1 is exact.
    """

    def __init__(self, num_layers: int = 0, num_edges: int = 0, refresh_steps: int = 1) -> None:
        super().__init__()
        cached_layers = range(num_layers - 1 if refresh_steps > 1 else 0)
        self.caches = nn.ModuleList(EdgeScoreCache(num_edges, refresh_steps) for _ in cached_layers)

    def bind(
        self, decoder: Decoder, graph: Graph, entities: Tensor | None, relations: Sequence[Tensor]
    ) -> Callable[[int], GateInput | None]:
        """Return the stack's `get_gate_input`.

        Args:
            decoder: Scores the edges.
            graph: The message graph.
            entities: Each node's entity, [N]; None if node i is entity i.
            relations: The relation embeddings before each layer, and after the last.
        """

        def compute_quality(index: int, state: Tensor) -> Tensor:
            score = (
                self.caches[index] if self.training and index < len(self.caches) else score_edges
            )
            tails = decoder.encode_tails(state, entities)
            return incident_mean(graph, score(decoder, tails, relations[index], graph))

        def get_gate_input(index: int) -> GateInput | None:
            if relations[index].shape != relations[-1].shape:  # The decoder needs its own width.
                return None
            return GateInput(partial(compute_quality, index), graph.num_nodes)

        return get_gate_input
