"""Predicting, explaining, exporting and evaluating a run, on its own graph and on others."""

import json
import pickle
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas
import pytest
import torch
from pandas.testing import assert_frame_equal

import neuralkg_sf
from neuralkg_sf import UserError
from neuralkg_sf.inference.explanations import compute_edge_support
from neuralkg_sf.inference.names import triples_to_frame


@pytest.fixture(params=["NBFNet", "RGCN"])
def run(request, demo_runs):
    return demo_runs[request.param]


def get_facts(run, *splits):
    return triples_to_frame(
        run.dataset, torch.cat([getattr(run.dataset, split) for split in splits])
    )


def get_all_facts(run):
    return get_facts(run, "train", "valid", "test")


@pytest.mark.parametrize(("given", "predicted"), [("head", "tail"), ("tail", "head")])
def test_predict_agrees_with_ranks_and_filters_all_splits(run, given, predicted):
    known, ranks = get_all_facts(run), run.ranks()
    for fact in ranks[ranks["direction"] == predicted].head(5).to_dict("records"):
        query = {given: fact[given], "relation": fact["relation"], "top_k": 10**6}
        everything, new = run.predict(**query, keep_known=True), run.predict(**query)
        answers = set(
            known[(known[given] == fact[given]) & (known["relation"] == fact["relation"])][
                predicted
            ]
        )
        assert set(everything[everything["known"]]["entity"]) == answers
        assert set(new["entity"]) == set(run.dataset.entities) - answers
        assert new["score"].is_monotonic_decreasing
        true_score = everything.set_index("entity")["score"][fact[predicted]]
        assert 1 + (new["score"] > true_score).sum() == fact["rank"]
        assert len(new) + 1 == fact["candidates"]


def test_score_agrees_with_predict(run):
    for row in run.score(get_facts(run, "test").head(3)).itertuples():
        options = {"relation": row.relation, "keep_known": True}
        as_tail = run.predict(head=row.head, candidates=[row.tail], **options)
        as_head = run.predict(tail=row.tail, candidates=[row.head], **options)
        assert [*as_tail["score"], *as_head["score"]] == pytest.approx(
            [row.score, row.inverse_score], abs=1e-4
        )


def test_predict_reads_query_and_candidate_files(run, run_cli, tmp_path):
    person, other = (
        get_facts(run, "test").query("relation == 'sibling_of'").iloc[0][["head", "tail"]]
    )
    (tmp_path / "queries.csv").write_text(f"{person},lives_in,?\n,sibling_of,{person}\n")
    (tmp_path / "allowed.txt").write_text(f"Entity\nNorthgate\n\n{other}\n")
    options = ["--candidates", "allowed.txt", "--keep_known", "--top_k", 1, "--format", "json"]
    rows = json.loads(run_cli("predict", run.path, "--queries", "queries.csv", *options))
    assert [(row["head"], row["tail"], row["entity"]) for row in rows] == [
        (person, None, "Northgate"),
        (None, person, other),
    ]
    (tmp_path / "pairs.csv").write_text(f"Relation;Tail\nsibling_of;{person}\n")
    assert (
        json.loads(run_cli("predict", run.path, "--queries", "pairs.csv", *options))[0]["entity"]
        == other
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--head Northgat --relation lives_in",
            "Unknown entity 'Northgat'. Did you mean 'Northgate'",
        ),
        ("--tail Northgate --relation LivesIn", "Did you mean 'lives_in'"),
        ("--relation lives_in", "either a head or a tail"),
        ("--tail Northgate --relation lives_in --top_k 0", "at least 1"),
        ("--tail Northgate --relation lives_in --output out.xls", "format of out.xls"),
        ("--tail Northgate --relation lives_in --format csv --output .", "not a regular file"),
        ("--queries nowhere.csv", "Cannot read nowhere.csv"),
    ],
)
def test_predict_rejects_invalid_arguments(demo_runs, run_cli, flags, message):
    assert message in run_cli("predict", demo_runs["RGCN"].path, *flags.split(), fails=True)


