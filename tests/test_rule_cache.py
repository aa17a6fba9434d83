"""The rule counts that the pretrained model stores for later commands."""

import os
from pathlib import Path

import pytest
import torch
from graphs import make_random_dataset

import neuralkg_sf
from neuralkg_sf.data import relation_statistics
from neuralkg_sf.data.relation_statistics import RelationStatistics
from neuralkg_sf.data.rule_cache import MAX_GRAPH_COUNT


@pytest.fixture(autouse=True)
def _store_small_graphs(monkeypatch):
    monkeypatch.setattr(relation_statistics, "_MIN_STORED_EDGES", 0)


@pytest.fixture(scope="module")
def model():
    return neuralkg_sf.load("pretrained").model.eval()


@pytest.fixture
def count_calls(monkeypatch):
    """A list that grows by one item whenever a relation's rules are counted."""
    calls, count_rules = [], RelationStatistics._count_rules

    def record_call(*arguments):
        calls.append(None)
        return count_rules(*arguments)

    monkeypatch.setattr(RelationStatistics, "_count_rules", record_call)
    return calls


def score_new_graph(model, seed=0):
    dataset = make_random_dataset(seed, 15, 2, 60)
    with torch.no_grad():
        return model.encode(dataset.graph).score(torch.arange(4), torch.arange(4))


def list_cached(pattern):
    return sorted(Path(os.environ["XDG_CACHE_HOME"], "neuralkg_sf", "rules").glob(pattern))


def test_equal_graph_reuses_counts_and_other_graph_does_not(model, count_calls):
    expected = score_new_graph(model)
    assert len(count_calls) == 4
    assert torch.equal(score_new_graph(model), expected)
    assert len(count_calls) == 4
    score_new_graph(model, seed=1)
    assert len(count_calls) == 8


def test_statistics_seed_selects_other_counts(count_calls):
    graph = make_random_dataset(0, 15, 2, 60).graph
    for seed in (0, 1, 0):
        RelationStatistics(graph, 4, seed, use_disk_cache=True).get_profile(0)
    assert len(count_calls) == 2


@pytest.mark.parametrize("size", [0, 20, -1])
def test_truncated_file_is_replaced(model, size):
    expected = score_new_graph(model)
    path = list_cached("*/*")[0]
    content = path.read_bytes()
    path.write_bytes(content[:size])
    assert torch.equal(score_new_graph(model), expected)
    assert path.read_bytes() == content


def test_unwritable_cache_changes_no_score(model, tmp_path, monkeypatch):
    expected = score_new_graph(model)
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert torch.equal(score_new_graph(model), expected)


def test_least_recently_opened_graph_is_evicted(model, count_calls):
    for seed in (*range(MAX_GRAPH_COUNT), 0, MAX_GRAPH_COUNT):
        score_new_graph(model, seed)
    assert len(list_cached("*")) == MAX_GRAPH_COUNT
    count_calls.clear()
    score_new_graph(model, 0)
    assert not count_calls
    score_new_graph(model, 1)
    assert count_calls


def test_training_steps_and_folds_are_not_stored(tmp_path):
    run = neuralkg_sf.train(
        dataset_name="demo", checkpoint_dir="pretrained", max_steps=3, output_dir=tmp_path / "run"
    )
    run.predictor.score(run.dataset.train[:5])
    assert len(list_cached("*")) == 1
