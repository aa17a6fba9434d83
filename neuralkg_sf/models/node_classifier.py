"""The base class of node classifiers with a stack of layers."""

from abc import abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn

from neuralkg_sf.config.sections import PositiveInt, option
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.data.nodes import Features
from neuralkg_sf.models.base import NodeModel
from neuralkg_sf.models.options import DropoutOptions
from neuralkg_sf.nn.node_features import project_features
from neuralkg_sf.nn.self_filtered import encode_nodes
from neuralkg_sf.nn.skip_connections import FullyAdjacent
from neuralkg_sf.nn.stack import SelfFilteredStack, StackTrace
from neuralkg_sf.ops.dropout import dropout


class NodeClassifierOptions(DropoutOptions):
    """The options of every `NodeClassifier`."""

    input_layers: PositiveInt = option(1, "Depth of the MLP that reads the features.")


class NodeClassifier(NodeModel):
    """An input MLP → self-filtered layers → dropout → a linear classifier.

    Each level of the MLP is dropout, linear, ReLU and LayerNorm. A subclass implements
    `build_layer`.

    Args:
        num_features: The number of features per node.
        num_classes: The number of classes.
        **options: Values for the fields of `Options`.
    """

    Options: ClassVar[type[NodeClassifierOptions]] = NodeClassifierOptions

    def __init__(self, num_features: int, num_classes: int, **options: Any) -> None:
        super().__init__(**options)
        width, depth = self.options.width, self.options.input_layers
        stack = SelfFilteredStack.from_options(
            self.options,
            lambda _, is_fully_adjacent: self.build_layer(
                FullyAdjacent(width) if is_fully_adjacent else None
            ),
        )
        self.input_linears: Any = nn.ModuleList(
            nn.Linear(width if index else num_features, width) for index in range(depth)
        )
        self.input_norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(depth))
        self.stack = stack
        self.decoder = nn.Linear(width, num_classes)

    @abstractmethod
    def build_layer(self, fully_adjacent: FullyAdjacent | None) -> nn.Module:
        """Return a layer that maps (state, message, context) to a `LayerOutput`.

        Args:
            fully_adjacent: For the last layer of method `fa`, a module that maps the messages [N,
                d] to a term [1, d] to add to every node's aggregate.
        """

    def build_context(self, graph: Graph) -> object:
        """Return the layers' third argument for one forward pass; by default `graph`.

        Args:
            graph: The message graph.
        """
        return graph

    def forward(
        self,
        features: Features,
        graph: Graph,
        edge_features: Tensor,
        trace: StackTrace | None = None,
    ) -> Tensor:
        state: Any = features
        rate = self.options.encoder_drop
        for layer, norm in zip(self.input_linears, self.input_norms, strict=True):
            state = norm(project_features(state, layer, rate, self.training).relu_())
        state = encode_nodes(self.stack, self.decoder, state, self.build_context(graph), trace)
        return self.decoder(dropout(state, rate, self.training))
