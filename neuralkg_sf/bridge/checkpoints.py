"""Starts a run from a checkpoint of NeuralKG's R-GCN or CompGCN. This does not import DGL."""

import argparse
import pickle
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from neuralkg_sf.bridge.stock_models import get_training_defaults
from neuralkg_sf.bridge.weights import Weights, convert_to_native
from neuralkg_sf.config.options import Config
from neuralkg_sf.config.sources import Source
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.io.tables import TableSource
from neuralkg_sf.data.loading import load_dataset
from neuralkg_sf.errors import UserError

_LOAD_ERRORS = (pickle.UnpicklingError, OSError, RuntimeError, EOFError, LookupError, TypeError)


def load_stock_checkpoint(
    path: Path,
    sources: Sequence[Source],
    resolve_options: Callable[..., Config],
    frame: "TableSource | None",
) -> tuple[Config, Dataset, Weights]:
    """Read a Lightning checkpoint that NeuralKG saved, without executing any code in it.

    Args:
        path: The checkpoint.
        sources: The user's options, which override those that the weights' shapes imply.
        resolve_options: Turns sources into a config.
        frame: A DataFrame that replaces `data_path`.

    Returns:
        The config, its dataset, and the weights under the names of the config's engine.

    Raises:
        UserError: If the file is no such checkpoint, or the options or the data do not match it.
    """
    weights = _read_weights(path)
    inferred = _infer_options(weights, path)
    sources = [get_training_defaults(inferred["model_name"]), inferred, *sources]
    config = resolve_options(*sources)
    if config.trainer.test_only:  # Keep its depth, and add no untrained gate unless requested.
        config = resolve_options(
            {"method": "base"}, *sources, {"num_layers": inferred["num_layers"]}
        )
    for key in ("model_name", "decoder_model"):
        if config.as_options()[key] != inferred[key]:
            raise UserError(f"{path} can only be used with {key} {inferred[key]}.")
    directory = Path(config.data.data_path or "").expanduser()
    has_ids = config.data.data_path and all(
        (directory / f"{name}.dict").exists() for name in ("entities", "relations")
    )
    # A split that we drew would hold out triples that the checkpoint was trained on.
    if not has_ids or (dataset := load_dataset(config.data, frame)).generated_splits:
        raise UserError(
            f"{path} stores no names. Set data_path to the directory that it was trained on, "
            "with its three splits, entities.dict and relations.dict."
        )
    is_native = config.runtime.engine == "native"
    return config, dataset, convert_to_native(weights) if is_native else weights


def _read_weights(path: Path) -> Weights:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            state = dict(torch.load(path, map_location="cpu", weights_only=True)["state_dict"])
    except FileNotFoundError as error:
        raise UserError(f"Cannot read checkpoint_dir {path}: {error.strerror}.") from error
    except _LOAD_ERRORS as error:
        raise UserError(
            f"{path} is not a NeuralKG checkpoint, or holds objects whose loading could run code."
        ) from error
    state.pop("model.GraphCov.rel", None)  # The layer registers rel_emb under this second name.
    # Before DGL 0.8, RelGraphConv held the relation matrices itself, in the same memory layout.
    return {
        re.sub(r"^(RGCN\.\d+)\.weight$", r"\1.linear_r.W", key.removeprefix("model.")): tensor
        for key, tensor in state.items()
        if key.startswith("model.")
    }


def _infer_rgcn_options(weights: Weights, matrices: Tensor) -> dict[str, Any]:
    width = weights["rel_emb"].shape[1]
    return {
        "model_name": "RGCN",
        "decoder_model": "DistMult",
        "num_layers": sum(key.endswith(".loop_weight") for key in weights),
        "emb_dim": width,
        "num_blocks": width**2 // matrices.shape[1],
    }


def _infer_compgcn_options(weights: Weights, matrix: Tensor) -> dict[str, Any]:
    sizes = {"num_layers": 1, "emb_dim": matrix.shape[0], "out_dim": matrix.shape[1]}
    return {"model_name": "CompGCN", "decoder_model": "ConvE", **sizes}


# By the key of a first-layer weight that only that model has.
_OPTION_READERS = {
    "RGCN.0.linear_r.W": _infer_rgcn_options,
    "GraphCov.in_w": _infer_compgcn_options,
}


def _infer_options(weights: Weights, path: Path) -> dict[str, Any]:
    for key, infer_options in _OPTION_READERS.items():
        if key in weights and "rel_emb" in weights:
            return infer_options(weights, weights[key])
    raise UserError(f"{path} holds a NeuralKG model other than RGCN and CompGCN.")
