"""The model registry, and the construction of a registered model."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from neuralkg_sf.config.options import Config
from neuralkg_sf.config.registry import Registry
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.nodes import NodeDataset
from neuralkg_sf.models.base import Model

ModelClass = TypeVar("ModelClass", bound=type[Model])


class ModelRegistry(Registry[type[Model]]):
    """Iterates over the trainable models. A lookup by name also finds the others."""

    def __init__(self) -> None:
        super().__init__("model_name", "neuralkg_sf.models")
        self._untrainable_classes: dict[str, type[Model]] = {}

    def register_untrainable(self, model_class: ModelClass) -> ModelClass:
        """Register a built-in class whose runs only another command creates, under its name."""
        self._untrainable_classes[model_class.__name__] = model_class
        self._builtin_names.add(model_class.__name__)
        return model_class

    def is_trainable(self, name: str) -> bool:
        """Return whether `train` accepts the model `name`."""
        return name in self._discover()

    def __getitem__(self, name: str) -> type[Model]:
        return self._discover().get(name) or self._untrainable_classes[name]


MODELS = ModelRegistry()
# Layers initialize themselves from the global generator, so threads build models one at a time.
_BUILD_LOCK = threading.RLock()


def register_model(name: str) -> Callable[[ModelClass], ModelClass]:
    """Return a class decorator that makes a `Model` subclass a value of `model_name`.

    The class's options become flags and YAML keys. A run directory holds no code, so register
    the class again before loading such a run.

    Args:
        name: The option's value.

    Raises:
        UserError: If `name` is that of a built-in model.
    """
    register: Any = MODELS.register(name)
    return register


def build_model(config: Config, dataset: Dataset | NodeDataset) -> Any:
    """Return the model of `config`. Its initial weights depend only on the seed and the sizes."""
    options = get_model_options(config)
    with _BUILD_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.trainer.seed)
        return MODELS[config.model_name].from_dataset(dataset, **options)


def get_model_options(config: Config) -> dict[str, Any]:
    """Return the keywords of the constructor of the model of `config`."""
    return config.model.model_dump() | config.decoder.model_dump()
