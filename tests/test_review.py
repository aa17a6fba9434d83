"""Probabilities, and the lists of a whole graph's missing and wrong facts."""

import inspect
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_pages import ROOT
from pandas.testing import assert_frame_equal

import neuralkg_sf
from neuralkg_sf import Predictor, UserError
from neuralkg_sf.data.splitting import has_mirror
from neuralkg_sf.inference import calibrated_run, deadline
from neuralkg_sf.inference.calibration import bin_probabilities, compute_calibration_error
from neuralkg_sf.inference.names import TRIPLE_COLUMNS, triples_to_frame
from neuralkg_sf.runs.directory import PRETRAINED_PATH

NEW_FAMILY = ROOT / "config/demo/new_family.csv"
MISSING_FACTS = {
    ("Ada Larkin", "grandparent_of", "June Larkin"),
    ("Ivo Larkin", "lives_in", "Eastmere"),
    ("Ben Larkin", "grandparent_of", "Gus Larkin"),
}
WRONG_FACT = ("Hana Larkin", "lives_in", "Southfold")


@pytest.fixture(scope="module")
def pretrained():
    return neuralkg_sf.load("pretrained")


@pytest.fixture
def run_path(demo_runs, tmp_path):
    return shutil.copytree(demo_runs["RGCN"].path, tmp_path / "run")


def list_triples(table):
    return list(table[TRIPLE_COLUMNS].itertuples(index=False, name=None))


def list_split(run, split):
    return triples_to_frame(run.dataset, getattr(run.dataset, split))


def make_false_facts(run, split, seed=0):
    """Return a split's triples with their tails shuffled within each relation, if then unknown."""
    facts = pandas.concat([list_split(run, split)] * 3, ignore_index=True)
    shuffle = np.random.default_rng(seed).permutation
    facts["tail"] = facts.groupby("relation")["tail"].transform(lambda x: shuffle(x.tolist()))
    return facts[~run.score(facts, probability=False)["known"]]


@pytest.mark.parametrize("model_name", ["NBFNet", "RGCN"])
def test_probability_is_the_same_in_every_method(demo_runs, model_name):
    run = demo_runs[model_name]
    listed = run.complete(3)
    assert run.score(listed.iloc[:, :3])["probability"].tolist() == pytest.approx(
        listed["probability"].tolist(), abs=1e-4
    )
    head, relation, tail, probability = listed.iloc[0]
    as_tail = run.predict(head, relation, candidates=[tail])
    as_head = run.predict_many([(None, relation, tail)], candidates=[head])
    assert [*as_tail["probability"], *as_head["probability"]] == pytest.approx(
        [probability] * 2, abs=1e-4
    )
    assert_frame_equal(
        run.predict(head, relation, probability=False),
        run.predict(head, relation).drop(columns="probability"),
    )


@pytest.mark.parametrize("has_negatives", [False, True])
def test_probabilities_are_calibrated_on_test_triples(demo_runs, has_negatives):
    run = demo_runs["RGCN"]
    if has_negatives:
        run = run.calibrate(make_false_facts(run, "valid"), save=False)
        assert run.calibration.negative_share == 1 and run.calibration.relation_terms
    true, false = list_split(run, "test"), make_false_facts(run, "test")
    triples = pandas.concat([true, false.sample(len(true), random_state=0)])
    probabilities = run.score(triples)["probability"].to_numpy()
    is_true = np.arange(len(triples)) < len(true)
    assert ((probabilities > 0.5) == is_true).mean() > 0.85
    assert compute_calibration_error(bin_probabilities(probabilities, is_true)) < 0.1


def test_calibration_error_is_the_weighted_distance_from_frequency():
    bins = bin_probabilities(np.array([0.2, 0.2, 0.2, 1.0]), np.array([True, False, False, True]))
    assert compute_calibration_error(bins) == pytest.approx(0.75 * (1 / 3 - 0.2))


