"""Held-out splits: no leak into training, and every supplied fact in predictions."""

import os
import random
import signal
from itertools import permutations

import pandas
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import neuralkg_sf
from neuralkg_sf.config.options import DataOptions
from neuralkg_sf.data import splitting
from neuralkg_sf.data.dataset import SPLITS, Dataset
from neuralkg_sf.data.demo import build_demo_dataset
from neuralkg_sf.data.lineage import collect_fingerprints
from neuralkg_sf.data.loading import load_dataset, summarize_dataset
from neuralkg_sf.errors import InterruptedRun, UserError
from neuralkg_sf.runs.directory import RunDirectory
from neuralkg_sf.training.module import TrainingModule

SMALL = {"model_name": "RGCN", "emb_dim": 16, "backend": "torch", "max_steps": 2}
SMALL_INDUCTIVE = SMALL | {"model_name": "NBFNet", "emb_dim": 8, "num_layers": 2}
SMALL_NODES = {"model_name": "GraphSAGE", "emb_dim": 16, "num_layers": 1, "backend": "torch"}


def make_random_facts(seed, count=200, entity_count=30, relations=("r", "s"), prefix="e"):
    """Return facts that each have their own entity pair."""
    rng = random.Random(seed)
    pairs = rng.sample([(a, b) for a, b in permutations(range(entity_count), 2) if a < b], count)
    return [(f"{prefix}{a}", rng.choice(relations), f"{prefix}{b}") for a, b in pairs]


def make_frame(facts):
    return pandas.DataFrame(facts, columns=["head", "relation", "tail"])


def write_splits(directory, **splits):
    directory.mkdir()
    for name, facts in splits.items():
        make_frame(facts).to_csv(directory / f"{name}.csv", index=False)
    return directory


def list_facts(dataset, *splits):
    triples = torch.cat([getattr(dataset, split) for split in splits]).tolist()
    return [(dataset.entities[h], dataset.relations[r], dataset.entities[t]) for h, r, t in triples]


def collect_pairs(dataset, *splits):
    return {frozenset((head, tail)) for head, _, tail in list_facts(dataset, *splits)}


def count_prediction_facts(run):
    return len(run.predictor.graph.source) // 2


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**16),
    mirror_kinds=st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=3),
    mirrored_fraction=st.floats(0.05, 1),
    holdout=st.none() | st.floats(0.02, 0.3),
)
def test_load_dataset_keeps_mirrors_in_one_split(seed, mirror_kinds, mirrored_fraction, holdout):
    originals, rng = make_random_facts(seed, relations=("r",)), random.Random(seed)
    facts = originals + make_random_facts(seed, 40, relations=("s",), prefix="x")
    for index, (is_reversed, is_renamed) in enumerate(mirror_kinds):
        for fact in rng.sample(originals, int(mirrored_fraction * len(originals))):
            head, relation, tail = fact[::-1] if is_reversed else fact
            facts.append((head, f"alias{index}" if is_renamed else relation, tail))
    dataset = load_dataset(DataOptions(holdout=holdout, split_seed=seed), make_frame(facts))
    train, valid, test = (collect_pairs(dataset, split) for split in SPLITS)
    assert valid and test and not (train & valid or train & test or valid & test)
    assert sorted(list_facts(dataset, *SPLITS)) == sorted(facts)
    trained_names = {name for fact in list_facts(dataset, "train") for name in fact}
    assert trained_names == {*dataset.entities, *dataset.relations}


def test_load_dataset_separates_unrelated_facts_of_one_pair():
    facts = make_random_facts(0, 300, 40, ("r",)) + make_random_facts(1, 200, 40, ("s",))
    dataset = load_dataset(DataOptions(), make_frame(facts))
    assert collect_pairs(dataset, "train") & collect_pairs(dataset, "test")
    assert (len(dataset.valid), len(dataset.test)) == (50, 50)


