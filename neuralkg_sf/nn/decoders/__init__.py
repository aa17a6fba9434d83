"""Decoders, which score triples from entity states and relation embeddings."""

from neuralkg_sf.nn.decoders.base import DECODERS, Decoder, Tails, register_decoder

__all__ = ["DECODERS", "Decoder", "Tails", "register_decoder"]
