"""The `pretrain` command."""

from typing import Any

import neuralkg_sf
from neuralkg_sf.config.flags import Parser, add_flag, describe_field
from neuralkg_sf.config.pretraining import PretrainingOptions


def pretrain(config_path: str | None = None, load_config: bool = False, **options: Any) -> None:
    """Pretrain a model on several graphs, so that it answers on any graph without training."""
    neuralkg_sf.pretrain(config_path, **options)


def add_flags(flags: Parser) -> None:
    """Add the flags that `train` lacks."""
    group = flags.add_argument_group("graphs and episodes")
    for name, field in PretrainingOptions.model_fields.items():
        add_flag(group, name, field, describe_field(field))
