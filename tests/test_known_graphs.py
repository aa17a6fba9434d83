"""The GraIL, InGram and CoDEx datasets."""

import os
from functools import partial

import pytest
from mirror_files import replace_published_file
from table_files import get_named_triples

from neuralkg_sf import UserError
from neuralkg_sf.config.options import DataOptions
from neuralkg_sf.data.codex import read_codex_labels, read_codex_negatives
from neuralkg_sf.data.loading import load_dataset

MIRROR = os.environ.get("NEURALKG_SF_MIRROR")
TRAIN, VALID, TEST = [("Q1", "P1", "Q2")], [("Q2", "P1", "Q1")], [("Q1", "P1", "Q1")]
requires_mirror = pytest.mark.skipif(not MIRROR, reason="Needs NEURALKG_SF_MIRROR.")


@pytest.fixture
def write_mirror_file(monkeypatch):
    return partial(replace_published_file, monkeypatch)


@pytest.mark.parametrize(
    ("dataset_name", "directory", "train_stem"),
    [
        ("nell_v4_ind", "nell_v4_ind", "train"),
        ("wk-100", "WK-100", "msg"),
        ("CoDEx-M", "codex-m", "train"),
    ],
)
def test_known_graph_reads_its_split_files(write_mirror_file, dataset_name, directory, train_stem):
    for stem, triples in ((train_stem, TRAIN), ("valid", VALID), ("test", TEST)):
        write_mirror_file(f"{directory}/{stem}.txt", triples)
    dataset = load_dataset(DataOptions(dataset_name=dataset_name))
    actual = [get_named_triples(dataset, split) for split in ("train", "valid", "test")]
    assert actual == [TRAIN, VALID, TEST]


def test_codex_labels_cover_the_graph_with_a_row_for_each_type(write_mirror_file):
    for split, triples in (("train", TRAIN), ("valid", VALID), ("test", TEST)):
        write_mirror_file(f"codex-s/{split}.txt", triples)
    labels = {
        "entities": {"Q1": "Zürich", "Q2": "", "Q3": "not in the graph"},
        "relations": {"P1": "borders", "P2": "not in the graph"},
        "types": {"T1": "city", "T2": "capital", "T3": "city"},
    }
    for kind, entries in labels.items():
        write_mirror_file(f"en/{kind}.json", {k: {"label": v} for k, v in entries.items()})
    write_mirror_file("entity2types.json", {"Q1": ["T1", "T2", "T3"], "Q2": ["T1"], "Q3": ["T1"]})
    assert read_codex_labels("CoDEx-S").to_numpy().tolist() == [
        ["Q1", "Zürich", "city"],
        ["Q1", "Zürich", "capital"],
        ["Q2", "Q2", "city"],
        ["P1", "borders", ""],
    ]


def test_codex_negatives_are_read_by_split(write_mirror_file):
    write_mirror_file("codex-m/valid_negatives.txt", VALID)
    write_mirror_file("codex-m/test_negatives.txt", TEST)
    expected = [{"head": "Q2", "relation": "P1", "tail": "Q1"}]
    assert read_codex_negatives("CoDEx-M", "valid").to_dict("records") == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("UMLS", "test"), "must be CoDEx-S or CoDEx-M"), (("CoDEx-S", "train"), "valid or test")],
)
def test_codex_negatives_reject_invalid_arguments(arguments, message):
    with pytest.raises(UserError, match=message):
        read_codex_negatives(*arguments)


@requires_mirror
@pytest.mark.parametrize(
    ("dataset_name", "expected_sizes"),
    [("NL-0", [2287, 763, 763]), ("WK-25", [3391, 1130, 1131]), ("CoDEx-S", [32888, 1827, 1828])],
)
def test_published_graph_has_its_split_sizes(monkeypatch, dataset_name, expected_sizes):
    monkeypatch.setenv("NEURALKG_SF_MIRROR", MIRROR)
    dataset = load_dataset(DataOptions(dataset_name=dataset_name))
    assert list(map(len, (dataset.train, dataset.valid, dataset.test))) == expected_sizes


@requires_mirror
def test_published_codex_labels_cover_every_name(monkeypatch):
    monkeypatch.setenv("NEURALKG_SF_MIRROR", MIRROR)
    labels = read_codex_labels("CoDEx-S")
    assert labels["id"].nunique() == 2034 + 42
    assert labels.set_index("id").loc["P27", "label"] == "country of citizenship"
    assert len(read_codex_negatives("CoDEx-S", "test")) == 1828
