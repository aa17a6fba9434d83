"""The base class of decoders that score a triple by a Euclidean distance."""

from collections.abc import Callable

import torch
from torch import Tensor

from neuralkg_sf.config.sections import Section, option
from neuralkg_sf.nn.decoders.base import Decoder, Tails


class DistanceDecoder(Decoder):
    """margin - ‖q - t‖₂ for the query vector q, from ‖q - t‖² = ‖q‖² - 2 (q · t - ‖t‖² / 2).

    Scoring all entities is therefore one matrix product, with no [queries, entities, d] tensor.
    """

    class Options(Section):
        margin: float = option(9.0, "The logit is margin minus distance.")

    def encode_tails(self, states: Tensor, entities: Tensor | None) -> Tails:
        return Tails(states, states.square().sum(1) / -2)

    def compute_logits(
        self, products: Tensor, queries: Tensor, broadcast: Callable[[Tensor], Tensor]
    ) -> Tensor:
        squared_distance = torch.sub(broadcast(queries.square().sum(1)), products, alpha=2)
        return self.options.margin - squared_distance.clamp(min=1e-12).sqrt()
