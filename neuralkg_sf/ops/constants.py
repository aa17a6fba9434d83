"""Constants that the references and the kernels share."""

LAYER_NORM_EPSILON = 1e-5
MIN_VARIANCE = 1e-6  # PNA's standard deviation is that of a variance clamped to this.
# Added to the denominators of rule evidence, so that few cases give little confidence.
RULE_PRIOR_COUNT = 3
SIMILARITY_PRIOR = 0.01
