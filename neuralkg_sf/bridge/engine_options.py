"""The options and the device of `engine: neuralkg`. Importing this module does not import DGL."""

from typing import Any

from neuralkg_sf.bridge import import_dgl_module
from neuralkg_sf.bridge.stock_models import PARSER_DEFAULTS, SAMPLERS, get_training_defaults
from neuralkg_sf.config.options import Config
from neuralkg_sf.config.sources import Source
from neuralkg_sf.console import log_status
from neuralkg_sf.errors import UserError

_MODELS = ("RGCN", "CompGCN", "NBFNet")
_METHODS = ("sf", "base")


def get_engine_overrides(config: Config) -> dict[str, Any]:
    """Return the options that the config's engine fixes, with their values."""
    return SAMPLERS[config.model_name] if config.runtime.engine == "neuralkg" else {}


def apply_engine_options(config: Config, given: Source) -> Config:
    """Return `config` as its engine runs it. The defaults yield to the options in `given`.

    Raises:
        UserError: If that engine does not support the model, the method or the devices.
    """
    if config.runtime.engine == "native":
        return config
    if config.model_name not in _MODELS or config.model.method not in _METHODS:
        raise UserError(
            f"Bad options: engine neuralkg supports {', '.join(_MODELS)}, with method "
            f"{' or '.join(_METHODS)}."
        )
    if config.runtime.process_count > 1:
        raise UserError("Bad options: several devices need engine native.")
    defaults = get_training_defaults(config.model_name) | {"num_neg": PARSER_DEFAULTS["num_neg"]}
    options = {key: given.get(key, value) for key, value in defaults.items()}
    return config.replace(**options | get_engine_overrides(config))


def select_engine_device_type(config: Config, device_type: str) -> str:
    """Return `device_type`, or `cpu` if the config's engine cannot train on a GPU.

    Raises:
        UserError: If `accelerator` is `gpu`, and DGL is a CPU build.
    """
    needs_dgl = config.runtime.engine == "neuralkg" and not config.trainer.test_only
    if not needs_dgl or device_type == "cpu" or import_dgl_module("engine").dgl_has_cuda():
        return device_type
    if config.runtime.accelerator == "gpu":
        raise UserError("This DGL is a CPU build. Install a CUDA build, or use engine native.")
    log_status("Note", "this DGL is a CPU build; the native engine could use the GPU")
    return "cpu"
