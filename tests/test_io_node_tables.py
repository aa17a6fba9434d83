"""The edges, features and labels tables of a graph for node classification."""

import pandas
import pytest
from table_files import write_file

from neuralkg_sf import UserError
from neuralkg_sf.data.io.node_tables import read_node_tables


def make_frames(nodes):
    return {
        "features": pandas.DataFrame({"paper": nodes, "a": [2, 0, 9], "b": [0.5, 1.5, 2.5]}),
        "edges": pandas.DataFrame({"source": nodes[:2], "target": nodes[1:], "weight": [7, 8]}),
        "labels": pandas.DataFrame({"node": nodes, "label": ["art", None, "law"]}),
    }


def assert_tables_match(directory, nodes):
    tables = read_node_tables(directory)
    assert (tables.nodes, tables.labels) == (nodes, {0: "art", 2: "law"})
    assert tables.features.tolist() == [[2, 0.5], [0, 1.5], [9, 2.5]]
    assert (tables.edges.tolist(), tables.edge_features.tolist()) == ([[0, 1], [1, 2]], [[7], [8]])


WRITERS = {
    "header": lambda frame, stem: frame.to_csv(f"{stem}.csv", index=False),
    "no header": lambda frame, stem: frame.to_csv(f"{stem}.csv", index=False, header=False),
    "pandas index": lambda frame, stem: frame.to_csv(f"{stem}.csv"),
    "index saved twice": lambda frame, stem: frame.reset_index(names="Unnamed: 0").to_csv(
        f"{stem}.csv"
    ),
    "R": lambda frame, stem: frame.set_axis(frame.index + 1).to_csv(f"{stem}.csv", na_rep="NA"),
    "parquet": lambda frame, stem: frame.set_index(frame.columns[0]).to_parquet(f"{stem}.parquet"),
    "xlsx": lambda frame, stem: frame.to_excel(f"{stem}.xlsx"),
    "jsonl": lambda frame, stem: frame.to_json(f"{stem}.jsonl", orient="records", lines=True),
}


@pytest.mark.parametrize("nodes", [["Zoë", "b c", "NA"], ["2", "0", "1"]])
@pytest.mark.parametrize("variant", WRITERS)
def test_read_node_tables_accepts_variant(tmp_path, variant, nodes):
    for stem, frame in make_frames(nodes).items():
        WRITERS[variant](frame, tmp_path / stem)
    assert_tables_match(tmp_path, nodes)


@pytest.fixture
def directory(tmp_path):
    for stem, frame in make_frames(["Zoë", "b c", "d"]).items():
        WRITERS["header"](frame, tmp_path / stem)
    return tmp_path


@pytest.mark.parametrize(
    ("stem", "content"),
    [
        ("edges", "weight,to,from\n7,b c,Zoë\n8,d,b c\n"),
        ("edges", "Zoe\u0308,b\xa0c,7\nb c,d,8\n"),
        ("features", ",0,1\nZoe\u0308,2,.5\nb\xa0c,0,1.5\nd,9,2.5\n"),
        ("features", "a,node,b\n2,Zoë,.5\n0,b c,1.5\n9,d,2.5\n"),
        ("labels", "remark,label,node\nchecked,art,Zoë\n,law,d\n"),
        ("labels", "Title\nZoë,art\nb c\nd,law\nd,law\n"),
    ],
)
def test_read_node_tables_matches_names_across_tables(directory, stem, content):
    write_file(directory / f"{stem}.csv", content)
    assert_tables_match(directory, ["Zoë", "b c", "d"])


def test_unnamed_index_of_features_may_hold_node_ids(tmp_path):
    frames = make_frames(["0", "1", "2"])
    frames["features"].set_index("paper").rename_axis(None).to_csv(tmp_path / "features.csv")
    for stem in ("edges", "labels"):
        WRITERS["header"](frames[stem], tmp_path / stem)
    assert_tables_match(tmp_path, ["0", "1", "2"])


def test_na_is_a_class_in_formats_with_nulls(directory):
    (directory / "labels.csv").unlink()
    write_file(directory / "labels.jsonl", '["d", "NA"]\n["b c", null]\n')
    assert read_node_tables(directory).labels == {2: "NA"}


@pytest.mark.parametrize(
    ("stem", "content", "message"),
    [
        ("edges", "Zoe,d\nd,b c\n", "line 1: the node 'Zoe' has no features"),
        ("labels", "Zoe,art\nd,art\n", "line 1: the node 'Zoe' has no features"),
        ("labels", "d,art\nd,law\n", "line 2: 'd' has more than one label"),
        ("labels", "d,art,law\n", "line 1: 'd' has more than one label"),
        ("features", "Zoë,1,2\nb c,1\nd,1,2\n", "line 2: expected finite numbers"),
        ("features", "Zoë,1\nZoe\u0308,1\n", "line 1: 'Zoë' has features on a later line"),
        ("edges", "", "holds no rows"),
    ],
)
def test_invalid_node_table_names_line(directory, stem, content, message):
    write_file(directory / f"{stem}.csv", content)
    with pytest.raises(UserError, match=message):
        read_node_tables(directory)
