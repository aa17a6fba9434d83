"""Predictions and explanations from a trained run."""
