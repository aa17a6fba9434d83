"""The decoder of a path-based model."""

import torch
from torch import Tensor, nn

from neuralkg_sf.ops.pair_mlp import pair_mlp


class PairDecoder(nn.Module):
    """A two-layer MLP from [pair state, query], each of `width`, to a logit."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(2 * width, 2 * width)
        self.output = nn.Linear(2 * width, 1)

    def forward(self, states: Tensor, rows: Tensor, queries: Tensor, query_index: Tensor) -> Tensor:
        """Score the P pairs (states[rows], queries[query_index]), [P].

        The query's half of the hidden layer is computed once for each of `queries` [Q, width]. A
        pair whose `query_index` is negative is skipped, and its result is arbitrary.
        """
        state_weight, query_weight = self.hidden.weight.T.chunk(2)
        query_bias = torch.addmm(self.hidden.bias, queries, query_weight)
        scores = pair_mlp(
            states, rows, state_weight, query_bias, query_index, self.output.weight[0]
        )
        return scores + self.output.bias
