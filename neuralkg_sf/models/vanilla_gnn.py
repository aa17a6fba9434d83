"""The vanilla GNN (Scarselli et al. 2009): one transition, iterated to its fixed point."""

from typing import Annotated, Any, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from neuralkg_sf.config.sections import option
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.data.nodes import Features, NodeDataset
from neuralkg_sf.models.base import NodeModel
from neuralkg_sf.models.options import DropoutOptions
from neuralkg_sf.models.registry import register_model
from neuralkg_sf.nn.fixed_point import CONTRACTION, Transition, solve_fixed_point
from neuralkg_sf.nn.node_features import project_features
from neuralkg_sf.nn.stack import StackTrace, select_rows
from neuralkg_sf.ops.block_sum import weighted_sum


@register_model("VanillaGNN")
class VanillaGNN(NodeModel):
    """h_v = tanh(a(x_v) + mean_u [c_e + μ · s_e · h_u W / ‖W‖₂]) and o_v = MLP [h_v, a(x_v)].

    For the edge e = (u, v), c_e [d] and the scalar s_e come from x_u, x_v and x_e through tanh. As
    |s_e| ≤ 1, the transition shrinks the largest distance between two states of a node by μ < 1.

    Args:
        num_features: The number of features per node.
        num_classes: The number of classes.
        num_edge_features: The number of features per edge.
        **options: Values for the fields of `Options`.
    """

    class Options(DropoutOptions):
        tolerance: Annotated[float, Field(gt=0, lt=1)] = option(
            1e-4, "Iterate until the relative change of the states is at most this."
        )

    defaults = {"method": "base", "emb_dim": 64, "lr": 0.01}
    supported_methods = ("base",)

    def __init__(
        self, num_features: int, num_classes: int, num_edge_features: int = 0, **options: Any
    ) -> None:
        super().__init__(**options)
        width = self.options.width
        # The outputs are a(x), then the node's terms in (c_e, s_e) as a source and as a target.
        self.node_linear = nn.Linear(num_features, width + 2 * (width + 1))
        self.edge_matrix = nn.Parameter(torch.randn(num_edge_features, width + 1) * 0.1)
        self.matrix = nn.Parameter(nn.init.orthogonal_(torch.empty(width, width)))
        self.output = nn.Sequential(
            nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, num_classes)
        )

    @classmethod
    def from_dataset(cls, dataset: NodeDataset, **options: Any) -> Self:
        num_edge_features = dataset.edge_features.shape[1]
        return super().from_dataset(dataset, num_edge_features=num_edge_features, **options)

    def build_transition(
        self, features: Features, graph: Graph, edge_features: Tensor
    ) -> tuple[Transition, Tensor]:
        """Return the transition, from [N, d] to [N, d], and a(x), [N, d]."""
        width, mean_weights = len(self.matrix), graph.mean_weights.to(self.matrix)
        projected = project_features(
            features, self.node_linear, self.options.encoder_drop, self.training
        )
        node_term, source_term, target_term = projected.split([width, width + 1, width + 1], dim=1)
        edge_term = (
            select_rows(source_term, graph.source)
            + select_rows(target_term, graph.target)
            + select_rows(edge_features, graph.edge_id) @ self.edge_matrix
        ).tanh() * mean_weights[:, None]
        constant = node_term.index_add(0, graph.target, edge_term[:, :width])
        matrix = CONTRACTION * self.matrix / torch.linalg.matrix_norm(self.matrix, 2)
        edge_scale = edge_term[:, width].contiguous()

        def transition(state: Tensor) -> Tensor:
            return (constant + weighted_sum(graph, state @ matrix, edge_scale)).tanh()

        return transition, node_term

    def forward(
        self,
        features: Features,
        graph: Graph,
        edge_features: Tensor,
        trace: StackTrace | None = None,
    ) -> Tensor:
        transition, node_term = self.build_transition(features, graph, edge_features)
        state = solve_fixed_point(transition, torch.zeros_like(node_term), self.options.tolerance)
        return self.output(torch.cat([state, node_term], dim=1))

    def describe(self) -> list[str]:
        return [f"width {self.options.width}"]