def test_explain_finds_the_rules_of_the_demo_graph(demo_runs):
    run = demo_runs["NBFNet"]
    train = set(map(tuple, get_facts(run, "train").values))
    held_out = get_facts(run, "valid", "test").query("relation == 'grandparent_of'").head(12)
    for head, relation, tail in held_out.values:
        paths = run.explain(head, relation, tail, top_k=30)
        assert paths["support"].is_monotonic_decreasing and (paths["support"] > 0).all()
        for path in paths.itertuples():
            nodes, arrows = (re.split(r" (<?-\w+->?) ", path.path)[start::2] for start in (0, 1))
            assert (nodes[0], nodes[-1], len(path.gates)) == (head, tail, path.hops + 1)
            for a, arrow, b in zip(nodes, arrows, nodes[1:], strict=False):
                assert ((b, arrow[2:-1], a) if arrow[0] == "<" else (a, arrow[1:-2], b)) in train
        # The demo graph's rules give several derivations. The first path must be a sound one.
        assert (
            compute_confidence(run, re.findall(r" (<?-\w+->?) ", paths["path"][0]), relation) > 0.95
        )


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_explain_ranks_the_only_derivation_first(tmp_path, seed):
    facts = []
    for index in range(40):
        head, middle, tail = (f"{role}{index}" for role in "abc")
        facts += [(head, "parent_of", middle), (middle, "parent_of", tail)]
        facts += [(head, "grandparent_of", tail)] * (index >= 5)
    frame = pandas.DataFrame(facts, columns=["head", "relation", "tail"])
    run = neuralkg_sf.train(
        data_path=frame, output_dir=tmp_path, num_layers=2, max_steps=60, seed=seed
    )
    for index in range(5):
        paths = run.explain(f"a{index}", "grandparent_of", f"c{index}")
        assert paths["path"][0] == f"a{index} -parent_of-> b{index} -parent_of-> c{index}"


def compute_confidence(run, arrows, relation):
    """Return the fraction of the pairs joined by such a path that have `relation`."""
    known, pairs = get_all_facts(run), None
    for arrow in arrows:
        ends = ["tail", "head"] if arrow[0] == "<" else ["head", "tail"]
        step = known[known["relation"] == arrow.strip("<->")][ends].values.tolist()
        pairs = step if pairs is None else {(a, c) for a, b in pairs for b2, c in step if b == b2}
    true = set(map(tuple, known.values))
    return sum((a, relation, b) in true for a, b in pairs) / len(pairs)


def test_edge_support_sums_to_score_difference(demo_runs):
    run = demo_runs["RGCN"]
    model, graph, triple = neuralkg_sf.load(run.path).model, run.dataset.graph, run.dataset.test[0]
    model.stack.gate.mode = "open"  # No gradient flows through a quality.
    full, none = (
        model.encode(graph, None, torch.full((len(graph.source),), weight)).score(
            *triple[:2, None], triple[None, 2:]
        )
        for weight in (1.0, 0.0)
    )
    assert compute_edge_support(model, graph, triple).sum() == pytest.approx(
        (full - none).item(), rel=0.05
    )


def test_explain_lists_incident_facts_for_entity_models(demo_runs, run_cli):
    run = demo_runs["RGCN"]
    head, relation, tail = get_facts(run, "test").iloc[0]
    found = run.explain(head, relation, tail)
    assert len(found.merge(get_facts(run, "train"))) == 5
    assert found[["head", "tail"]].isin([head, tail]).any(axis=1).all()
    assert found["support"].abs().is_monotonic_decreasing
    best = run.predict(tail=tail, relation=relation)["entity"][0]
    assert f"{best} -{relation}-> {tail}" in run_cli(
        "explain", run.path, "--tail", tail, "--relation", relation
    )


def test_export_reproduces_scores_and_gates(demo_runs):
    run = demo_runs["RGCN"]
    table, relations = run.export().set_index("name"), run.export("relations").set_index("name")
    row, vectors = run.score(get_facts(run, "test").head(1)).iloc[0], table.filter(regex=r"^x")
    product = vectors.loc[row["head"]] * relations.loc[row["relation"]] * vectors.loc[row["tail"]]
    assert product.sum() == pytest.approx(row["score"], abs=1e-4)
    for layer, w in enumerate(run.model.stack.gate.w.tolist(), 1):
        expected = torch.tensor(table[f"quality_{layer}"].tolist()).mul(w).sigmoid()
        assert table[f"gate_{layer}"].tolist() == pytest.approx(expected.tolist(), abs=1e-5)


def test_export_without_entity_embeddings_requires_query(demo_runs):
    run = demo_runs["NBFNet"]
    with pytest.raises(UserError, match="under a query"):
        run.export()
    table = run.export(tail="Northgate", relation="lives_in")
    assert table[table["quality_1"].notna()]["name"].tolist() == ["Northgate"]
    assert (table[table["quality_2"].isna()]["gate_2"] == 1).all()


