"""Plans the refit: a short training of the best weights on all that the user supplied.

Only predictions use its result. Metrics and `checkpoint_dir` use the best weights.
"""

import math
from typing import Any

from neuralkg_sf.config.options import Config
from neuralkg_sf.models.registry import MODELS
from neuralkg_sf.training.state import TrainingState

_STEP_FRACTION = 0.25
_WARMUP_FRACTION = 0.1


def build_refit_config(state: TrainingState, dataset: Any) -> Config | None:
    """Return the options of the refit after a finished training, or None if it needs none.

    An inductive model needs none, as it reads the held-out facts from the message graph.

    Args:
        state: The finished training.
        dataset: Its `Dataset` or `NodeDataset`.
    """
    task, config = state.task, state.task.config
    if MODELS[config.model_name].is_inductive or not (task.step and dataset.generated_splits):
        return None
    step_count = math.ceil(_STEP_FRACTION * task.step)
    return config.replace(
        engine="native",
        max_steps=step_count,
        max_epochs=step_count,
        lr_schedule="linear",
        # The optimizer starts without moment estimates.
        warmup_epoch=_WARMUP_FRACTION * step_count / task.steps_per_epoch,
    )
