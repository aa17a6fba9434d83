"""The base LightningModule of all tasks and engines: numbered steps, seeds and the optimizer."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, LightningModule
from torch import nn

from neuralkg_sf import distributed
from neuralkg_sf.config.options import Config
from neuralkg_sf.data.sampling import derive_seed
from neuralkg_sf.evaluation.splits import MetricPrefix, evaluate_split
from neuralkg_sf.models.base import Model
from neuralkg_sf.models.registry import MODELS
from neuralkg_sf.nn.gate import Gate
from neuralkg_sf.training.soap import Soap

# These bypass `nn.Module.__setattr__`. As a submodule, `gate` would give its parameters two names,
# which `functional_call` does not restore. Lightning sets `_current_fx_name` 44 times per step.
_PLAIN_ATTRIBUTES = frozenset({"gate", "step", "_current_fx_name"})


def resolve_epochs(config: Config, steps_per_epoch: int) -> Config:
    """Return `config` with values for `max_epochs` and `check_per_epoch`, where they are None."""
    model_class = MODELS[config.model_name]
    min_epochs = max(model_class.min_epochs, math.ceil(model_class.min_steps / steps_per_epoch))
    max_epochs = config.trainer.max_epochs or min_epochs
    check_per_epoch = config.trainer.check_per_epoch or max(1, round(max_epochs / 10))
    return config.replace(max_epochs=max_epochs, check_per_epoch=check_per_epoch)


class TrainingModule(LightningModule):
    """A step's random numbers and learning rate depend only on its index.

    A resumed run therefore needs only the weights, the optimizer state and `step`. A subclass sets
    `model`, calls `initialize_training`, and starts each `training_step` with `begin_step`.

    Attributes:
        data: Supplies the batches, if the subclass has no `train_dataloader`.
        has_fast_validation: Whether writing files at each validation would dominate its time.
        config: The options, with `max_epochs` and `check_per_epoch` resolved.
        step: The number of steps begun, which is the index of the next one.
        gate: The model's self-filter gate; None if it has none.
        optimizer: Adam or SOAP.
    """

    model: nn.Module
    gate: Gate | None
    data: LightningDataModule | None = None
    has_fast_validation = False

    def __setattr__(self, name: str, value: Any) -> None:
        setter = object.__setattr__ if name in _PLAIN_ATTRIBUTES else nn.Module.__setattr__
        setter(self, name, value)

    def initialize_training(self, config: Config, steps_per_epoch: int) -> None:
        """Compute the schedule and build the optimizer. Call this once `model` is set."""
        self.config = resolve_epochs(config, steps_per_epoch)
        self.step = 0
        self.steps_per_epoch = steps_per_epoch
        self.max_epochs = self.config.trainer.max_epochs or 1
        self.total_steps = 0 if config.trainer.test_only else self.max_epochs * steps_per_epoch
        if config.trainer.max_steps >= 0:
            self.total_steps = min(self.total_steps, config.trainer.max_steps)
        # Another engine's model is a plain `nn.Module`, for which the default search works.
        find_gate: Any = getattr(type(self.model), "find_gate", Model.find_gate)
        self.gate = find_gate(self.model)
        optimizer_class = Soap if config.trainer.optimizer == "soap" else torch.optim.Adam
        self.optimizer = optimizer_class(self._group_parameters(), config.trainer.lr, fused=True)

    def get_native_model(self) -> Any:
        """Return the current weights as a native `Model`, which is validated and stored."""
        return self.model

    def evaluate(
        self, model: Any, dataset: Any, prefix: MetricPrefix, on_batch_end: Callable[[], None]
    ) -> dict[str, Any]:
        """Return the validation or test metrics of the native `model`, as `evaluate_split` does."""
        return evaluate_split(model, dataset, self.config, prefix, on_batch_end)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer

    def begin_step(self) -> int:
        """Set the learning rates and the seeds of the next step, and return its index."""
        step, options, rank = self.step, self.config.trainer, distributed.get_rank()
        learning_rate = options.lr * self._compute_lr_factor(step)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_scale"]
        # torch.manual_seed would also seed the GPUs that this run does not use.
        seed = derive_seed(options.seed, "dropout", step, rank)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        if self.gate is not None:
            self.gate.generator.manual_seed(derive_seed(options.seed, "gate", step, rank))
        self.step += 1
        return step

    def _compute_lr_factor(self, step: int) -> float:
        options = self.config.trainer
        warmup_steps = options.warmup_epoch * self.steps_per_epoch
        if step < warmup_steps:
            return min(1.0, (step + 1) / warmup_steps)
        if options.lr_schedule == "linear":
            return (self.total_steps - step) / (self.total_steps - warmup_steps)
        is_second_half = step // self.steps_per_epoch >= max(1, self.max_epochs // 2)
        return 0.1 if options.lr_schedule == "step" and is_second_half else 1

    def _group_parameters(self) -> list[dict[str, Any]]:
        groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
        for name, parameter in self.model.named_parameters():
            is_in_layer = name.startswith(("stack.layers.", "stack.skip_connection."))
            lr_scale = self.config.trainer.layer_lr_scale if is_in_layer else 1
            groups[self._get_weight_decay(name), lr_scale].append(parameter)
        return [
            {"params": parameters, "weight_decay": weight_decay, "lr_scale": lr_scale}
            for (weight_decay, lr_scale), parameters in groups.items()
        ]

    def _get_weight_decay(self, parameter_name: str) -> float:
        options = self.config.trainer
        if parameter_name.endswith(("gate.w", "gate.b")):  # At w = 0 the gate is random.
            return 0
        if options.layer_weight_decay is not None and parameter_name.startswith("stack.layers."):
            return options.layer_weight_decay
        return options.weight_decay
