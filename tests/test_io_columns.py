"""The head, relation and tail columns are found correctly, or the error names `columns`."""

import pandas
import pytest
from table_files import (
    BIPARTITE,
    COLUMNS,
    FACTS,
    RING,
    format_rows,
    read_facts,
    reorder_columns,
    write_file,
)

from neuralkg_sf import UserError
from neuralkg_sf.data.io.tables import CsvOptions
from neuralkg_sf.data.io.triples import read_queries, read_triples

ID_RING = [(str(i % 15), str(i % 2), str((i + 1) % 15)) for i in range(30)]


@pytest.fixture(params=["file", "frame"])
def make_source(request, tmp_path):
    """Build a table from a header and a row template, as a CSV file or as a DataFrame."""

    def make(header, template, facts=RING):
        rows = [template.format(h=h, r=r, t=t).split(",") for h, r, t in facts]
        if request.param == "frame":
            return pandas.DataFrame(rows, columns=header.split(","))
        return write_file(tmp_path / "facts.csv", f"{header}\n{format_rows(rows)}")

    return make


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("Subject,Predicate,Object", "{h},{r},{t}"),
        ("tail,head,relation", "{t},{h},{r}"),
        ("head,relation,tail,source", "{h},{r},{t},book"),
        (":START_ID,:END_ID,:TYPE", "{h},{t},{r}"),
        ("name:START_ID(Person),since:int,:END_ID(Person),:TYPE", "{h},2020,{t},{r}"),
        ("_start,_end,_type", "{h},{t},{r}"),
        ("entity1,entity2,relation", "{h},{t},{r}"),
        ("e1,e2,rel", "{h},{t},{r}"),
        ("Source,Target,Type,Id,Label,Weight", "{h},{t},Directed,0,{r},1"),
        ("source,target,type", "{h},{t},{r}"),
        ("id,predicate,relation,subject,object", "x,{r},,{h},{t}"),
        ("subject_id,subject_label,predicate_id,object_id,source", "{h},x,{r},{t},y"),
        ("node1,label,node2", "{h},{r},{t}"),
        ("drug,relation,disease", "{h},{r},{t}"),
    ],
)
def test_known_headings_select_columns(make_source, header, template):
    assert read_facts(make_source(header, template)) == RING


@pytest.mark.parametrize(
    ("header", "template", "columns"),
    [
        ("drug,disease,effect", "{h},{t},{r}", ["drug", "effect", "disease"]),
        ("drug,effect,disease", "{h},{r},{t}", ["Drug", "Effect", "Disease"]),
        ("drug,disease,relation", "{h},{t},{r}", [1, 3, 2]),
        ("Source,Target,Type,Kind2", "{h},{t},Undirected,{r}", [1, 4, 2]),
        ("subject,verb,object,label", "{h},{r},{t},good", [1, 2, 3]),
        ("drug,relation,target,source", "{h},{r},{t},book", [1, 2, 3]),
        ("head,relation,tail,Head", "{h},{r},{t},x", [1, 2, 3]),
        ("n,x,y,z", "1,{t},{r},{h}", ["z", "y", "x"]),
    ],
)
def test_unknown_header_requires_columns(make_source, header, template, columns):
    source = make_source(header, template)
    for options in ({}, {"header": True}):
        with pytest.raises(UserError, match="et columns"):
            read_facts(source, **options)
    assert read_facts(source, columns=columns) == RING


def test_gephi_direction_is_not_a_relation(make_source):
    with pytest.raises(UserError, match="Set columns"):
        read_facts(make_source("Source,Target,Type", "{h},{t},Directed"))


def test_unknown_column_name_gets_suggestion(make_source):
    with pytest.raises(UserError, match="no column 'efect'. Did you mean 'effect'"):
        read_facts(make_source("a,effect,b", "{h},{r},{t}"), columns=["a", "efect", "b"])


