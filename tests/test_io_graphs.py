"""Dataset directories and known graphs."""

import hashlib
import io
import os
import tarfile

import pytest
from graphs import make_random_dataset, write_dataset_directory
from table_files import FACTS, RING, format_rows, get_named_triples, read_facts, write_file

from neuralkg_sf import UserError
from neuralkg_sf.data import downloads
from neuralkg_sf.data.io.graphs import read_graph
from neuralkg_sf.data.loading import load_dataset, summarize_dataset
from neuralkg_sf.training.options import resolve_options

MIRROR = os.environ.get("NEURALKG_SF_MIRROR")
ENTITIES, RELATIONS = ["oak tree", "elm", "7"], ["shades", "near"]
ID_SPLITS = {"train": [(0, 1, 1), (1, 0, 2), (2, 0, 0)], "valid": [(0, 0, 2)], "test": [(2, 1, 1)]}
NAMED_SPLITS = {
    split: [(ENTITIES[h], RELATIONS[r], ENTITIES[t]) for h, r, t in triples]
    for split, triples in ID_SPLITS.items()
}


def load(source=None, **options):
    return load_dataset(resolve_options(options).data, source)


def write_openke_directory(directory):
    for split, triples in ID_SPLITS.items():
        rows = format_rows([(h, t, r) for h, r, t in triples], " ")
        write_file(directory / f"{split}2id.txt", f"{len(triples)}\n{rows}")
    for kind, names in (("entity", ENTITIES), ("relation", RELATIONS)):
        rows = format_rows([(name, index) for index, name in enumerate(names)][::-1], "\t")
        write_file(directory / f"{kind}2id.txt", f"{len(names)}\n{rows}")


def write_libkge_directory(directory):
    for split, triples in ID_SPLITS.items():
        write_file(directory / f"{split}.del", format_rows(triples, "\t"))
    for kind, names in (("entity", ENTITIES), ("relation", RELATIONS)):
        write_file(directory / f"{kind}_ids.del", format_rows(enumerate(names), "\t"))


@pytest.mark.parametrize("write_directory", [write_openke_directory, write_libkge_directory])
def test_id_directory_keeps_splits_and_names(tmp_path, write_directory):
    write_directory(tmp_path)
    graph = read_graph(tmp_path)
    assert (graph.splits, graph.entities, graph.relations) == (NAMED_SPLITS, ENTITIES, RELATIONS)


def test_id_directory_names_line_of_unknown_id(tmp_path):
    write_libkge_directory(tmp_path)
    write_file(tmp_path / "test.del", "0\t0\t1\n0\t0\t3\n")
    with pytest.raises(UserError, match="test.del, line 2 has '3', which .*entity_ids.del lacks"):
        read_graph(tmp_path)


def test_openke_file_is_head_tail_relation(tmp_path):
    path = write_file(tmp_path / "train2id.txt", "2\n3 8 0\n8 2 1\n")
    assert read_facts(path) == read_facts(tmp_path) == [("3", "0", "8"), ("8", "1", "2")]
    with pytest.raises(UserError, match="declares 3 triples, but has 2"):
        read_facts(write_file(path, "3\n3 8 0\n8 2 1\n"))


def test_directory_with_optional_files(tmp_path):
    original = make_random_dataset(0, num_triples=80)
    write_dataset_directory(original, tmp_path)
    assert load(tmp_path).entities == original.entities
    assert load(tmp_path).train.tolist() == original.train.tolist()
    for file_name in ("entities.dict", "relations.dict"):
        (tmp_path / file_name).unlink()
    assert get_named_triples(load(tmp_path), "valid") == get_named_triples(original, "valid")
    (tmp_path / "valid.txt").unlink()
    dataset = load(tmp_path)
    remaining = get_named_triples(dataset) + get_named_triples(dataset, "valid")
    assert sorted(remaining) == sorted(get_named_triples(original)) and len(dataset.valid) > 0
    assert get_named_triples(dataset, "test") == get_named_triples(original, "test")
    (tmp_path / "test.txt").unlink()
    with pytest.raises(UserError, match="no test.txt"):
        load(tmp_path)


