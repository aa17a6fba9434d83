"""The input layer of a node model."""

from torch import Tensor, nn

from neuralkg_sf.data.nodes import Features, SparseRows
from neuralkg_sf.ops.block_sum import weighted_sum
from neuralkg_sf.ops.dropout import dropout
from neuralkg_sf.ops.linear import linear


def project_features(features: Features, layer: nn.Linear, rate: float, training: bool) -> Tensor:
    """Return layer(dropout(features)): [N, F] → [N, d], for dense or sparse features."""
    if not isinstance(features, SparseRows):
        return linear(dropout(features, rate, training), layer.weight.T, layer.bias)
    index, values = features
    values = dropout(values, rate, training)
    return weighted_sum(index, layer.weight.T.contiguous(), values) + layer.bias
