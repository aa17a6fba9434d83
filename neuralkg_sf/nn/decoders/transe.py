"""TransE."""

from torch import Tensor

from neuralkg_sf.nn.decoders.base import register_decoder
from neuralkg_sf.nn.decoders.distance import DistanceDecoder


@register_decoder("TransE")
class TransE(DistanceDecoder):
    """margin - ‖h + r - t‖₂ (Bordes et al. 2013)."""

    def encode_query(self, heads: Tensor, relations: Tensor, frozen: bool = False) -> Tensor:
        return heads + relations

    def encode_pair(self, heads: Tensor, tails: Tensor) -> Tensor:
        return tails - heads