@pytest.mark.parametrize("file", ["vectors.csv", "vectors.parquet"])
def test_export_round_trips_through_initial_vectors(demo_runs, run_cli, tmp_path, file):
    source = demo_runs["RGCN"]
    run_cli("export", source.path, "--output", file)
    options = {"model_name": "CompGCN", "emb_dim": 32, "max_steps": 0}
    run = neuralkg_sf.train(initial_vectors=file, output_dir="run", **options)
    assert_frame_equal(
        run.export("input").filter(regex="^x|name"), source.export().filter(regex="^x|name")
    )
    with pytest.raises(UserError, match="32 numbers, but emb_dim is 8"):
        neuralkg_sf.train(initial_vectors=file, **options | {"emb_dim": 8})
    # The last is another name, though Unicode counts it as compatible with Northgate.
    names = ("Northgate", "Elsewhere", "Uma\N{NO-BREAK SPACE}Ashby", "Nor\u1d57\u02b0gate")
    some = pandas.DataFrame([[name, *range(32)] for name in names])
    some.iloc[-1, 1:] = 7
    run = neuralkg_sf.train(initial_vectors=some, output_dir="some", **options)
    for name in ("Northgate", "Uma Ashby"):
        assert run.model.entity_embeddings[run.dataset.entities.index(name)].tolist() == [
            *range(32)
        ]


def test_on_accepts_new_entities_only_for_inductive_models(demo_runs, run_cli, tmp_path):
    run = demo_runs["NBFNet"]
    (tmp_path / "other").mkdir()
    for split in ("train", "valid", "test"):
        # Without one relation, so that the others would get other ids if not matched by name.
        renamed = get_facts(run, split).query("relation != 'aunt_or_uncle_of'")
        renamed[["head", "tail"]] = renamed[["head", "tail"]].map(lambda name: name[::-1])
        renamed.to_csv(tmp_path / f"other/{split}.csv", index=False)
    assert (
        json.loads(run_cli("evaluate", run.path, "--data_path", "other", "--json"))["Test|mrr"]
        > 0.7
    )
    assert "new entities" in run_cli(
        "evaluate", demo_runs["RGCN"].path, "--data_path", "other", fails=True
    )
    family = pandas.DataFrame(
        [("A", "parent_of", "B"), ("B", "parent_of", "C"), ("D", "lives_in", "E")]
    )
    assert (
        run.on(family).predict(head="A", relation="grandparent_of", candidates=["C", "D", "E"])[
            "entity"
        ][0]
        == "C"
    )
    with pytest.raises(UserError, match="relation 'likes'"):
        run.on(pandas.DataFrame([("A", "likes", "B")]))


def test_evaluate_by_relation_and_ranks_agree_with_metrics(run, run_cli, tmp_path):
    metrics = json.loads(
        run_cli("evaluate", run.path, "--json", "--by_relation", "--ranks", "ranks.csv")
    )
    parts, ranks = (
        pandas.DataFrame(metrics["Test|by_relation"]),
        pandas.read_csv(tmp_path / "ranks.csv"),
    )
    assert len(parts) == 12
    assert (parts["mrr"] * parts["queries"]).sum() / len(ranks) == pytest.approx(
        metrics["Test|mrr"]
    )
    assert (1 / ranks["rank"]).mean() == pytest.approx(run.metrics["Test|mrr"])


def test_predict_works_after_moving_run_and_deleting_data(demo_runs, run_cli, tmp_path):
    get_all_facts(demo_runs["RGCN"]).to_csv(tmp_path / "facts.csv", index=False)
    run_cli("train", "--data_path", "facts.csv", "--output_dir", "run", "--max_steps", 3)
    query = ["--tail", "Northgate", "--relation", "lives_in"]
    before = run_cli("predict", "run", *query)
    (tmp_path / "facts.csv").unlink()
    shutil.move(tmp_path / "run", tmp_path / "elsewhere")
    config = tmp_path / "elsewhere/config.yaml"
    config.write_text(config.read_text().replace("accelerator: auto", "accelerator: gpu"))
    assert run_cli("predict", "elsewhere", *query) == before


