"""New models and decoders, and model classes that are built without a `Config`."""

import json
import sys
from importlib import import_module

import pytest
import torch
from graphs import LINK_MODELS, load_last_weights, make_random_dataset, write_dataset_directory
from markdown_pages import ROOT, read_code_blocks

import neuralkg_sf
from neuralkg_sf.config.sections import option
from neuralkg_sf.models.registry import MODELS
from neuralkg_sf.models.rgcn import RGCN
from neuralkg_sf.models.vanilla_gnn import VanillaGNN
from neuralkg_sf.nn.decoders import DECODERS
from neuralkg_sf.training import session

NODE_MODEL_SOURCE = """
from neuralkg_sf.config.sections import option
from neuralkg_sf.models.node_classifier import NodeClassifier
from neuralkg_sf.models.registry import register_model
from neuralkg_sf.nn.layers.ordered_gnn import OrderedContext, OrderedLayer

@register_model("Custom")
class Custom(NodeClassifier):
    class Options(NodeClassifier.Options):
        layer_drop: float = option(0.0, "Dropout in each layer.")

    def build_layer(self, fully_adjacent):
        return OrderedLayer(self.options.width, self.options.layer_drop, fully_adjacent)

    def build_context(self, graph):
        return OrderedContext(graph)
"""


@pytest.fixture
def add_module(tmp_path, monkeypatch):
    """Add a module to a registry's package, as if the file had been there at startup."""
    module_names = []

    def write_module(package_name, registry, source):
        (directory := tmp_path / "package").mkdir()
        (directory / "added.py").write_text(source, "utf-8")
        package = import_module(package_name)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(directory)])
        monkeypatch.setattr(registry, "_is_discovered", False)
        module_names.append(f"{package_name}.added")

    yield write_module
    for name in module_names:
        del sys.modules[name]


def find_example(class_name):
    """Return the code block of docs/extending.md that defines `class_name`."""
    blocks = read_code_blocks(ROOT / "docs/extending.md")
    (source,) = (block.source for block in blocks if f"class {class_name}(" in block.source)
    return source


@pytest.mark.parametrize(
    ("class_name", "option_name", "value"),
    [
        ("MeanGNN", "self_weight", 0.5),
        ("Shallow", "embedding_drop", 0.25),
        ("ShiftedDistMult", "shift", 3),
    ],
)
def test_added_module_works_with_every_command(
    add_module, run_cli, tmp_path, capsys, class_name, option_name, value
):
    options = {"model_name": class_name}
    if class_name == "ShiftedDistMult":
        add_module("neuralkg_sf.nn.decoders", DECODERS, find_example(class_name))
        options = {"model_name": "RGCN", "decoder_model": class_name}
    else:
        add_module("neuralkg_sf.models", MODELS, find_example(class_name))
    write_dataset_directory(make_random_dataset(0), tmp_path / "data")
    options |= {"data_path": "data", "emb_dim": 8, "max_epochs": 6, "checkpoint_seconds": 0}
    flags = [f"--{name}={value}" for name, value in options.items()]

    with pytest.raises(SystemExit):
        run_cli("train", "--help")
    assert f"--{option_name}" in capsys.readouterr().out
    assert f"for {option_name}" in run_cli("train", *flags, f"--{option_name}=x", fails=True)
    assert "Unused" not in run_cli("train", *flags, f"--{option_name}={value}", "--output_dir=run")
    run = neuralkg_sf.load("run")
    assert run.config.as_options()[option_name] == value
    assert json.loads(run_cli("evaluate", "run", "--json"))["Test|mrr"] == run.metrics["Test|mrr"]

    query = ["--head=e1", "--relation=r0", "--format=json"]
    assert len(json.loads(run_cli("predict", "run", *query, "--top_k=3"))) == 3
    for vectors, row_count in (("output", 23), ("input", 23), ("relations", 6)):
        rows = json.loads(run_cli("export", "run", f"--vectors={vectors}", "--format=json"))
        assert len(rows) == row_count
    if run.model.explanation is None:
        error = run_cli("explain", "run", *query, fails=True)
        assert "explain needs a model that passes messages" in error and error.count("\n") == 1
    else:
        assert any(row["support"] for row in json.loads(run_cli("explain", "run", *query)))
    run_cli("report", "run", "--output_dir=report")
    (page,) = (tmp_path / "report").glob("*.html")
    assert options["model_name"] in page.read_text("utf-8")

    def interrupt_training(record, best):
        if record["epoch"] == 3:
            raise RuntimeError("interrupted")

    (tmp_path / "a.yaml").write_text(json.dumps(options | {option_name: value}))
    options |= {option_name: value, "output_dir": "resumed"}
    with pytest.raises(RuntimeError, match="interrupted"):
        session.train(options, on_validation=interrupt_training)
    assert "Resume" in run_cli("train", "--config_path=a.yaml", "--output_dir=resumed", "--resume")
    weights = (load_last_weights(each) for each in (neuralkg_sf.load("resumed"), run))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_added_node_model_trains_and_predicts(add_module, run_cli):
    add_module("neuralkg_sf.models", MODELS, NODE_MODEL_SOURCE)
    flags = "--model_name=Custom --layer_drop=0.3 --num_layers=2 --emb_dim=8 --max_epochs=3"
    run_cli("train", *flags.split(), "--output_dir=run")
    assert neuralkg_sf.load("run").model.stack.layers[0].dropout == 0.3
    assert len(json.loads(run_cli("predict", "run", "--keep_known", "--format=json"))) == 300
    assert "Report" in run_cli("report", "run")


