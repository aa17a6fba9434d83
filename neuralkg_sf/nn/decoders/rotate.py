"""RotatE."""

from torch import Tensor

from neuralkg_sf.nn.decoders.base import register_decoder
from neuralkg_sf.nn.decoders.distance import DistanceDecoder
from neuralkg_sf.ops.complex_product import complex_product


@register_decoder("RotatE")
class RotatE(DistanceDecoder):
    """margin - ‖h ∘ r / |r| - t‖₂ (Sun et al. 2019), which rotates each complex channel of h.

    A vector's first half holds the real parts of d / 2 numbers, and its second half the imaginary.
    The norm is Euclidean, as in PyKEEN. The paper sums the channels' moduli instead, which no
    matrix product computes.
    """

    is_complex = True

    def encode_query(self, heads: Tensor, relations: Tensor, frozen: bool = False) -> Tensor:
        parts = relations.unflatten(1, (2, -1))
        inverse_moduli = parts.square().sum(1, keepdim=True).clamp(min=1e-12).rsqrt()
        return complex_product(heads, (parts * inverse_moduli).flatten(1))
