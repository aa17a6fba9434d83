"""Name lookup, candidate lists and tables of vectors."""

import pandas
import pytest
from table_files import write_file

import neuralkg_sf
from neuralkg_sf import UserError
from neuralkg_sf.data.io.candidates import read_candidates
from neuralkg_sf.data.io.names import NameIndex
from neuralkg_sf.data.io.tables import CsvOptions
from neuralkg_sf.data.io.vectors import read_vectors

ENTITIES = ["name", "Zoë", "Smith, Jo", "2"]
VECTORS = pandas.DataFrame({"name": ENTITIES, "x0": [0, 2.5, 4, 6], "x1": [1, 3, 5, -7e-3]})


@pytest.mark.parametrize("stored", ["Zoë Ray", "Zoe\u0308 Ray", "Zoë\xa0Ray", "Zoe\u0308\u202fRay"])
@pytest.mark.parametrize("query", ["Zoë Ray", " Zoe\u0308\xa0Ray"])
def test_find_id_ignores_normalization(stored, query):
    assert NameIndex(["other", stored]).find_id(query) == 1


def test_find_id_prefers_exact_match():
    names = ["Zoe\u0308", "Zoë", "'=a", "=a", "=b", "tis", "102"]
    index = NameIndex(names)
    assert [index.find_id(name) for name in names] == list(range(7))
    assert [index.find_id(name) for name in ("'=b", "'tis", "10²")] == [4, None, None]


@pytest.mark.parametrize(
    "source",
    [
        "Zoë\nSmith, Jo\nunknown\n",
        'Entity\n\nZoe\u0308\n"Smith, Jo"\nunknown',
        'Zoë,0.5\n"Smith, Jo",0.2\nunknown,0.1\n',
        ',entity\n0,Zoë\n1,"Smith, Jo"\n2,unknown\n',
        "Title\nscore;candidate\n0.5;Zoë\n0.2;Smith, Jo\n0.1;unknown\n",
        "Zoë\t1\nSmith, Jo\t2\nunknown\t3\n",
        ["Zoë", "Smith, Jo", "unknown"],
        pandas.DataFrame({"rank": [1, 2, 3], "entity": ["Zoë", "Smith, Jo", "unknown"]}),
    ],
)
def test_read_candidates_accepts_variant(tmp_path, source):
    if isinstance(source, str):
        source = write_file(tmp_path / "candidates.txt", source)
    assert read_candidates(source, NameIndex(ENTITIES)) == ["Zoë", "Smith, Jo", "unknown"]


def test_read_candidates_does_not_truncate_unknown_name(tmp_path):
    path = write_file(tmp_path / "candidates.txt", "2\nZoë, Jr\n")
    assert read_candidates(path, NameIndex(ENTITIES)) == ["2", "Zoë, Jr"]


def test_read_candidates_keeps_entity_that_resembles_heading(tmp_path):
    path = write_file(tmp_path / "candidates.txt", "name\nZoë\n".encode("cp1252"))
    names = read_candidates(path, NameIndex(ENTITIES), CsvOptions(encoding="cp1252"))
    assert names == ["name", "Zoë"]


VECTOR_SOURCES = {
    "frame": VECTORS,
    "names as index": VECTORS.set_index("name").rename_axis(None),
    "header": VECTORS.to_csv(index=False),
    "no header": VECTORS.to_csv(index=False, header=False, sep="\t"),
    "pandas index": VECTORS.to_csv(),
    "unnamed index": pandas.DataFrame(VECTORS[["x0", "x1"]].to_numpy(), ENTITIES).to_csv(),
    "diagnostics": VECTORS.assign(gate_1=[None, 1, 1, 1], quality_1=0.5).to_csv(index=False),
    "word2vec": "2 2\n" + VECTORS.to_csv(index=False, header=False, sep=" "),
    "name last": VECTORS[["x0", "x1", "name"]].to_csv(index=False),
    "unknown names": VECTORS.to_csv(index=False) + "other,8,9\n",
}


@pytest.mark.parametrize("variant", VECTOR_SOURCES)
def test_read_vectors_accepts_variant(tmp_path, variant):
    if isinstance(source := VECTOR_SOURCES[variant], str):
        source = write_file(tmp_path / "vectors.csv", source)
    ids, vectors = read_vectors(source, ENTITIES[::-1], 2)
    assert ids.tolist() == [3, 2, 1, 0]
    assert vectors == pytest.approx(VECTORS[["x0", "x1"]].to_numpy())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Zoë,1,2\nZoe\u0308,1,2\n", "line 2: .* already has a vector"),
        ("Zoë,1,2,3\n", "line 1: found 3 numbers, but emb_dim is 2"),
        ("2,1,2\nZoë,1,nan\n", "line 2: expected finite numbers"),
        ("2,1,2\nZoë,1,1e99\n", "line 2: expected finite numbers"),
        ("other,1,2\n", "names none"),
        ("", "names none"),
    ],
)
def test_read_vectors_refuses_invalid_table(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_vectors(write_file(tmp_path / "vectors.csv", content), ENTITIES, 2)


def test_exported_vectors_round_trip(run_cli):
    names = [
        "name",
        "=A1",
        "'=A1",
        "-5",
        "'tis",
        "tis",
        "007",
        "7",
        "nan",
        'say "hi"',
        "x;=1",
        "#a",
    ]
    facts = pandas.DataFrame([(a, "r", b) for a in names for b in names if a < b])
    options = {"model_name": "RGCN", "emb_dim": 4, "max_steps": 0, "backend": "torch"}
    source = neuralkg_sf.train(data_path=facts, output_dir="source", **options)
    expected = source.export().filter(regex="^x").to_numpy()
    for suffix in ("csv", "tsv", "json", "parquet"):
        run_cli("export", "source", "--output", f"vectors.{suffix}")
        ids, vectors = read_vectors(f"vectors.{suffix}", source.dataset.entities, 4)
        assert ids.tolist() == list(range(len(names)))
        assert vectors == pytest.approx(expected, abs=1e-6)
    run = neuralkg_sf.train(data_path=facts, initial_vectors="vectors.csv", **options)
    assert run.export("input").filter(regex="^x").to_numpy() == pytest.approx(expected, abs=1e-6)
