"""DataFrames, lists, Parquet, JSON, Excel and RDF, and round trips through the file formats."""

import datetime
import json
import unicodedata

import openpyxl
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from table_files import COLUMNS, FACTS, read_facts, write_file

from neuralkg_sf import UserError
from neuralkg_sf.data.io import delimited
from neuralkg_sf.data.io.graphs import read_graph
from neuralkg_sf.data.io.triples import read_triples

FRAME = pandas.DataFrame(FACTS, columns=COLUMNS)
SPECIAL_NAMES = [
    "a, b",
    "a; b",
    '"Weird" Al',
    'say "hi"',
    "it's",
    "=1+1",
    "null",
    "NA",
    "1.0",
    "#1",
]
# A name with both a line break and delimiters can be indistinguishable from two stray quotes.
NAMES = st.one_of(
    st.sampled_from(SPECIAL_NAMES),
    st.text("ab \t,;|\"'#\\0.é東\u2028", min_size=1).map(str.strip).filter(bool),
    st.text("ab \n\"'#", min_size=1).map(str.strip).filter(bool),
)
WRITERS = {
    "comma.csv": lambda frame, path: frame.to_csv(path, index=False),
    "semicolon.csv": lambda frame, path: frame.to_csv(path, sep=";", encoding="utf-8-sig"),
    "facts.tsv.gz": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "facts.parquet": lambda frame, path: frame.to_parquet(path),
    "facts.jsonl": lambda frame, path: frame.to_json(
        path, orient="records", lines=True, force_ascii=False
    ),
    "facts.json": lambda frame, path: frame.to_json(path, orient="records"),
}


@pytest.mark.parametrize("file_name", WRITERS)
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    facts=st.lists(st.tuples(NAMES, NAMES, NAMES), min_size=1, max_size=6), is_large=st.booleans()
)
def test_table_round_trips(tmp_path_factory, file_name, facts, is_large):
    path = tmp_path_factory.getbasetemp() / file_name
    WRITERS[file_name](pandas.DataFrame(facts, columns=COLUMNS), path)
    with pytest.MonkeyPatch.context() as monkeypatch:
        if is_large:
            monkeypatch.setattr(delimited, "_MIN_ARROW_LENGTH", 0)
        assert read_facts(path) == facts


@pytest.mark.parametrize("seed", range(5))
def test_unquoted_tsv_round_trips(tmp_path, seed):
    names = pandas.Series(SPECIAL_NAMES).sample(36, replace=True, random_state=seed).tolist()
    facts = list(zip(names[::3], names[1::3], names[2::3], strict=True))
    text = "".join("\t".join(fact) + "\n" for fact in facts)
    assert read_facts(write_file(tmp_path / "facts.tsv", text)) == facts


FRAMES = {
    "plain": FRAME,
    "reordered": FRAME[["tail", "head", "relation"]],
    "categorical": FRAME.astype("category"),
    "binary": FRAME.map(str.encode),
    "unused columns": FRAME.assign(meta=[{"a": 1}] * 5, tags=[[1]] * 5, digest=[b"\xff"] * 5),
    "head as index": FRAME.set_index("head"),
    "duplicated index": FRAME.set_index("head", drop=False),
    "multi-index": FRAME.set_index(["head", "relation"]),
    "shuffled index": FRAME.set_axis([4, 2, 9, 1, 0]),
    "no headings": pandas.DataFrame(FACTS),
    "decomposed": FRAME.map(lambda name: unicodedata.normalize("NFD", f" {name}")),
}


@pytest.mark.parametrize("variant", FRAMES)
def test_read_graph_accepts_frame_and_parquet(tmp_path, variant):
    FRAMES[variant].to_parquet(tmp_path / "facts.parquet")
    assert read_facts(FRAMES[variant]) == read_facts(tmp_path / "facts.parquet") == FACTS


def test_read_graph_accepts_lists():
    for rows in (FACTS, iter(FACTS), FRAME.to_dict("records"), FRAME.to_numpy()):
        assert read_facts(rows) == FACTS


