"""Resolves the options of a training run, which may be given in NeuralKG's terms."""

import argparse
from typing import Any

from neuralkg_sf.bridge.engine_options import apply_engine_options, get_engine_overrides
from neuralkg_sf.bridge.options import NEURALKG_ONLY_KEYS, translate_sources
from neuralkg_sf.config.flags import BOOLEAN_FLAG, add_flag, parse_literal
from neuralkg_sf.config.options import Config
from neuralkg_sf.config.sources import Source, merge_sources
from neuralkg_sf.errors import check_known_options
from neuralkg_sf.models.configuration import build_config, list_options


def merge_options(*sources: Source) -> dict[str, Any]:
    """Return the options that `sources` set, in our terms and without defaults; the last wins."""
    return merge_sources(*translate_sources(sources).sources)


def resolve_options(*sources: Source) -> Config:
    """Return the config that `sources` give on top of their model's and engine's defaults.

    Raises:
        UserError: If an option is unknown, or a value or a combination is invalid.
    """
    translation = translate_sources(sources)
    given = merge_sources(translation.get_defaults(), *translation.sources)
    check_known_options(given, [*list_options(), *NEURALKG_ONLY_KEYS])  # Suggests NeuralKG's too.
    return apply_engine_options(build_config(given), given)


def find_unused_options(config: Config, *sources: Source) -> list[str]:
    """Return the options in `sources` that have no effect on this model or this engine."""
    translation = translate_sources(sources)
    given, resolved = merge_sources(*translation.sources), config.as_options()
    unused = translation.ignored_keys | (given.keys() - config.option_names)
    if overridden := (given.keys() - unused) & get_engine_overrides(config).keys():
        requested = build_config(translation.get_defaults(), given).as_options()
        unused |= {key for key in overridden if requested[key] != resolved[key]}
    return sorted(unused)


def add_option_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for every option of the registered models and decoders."""
    for name, declared in list_options().items():
        add_flag(parser, name, declared.info, declared.describe())


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--config_path`, every option's flag, and the flags that only NeuralKG knows."""
    parser.add_argument("--config_path", metavar="FILE", help="A YAML file of options. Flags win.")
    help_text = "NeuralKG's flag for reading config_path, which is read with or without it."
    parser.add_argument("--load_config", type=parse_literal, help=help_text, **BOOLEAN_FLAG)
    add_option_flags(parser)
    for key in NEURALKG_ONLY_KEYS - {"config_path", "load_config", *list_options()}:
        parser.add_argument(f"--{key}", type=parse_literal, help=argparse.SUPPRESS, **BOOLEAN_FLAG)
