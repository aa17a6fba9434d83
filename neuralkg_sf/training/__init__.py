"""LightningModules, losses, callbacks and the distributed launch."""