def test_numbers_become_names():
    frame = pandas.DataFrame({"h": [1, 2**60 + 1], "r": ["a", "a"], "t": [2.0, 2.5]})
    assert read_facts(frame) == [("1", "a", "2"), (str(2**60 + 1), "a", "2.5")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (FRAME.assign(tail=["a", None, "b", "c", "d"]), "DataFrame, row 2: expected a head"),
        ([FACTS[0], ("a", "r", ["b", "c"])], "row 2: the value in column 3"),
        ([FACTS[0], ("a", "r", b"\xff")], "row 2: the value in column 3"),
        ([FACTS[0], {"head": "a"}], "row 2: expected a tuple"),
        ([], "no triples"),
        (pandas.DataFrame(), "no triples"),
        ({"head": "a"}, "not dict"),
        (7, "not int"),
    ],
)
def test_invalid_object_is_refused(source, message):
    with pytest.raises(UserError, match=message):
        read_facts(source)


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("f.jsonl", '["a", "r", "b"]\n\n["a", "r",\n', "line 3: invalid JSON"),
        ("f.jsonl", '["a", "r", "b"]\n\n["a", "r", null]\n', "line 3: expected a head"),
        ("f.jsonl", "[" * 100_000, "line 1: invalid JSON"),
        ("f.json", '{"nodes": []}', "must hold a JSON array"),
        ("f.parquet", "a,r,b", "not a valid Parquet file"),
        ("f.xlsx", "a,r,b", "not a valid xlsx file"),
        ("f.csv.gz", "a,r,b", "Cannot read"),
        ("f.zip", "", "not supported"),
        ("f.nt", "<urn:a> <urn:p> <urn:b> .\n<urn:a> oops .\n", "line 2: invalid N-Triples"),
    ],
    ids=range(9),
)
def test_invalid_file_is_refused(tmp_path, file_name, content, message):
    with pytest.raises(UserError, match=message):
        read_facts(write_file(tmp_path / file_name, content))


def test_json_lines_keep_extra_columns(tmp_path):
    records = FRAME.assign(weight=range(5)).to_dict("records")
    table = read_triples(write_file(tmp_path / "f.jsonl", "\n\n".join(map(json.dumps, records))))
    assert (table.rows, table.line_numbers) == (FACTS, [1, 3, 5, 7, 9])
    assert table.extra_columns["weight"].tolist() == [0, 1, 2, 3, 4]


def test_workbook_reads_first_sheet_with_three_columns(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Exported on", "Monday"])
    sheet = workbook.create_sheet("Facts")
    for row in (["Title"], [], COLUMNS, *FACTS, [7, "on", datetime.date(2020, 1, 2)]):
        sheet.append([None, *row])
    workbook.save(tmp_path / "facts.xlsx")
    graph = read_graph(tmp_path / "facts.xlsx")
    assert graph.splits["train"] == [*FACTS, ("7", "on", "2020-01-02")]
    assert "only the sheet 'Facts' is read" in graph.warnings[0]


RDF_XML = """<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:u="urn:">
<rdf:Description rdf:about="urn:a"><u:p rdf:resource="urn:b"/><u:q xml:lang="fr">{}</u:q>
</rdf:Description></rdf:RDF>"""


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("f.nt", '\ufeff# note\n<urn:a> <urn:p> <urn:b> .\n<urn:a> <urn:q> "caf\\u00E9"@fr .\n'),
        ("f.nq", '<urn:a> <urn:p> <urn:b> <urn:g> .\n<urn:a> <urn:q> "café"@fr .\n'),
        ("f.ttl", '@prefix u: <urn:> .\nu:a u:p u:b ; u:q "café"@fr .\n'),
        ("f.trig", '@prefix u: <urn:> .\nu:g { u:a u:p u:b ; u:q "café"@fr . }\n'),
        ("f.rdf", RDF_XML.format("café")),
    ],
)
def test_rdf_formats_give_same_names(tmp_path, file_name, content):
    expected = [("urn:a", "urn:p", "urn:b"), ("urn:a", "urn:q", '"café"@fr')]
    assert read_facts(write_file(tmp_path / file_name, content)) == expected


def test_rdf_literal_keeps_datatype_and_nul(tmp_path):
    integer = '"007"^^<http://www.w3.org/2001/XMLSchema#integer>'
    path = write_file(tmp_path / "f.nt", f'_:b1 <urn:p> {integer} .\n_:b1 <urn:p> "a\0b" .\n')
    assert read_facts(path) == [("_:b1", "urn:p", integer), ("_:b1", "urn:p", '"a\\u0000b"')]


def test_anonymous_blank_nodes_have_reproducible_names(tmp_path):
    label = f"_:{'a' * 32}"
    path = write_file(tmp_path / "f.ttl", f"{label} <urn:p> [ <urn:q> <b> ], [] .\n")
    facts = read_facts(path)
    assert facts == read_facts(path)
    assert len({tail for head, _, tail in facts if head == label}) == 2


def test_rdf_xml_limits_nested_entities(tmp_path):
    def read_with_depth(depth):
        nested = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(depth))
        doctype = f'<!DOCTYPE rdf:RDF [<!ENTITY e0 "x">{nested}]>'
        return read_facts(write_file(tmp_path / "f.rdf", doctype + RDF_XML.format(f"&e{depth};")))

    assert read_with_depth(1)[1][2] == '"xxxxxxxxxx"@fr'
    with pytest.raises(UserError, match="XML entity 'e5' exceeds the limit"):
        read_with_depth(6)


def test_rdf_xml_does_not_load_external_entities(tmp_path):
    external = write_file(tmp_path / "external.txt", "external text")
    doctype = f'<!DOCTYPE rdf:RDF [<!ENTITY x SYSTEM "{external.as_uri()}">]>'
    with pytest.raises(UserError, match="invalid RDF/XML"):
        read_facts(write_file(tmp_path / "f.rdf", doctype + RDF_XML.format("&x;")))
