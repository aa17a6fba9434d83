"""Defaults that depend on the graph's size, and options that leave no edge."""

import pandas
import pytest
import torch
from graphs import EMBEDDING_MODELS, MESSAGE_PASSING_MODELS

import neuralkg_sf
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.sampling import Sampler
from neuralkg_sf.errors import UserError
from neuralkg_sf.models.registry import MODELS
from neuralkg_sf.training.initialization import apply_derived_defaults
from neuralkg_sf.training.options import resolve_options

QUICK = {"model_name": "RGCN", "emb_dim": 8, "backend": "torch", "max_steps": 2}


def make_rule_frame(item_count=24):
    """Return facts in which an item's `stored_in` follows from its `kind_of`."""
    facts = [(f"kind {kind}", "needs", f"room {kind}") for kind in range(4)]
    for index in range(item_count):
        facts.append((f"item {index}", "kind_of", f"kind {index % 4}"))
        facts.append((f"item {index}", "stored_in", f"room {index % 4}"))
    return pandas.DataFrame(facts, columns=["head", "relation", "tail"])


def make_dataset(triple_count, triples_per_entity=10):
    entity_count = max(10, triple_count // triples_per_entity)
    generator = torch.Generator().manual_seed(0)
    sizes = (entity_count, 3, entity_count)
    train = torch.stack([torch.randint(n, (triple_count,), generator=generator) for n in sizes], 1)
    return Dataset(list(map(str, range(entity_count))), list("abc"), train, train[:0], train[:0])


def derive_config(dataset, **options):
    return apply_derived_defaults(resolve_options(options), dataset, options)


@pytest.mark.parametrize("model_name", MESSAGE_PASSING_MODELS)
@pytest.mark.parametrize("triple_count", [30, 500, 5000])
@pytest.mark.parametrize(
    "options", [{}, {"loss_name": "all_bce"}, {"message_graph": "without_pairs"}], ids=str
)
def test_default_batch_keeps_most_edges(model_name, triple_count, options):
    dataset = make_dataset(triple_count)
    config = derive_config(dataset, model_name=model_name, **options)
    sampler = Sampler(dataset, config.loss, config.trainer.train_bs, seed=0)
    degree_sums = [sampler.sample(step).graph.degree.sum() for step in range(8)]
    assert 0.65 < sum(degree_sums) / (8 * 2 * triple_count) < 1


@pytest.mark.parametrize(
    ("options", "expected_size"),
    [({}, 8192), ({"train_bs": 1024}, 1024), ({"loss_name": "all_softmax"}, 1024)],
)
def test_default_batch_grows_on_a_large_graph(options, expected_size):
    config = derive_config(make_dataset(200_000), model_name="RGCN", **options)
    assert config.trainer.train_bs == expected_size


@pytest.mark.parametrize(
    ("triples_per_entity", "options", "expected"),
    [
        (3, {}, (0.3, 0.03)),
        (4, {}, (0, 0.3)),
        (3, {"encoder_drop": 0}, (0, 0.03)),
        (3, {"identity_init": False}, (0, 0.3)),
    ],
)
def test_defaults_regularize_a_sparse_graph(triples_per_entity, options, expected):
    config = derive_config(make_dataset(600, triples_per_entity), model_name="CompGCN", **options)
    values = config.as_options()
    assert (values["encoder_drop"], values["layer_lr_scale"]) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"train_bs": 1024, "rm_rate": 1},
        {"train_bs": 80, "model_name": "NBFNet", "message_graph": "without_pairs"},
        {"train_bs": 64, "rm_rate": 1, "loss_name": "all_bce"},
        {"train_bs": 1, "message_graph": "half_batch"},
    ],
    ids=str,
)
def test_train_rejects_options_that_leave_no_edge(tmp_path, options):
    with pytest.raises(UserError, match=r"train_bs \d+.* message_graph \w+ leaves no edge"):
        neuralkg_sf.train(data_path=make_rule_frame(), output_dir=tmp_path, **QUICK | options)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("model_name", ["RGCN", "CompGCN", *EMBEDDING_MODELS])
def test_defaults_learn_a_rule_from_50_triples(tmp_path, model_name):
    options = {"model_name": model_name, "backend": "torch", "max_steps": 100}
    run = neuralkg_sf.train(data_path=make_rule_frame(), output_dir=tmp_path, **options)
    assert run.metrics["Test|mrr"] > 0.6


def test_derived_batch_size_is_stored_and_derived_again_for_new_data(tmp_path):
    options = QUICK | {"data_path": make_rule_frame(100), "output_dir": tmp_path / "first"}
    first = neuralkg_sf.train(**options)
    assert first.config.trainer.train_bs == len(first.dataset.train) // 2
    assert neuralkg_sf.train(resume=True, **options).config == first.config
    options |= {"data_path": make_rule_frame(50), "output_dir": tmp_path / "second"}
    second = neuralkg_sf.train(checkpoint_dir=first.path, **options)
    assert second.config.trainer.train_bs == len(second.dataset.train) // 2


@pytest.mark.parametrize("model_name", ["RGCN", "CompGCN"])
@pytest.mark.parametrize(
    "options", [{"emb_dim": 7}, {"decoder_model": "ConvE", "conv_filters": 2}], ids=str
)
def test_defaults_accept_any_width_and_decoder(tmp_path, model_name, options):
    options = QUICK | {"model_name": model_name} | options
    run = neuralkg_sf.train(data_path=make_rule_frame(), output_dir=tmp_path, **options)
    assert run.metrics["steps"] == 2


@pytest.mark.parametrize(
    ("options", "expected_decoder"),
    [({}, "ComplEx"), ({"emb_dim": 7}, "DistMult"), ({"out_dim": 9}, "DistMult")],
)
def test_default_decoder_supports_the_width(options, expected_decoder):
    config = resolve_options({"model_name": "CompGCN"}, options)
    model = MODELS["CompGCN"](5, 2, **options)
    assert config.model.decoder_model == model.options.decoder_model == expected_decoder