@pytest.mark.parametrize("facts", [RING, RING[:6], BIPARTITE, ID_RING])
@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2)])
def test_statistics_refuse_wrong_column_order(tmp_path, facts, order):
    path = write_file(tmp_path / "facts.csv", format_rows(reorder_columns(facts, *order)))
    columns = [order.index(role) + 1 for role in range(3)]
    with pytest.raises(UserError, match=f"Set columns.* {' '.join(map(str, columns))} if so"):
        read_facts(path)
    assert read_facts(path, columns=columns) == facts


@pytest.mark.parametrize(
    "facts",
    [
        BIPARTITE,
        ID_RING,
        [(f"n{i % 5}", f"r{i % 41}", f"n{i % 4}") for i in range(200)],
        [(str(i % 5), str(i % 41), str(i % 4)) for i in range(200)],
        [("Q1", "P1", "Q2"), *((f"Q1{i}", "P2", f"Q1{i + 1}") for i in range(9))],
        [("e1", "r", "e2"), ("e2", "r", "e3"), ("e3", "r", "e1")],
        [("Rex", "type", "dog"), ("Tom", "likes", "fish")],
    ],
)
def test_statistics_accept_default_order(tmp_path, facts):
    assert read_facts(write_file(tmp_path / "facts.csv", format_rows(facts))) == facts


def test_header_false_keeps_unusual_first_row(tmp_path):
    facts = [("drug", "effect", "disease"), *RING]
    assert read_facts(write_file(tmp_path / "f.csv", format_rows(facts)), header=False) == facts


def test_fourth_column_without_header_requires_columns(tmp_path):
    path = write_file(tmp_path / "facts.csv", format_rows(end=",0.9\n"))
    with pytest.raises(UserError, match="line 1.*set columns"):
        read_facts(path)
    table = read_triples(path, CsvOptions(columns=[1, 2, 3]))
    assert (table.rows, table.extra_columns.to_dict("list")) == (FACTS, {"column_4": ["0.9"] * 5})


def test_extra_columns_keep_dtypes_and_follow_rows():
    frame = pandas.DataFrame([FACTS[0], (None,) * 3, FACTS[1]], columns=COLUMNS, index=[7, 7, 3])
    table = read_triples(frame.assign(weight=[0.5, None, 2.0], tags=[["a"], None, []]))
    assert (table.rows, table.line_numbers, table.origin) == (FACTS[:2], [1, 3], "The DataFrame")
    assert table.extra_columns.to_dict("list") == {"weight": [0.5, 2.0], "tags": [["a"], []]}
    assert read_triples(FACTS).extra_columns.shape == (5, 0)


@pytest.mark.parametrize(
    "source",
    [
        "a,r,?\n,r,b\n",
        "a,r\n?,r,b\n",
        "Tail;Relation;Head\n;r;a\nb;r;\n",
        [("a", "r", None), (None, "r", "b")],
        [["a", "r"], ["?", "r", "b"]],
        [{"head": "a", "relation": "r", "id": 1}, {"relation": "r", "tail": "b", "id": 2}],
    ],
)
def test_read_queries_marks_missing_end(tmp_path, source):
    if isinstance(source, str):
        source = write_file(tmp_path / "queries.csv", source)
    assert read_queries(source).rows == [("a", "r", None), (None, "r", "b")]


@pytest.mark.parametrize("content", [",r,a\n,r,b\n", "relation,tail\nr,a\nr,b\n"])
def test_read_queries_accepts_only_head_queries(tmp_path, content):
    queries = read_queries(write_file(tmp_path / "queries.csv", content))
    assert queries.rows == [(None, "r", "a"), (None, "r", "b")]


@pytest.mark.parametrize("row", [("a", "r", "b"), (None, "r", "?"), ("a", None, None)])
def test_read_queries_names_invalid_row(row):
    with pytest.raises(UserError, match="The list, row 2: a query needs"):
        read_queries([("a", "r", None), row])
