"""Registers a stack of the user's PyG layers as a model."""

from collections.abc import Callable
from typing import Any, Literal

from torch import nn

from neuralkg_sf.config.sections import LINK_PREDICTION, NODE_CLASSIFICATION
from neuralkg_sf.models.entity_model import EntityModel
from neuralkg_sf.models.node_classifier import NodeClassifier
from neuralkg_sf.models.registry import register_model
from neuralkg_sf.nn.layers.pyg import FilteredConv, import_pyg_layers
from neuralkg_sf.nn.skip_connections import FullyAdjacent


class _PyGNodeClassifier(NodeClassifier):
    build_conv: Callable[[int], nn.Module]

    def build_layer(self, fully_adjacent: FullyAdjacent | None) -> nn.Module:
        conv = self.build_conv(self.options.width)
        return FilteredConv(conv, nn.ReLU(), self.options.dropout, fully_adjacent)


class _PyGEntityModel(EntityModel):
    build_conv: Callable[[int, int], nn.Module]
    explanation = None

    def build_layer(self, index: int, is_fully_adjacent: bool) -> nn.Module:
        width = self.options.width
        fully_adjacent = FullyAdjacent(width) if is_fully_adjacent else None
        conv = self.build_conv(width, self.num_relations)
        return FilteredConv(
            conv, self.build_activation(index), self.options.dropout, fully_adjacent
        )


def register_encoder(
    name: str,
    make_layer: Callable[..., nn.Module],
    task: Literal["node_classification", "link_prediction"] = "node_classification",
) -> None:
    """Make a stack of PyG layers, each of which keeps the width, a value of `model_name`.

    Args:
        name: The option's value.
        make_layer: For node classification, `make_layer(width)` returns a layer that takes
            (x, edge_index). For link prediction, `make_layer(width, num_relations)` returns one
            that takes (x, edge_index, edge_type).
        task: The model's task.

    Raises:
        UserError: If `name` is that of a built-in model.
    """

    def build_conv(*sizes: int) -> nn.Module:
        try:
            return make_layer(*sizes)
        except TypeError:
            import_pyg_layers(name)  # Raises the clearer error if PyG itself is at fault.
            raise

    base = {NODE_CLASSIFICATION: _PyGNodeClassifier, LINK_PREDICTION: _PyGEntityModel}[task]
    # The registry tells a user's class from a built-in one by its module.
    attributes: dict[str, Any] = {"build_conv": staticmethod(build_conv), "__module__": name}
    register_model(name)(type(name, (base,), attributes))
