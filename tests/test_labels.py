"""Labels and types, and the tables of new facts and decisions."""

import json
from pathlib import Path

import pandas
import pytest
from pandas.testing import assert_frame_equal

import neuralkg_sf
from neuralkg_sf import UserError

FACTS = [
    *((f"Q{index}", "P1", f"T{index % 3}") for index in range(30)),
    *((f"Q{index}", "P2", f"Q{index + 3}") for index in range(27)),
]
TABLE = """id,label,type
Q0,Ada,person;author
Q1,Kim,person
Q2,Kim,person
Q3,Q4,person
T0,"Paris, France",town
T1,=Rome,town
P1,lives in,
Q99,Zed,person
"""


@pytest.fixture(scope="module")
def plain():
    return neuralkg_sf.load("pretrained").on(FACTS)


@pytest.fixture(scope="module")
def run(plain, tmp_path_factory):
    (path := tmp_path_factory.mktemp("labels") / "entities.csv").write_text(TABLE)
    return plain.with_entity_table(path)


def test_labels_select_the_same_answers_as_ids(plain, run):
    expected = plain.predict("Q0", "P1", keep_known=True)
    answers = run.predict("Ada", "lives in", keep_known=True)
    assert_frame_equal(answers.drop(columns="label"), expected)
    assert answers.iloc[0][["entity", "label"]].tolist() == ["T0", "Paris, France"]
    assert not plain.has_labels


def test_tables_of_triples_hold_ids_and_labels(run):
    row = run.score([("Ada", "lives in", "=Rome")]).iloc[0]
    assert row.iloc[:3].tolist() == ["Q0", "P1", "T1"]
    assert row.iloc[-3:].tolist() == ["Ada", "lives in", "=Rome"]
    row = run.predict_many([(None, "lives in", "Paris, France")], candidates=["Q1"])
    assert row[["tail", "entity", "label"]].values.tolist() == [["T0", "Q1", "Kim"]]
    assert row[["head", "head_label"]].isna().all(axis=None)


def test_id_has_priority_over_label(run):
    assert run.resolve("Q4", "lives in", "'=Rome") == ("Q4", "P1", "T1")


def test_ambiguous_label_lists_its_ids(run):
    with pytest.raises(UserError, match=r"'Kim' is ambiguous.*Q1 \(person\), Q2 \(person\)"):
        run.predict("Kim", "P1")
    with pytest.raises(UserError, match="row 2: The label 'Kim' is ambiguous"):
        run.score([("Ada", "P1", "T0"), ("Kim", "P1", "T0")])
    with pytest.raises(UserError, match="Did you mean 'Ada'"):
        run.predict("Adda", "P1")


def test_entity_type_restricts_answers(plain, run):
    assert set(run.predict("Q5", "P2", entity_type="town")["entity"]) == {"T0", "T1"}
    answers = run.predict("Q5", "P2", candidates=["Ada", "T0"], entity_type="author")
    assert answers["entity"].tolist() == ["Q0"]
    listed = run.complete(entity_type="author")
    assert len(listed) and (listed[["head", "tail"]] == "Q0").any(axis=1).all()
    with pytest.raises(UserError, match="Did you mean 'town'"):
        run.predict("Q5", "P2", entity_type="towns")
    with pytest.raises(UserError, match="needs types"):
        plain.predict("Q5", "P2", entity_type="town")


def test_types_limit_completion(plain):
    types = [(f"Q{index}", "", "robot" if index > 26 else "person") for index in range(30)]
    typed = plain.with_entity_table(types)
    robots = {"Q27", "Q28", "Q29"}  # None of them is a head of P2.
    assert robots & set(plain.complete(10**4, "P2")["head"])
    assert not robots & set(typed.complete(10**4, "P2")["head"])


def test_search_and_lists(run):
    assert run.search("q2", top_k=2)["entity"][0] == "Q2"
    assert run.search("PARIS").values.tolist() == [["T0", "Paris, France", ["town"], 10]]
    assert set(run.search("", entity_type="town")["entity"]) == {"T0", "T1"}
    assert run.search("no such name").empty
    assert run.list_relations().values.tolist() == [["P1", "lives in", 30], ["P2", "P2", 27]]
    assert run.list_types().values.tolist() == [["author", 1], ["person", 4], ["town", 2]]
    assert run.list_facts("Ada")["tail_label"].tolist() == ["Paris, France", "Q4"]
    assert run.list_queries("T0").values.tolist() == [[None, "P1", "T0"]]


def test_explain_edges_are_the_facts_of_explain(run):
    triple = ("Q6", "lives in", "Paris, France")
    paths, edges = run.explain(*triple), run.explain_edges(*triple)
    assert {*edges[["head", "relation", "tail"]].itertuples(index=False)} <= {*FACTS}
    assert len(paths) == edges["path"].nunique() > 0
    for index, steps in edges.groupby("path"):
        text = "Q6" + "".join(
            f" <-{step.relation_label}- {step.head_label}"
            if step.reversed
            else f" -{step.relation_label}-> {step.tail_label}"
            for step in steps.itertuples()
        )
        assert text == paths["path"][index]


