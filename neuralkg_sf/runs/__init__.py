"""The run directory, checkpoints and format migrations."""