def test_directory_with_two_training_files_is_refused(tmp_path):
    for file_name in ("train.csv", "Train.tsv.gz", "test.csv"):
        write_file(tmp_path / file_name, format_rows(RING))
    with pytest.raises(UserError, match="both train files"):
        read_graph(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0\te0\n", "which .*entities.dict lacks"),
        ("0\te0\n0\te1\n", "line 2: ids must be"),
        ("0\te0\n1\te0\n", "line 2: 'e0' already has an id"),
        ("e0\t0\n", "line 1: expected an id and a name"),
    ],
)
def test_invalid_dict_file_is_refused(tmp_path, content, message):
    write_file(write_dataset_directory(make_random_dataset(0), tmp_path) / "entities.dict", content)
    with pytest.raises(UserError, match=message):
        read_graph(tmp_path)


@pytest.mark.parametrize("seed", range(5))
def test_single_table_split_keeps_every_name_in_training(seed):
    facts = get_named_triples(make_random_dataset(seed, num_entities=40, num_triples=100))
    dataset, repeated, other = (load(facts, split_seed=value) for value in (seed, seed, 99))
    train, valid, test = (get_named_triples(dataset, s) for s in ("train", "valid", "test"))
    assert sorted(train + valid + test) == sorted(facts)
    assert len(set(valid)) == len(set(test)) == 10
    assert not set(train) & {*valid, *test} and not set(valid) & set(test)
    assert set().union(*valid, *test) <= set().union(*train)
    assert get_named_triples(repeated, "test") == test != get_named_triples(other, "test")


def test_single_table_with_too_few_triples_is_refused():
    with pytest.raises(UserError, match="Too few triples"):
        load(FACTS[:2])


def test_summary_counts_duplicates_and_unseen_entities(tmp_path):
    splits = {"train": FACTS + FACTS[:2], "valid": FACTS[:1], "test": [("x", "treats", "7")]}
    for split, rows in splits.items():
        write_file(tmp_path / f"{split}.tsv", format_rows(rows, "\t"))
    assert summarize_dataset(load(tmp_path)) == [
        "7 entities, 2 relations, 7 / 1 / 1 train / valid / test triples",
        "duplicate training triples: 2 (kept)",
        "held-out triples that are also in training: 1 (kept)",
        "held-out triples with an entity unseen in training: 1 (kept)",
    ]


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """A small archive on the mirror, which replaces YAGO3-10."""
    path = tmp_path / "mirror/owner/YAGO3-10.tar.gz"
    path.parent.mkdir(parents=True)
    content = format_rows(FACTS, "\t", "\r\n").encode()
    with tarfile.open(path, "w:gz") as tar:
        for split in ("train", "valid", "test"):
            member = tarfile.TarInfo(f"{split}.txt")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setattr(downloads, "load_checksums", lambda: {f"owner/{path.name}": digest})
    return path


def test_download_is_cached(archive):
    assert get_named_triples(load(dataset_name="yago3_10")) == FACTS
    archive.unlink()
    assert get_named_triples(load(dataset_name="YAGO3-10"), "test") == FACTS


@pytest.mark.parametrize("corrupt", [lambda p: p.write_bytes(b"half"), lambda p: p.unlink()])
def test_failed_download_leaves_no_file(archive, tmp_path, corrupt):
    corrupt(archive)
    with pytest.raises(UserError, match="manually, save https://.* as .*YAGO3-10.tar.gz"):
        load(dataset_name="YAGO3-10")
    assert not list((tmp_path / "downloads").iterdir())


def test_every_known_graph_has_a_checksum():
    for url_suffix in downloads.GRAPHS.values():
        assert any(f"/{url_suffix}" in path for path in downloads.load_checksums())


@pytest.mark.skipif(not MIRROR, reason="Needs NEURALKG_SF_MIRROR.")
@pytest.mark.parametrize(
    ("name", "entity_count", "relation_count"),
    [("Nations", 14, 55), ("UMLS", 135, 46), ("Kinships", 104, 25), ("WN18RR_v1", 2746, 9)],
)
def test_published_graph_passes_column_checks(monkeypatch, name, entity_count, relation_count):
    monkeypatch.setenv("NEURALKG_SF_MIRROR", MIRROR)
    dataset = load(dataset_name=name)
    assert (dataset.num_entities, len(dataset.relations)) == (entity_count, relation_count)
    assert read_facts(get_named_triples(dataset)) == get_named_triples(dataset)
