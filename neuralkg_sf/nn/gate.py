"""The self-filter gate, Eq. 5 of SF-GNN."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from neuralkg_sf.config.options import QUALITY_GATES, GateMode, ModelOptions
from neuralkg_sf.ops.sample_gate import sample_gate

_INITIAL_THRESHOLD = 4.0  # At quality 0, 2% of the gates are open.


@dataclass(frozen=True)
class GateInput:
    """Describes the rows of one layer's output, and how to compute their quality.

    Attributes:
        compute_quality: Maps the layer's input states to the quality of each row, [rows].
        num_nodes: The graph's number of nodes.
        nodes: Each row's node, [rows]; None if row i is node i. A node's rows share their noise.
        is_gated: [rows]; the other rows stay open. None gates all rows.
    """

    compute_quality: Callable[[Tensor], Tensor]
    num_nodes: int
    nodes: Tensor | None = None
    is_gated: Tensor | None = None


@dataclass(frozen=True)
class GateOutput:
    """One layer's gates.

    Attributes:
        quality: [rows]; None for the control gates, and arbitrary where a row is not gated.
        value: [rows]: 0 or 1 in training, and the probability of 1 in evaluation.
        nodes: As in `GateInput`.
        is_gated: As in `GateInput`.
    """

    quality: Tensor | None
    value: Tensor
    nodes: Tensor | None
    is_gated: Tensor | None

    def to_node_columns(self, num_nodes: int) -> dict[str, Tensor]:
        """Return `quality` (if any) and `gate` on the CPU, each [num_nodes].

        An ungated node is open and has the quality NaN. Of a node's rows, the last counts.
        """
        rows = slice(None) if self.is_gated is None else self.is_gated.cpu().numpy()
        nodes = rows if self.nodes is None else self.nodes.cpu().numpy()[rows]
        columns = {}
        for name, values, fill in (("quality", self.quality, torch.nan), ("gate", self.value, 1.0)):
            if values is not None:
                columns[name] = torch.full((num_nodes,), fill)
                # NumPy, unlike torch, defines that the last assignment to an index wins.
                columns[name].numpy()[nodes] = values.detach().cpu().numpy()[rows]
        return columns


class Gate(nn.Module):
    """g = gumbel(w · quality), with one learned w for each layer.

    Training draws a hard Gumbel sample over the logits [w · quality, 0] at temperature 1, with a
    straight-through gradient. Evaluation returns the probability σ(w · quality).

    Args:
        num_layers: The length of w.
        mode: `threshold` subtracts a learned b for each layer from the logit, and starts nearly
            closed. The controls ignore the quality: `open` is 1, `closed` is 0, and `random` is
            Bernoulli(0.5).
        hard: In evaluation, threshold the probability at 0.5.
        quality_gradient: Backpropagate through the quality.
    """

    def __init__(
        self,
        num_layers: int,
        mode: GateMode = "learned",
        hard: bool = False,
        quality_gradient: bool = False,
    ) -> None:
        super().__init__()
        self.mode = mode
        self.hard = hard
        self.quality_gradient = quality_gradient
        self.w = nn.Parameter(torch.ones(num_layers))
        threshold = torch.full((num_layers,), _INITIAL_THRESHOLD)
        self.b = nn.Parameter(threshold) if mode == "threshold" else None
        self._generator = torch.Generator().manual_seed(torch.initial_seed() ^ 0x5F)
        self._last_samples: dict[int, tuple[Tensor, Tensor | None]] = {}

    @classmethod
    def from_options(cls, options: ModelOptions) -> "Gate":
        """Build the gate that `options` describe."""
        return cls(
            options.num_layers, options.gate_mode, options.hard_gate, options.quality_gradient
        )

    @property
    def generator(self) -> torch.Generator:
        """The noise's generator on the gate's device, independent of sampling and dropout."""
        if self._generator.device != self.w.device:
            seed = self._generator.initial_seed()
            self._generator = torch.Generator(self.w.device).manual_seed(seed)
        return self._generator

    def sample_noise(self, num_nodes: int) -> Tensor | None:
        """Return logistic noise, [layers, num_nodes]; None if the gate is deterministic now."""
        if not self.training or self.mode in ("open", "closed"):
            return None
        # The difference of two Gumbel variables is logistic.
        shape, device = (len(self.w), num_nodes), self.w.device
        return torch.rand(shape, generator=self.generator, device=device).logit_(1e-7).to(self.w)

    def get_statistics(self) -> dict[str, float]:
        """Return each gated layer's w, and the fraction of open gates in the last training step."""
        statistics = {}
        for index, (sample, is_gated) in self._last_samples.items():
            if len(gated := sample if is_gated is None else sample[is_gated]):
                statistics[f"Gate|w_{index + 1}"] = self.w[index].item()
                statistics[f"Gate|open_{index + 1}"] = gated.mean().item()
        return statistics

    def forward(
        self, index: int, state: Tensor, gate_input: GateInput, noise: Tensor | None = None
    ) -> GateOutput:
        """Compute the gates of layer `index` from its input `state`, and `noise` [num_nodes]."""
        nodes, is_gated = gate_input.nodes, gate_input.is_gated
        row_count = gate_input.num_nodes if nodes is None else len(nodes)
        quality = None
        if self.mode in QUALITY_GATES:
            with torch.set_grad_enabled(self.quality_gradient and torch.is_grad_enabled()):
                quality = gate_input.compute_quality(state)
            logit = self.w[index] * quality
            if self.b is not None:
                logit = logit - self.b[index]
        else:
            constant = {"open": torch.inf, "closed": -torch.inf, "random": 0}[self.mode]
            logit = state.new_full((row_count,), constant)
        if noise is not None:
            value = sample_gate(logit, noise, nodes, is_gated)
            self._last_samples[index] = value.detach(), is_gated
        else:
            value = (logit >= 0).to(logit) if self.hard and quality is not None else logit.sigmoid()
            value = value if is_gated is None else torch.where(is_gated, value, 1)
        return GateOutput(quality, value, nodes, is_gated)
