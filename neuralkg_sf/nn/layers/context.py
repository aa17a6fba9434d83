"""The third argument of a relational layer."""

from typing import NamedTuple

from torch import Tensor

from neuralkg_sf.data.graph import Graph


class LayerContext(NamedTuple):
    """What a relational layer reads beside states and messages.

    Attributes:
        graph: The message graph.
        norm: The weight of each edge's message, [E]; 0 for a masked edge.
        relations: The relation embeddings at this layer's input, [R, d].
    """

    graph: Graph
    norm: Tensor
    relations: Tensor