def test_probabilities_do_not_depend_on_the_test_split(demo_runs, tmp_path):
    run = demo_runs["RGCN"]
    for split, row_count in (("train", None), ("valid", None), ("test", 5)):
        list_split(run, split)[:row_count].to_csv(tmp_path / f"{split}.csv", index=False)
    scores = [each.score(list_split(run, "test")) for each in (run, run.on(tmp_path))]
    assert scores[0]["probability"].tolist() == scores[1]["probability"].tolist()


@pytest.fixture
def rated_examples(monkeypatch):
    """Record the (predictor, positives) of each calibration."""
    calls, rate_examples = [], calibrated_run.rate_examples

    def record_call(rates, true, positives, *arguments):
        calls.append((rates.predictor, positives))
        return rate_examples(rates, true, positives, *arguments)

    monkeypatch.setattr(calibrated_run, "rate_examples", record_call)
    return calls


def has_edge_or_mirror(predictor, triples):
    graph = predictor.graph
    edges = torch.stack([graph.source, graph.relation, graph.target], dim=1)
    return has_mirror(triples, edges[graph.relation < predictor.num_relations]).any()


def test_refitted_run_is_calibrated_with_the_weights_before_the_refit(
    demo_runs, rated_examples, tmp_path
):
    facts = list_split(demo_runs["RGCN"], "train")
    options = {"model_name": "ComplEx", "emb_dim": 8, "max_steps": 4}
    run = neuralkg_sf.train(data_path=facts, output_dir=tmp_path, **options)
    for each in (run, run.on(facts)):
        assert each.calibration.positive_count
        predictor, positives = rated_examples.pop()
        assert predictor.model is run.model is not each.predictor.model
        assert not has_edge_or_mirror(predictor, positives)
        assert not has_mirror(positives, run.dataset.train).any()


def test_graph_without_validation_split_holds_facts_out(demo_runs, pretrained, rated_examples):
    run = pretrained.on(list_split(demo_runs["RGCN"], "train")[:300])
    assert run.calibration.positive_count >= 10
    assert not has_edge_or_mirror(*rated_examples.pop())
    assert len(run.predictor.graph.source) == 600


def test_few_rejected_top_predictions_do_not_invert_probabilities(demo_runs):
    run = demo_runs["RGCN"]
    for count in (5, 250):
        rejected = run.complete(count).assign(decision="rejected")
        calibrated = run.calibrate(rejected, save=False)
        assert calibrated.score(rejected)["probability"].mean() < rejected["probability"].mean()
        true, false = (
            calibrated.score(triples)["probability"].mean()
            for triples in (list_split(run, "test"), make_false_facts(run, "test"))
        )
        assert true > false + 0.2


def test_calibrate_stores_its_result_until_the_weights_change(run_path, run_cli):
    run = neuralkg_sf.load(run_path)
    false = make_false_facts(run, "valid").drop_duplicates()[:40].assign(decision="rejected")
    pandas.concat([false, list_split(run, "test").assign(decision="accepted")]).to_csv("d.csv")
    assert "against 40 false facts" in run_cli("calibrate", run_path, "--negatives", "d.csv")
    stored = neuralkg_sf.load(run_path)
    assert stored.calibration.negative_count == 40
    assert stored.add_facts([("Uma Ashby", "lives_in", "Lowbridge")]).calibration.negative_count
    assert "against 40 false facts" in stored.report().read_text()
    shutil.copy(run_path / "calibration.json", "kept.json")
    run_cli("train", "--checkpoint_dir", run_path, "--max_steps=1", "--output_dir=child")
    shutil.copy("kept.json", "child/calibration.json")
    assert neuralkg_sf.load("child").calibration.negative_count == 0
    (run_path / "calibration.json").write_text("{")
    assert "Run calibrate again" in run_cli("complete", run_path, fails=True)
    run_cli("calibrate", run_path)
    false.assign(decision="accepted").to_csv("d.csv")
    assert "no row with" in run_cli("calibrate", run_path, "--negatives=d.csv", fails=True)


