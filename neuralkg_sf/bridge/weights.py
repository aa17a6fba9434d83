"""Converts the weights of NeuralKG's models, and of our subclasses of them, to native ones."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

Weights = dict[str, Tensor]

# Our ConvE decoder's name for each of the modules and parameters in NeuralKG's CompGCN.
CONVE_PARTS = {
    "bn0": "input_norm",
    "conv1": "conv",
    "bn1": "feature_norm",
    "fc": "project",
    "bn2": "hidden_norm",
    "bias": "bias",
}
_PREFIX_RENAMES = {
    r"ent_emb(\.weight)?$": "entity_embeddings",
    r"rel_emb$": "relation_embeddings",
    r"GraphCov\.": "stack.layers.0.",
    r"GraphCov_(\d+)\.": r"stack.layers.\1.",
    r"RGCN\.(\d+)\.": r"stack.layers.\1.",
    r"network\.": "",
    **{rf"{stock_name}\b": f"decoder.{name}" for stock_name, name in CONVE_PARTS.items()},
}
_LAYER_RENAMES = {
    "linear_r.coeff": "neighbours.coefficients",
    "h_bias": "bias",
    "loop_weight": "self_loop",
    "loop_w": "self_loop",
    "loop_rel": "loop_relation",
    "w_rel": "relation_update",
}
_UNUSED_KEYS = ("b", "emb_ent.weight")  # Stock CompGCN with ConvE reads neither.


def convert_to_native(weights: Mapping[str, Tensor]) -> Weights:
    """Return the state dict of the native model that computes the same scores as `weights`."""
    native = {_rename_key(key): t for key, t in weights.items() if key not in _UNUSED_KEYS}
    layers = {match[0] for key in native if (match := re.match(r"stack\.layers\.\d+", key))}
    for layer in layers:
        if f"{layer}.linear_r.W" in native:
            _convert_rgcn_layer(native, layer)
        elif f"{layer}.in_w" in native:
            _convert_compgcn_layer(native, layer)
    return _interleave_blocks(native)


def _convert_rgcn_layer(native: Weights, layer: str) -> None:
    matrices = native.pop(f"{layer}.linear_r.W")
    if f"{layer}.neighbours.coefficients" in native:
        native[f"{layer}.neighbours.bases"] = matrices
        return
    block_size = matrices.shape[1] // native["relation_embeddings"].shape[1]
    blocks = matrices.unflatten(1, (-1, block_size, block_size))
    native[f"{layer}.neighbours.blocks"] = blocks.permute(0, 2, 3, 1)


def _convert_compgcn_layer(native: Weights, layer: str) -> None:
    directions = [native.pop(f"{layer}.{name}") for name in ("in_w", "out_w")]
    native[f"{layer}.by_direction"] = torch.stack(directions)
    # A bias directly before BatchNorm only shifts the mean that it subtracts.
    mean_key = f"{layer}.norm.running_mean"
    native[mean_key] = native[mean_key] - native.pop(f"{layer}.bias")


def _rename_key(key: str) -> str:
    for pattern, replacement in _PREFIX_RENAMES.items():
        key = re.sub(f"^{pattern}", replacement, key)
    if layer := re.fullmatch(r"(stack\.layers\.\d+\.)(.*)", key):
        return layer[1] + _LAYER_RENAMES.get(layer[2], layer[2].replace("bn.", "norm."))
    return key


def _interleave_blocks(native: Weights) -> Weights:
    """Permute every channel axis: a block's channels have stride 1 in DGL, and K in our layer."""
    if (blocks := native.get("stack.layers.0.neighbours.blocks")) is None:
        return native
    _, block_size, _, block_count = blocks.shape
    channels = torch.arange(block_size * block_count, device=blocks.device)
    order = channels.view(block_count, block_size).T.flatten()
    for key, tensor in native.items():
        if key.endswith("_embeddings") or re.search(r"layers\.\d+\.bias", key):
            native[key] = tensor[..., order]
        elif key.endswith("self_loop"):
            native[key] = tensor[order][:, order]
    return native