def test_load_and_predict_import_no_training_library_and_change_no_setting(demo_runs):
    script = f"""
import sys, torch, neuralkg_sf, neuralkg_sf.memory
neuralkg_sf.memory.ctypes = None  # Tuning the allocator now raises.
def get_settings():
    return torch.get_rng_state().tolist(), torch.get_num_threads(), torch.is_grad_enabled()
before = get_settings()
neuralkg_sf.load({str(demo_runs["RGCN"].path)!r}).predict(tail="Northgate", relation="lives_in")
assert get_settings() == before
print({{"pytorch_lightning", "torch_geometric", "torch._dynamo"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_threads_predict_on_a_newly_loaded_run(run):
    barrier, queries = threading.Barrier(4), get_facts(run, "test").head(4).to_dict("records")

    def answer(loaded, query):
        return loaded.predict(query["head"], query["relation"], keep_known=True)

    def wait_and_answer(query):
        barrier.wait()
        return answer(shared, query)

    shared = neuralkg_sf.load(run.path)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(wait_and_answer, queries))
    for query, result in zip(queries, results, strict=True):
        assert_frame_equal(result, answer(run, query))
        assert_frame_equal(result, answer(shared, query))


def test_run_can_be_pickled_after_predict(run):
    query = {"tail": "Northgate", "relation": "lives_in"}
    expected = run.predict(**query)
    assert_frame_equal(pickle.loads(pickle.dumps(run)).predict(**query), expected)


def test_false_fact_is_not_its_own_evidence(run):
    graph, fact = get_facts(run, "train"), ("Northgate", "parent_of", "Uma Ashby")
    absent = run.on(graph)
    present = run.on([*graph.itertuples(index=False, name=None), fact, fact])
    expected = absent.score([fact]).assign(known=True)
    assert_frame_equal(present.score([fact]), expected, atol=1e-4)
    listed = present.predict(*fact[:2], keep_known=True, candidates=[fact[2]])
    assert listed["score"][0] == pytest.approx(expected["score"][0], abs=1e-4)
    assert_frame_equal(present.explain(*fact), absent.explain(*fact), atol=1e-4)


def test_predict_many_and_score_accept_lists(demo_runs):
    run = demo_runs["RGCN"]
    expected = run.predict(tail="Northgate", relation="lives_in", top_k=2)
    for query in ((None, "lives_in", "Northgate"), {"relation": "lives_in", "tail": "Northgate"}):
        assert_frame_equal(run.predict_many([query], top_k=2)[expected.columns], expected)
    scored = run.score([(entity, "lives_in", "Northgate") for entity in expected["entity"]])
    assert scored["inverse_score"].tolist() == pytest.approx(expected["score"].tolist(), abs=1e-4)


def test_predict_many_and_score_keep_extra_columns(demo_runs):
    run, extra = demo_runs["RGCN"], {"id": [7, 8, 9], "score": ["a", "b", "c"]}
    triples = get_facts(run, "test").head(3).assign(**extra).set_axis([5, 5, 2])
    scored, answers = run.score(triples), run.predict_many(triples.drop(columns="tail"), top_k=2)
    assert scored[["id", "input_score"]].to_dict("list") == {
        "id": extra["id"],
        "input_score": extra["score"],
    }
    assert scored["score"].tolist() == run.score(triples.iloc[:, :3])["score"].tolist()
    assert answers["id"].tolist() == [7, 7, 8, 8, 9, 9]
    assert answers["head"].tolist() == triples["head"].repeat(2).tolist()


def test_unknown_names_are_reported_by_row(demo_runs, run_cli, tmp_path):
    run = demo_runs["RGCN"]
    rows = [
        (None, "lives_in", "Northgate"),
        (None, "lives_in", "Northgat"),
        ("Uma Ashby", "x", "?"),
    ]
    with pytest.raises(UserError, match=r"row 2: Unknown entity 'Northgat'.* 3 \('x'\)"):
        run.predict_many(rows)
    (tmp_path / "triples.csv").write_text("head,relation,tail\n\nUma Ashby,likes,Northgate\n")
    error = run_cli("predict", run.path, "--triples", "triples.csv", fails=True)
    assert "triples.csv, line 3: Unknown relation 'likes'" in error


@pytest.mark.parametrize("encoding", ["UTF-8", "utf8", "Latin-1", "UTF_16"])
def test_predict_accepts_encoding_spellings(demo_runs, run_cli, tmp_path, encoding):
    files = {
        "data_path": "Zoë,parent_of,Bo\nBo,parent_of,René\n",
        "queries": "Zoë,grandparent_of,?\n",
        "candidates": "René\n",
    }
    for name, text in files.items():
        (tmp_path / f"{name}.csv").write_text(text, encoding)
    flags = [f"--{name}={name}.csv" for name in files]
    assert "René" in run_cli("predict", demo_runs["NBFNet"].path, *flags, "--encoding", encoding)


def test_reader_warnings_go_to_stderr(demo_runs, tmp_path, capsys):
    run, path = demo_runs["NBFNet"], tmp_path / "titled.csv"
    for read, tail in ((run.score, "Northgate"), (run.on, "Northgate"), (run.predict_many, "?")):
        path.write_text(f"My title\nhead,relation,tail\nUma Ashby,lives_in,{tail}\n")
        capsys.readouterr()
        read(path)
        stdout, stderr = capsys.readouterr()
        assert "My title" in stderr and not stdout


@pytest.mark.parametrize("limit", ["--limit_test_batches=0.1", "--limit_test_batches=2"])
def test_evaluate_limit_applies_to_ranks_and_by_relation(demo_runs, run_cli, tmp_path, limit):
    run, flags = demo_runs["RGCN"], ["--eval_bs=5", "--calc_hits=2", "--by_relation", "--json"]
    metrics = json.loads(run_cli("evaluate", run.path, limit, *flags, "--ranks", "ranks.csv"))
    ranks = pandas.read_csv(tmp_path / "ranks.csv")["rank"]
    parts = pandas.DataFrame(metrics["Test|by_relation"])
    assert len(ranks) == parts["queries"].sum() == 2 * metrics["Test|triples"]
    assert metrics["Test|triples"] < len(run.dataset.test)
    assert (1 / ranks).mean() == pytest.approx(metrics["Test|mrr"])
    hits = (parts["hits@2"] * parts["queries"]).sum() / len(ranks)
    assert hits == pytest.approx(metrics["Test|hits@2"])


def test_evaluate_among_candidates(demo_runs, run_cli, tmp_path):
    run = demo_runs["RGCN"]
    towns = sorted(set(get_all_facts(run).query("relation == 'lives_in'")["tail"]))
    (tmp_path / "towns.txt").write_text("\n".join(towns))
    flags = ["--candidates", "towns.txt", "--ranks", "ranks.csv"]
    metrics = json.loads(run_cli("evaluate", run.path, *flags, "--json"))
    ranks = pandas.read_csv(tmp_path / "ranks.csv")
    held_out = get_facts(run, "test").query("relation == 'lives_in'")
    assert len(ranks) == metrics["Test|queries"] == len(held_out) > 0
    assert set(ranks["direction"]) == {"tail"} and set(ranks["candidates"]) == {len(towns)}
    assert (1 / ranks["rank"]).mean() == pytest.approx(metrics["Test|mrr"])
    assert f"among {len(towns)} candidates" in metrics["protocol"]
    assert run.evaluate().items() <= run.evaluate(candidates=run.dataset.entities).items()
    with pytest.raises(UserError, match="among the candidates"):
        run.evaluate(candidates=[])


def test_evaluate_states_its_protocol(demo_runs, run_cli):
    run = demo_runs["RGCN"]
    first_line = run_cli("evaluate", run.path).splitlines()[0]
    assert f"among all {run.dataset.num_entities} entities; filtered by all splits" in first_line


def test_predict_split_agrees_with_ranks(run, run_cli, tmp_path):
    run_cli("predict", run.path, "--split", "test", "--top_k", 3, "--output", "answers.csv")
    answers, ranks = pandas.read_csv(tmp_path / "answers.csv"), run.ranks()
    assert len(answers) == 3 * len(ranks)
    correct = answers[answers["correct"]]
    assert (
        correct["entity"] == correct["tail"].where(correct["direction"] == "tail", correct["head"])
    ).all()
    keys = ["head", "relation", "tail", "direction"]
    merged = ranks.merge(correct, "left", on=keys, suffixes=("", "_listed"))
    expected = merged["rank"].clip(upper=4)
    assert (merged["rank_listed"].fillna(4) - expected).abs().mean() < 0.02  # Ties may differ.


def test_repr_describes_model_data_and_metrics(demo_runs):
    run = demo_runs["RGCN"]
    for part in ("RGCN", f"{run.dataset.num_entities} entities", f"{run.metrics['Test|mrr']:.4f}"):
        assert part in repr(run)
    assert "MRR" not in repr(run.on(get_facts(run, "train")))


def test_report_writes_the_page(demo_runs, tmp_path):
    page = demo_runs["RGCN"].report(tmp_path / "report")
    assert page == tmp_path / "report/index.html"
    assert "RGCN" in page.read_text()