def test_calibrate_on_pretrained_is_stored_outside_the_package(demo_runs, run_cli):
    facts, files = list_split(demo_runs["RGCN"], "train")[:300], [*PRETRAINED_PATH.iterdir()]
    facts.to_csv("facts.csv", index=False)
    facts[:3].to_csv("false.csv", index=False)
    run_cli("calibrate", "pretrained", "--data_path=facts.csv", "--negatives=false.csv")
    run = neuralkg_sf.load("pretrained").on("facts.csv")
    assert run.calibration.negative_count == 3
    with pytest.raises(UserError, match="Give output_dir"):
        run.report()
    assert [*PRETRAINED_PATH.iterdir()] == files


def test_pretrained_without_a_graph_names_data_path(pretrained, run_cli):
    assert "RuleNBFNet" in repr(pretrained)
    for name, method in inspect.getmembers(neuralkg_sf.Run, inspect.isfunction):
        if not name.startswith("_") and name != "on":
            parameters = list(inspect.signature(method).parameters.values())[1:]
            arguments = ["x" for each in parameters if each.default is each.empty]
            with pytest.raises(UserError, match="--data_path"):
                method(pretrained, *arguments[: -1 if "options" in str(parameters) else None])
    for command in ("predict", "evaluate", "complete", "audit", "calibrate", "report"):
        assert "--data_path" in run_cli(command, "pretrained", fails=True)


def test_complete_equals_exhaustive_search(demo_runs):
    run = demo_runs["RGCN"]
    everything = run.complete(10**7, ["lives_in", "married_to"])
    assert everything["probability"].is_monotonic_decreasing
    scored = run.score(everything.iloc[:, :3])
    assert not scored["known"].any() and not scored.duplicated(TRIPLE_COLUMNS).any()
    assert scored["probability"].to_numpy() == pytest.approx(everything["probability"], abs=1e-4)
    for top_k in (1, 20, 300):
        listed = run.complete(top_k, ["lives_in", "married_to"])
        assert listed["probability"].to_numpy() == pytest.approx(
            everything["probability"][:top_k], abs=1e-5
        )
    floor = everything["probability"][40:42].mean()
    assert len(run.complete(1000, ["lives_in", "married_to"], floor)) == 41
    towns = set(list_split(run, "train").query("relation == 'lives_in'")["tail"])
    is_town = everything[["head", "tail"]].isin(towns)
    assert not is_town["head"].any() and not (everything["head"] == everything["tail"]).any()
    assert is_town["tail"].equals(everything["relation"] == "lives_in")


def test_complete_finds_the_missing_facts_of_a_new_family(demo_runs):
    run = demo_runs["NBFNet"].add_facts(NEW_FAMILY)
    for head, relation, tail in MISSING_FACTS:
        assert list_triples(run.complete(1, relation, entity=head)) == [(head, relation, tail)]


def test_audit_finds_a_wrong_fact_with_its_correction(demo_runs, run_cli):
    flags = ["--add_facts", NEW_FAMILY, "--relation=lives_in", "--top_k=5", "--format=json"]
    rows = json.loads(run_cli("audit", demo_runs["NBFNet"].path, *flags))
    table = pandas.DataFrame(rows)
    assert list_triples(table)[0] == WRONG_FACT and table["probability"].is_monotonic_increasing
    assert (rows[0]["replaces"], rows[0]["candidate"]) == ("tail", "Northgate")
    assert rows[0]["candidate_probability"] > 0.5 > rows[0]["probability"]
    assert rows[0]["evidence"].startswith("Hana Larkin")
    assert rows[0]["evidence"].endswith("-lives_in-> Northgate")


def test_audit_prefers_the_true_one_of_two_exclusive_facts(demo_runs):
    true = ("Hana Larkin", "lives_in", "Northgate")
    run = demo_runs["NBFNet"].add_facts(NEW_FAMILY).add_facts([true])
    table = run.audit(triples=[true, WRONG_FACT], evidence=False)
    assert list_triples(table) == [WRONG_FACT, true]
    assert table["candidate"].tolist() == ["Northgate", ""]


