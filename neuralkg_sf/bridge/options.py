"""Translates NeuralKG's options, from its YAML files and its flags, into ours."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from neuralkg_sf.bridge.stock_models import (
    PARSER_DEFAULTS,
    SAMPLERS,
    STOCK_MODELS,
    compute_block_count,
)
from neuralkg_sf.config.options import Config
from neuralkg_sf.config.sources import Source
from neuralkg_sf.errors import UserError
from neuralkg_sf.models.registry import MODELS

# Options of NeuralKG's other models, values that it computes, and Lightning 1.5 settings.
_IGNORED_KEYS = """
    amp_backend amp_level auto_lr_find auto_scale_batch_size auto_select_gpus axiom_types
    axiom_weight benchmark bern_flag check_val_every_n_epoch checkpoint_callback config_path
    default_root_dir detect_anomaly deterministic dis_order emb_shape enable_checkpointing
    enable_model_summary enable_progress_bar ent_drop ent_drop_pred epoch_GAT fc_bias fc_drop
    filter_flag flush_logs_every_n_steps freq_init gpu gpus gradient_clip_algorithm hid_size
    hid_size_component inject_triple_percent inp_drop ipus k_h k_w ker_sz kg_layer label_smooth
    limit_predict_batches load_config log_every_n_steps log_gpu_memory logger max_entialments
    maxsteps modulus_weight move_metrics_to_cpu mu multiple_trainloader_mode name neg_weight
    negative_adversarial_sampling norm_flag num_ent num_epoch num_processes num_rel
    num_sanity_val_steps num_workers out_channel partial_2hop phase_weight plugins
    prepare_data_per_node process_position profiler progress_bar_refresh_rate regularization_two
    reload_dataloaders_every_epoch reload_dataloaders_every_n_epochs replace_sampler_ddp save_config
    select_probability shuffle slackness_penalty strategy sync_batchnorm terminate_on_nan tpu_cores
    track_grad_norm update_axiom_per use_weight warm_up_steps weights_save_path weights_summary
""".split()

# Options that NeuralKG reads, with the values that we implement. Any other value is an error.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "accumulate_grad_batches": (1, None),
    "data_class": ("KGDataModule",),
    "eval_task": ("link_prediction",),
    "fast_dev_run": (False,),
    "gradient_clip_val": (0, None),
    "limit_train_batches": (1.0,),
    "litmodel_name": ("RGCNLitModel", "CompGCNLitModel", "SEGNNLitModel"),
    "min_epochs": (None,),
    "min_steps": (None,),
    "num_batches": (0,),
    "optim_name": ("Adam",),
    "overfit_batches": (0,),
    "resume_from_checkpoint": (None,),
    "stochastic_weight_avg": (False,),
    "test_sampler_class": ("GraphTestSampler", "CompGCNTestSampler", "SEGNNTestSampler"),
    "train_sampler_class": ("GraphSampler", "CompGCNSampler", "SEGNNTrainSampler"),
    "val_check_interval": (1.0,),
}

NEURALKG_ONLY_KEYS = frozenset([*_IGNORED_KEYS, *_SUPPORTED_VALUES])
_LOSS_NAMES = {"rgcn_loss": "bce", "adv_loss": "adversarial", "cross_entropy_loss": "all_bce"}


class Translation(NamedTuple):
    """Sources of options in our terms.

    Attributes:
        sources: The translated sources, in their order.
        ignored_keys: The keys that were dropped because they have no effect.
        stock_model: The model of the last NeuralKG config among the sources, if there is one.
    """

    sources: list[Source]
    ignored_keys: set[str]
    stock_model: str | None

    def get_defaults(self) -> Source:
        """Return NeuralKG's defaults if a source is a NeuralKG config. Sources override them."""
        if self.stock_model is None:
            return {}
        return _translate_config(self.stock_model, PARSER_DEFAULTS)


def translate_sources(sources: Sequence[Source]) -> Translation:
    """Translate sources of options. One that has only our own options is passed through.

    A source with both `model_name` and `litmodel_name` is a NeuralKG config: a YAML file that
    NeuralKG saved, or the flags of one of its scripts. It has the meaning that it has there.

    Raises:
        UserError: If a source needs a model or a feature of NeuralKG that we do not implement.
    """
    translated, ignored_keys, stock_model = [], set[str](), None
    for source in sources:
        options = dict(source)
        if loss_name := _LOSS_NAMES.get(str(source.get("loss_name")).lower()):
            options["loss_name"] = loss_name
        if is_config := "litmodel_name" in source and "model_name" in source:
            stock_model = _find_stock_model(source["model_name"])
            ignored_keys |= source.keys() & STOCK_MODELS[stock_model].ignored_keys
        _check_supported_values(source)
        renamed_keys = STOCK_MODELS[stock_model].renamed_keys if stock_model else {}
        ignored_keys |= (source.keys() & NEURALKG_ONLY_KEYS) - {*_SUPPORTED_VALUES, *renamed_keys}
        if is_config and stock_model:
            translated.append(_translate_config(stock_model, options))
        else:
            translated.append(_rename_keys(options, renamed_keys))
    return Translation(translated, ignored_keys, stock_model)


def apply_stock_block_count(config: Config, dataset: Any, sources: Sequence[Source]) -> Config:
    """Set `num_blocks` as NeuralKG does, if `sources` have a NeuralKG config and do not set it.

    Unlike the other translated options, this one depends on the dataset.
    """
    translation = translate_sources(sources)
    is_default = not any("num_blocks" in source for source in translation.sources)
    if not (translation.stock_model and is_default and "num_blocks" in config.option_names):
        return config
    block_count = compute_block_count(config.model.width, dataset.num_directed_relations)
    return config.replace(num_blocks=block_count)


def _check_supported_values(source: Source) -> None:
    for key, value in source.items():
        if key in _SUPPORTED_VALUES and value not in (supported := _SUPPORTED_VALUES[key]):
            raise UserError(f"NeuralKG's {key}: {value} is not supported. Use {supported[0]}.")


def _find_stock_model(model_name: object) -> str:
    if str(model_name) not in STOCK_MODELS:
        raise UserError(
            f"This is a NeuralKG config for {model_name}. Such a config is supported for "
            f"{', '.join(STOCK_MODELS)}. Without litmodel_name, model_name may be one of "
            f"{', '.join(MODELS)}."
        )
    return str(model_name)


def _rename_keys(source: Source, renamed_keys: Source) -> Source:
    """Apply `renamed_keys`, and drop the other keys that only NeuralKG has."""
    options = {key: value for key, value in source.items() if key not in NEURALKG_ONLY_KEYS}
    return options | {name: source[key] for key, name in renamed_keys.items() if key in source}


def _translate_config(model_name: str, source: Source) -> Source:
    stock = STOCK_MODELS[model_name]
    # NeuralKG saves an option that was not set as null or as an empty string.
    options = {
        key: value
        for key, value in source.items()
        if key not in stock.ignored_keys and value not in (None, "")
    }
    bundled_directory = Path("dataset", str(options.get("dataset_name")))
    if Path(str(options.get("data_path"))) == bundled_directory and not bundled_directory.exists():
        del options["data_path"]  # NeuralKG's repository has that directory; we download the data.
    return {
        **SAMPLERS[model_name],
        **stock.fixed_options,
        **_rename_keys(options, stock.renamed_keys),
    }
