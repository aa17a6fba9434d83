"""Times Ordered GNN as one would write it in PyG."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import SimpleConv
from torch_geometric.utils import remove_self_loops

from bench.timing import Timing, time_median
from neuralkg_sf.config.options import Config
from neuralkg_sf.evaluation.splits import choose_device


class _OrderedGNN(nn.Module):
    def __init__(self, config: Config, num_features: int, num_classes: int) -> None:
        super().__init__()
        width = config.model.emb_dim
        layers = range(config.model.num_layers)
        self.dropout = config.as_options()["dropout"]
        end_dropout = nn.Dropout(config.as_options()["encoder_drop"])
        self.first = nn.Sequential(
            end_dropout, nn.Linear(num_features, width), nn.ReLU(), nn.LayerNorm(width)
        )
        self.gate_linears = nn.ModuleList(nn.Linear(2 * width, width // 4) for _ in layers)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in layers)
        self.last = nn.Sequential(end_dropout, nn.Linear(width, num_classes))
        self.mean = SimpleConv("mean")

    def forward(self, features: Tensor, edges: Tensor) -> Tensor:
        state, gate = self.first(features), features.new_zeros(())
        for gate_linear, norm in zip(self.gate_linears, self.norms, strict=True):
            state = F.dropout(state, self.dropout)
            aggregated = self.mean(state, edges)
            gate = gate + (1 - gate) * gate_linear(torch.cat([state, aggregated], 1)).softmax(
                1
            ).cumsum(1)
            channel_gate = gate.repeat_interleave(4, dim=1)
            state = norm(channel_gate * state + (1 - channel_gate) * aggregated)
        return self.last(state)


def time_node_peer(config: Config, dataset: Any) -> Timing:
    data = dataset.to(choose_device(config.runtime.accelerator))
    model = _OrderedGNN(config, data.features.shape[1], len(data.classes)).to(data.features)
    adam = torch.optim.Adam(model.parameters(), config.trainer.lr)
    edges = remove_self_loops(data.edges)[0]

    def run_step() -> None:
        adam.zero_grad()
        F.cross_entropy(model(data.features, edges)[data.train], data.labels[data.train]).backward()
        adam.step()

    return Timing(time_median(run_step))