def test_audit_removes_copies_and_mirrors(demo_runs):
    run, fact = demo_runs["NBFNet"], ("Uma Ashby", "sibling_of", "Kai Birchley")
    facts = list_triples(list_split(run, "train"))
    planted = run.on([*facts, fact, fact, fact[::-1]])
    audited = planted.audit(triples=[fact])["probability"][0]
    assert audited == pytest.approx(run.on(facts).score([fact])["probability"][0], rel=1e-3)
    assert planted.score([fact])["probability"][0] > 2 * audited  # `score` keeps the mirror.
    with pytest.raises(UserError, match="row 1: the graph lacks this triple"):
        run.audit(triples=[fact])


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("audit", "", "has memorized"),
        ("complete", "--top_k 0", "top_k must be at least 1"),
        ("complete", "--min_probability 50", "between 0 and 1"),
        ("complete", "--max_seconds nan", "max_seconds must be positive"),
        ("complete", "--relation livesin", "Did you mean 'lives_in'"),
        ("complete", "--format xlsx", "needs --output"),
    ],
)
def test_invalid_request_is_refused(demo_runs, run_cli, command, flags, message):
    assert message in run_cli(command, demo_runs["RGCN"].path, *flags.split(), fails=True)


@pytest.mark.parametrize("method", ["complete", "audit"])
def test_time_limit_gives_a_partial_list_and_its_coverage(demo_runs, monkeypatch, capsys, method):
    clock = itertools.count()
    monkeypatch.setattr(deadline, "monotonic", lambda: next(clock))
    path = demo_runs["NBFNet"].path
    table = getattr(demo_runs["NBFNet"], method)(20, max_seconds=1)
    coverage = table.attrs["coverage"]
    assert len(table) == 20 and 0 < coverage["completed"] < coverage["total"]
    assert neuralkg_sf.cli.main([method, str(path), "--max_seconds=1"]) == 0
    assert f"of {coverage['total']:,} {coverage['unit']} covered" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["complete", "audit"])
def test_progress_ends_at_its_total(demo_runs, method):
    calls = []
    options = {"relation": "lives_in", "on_progress": lambda *counts: calls.append(counts)}
    coverage = getattr(demo_runs["NBFNet"], method)(3, **options).attrs["coverage"]
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1]
    assert coverage["completed"] == coverage["total"] > 0


@settings(max_examples=12)
@given(st.lists(st.tuples(*map(st.sampled_from, ("abcde", "rs", "abcde"))), min_size=1))
def test_lists_are_valid_on_any_small_graph(pretrained, facts):
    run = pretrained.on(pandas.DataFrame(facts, columns=TRIPLE_COLUMNS))
    missing, suspect = run.complete(5), run.audit(2, evidence=False)
    assert not {*list_triples(missing)} & {*facts} and {*list_triples(suspect)} <= {*facts}
    answers = run.predict(*facts[0][:2], keep_known=True)
    for table in (missing, suspect, answers):
        assert table["probability"].between(0, 1).all()


def test_without_facts_removes_both_directions(demo_runs):
    predictor = demo_runs["RGCN"].predictor
    triples = demo_runs["RGCN"].dataset.train[:1]
    reduced = predictor.without_facts(triples)
    assert isinstance(reduced, Predictor)
    assert len(reduced.graph.source) == len(predictor.graph.source) - 2
    assert reduced.score(triples) == pytest.approx(predictor.score(triples), abs=1e-5)


def test_lists_are_valid_inputs_and_replace_only_themselves(demo_runs, run_cli):
    path = demo_runs["NBFNet"].path
    for command in ("complete", "audit") * 2:
        run_cli(command, path, "--entity=Uma Ashby", "--top_k=2", f"--output={command}.xlsx")
    rows = run_cli("predict", path, "--add_facts=complete.xlsx", "--triples=complete.xlsx")
    assert rows.count("True") == 2
    content = Path("audit.xlsx").read_bytes()
    assert "earlier output" in run_cli("complete", path, "--output=audit.xlsx", fails=True)
    assert Path("audit.xlsx").read_bytes() == content