@pytest.mark.parametrize(("fraction", "expected_size"), [(None, 5000), (0.1, 8000)])
def test_split_functions_cap_only_the_default_size(fraction, expected_size):
    index = torch.arange(80_000)
    triples = torch.stack([index % 400, index % 3, 400 + index // 400], dim=1)
    is_pinned = torch.zeros(len(index), dtype=torch.bool)
    for _, valid, test in (
        splitting.split_triples(triples, fraction, 2, seed=0),
        splitting.split_nodes(index % 2, fraction, 0, is_pinned),
    ):
        assert len(valid) == len(test) == expected_size


def test_demo_split_is_unchanged():
    dataset = build_demo_dataset()
    checksums = [int(getattr(dataset, split).prod(1).sum()) for split in SPLITS]
    assert checksums == [52635915, 7446996, 6032768]


def test_summarize_dataset_counts_mirrors_in_given_splits(tmp_path):
    facts = make_random_facts(0, 50, relations=("parent",))
    inverses = [(tail, "child", head) for head, _, tail in facts]
    directory = write_splits(
        tmp_path / "given",
        train=facts[:48] + inverses[3:48],
        valid=[*inverses[:3], facts[48]],
        test=[facts[10][::-1], facts[11], facts[49]],
    )
    assert summarize_dataset(load_dataset(DataOptions(), directory))[1:] == [
        "held-out triples that are also in training: 1 (kept)",
        "held-out triples with a mirror in training: 4 (kept)",
    ]


def test_train_from_checkpoint_chain_holds_out_no_trained_pair(tmp_path):
    """The second run has other entities, and the third has the first one's facts reversed."""
    facts = make_random_facts(0)
    first = neuralkg_sf.train(
        data_path=make_frame(facts), output_dir=tmp_path / "1", **SMALL_INDUCTIVE
    )
    run = first
    for name, data in (("2", make_random_facts(1, prefix="x")), ("3", [f[::-1] for f in facts])):
        options = {"checkpoint_dir": run.path, "max_steps": 1, "backend": "torch", "split_seed": 5}
        run = neuralkg_sf.train(data_path=make_frame(data), output_dir=tmp_path / name, **options)
    held_out = collect_pairs(run.dataset, "valid", "test")
    assert held_out == collect_pairs(first.dataset, "valid", "test")


@pytest.fixture(scope="module")
def random_run(tmp_path_factory):
    directory, frame = tmp_path_factory.mktemp("random"), make_frame(make_random_facts(0))
    return neuralkg_sf.train(data_path=frame, output_dir=directory, **SMALL | {"max_steps": 8})


def test_on_with_split_holds_out_no_trained_pair(random_run):
    frame = make_frame(make_random_facts(0) + make_random_facts(1))
    trained = collect_pairs(random_run.dataset, "train")
    for run in (random_run, random_run.on(frame)):
        dataset = run.on(frame, split=True, holdout=0.05).dataset
        held_out = list_facts(dataset, "valid", "test")
        assert len(held_out) > 20
        assert not {*held_out} & {*list_facts(random_run.dataset, "train")}
    reversed_facts = make_frame([fact[::-1] for fact in make_random_facts(0)])
    assert not collect_pairs(random_run.on(reversed_facts, split=True).dataset, "test") & trained


def test_on_with_split_rejects_only_trained_facts(random_run):
    with pytest.raises(UserError, match="weights were trained on"):
        random_run.on(make_frame(list_facts(random_run.dataset, "train")), split=True)


def test_on_moves_trained_facts_out_of_given_splits(random_run, tmp_path):
    train, valid, test = (list_facts(random_run.dataset, split) for split in SPLITS)
    leaks = [train[0], train[1][::-1]]
    directory = write_splits(tmp_path / "given", train=train[2:], valid=valid, test=test + leaks)
    run = random_run.on(directory)
    assert list_facts(run.dataset, "test") == test
    assert run.predictor.model is random_run.model


@pytest.mark.parametrize("options", [SMALL, SMALL_INDUCTIVE], ids=["entity", "inductive"])
@pytest.mark.parametrize(
    ("given_sizes", "expected_count"),
    [({}, 200), ({"test": 20}, 180), ({"valid": 20, "test": 20}, 160)],
    ids=["table", "train-and-test", "three-splits"],
)
def test_predictor_uses_all_facts_but_given_splits(tmp_path, options, given_sizes, expected_count):
    facts = make_random_facts(0)
    splits = {name: [facts.pop() for _ in range(size)] for name, size in given_sizes.items()}
    data = write_splits(tmp_path / "given", train=facts, **splits) if splits else make_frame(facts)
    run = neuralkg_sf.train(data_path=data, output_dir=tmp_path / "run", **options)
    assert count_prediction_facts(run) == expected_count
    assert len(run.metrics_predictor.graph.source) == 2 * len(run.dataset.train)
    assert run.evaluate()["Test|mrr"] == pytest.approx(run.metrics["Test|mrr"])
    evaluated = run.without_held_out()
    assert count_prediction_facts(evaluated) == len(run.dataset.train)
    assert evaluated.predictor.model is run.model
    has_refit = options is SMALL and "valid" not in given_sizes
    assert (run.predictor.model is not run.model) == has_refit


@pytest.mark.parametrize("model_name", ["RGCN", "CompGCN"])
def test_predict_recalls_facts_that_only_held_out_splits_state(tmp_path, model_name):
    options = SMALL | {"model_name": model_name, "emb_dim": 32, "max_steps": 120}
    frame = make_frame(make_random_facts(0))
    run = neuralkg_sf.train(data_path=frame, output_dir=tmp_path, **options)
    test = run.dataset.add_inverse_triples(run.dataset.test)
    assert run.predictor.rank(test, 256).reciprocal().mean() > 2 * run.metrics["Test|mrr"]


def test_resume_of_interrupted_refit_gives_the_same_weights(random_run, tmp_path, monkeypatch):
    begin_step, steps = TrainingModule.begin_step, []

    def interrupt_second_refit_step(task):
        steps.append(task.step)
        if len(steps) == 9:
            os.kill(os.getpid(), signal.SIGTERM)
        return begin_step(task)

    monkeypatch.setattr(TrainingModule, "begin_step", interrupt_second_refit_step)
    options = SMALL | {"data_path": make_frame(make_random_facts(0)), "max_steps": 8}
    with pytest.raises(InterruptedRun):
        neuralkg_sf.train(output_dir=tmp_path, **options)
    run = neuralkg_sf.train(output_dir=tmp_path, resume=True, **options)
    assert steps[8:] == [0, 1]
    expected = random_run.prediction_model.state_dict()
    torch.testing.assert_close(run.prediction_model.state_dict(), expected, rtol=0, atol=0)


def test_train_from_checkpoint_starts_from_the_evaluated_weights(random_run, tmp_path):
    options = {"checkpoint_dir": random_run.path, "test_only": True, "backend": "torch"}
    run = neuralkg_sf.train(output_dir=tmp_path, **options)
    assert RunDirectory.open(random_run.path).has_tensors("refit")
    torch.testing.assert_close(run.model.state_dict(), random_run.model.state_dict())


def write_node_tables(directory, node_count):
    """Write random labels that a model can only memorize."""
    directory.mkdir()
    rng, names = random.Random(0), [f"n{index}" for index in range(node_count)]
    rows = [[name, rng.choice("ab"), *(rng.random() for _ in range(40))] for name in names]
    table = pandas.DataFrame(rows, columns=["node", "label", *(f"f{i}" for i in range(40))])
    table.drop(columns="label").to_csv(directory / "features.csv", index=False)
    table[["node", "label"]].to_csv(directory / "labels.csv", index=False)
    edges = pandas.DataFrame({"source": names[:-1], "target": names[1:]})
    edges.to_csv(directory / "edges.csv", index=False)
    return directory


def test_node_runs_hold_out_no_trained_label_and_predict_with_all(tmp_path):
    options = {"data_path": write_node_tables(tmp_path / "v1", 60), "max_epochs": 160, "lr": 0.03}
    first = neuralkg_sf.train(output_dir=tmp_path / "1", **options, **SMALL_NODES)
    table = first.predict(keep_known=True).iloc[first.dataset.test.tolist()]
    assert (table["label"] == table["known"]).mean() > 0.9 > first.metrics["Test|accuracy"]
    options = {"data_path": write_node_tables(tmp_path / "v2", 61), "split_seed": 3}
    second = neuralkg_sf.train(
        checkpoint_dir=first.path, output_dir=tmp_path / "2", max_steps=1, **options
    )
    held_out = torch.cat([second.dataset.valid, second.dataset.test])
    assert len(held_out) >= 20 and not torch.isin(held_out, first.dataset.train).any()


def test_unnormalized_stored_names_match_newly_read_names():
    """Format 1 stored names as they were read, with decomposed accents or no-break spaces."""
    triples = torch.tensor([[0, 0, 1]])
    stored = Dataset(["cafe\u0301", "New\u00a0York"], ["is\u00a0in"], triples, triples, triples)
    read = Dataset(["New York", "caf\u00e9"], ["is in"], *[triples.flip(1)] * 3)
    assert read.align_ids(stored, new_entities=False).train.tolist() == [[0, 0, 1]]
    assert torch.equal(collect_fingerprints(read), collect_fingerprints(stored))
