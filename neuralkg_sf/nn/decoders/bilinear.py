"""DistMult and ComplEx."""

import torch
from torch import Tensor

from neuralkg_sf.nn.decoders.base import Decoder, register_decoder
from neuralkg_sf.ops.complex_product import complex_product


@register_decoder("DistMult")
class DistMult(Decoder):
    """Σ_k h_k · r_k · t_k (Yang et al. 2015)."""

    def encode_query(self, heads: Tensor, relations: Tensor, frozen: bool = False) -> Tensor:
        return heads * relations

    def encode_pair(self, heads: Tensor, tails: Tensor) -> Tensor:
        return heads * tails


@register_decoder("ComplEx")
class ComplEx(Decoder):
    """Re Σ_k h_k · r_k · conj(t_k) (Trouillon et al. 2016), which is asymmetric in h and t.

    A vector's first half holds the real parts of d / 2 numbers, and its second half the imaginary.
    """

    is_complex = True

    def encode_query(self, heads: Tensor, relations: Tensor, frozen: bool = False) -> Tensor:
        return complex_product(heads, relations)

    def encode_pair(self, heads: Tensor, tails: Tensor) -> Tensor:
        real, imaginary = heads.chunk(2, dim=1)
        return self.encode_query(torch.cat([real, -imaginary], dim=1), tails)
