"""What NeuralKG's own models, samplers and argument parser do, in terms of our options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

STOCK_BLOCK_COUNT = 100  # What NeuralKG's R-GCN requests from DGL.

# The defaults of NeuralKG's argument parser for the options that its three models read.
PARSER_DEFAULTS: dict[str, Any] = {
    "check_per_epoch": 5,
    "decoder_model": "DistMult",
    "early_stop_patience": 5,
    "emb_dim": 200,
    "eval_bs": 16,
    "fet_drop": 0.2,
    "hid_drop": 0.3,
    "lr": 0.1,
    "max_epochs": 1000,  # Lightning 1.5's.
    "num_layers": 2,
    "num_neg": 10,
    "opn": "corr",
    "out_dim": 200,
    "regularization": 0.0,
    "seed": 321,
    "smoothing": 0.1,
    # Only SE-GNN reads the rest.
    "bn": False,
    "comp_op": "mul",
    "ent_drop": 0.2,
    "ent_drop_pred": 0.3,
    "fc_drop": 0.1,
    "ker_sz": 3,
    "kg_layer": 1,
    "label_smooth": 0.1,
    "out_channel": 32,
    "pred_rel_w": False,
    "rel_drop": 0.0,
    "rm_rate": 0.5,
    "warmup_epoch": 5,
}

# Our training techniques that NeuralKG does not have, turned off.
_DISABLED_EXTENSIONS = {
    "answers_compete": False,
    "n3": 0.0,
    "relation_loss": 0.0,
    "negative_draws": 1,
    "identity_init": False,
    "layer_lr_scale": 1.0,
}
_ONE_TO_ALL = _DISABLED_EXTENSIONS | {"loss_name": "all_bce", "regularization": 0.0}
# What NeuralKG's sampler and loss do for each model. Our NBFNet uses those of CompGCN.
SAMPLERS: dict[str, dict[str, Any]] = {
    "RGCN": {
        **_DISABLED_EXTENSIONS,
        "loss_name": "bce",
        "message_graph": "half_batch",
        "rm_rate": 1.0,
        "two_sided": True,
        "shared_negatives": False,
        "self_negative": False,
        "quality_refresh": 1,  # Its batches have no edge IDs to cache scores by.
    },
    "CompGCN": _ONE_TO_ALL | {"message_graph": "all", "rm_rate": 1.0},
    "NBFNet": _ONE_TO_ALL | {"message_graph": "without_batch", "rm_rate": 1.0},
    "SEGNN": _ONE_TO_ALL | {"message_graph": "without_batch"},
}


@dataclass(frozen=True)
class StockModel:
    """How one of NeuralKG's models reads a config.

    Attributes:
        fixed_options: Values that its source code hard-codes.
        ignored_keys: Keys that are options of ours, but that it does not read.
        renamed_keys: Our name for each option that it names differently.
    """

    fixed_options: Mapping[str, Any]
    ignored_keys: frozenset[str]
    renamed_keys: Mapping[str, str] = field(default_factory=dict)


def _list_ignored_keys(*groups: str) -> frozenset[str]:
    return frozenset(" ".join(["adv_temp dropout margin weight_decay", *groups]).split())


_SEGNN_KEYS = "bn comp_op pred_rel_w rel_drop rm_rate warmup_epoch"
STOCK_MODELS = {
    "RGCN": StockModel(
        {
            "decoder_model": "DistMult",
            "dropout": 0.2,
            "init_std": 1.0,
            "lr_schedule": "step",
            "weight_decay": 0.0,
        },
        _list_ignored_keys("decoder_model fet_drop hid_drop opn out_dim smoothing", _SEGNN_KEYS),
    ),
    "CompGCN": StockModel(
        {
            "dropout": 0.1,
            "encoder_drop": 0.3,
            "init_std": None,
            "lr_schedule": "step",
            "weight_decay": 1e-7,
        },
        _list_ignored_keys("num_neg regularization", _SEGNN_KEYS),
    ),
    "SEGNN": StockModel(
        {"decoder_model": "ConvE", "init_std": None, "lr_schedule": "linear"},
        _list_ignored_keys(
            "decoder_model fet_drop num_layers num_neg opn out_dim regularization smoothing"
        ),
        {
            "kg_layer": "num_layers",
            "ent_drop": "dropout",
            "ent_drop_pred": "encoder_drop",
            "fc_drop": "fet_drop",
            "ker_sz": "conv_kernel",
            "out_channel": "conv_filters",
            "label_smooth": "smoothing",
        },
    ),
}


def get_training_defaults(model_name: str) -> dict[str, Any]:
    """Return the options that replace our tuned defaults when NeuralKG's model is trained."""
    stock = STOCK_MODELS.get(model_name)
    if stock is None or "dropout" not in stock.fixed_options:
        return {}
    dropout = stock.fixed_options["dropout"]
    return _DISABLED_EXTENSIONS | {"decoder_model": "DistMult", "lr": 0.01, "dropout": dropout}


def compute_block_count(width: int, num_directed_relations: int) -> int:
    """Return the number of blocks in a relation matrix of NeuralKG's R-GCN.

    DGL 0.7, for which NeuralKG was written, caps the count at the number of relations. Where that
    does not divide `width`, it raises an error, so only a later DGL, which has no cap, can run it.
    """
    capped_count = min(STOCK_BLOCK_COUNT, num_directed_relations)
    return STOCK_BLOCK_COUNT if width % capped_count else capped_count
