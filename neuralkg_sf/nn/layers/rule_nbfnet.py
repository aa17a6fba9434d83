"""The layer of RuleNBFNet."""

from torch import Tensor, nn

from neuralkg_sf.nn.layers.nbfnet import NBFLayer, QueryContext
from neuralkg_sf.nn.relation_encoder import build_mlp

# Fixed gains, with which an untrained layer's terms have similar magnitudes.
_RELATION_GAIN, _FEATURE_GAIN = 2, 3


class RuleLayer(NBFLayer):
    """An `NBFLayer` with `log_mean` aggregation, r = MLP(v_qr), and a term W x_v in its output.

    `context.queries` holds the vectors v, [groups, R, relation_dim], and `context.compute_features`
    gives the node features x, [rows, feature_count].
    """

    def __init__(
        self, width: int, relation_dim: int, feature_count: int, is_fully_adjacent: bool
    ) -> None:
        super().__init__(
            width,
            "log_mean",
            lambda: build_mlp(relation_dim, relation_dim, width),
            is_fully_adjacent,
        )
        self.node_features = nn.Linear(feature_count, width, bias=False) if feature_count else None

    def compute_relations(self, queries: Tensor) -> Tensor:
        return self.relations(queries) * _RELATION_GAIN

    def add_features(self, states: Tensor, context: QueryContext) -> Tensor:
        if self.node_features is None or context.compute_features is None:
            return states
        features = context.compute_features(context.subgraph).to(states)
        return states.addmm(features, self.node_features.weight.T, alpha=_FEATURE_GAIN)