def test_load_names_model_that_is_not_registered(tmp_path, monkeypatch):
    neuralkg_sf.register_model("Custom")(type("Custom", (RGCN,), {}))
    neuralkg_sf.train(model_name="Custom", emb_dim=8, max_steps=1, output_dir=tmp_path)
    monkeypatch.delitem(MODELS._classes, "Custom")
    with pytest.raises(neuralkg_sf.UserError, match="'Custom' for model_name.*registered"):
        neuralkg_sf.load(tmp_path)


@pytest.mark.parametrize("option_name", ["lr", "margin"])
def test_train_rejects_model_option_that_shadows_another_section(option_name):
    namespace = {"__annotations__": {option_name: float}, option_name: option(0.5, "A duplicate.")}
    options_class = type("Options", (RGCN.Options,), namespace | {"__module__": __name__})
    neuralkg_sf.register_model("Custom")(type("Custom", (RGCN,), {"Options": options_class}))
    with pytest.raises(neuralkg_sf.UserError, match=f"{option_name} is declared by both"):
        neuralkg_sf.train(model_name="Custom", decoder_model="TransE", max_steps=0)


def test_train_rejects_misspelled_default():
    neuralkg_sf.register_model("Custom")(type("Custom", (RGCN,), {"defaults": {"emb_dims": 8}}))
    with pytest.raises(neuralkg_sf.UserError, match="'emb_dims' in Custom.defaults"):
        neuralkg_sf.train(model_name="Custom", max_steps=0)


@pytest.mark.parametrize("model_name", LINK_MODELS)
def test_link_model_trains_without_config(model_name):
    dataset = make_random_dataset(0)
    model = MODELS[model_name](dataset.num_entities, dataset.num_directed_relations, emb_dim=8)
    heads, relations, tails = dataset.train.T
    logits = model.encode(dataset.graph).score(heads, relations)
    assert logits.shape == (len(heads), dataset.num_entities)
    torch.nn.functional.cross_entropy(logits, tails).backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize(
    ("model_class", "options", "message"),
    [
        (RGCN, {"emb_dims": 8}, "Did you mean 'emb_dim'"),
        (RGCN, {"emb_dim": 0}, "Bad value 0 for emb_dim"),
        (RGCN, {"emb_dim": 7, "decoder_model": "ComplEx"}, "needs an even width"),
        (VanillaGNN, {"method": "sf"}, "does not support method sf"),
    ],
)
def test_model_constructor_rejects_invalid_options(model_class, options, message):
    with pytest.raises(neuralkg_sf.UserError, match=message):
        model_class(10, 4, **options)
