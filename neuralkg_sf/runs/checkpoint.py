"""The `last` checkpoint: the weights, the optimizer state and the step, as named tensors."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from neuralkg_sf.errors import DivergedError, UserError


def copy_to_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return CPU copies that later training steps do not change."""
    return {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}


def copy_weights(model: nn.Module, step: int) -> dict[str, Tensor]:
    """Return a CPU copy of the state of `model` after `step` steps.

    Raises:
        DivergedError: If a weight is not finite.
    """
    weights = copy_to_cpu(model.state_dict())
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise DivergedError(f"Training diverged: weights are not finite at step {step}. Lower lr.")
    return weights


def build_checkpoint(
    model: nn.Module, optimizer: Optimizer, step: int, seconds: float
) -> dict[str, Tensor]:
    """Return CPU copies of everything that an exact resume needs.

    Args:
        model: The model in training.
        optimizer: Its optimizer. The state is keyed by parameter name.
        step: The number of completed steps.
        seconds: The training time so far.

    Raises:
        DivergedError: If a weight is not finite.
    """
    weights = {f"model.{name}": tensor for name, tensor in copy_weights(model, step).items()}
    optimizer_state = {
        f"optimizer.{name}.{key}": value
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    progress = {"step": torch.tensor(step), "seconds": torch.tensor(seconds)}
    return weights | copy_to_cpu(optimizer_state) | progress


def restore_checkpoint(
    model: nn.Module, optimizer: Optimizer, checkpoint: Mapping[str, Tensor]
) -> tuple[int, float]:
    """Load a result of `build_checkpoint` into `model` and `optimizer`, on their own device.

    Returns:
        The number of completed steps, and the training time in seconds.

    Raises:
        UserError: If the weights do not match the model.
    """
    load_weights(model, _select_prefix(checkpoint, "model."))
    names = {parameter: name for name, parameter in model.named_parameters()}
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    indices = {names[parameter]: index for index, parameter in enumerate(parameters)}
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, value in _select_prefix(checkpoint, "optimizer.").items():
        parameter_name, key = name.rsplit(".", 1)
        state[indices[parameter_name]][key] = value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
    return int(checkpoint["step"]), float(checkpoint["seconds"])


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load a run's `weights` into the model of its config.

    Raises:
        UserError: If a key or a shape differs.
    """
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()
        raise UserError(f"The run's weights do not match its config.yaml: {detail}") from error


def remove_edge_caches(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `weights` without the cached quality scores, which belong to one training graph."""
    return {key: tensor for key, tensor in weights.items() if not key.startswith("quality.")}


def _select_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
