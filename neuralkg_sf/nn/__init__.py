"""The layer loop, the gate, layers and decoders."""
