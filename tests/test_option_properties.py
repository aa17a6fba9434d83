"""Properties of every declared option: serialization round trips, and unused options."""

import pytest
import torch
import yaml
from graphs import load_last_weights, make_random_dataset, write_dataset_directory
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import neuralkg_sf
from neuralkg_sf.config.flags import Parser
from neuralkg_sf.config.sections import get_choices
from neuralkg_sf.config.sources import read_yaml
from neuralkg_sf.models.configuration import list_options
from neuralkg_sf.models.registry import MODELS
from neuralkg_sf.nn.decoders import DECODERS
from neuralkg_sf.training.options import add_training_flags, find_unused_options, resolve_options

# Includes strings that YAML or Python would parse as another type.
CANDIDATE_VALUES = [
    *(2, 3, 0, 1, -1, 0.25, 1e-7, 1.0, 1e20, True, False, None),
    *("007", "1e5", "yes", "null", "a: b", "[x]", "é 日本", "cp1251", "01:02:03:04"),
    *([1, 5], [7], ["head", "1e5", "007"], ["3", "1", "2"], *DECODERS),
]


def list_valid_values(option):
    """Return the candidates that the option's section accepts."""
    values = []
    for value in [*get_choices(option.info), *CANDIDATE_VALUES]:
        try:
            section = option.section.from_options({option.name: value})
        except neuralkg_sf.UserError:
            continue
        values.append(section.model_dump()[option.name])
    return values or [option.info.default]


VALID_VALUES = {name: list_valid_values(option) for name, option in list_options().items()}
del VALID_VALUES["model_name"], VALID_VALUES["engine"]


@st.composite
def draw_config(draw, model_name):
    """Draw a config in which a third of the options have random values."""
    options = {"model_name": model_name}
    for name in draw(st.permutations(list(VALID_VALUES)))[: len(VALID_VALUES) // 3]:
        options[name] = draw(st.sampled_from(VALID_VALUES[name]))
        if name == "method":
            options[name] = draw(st.sampled_from(MODELS[model_name].supported_methods))
    try:
        return resolve_options(options)
    except neuralkg_sf.UserError:
        assume(False)


@pytest.mark.parametrize("model_name", MODELS)
@settings(max_examples=15)
@given(data=st.data())
def test_config_round_trips_through_yaml(tmp_path_factory, model_name, data):
    config, path = data.draw(draw_config(model_name)), tmp_path_factory.mktemp("yaml") / "a.yaml"
    path.write_text(yaml.safe_dump(config.as_options()), "utf-8")
    assert resolve_options(read_yaml(path)) == config


@pytest.mark.parametrize("model_name", MODELS)
@settings(max_examples=15)
@given(data=st.data())
def test_config_round_trips_through_wandb_style_flags(model_name, data):
    config, parser = data.draw(draw_config(model_name)), Parser()
    add_training_flags(parser)
    flags = [f"--{name}={value}" for name, value in config.as_options().items()]
    assert resolve_options(vars(parser.parse_args(flags))) == config


@pytest.mark.parametrize("model_name", MODELS)
def test_unused_options_do_not_affect_weights_and_all_others_are_stored(tmp_path, model_name):
    options = {"model_name": model_name, "num_layers": 2, "emb_dim": 8, "max_steps": 3}
    config = resolve_options(options)
    if not config.classifies_nodes:
        options["data_path"] = write_dataset_directory(make_random_dataset(0), tmp_path / "data")
    defaults = {name: option.info.default for name, option in list_options().items()}
    unused = find_unused_options(config, defaults | config.as_options())
    changed = {
        name: next(value for value in VALID_VALUES[name] if value != defaults[name])
        for name in unused
    }
    assert changed
    baseline = neuralkg_sf.train(**options, output_dir=tmp_path / "baseline")
    run = neuralkg_sf.train(**options | changed, output_dir=tmp_path / "changed")
    torch.testing.assert_close(load_last_weights(run), load_last_weights(baseline), rtol=0, atol=0)
    assert read_yaml(run.path / "config.yaml").keys() == defaults.keys() - unused


def test_nbfnet_regularization_is_applied_and_stored(tmp_path):
    data_path = write_dataset_directory(make_random_dataset(0), tmp_path / "data")
    options = {"model_name": "NBFNet", "num_layers": 2, "emb_dim": 8, "max_steps": 3}
    baseline, regularized = (
        neuralkg_sf.train(
            **options, data_path=data_path, regularization=weight, output_dir=tmp_path / str(weight)
        )
        for weight in (0, 100)
    )
    assert regularized.model.query_embeddings.norm() < baseline.model.query_embeddings.norm()
    assert find_unused_options(regularized.config, {"regularization": 100}) == []
    assert neuralkg_sf.load(regularized.path).config.loss.regularization == 100
