"""Training from `checkpoint_dir` on a graph with new entities and relations."""

import random

import pandas
import pytest
import torch

import neuralkg_sf
from neuralkg_sf.data.splitting import has_mirror

SMALL = {"emb_dim": 8, "num_layers": 2, "conv_filters": 2, "backend": "torch", "max_steps": 3}


def make_facts(seed, entities, relations, count):
    rng = random.Random(seed)
    return [tuple(map(rng.choice, (entities, relations, entities))) for _ in range(count)]


def make_frame(facts):
    return pandas.DataFrame(facts, columns=["head", "relation", "tail"])


ENTITIES, RELATIONS = [f"m{index}" for index in range(40)], ["likes", "owns"]
FACTS = make_facts(0, ENTITIES, RELATIONS, 120)
# The new names sort before the old ones, so that loading assigns other ids.
GROWN_FACTS = FACTS + make_facts(1, ["a0", "a1", "a2", *ENTITIES], ["admires", *RELATIONS], 100)


def train_on_facts(facts, output_dir, **options):
    return neuralkg_sf.train(data_path=make_frame(facts), output_dir=output_dir, **SMALL | options)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    return train_on_facts(FACTS, tmp_path_factory.mktemp("first"), model_name="ComplEx")


@pytest.mark.parametrize(
    "options",
    [
        {"model_name": "RotatE"},
        {"model_name": "RGCN"},
        {"model_name": "CompGCN", "decoder_model": "ConvE"},
        {"model_name": "SEGNN"},
        {"model_name": "NBFNet", "query_dependent": True},
    ],
    ids=lambda options: options["model_name"],
)
def test_old_names_keep_their_weights(tmp_path, options):
    first = train_on_facts(FACTS, tmp_path / "first", **options)
    second = train_on_facts(GROWN_FACTS, tmp_path / "second", checkpoint_dir=first.path, lr=1e-12)
    assert second.dataset.relations == ["likes", "owns", "admires"]
    assert second.dataset.num_entities == first.dataset.num_entities + 3
    for key, buffer in first.model.named_buffers():
        if "running" in key:  # Training updates BatchNorm's statistics at any lr.
            second.model.get_buffer(key).copy_(buffer)
    expected, actual = (
        run.without_held_out().on(make_frame(FACTS)).score(FACTS[:5]) for run in (first, second)
    )
    columns = ["score", "inverse_score"]
    pandas.testing.assert_frame_equal(actual[columns], expected[columns], atol=1e-4, rtol=1e-3)


def test_new_names_are_trained_and_no_trained_triple_is_held_out(first_run, tmp_path, capsys):
    options = {"checkpoint_dir": first_run.path, "split_seed": 7, "n3": 0, "max_steps": 60}
    run = train_on_facts(GROWN_FACTS, tmp_path, **options)
    output = capsys.readouterr().out
    assert "entities that are new to checkpoint_dir: 3" in output
    assert "relations that are new to checkpoint_dir: 1" in output
    held_out = torch.cat([run.dataset.valid, run.dataset.test])
    assert len(held_out) > 30 and not has_mirror(held_out, first_run.dataset.train).any()
    new_facts = [fact for fact in GROWN_FACTS if fact[1] == "admires"]
    reversed_facts = [fact[::-1] for fact in new_facts]
    assert run.score(new_facts)["score"].mean() > run.score(reversed_facts)["score"].mean() + 0.5
    assert len(neuralkg_sf.load(tmp_path).predict(head="a0", relation="admires")) == 10


def test_grown_run_resumes_with_its_data(first_run, tmp_path):
    options = {"checkpoint_dir": first_run.path}
    expected = train_on_facts(GROWN_FACTS, tmp_path, **options).metrics["Test|mrr"]
    resumed = neuralkg_sf.train(data_path=make_frame(GROWN_FACTS), output_dir=tmp_path, resume=True)
    assert resumed.metrics["Test|mrr"] == expected


@pytest.mark.parametrize(
    ("facts", "options"),
    [
        (GROWN_FACTS, {"test_only": True}),
        (GROWN_FACTS, {"max_steps": 0}),
        (make_facts(2, list("uvwxyz"), RELATIONS, 40), {}),
    ],
    ids=["test_only", "no_steps", "no_shared_entity"],
)
def test_new_names_are_refused_without_training_or_overlap(first_run, tmp_path, facts, options):
    with pytest.raises(neuralkg_sf.UserError, match="unknown in total"):
        train_on_facts(facts, tmp_path, checkpoint_dir=first_run.path, **options)
    assert not any(tmp_path.iterdir())