@pytest.mark.parametrize(
    "text",
    [
        "Q0\tAda\tauthor\n",
        "My entities\nType;Name;ID\nauthor;Ada;Q0\n",
        "code,label,type\nQ0,Ada,\nQ0,,author\nQ0,Ada,author\n",
        ",entity,title,class,notes\n0,Q0,Ada,author,x\n",
    ],
)
def test_entity_table_layouts_give_the_same_result(plain, tmp_path, text):
    (tmp_path / "table.csv").write_text(text)
    found = plain.with_entity_table(tmp_path / "table.csv").search("Ada")
    assert found.values.tolist() == [["Q0", "Ada", ["author"], 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\nQ0,Ada\nQ0,Eve\n", "line 3: 'Q0' already has the label 'Ada'"),
        ("id,label\nT0,Paris, France\n", "line 2: expected at most 2 cells"),
        ("id,label\n,Ada\n", "line 2: expected an id"),
        ("Ada,Q0\n", "no id is an entity of the graph"),
        ("id,colour\nQ0,red\n", "Call them id, label and type"),
        ("id,label\n", "holds no labels"),
    ],
)
def test_invalid_entity_table_is_refused(plain, tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        plain.with_entity_table(tmp_path / "table.csv")


def test_entity_table_is_stored_with_a_run_and_its_descendants(run_cli):
    pandas.DataFrame(FACTS).to_csv("facts.csv", index=False, header=False)
    Path("entities.csv").write_text("Ada,Q0\n")
    flags = ["--data_path=facts.csv", "--entity_table=entities.csv", "--model_name=ComplEx"]
    flags += ["--emb_dim=4", "--max_steps=1", "--output_dir=run"]
    assert "no id is an entity" in run_cli("train", *flags, fails=True)
    assert not Path("run").exists()
    Path("entities.csv").write_text(TABLE)
    run_cli("train", *flags)
    Path("entities.csv").unlink()
    run_cli("train", "--checkpoint_dir=run", "--max_steps=1", "--output_dir=child")
    run_cli("ensemble", "run", "child", "--output_dir=both")
    query = ["--head=Ada", "--relation=lives in", "--entity_type=town", "--keep_known"]
    for path in ("run", "child", "both"):
        assert "Paris, France (T0)" in run_cli("predict", path, *query)
    for _ in range(2):
        run_cli("predict", "run", *query, "--output=out.json")
    assert {row["label"] for row in json.loads(Path("out.json").read_text())} == {
        "Paris, France",
        "=Rome",
    }


def test_add_facts_equals_a_graph_that_has_them(run):
    added = [("Q99", "P2", "Q0"), ("Q99", "knows", "Q5")]
    extended = run.add_facts([("Q99", "P2", "Ada"), *added, FACTS[0]])
    query = {"head": "Q99", "relation": "P1", "candidates": ["T0", "T1", "T2"]}
    expected = run.on([*FACTS, *added]).predict(**query, probability=False)
    assert_frame_equal(extended.predict(**query, probability=False), expected, atol=1e-4)
    assert len(extended.dataset.train) == len(FACTS) + 2
    assert extended.resolve("Zed")[0] == "Q99"
    assert len(run.dataset.train) == len(FACTS)


@pytest.mark.parametrize("heading", ["decision", "verdict"])
def test_add_facts_takes_only_accepted_rows(run, heading):
    rows = [("Q0", "T1", "accepted"), ("Q1", "T0", "Rejected"), ("Q2", "T0", "")]
    rows += [("Q3", "T1", "accepted"), ("Q3", "T1", "rejected"), ("new", "T1", "rejected")]
    table = pandas.DataFrame(rows, columns=["head", "tail", heading]).assign(relation="P1")
    extended = run.add_facts(table)
    assert len(extended.dataset.train) == len(FACTS) + 1
    assert extended.dataset.entities == run.dataset.entities
    assert extended.score([("Q0", "P1", "T1")])["known"][0]
    assert len(run.add_facts(table[1:3]).dataset.train) == len(FACTS)
    with pytest.raises(UserError, match="row 3: expected the decision accepted, rejected or none"):
        run.add_facts(table.replace("", "maybe"))


def test_add_facts_refuses_names_that_the_model_has_no_weights_for(demo_runs):
    person = ("Newcomer", "lives_in", "Northgate")
    assert demo_runs["NBFNet"].add_facts([person]).score([person])["known"][0]
    with pytest.raises(UserError, match="row 1: .* new entity 'Newcomer'.*--checkpoint_dir"):
        demo_runs["RGCN"].add_facts([person])
    with pytest.raises(UserError, match="new relation 'likes'"):
        demo_runs["NBFNet"].add_facts([("Uma Ashby", "likes", "Northgate")])


def test_added_fact_leaves_the_test_split(demo_runs):
    run = demo_runs["RGCN"]
    triple = run.ranks().iloc[:1, :3]
    assert run.add_facts(triple).ranks().merge(triple).empty
