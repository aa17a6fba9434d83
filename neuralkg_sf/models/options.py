"""Options that entity models and node classifiers share."""

from neuralkg_sf.config.options import ModelOptions
from neuralkg_sf.config.sections import DropoutRate, option


class DropoutOptions(ModelOptions):
    """The options of a model with dropout."""

    dropout: DropoutRate = option(0.2, "Dropout in each layer.")
    encoder_drop: DropoutRate = option(0.0, "Dropout on the encoder's output, and on features.")
