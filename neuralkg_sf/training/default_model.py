"""Selects fine-tuning as the default for a user's own graph."""

from neuralkg_sf.config.options import DataOptions, EvaluationOptions, RuntimeOptions
from neuralkg_sf.config.sources import Source
from neuralkg_sf.runs.directory import PRETRAINED_NAME, PRETRAINED_PATH, find_run_path
from neuralkg_sf.training.options import merge_options

# Any other option describes a model or how to train it, and so applies to the default model_name.
_MODEL_INDEPENDENT_OPTIONS = {
    *DataOptions.model_fields,
    *EvaluationOptions.model_fields,
    *(RuntimeOptions.model_fields.keys() - {"engine"}),
    *("max_steps", "max_epochs", "max_time", "check_per_epoch", "early_stop_patience"),
    *("seed", "precision", "entity_table"),
}


def select_default_checkpoint(*sources: Source) -> Source:
    """Return the pretrained `checkpoint_dir` if `sources` give `data_path` and no model."""
    given = merge_options(*sources)
    if given.get("data_path") is None or given.keys() - _MODEL_INDEPENDENT_OPTIONS:
        return {}
    is_shadowed = find_run_path(PRETRAINED_NAME) != PRETRAINED_PATH
    return {"checkpoint_dir": str(PRETRAINED_PATH) if is_shadowed else PRETRAINED_NAME}
