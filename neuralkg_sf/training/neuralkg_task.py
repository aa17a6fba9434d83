"""Adapts NeuralKG's LitModels to `TrainingModule`, for `engine: neuralkg`."""

from typing import Any

from torch import Tensor

from neuralkg_sf.bridge import import_dgl_module
from neuralkg_sf.bridge.weights import convert_to_native
from neuralkg_sf.config.options import Config
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.models.registry import build_model
from neuralkg_sf.training.module import TrainingModule


def build_neuralkg_task(config: Config, dataset: Dataset) -> TrainingModule:
    """Return a task with NeuralKG's batches and training step, and our optimizer and seeds.

    Raises:
        UserError: If neuralkg or dgl cannot be imported.
    """
    engine = import_dgl_module("engine")
    parts = engine.build_parts(config, dataset)
    native_model = build_model(config, dataset)

    class NeuralKGTask(TrainingModule, parts.lit_model_class):  # type: ignore[name-defined]
        def training_step(self, *batch: Any) -> Tensor:
            with engine.translate_nan_error(self.begin_step() + 1):
                return parts.lit_model_class.training_step(self, *batch)

        def get_native_model(self) -> Any:
            native_model.load_state_dict(convert_to_native(self.model.state_dict()))
            return native_model.to(self.device)

    task = NeuralKGTask(parts.model, parts.args)
    task.data = parts.data
    task.initialize_training(config, parts.data.batch_sampler.steps_per_epoch)
    parts.data.get_remaining_steps = lambda: range(task.step, task.total_steps)
    return task
