"""The model registry, and one module for each model."""
