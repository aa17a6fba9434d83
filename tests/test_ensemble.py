"""Ensembles, through `neuralkg_sf.ensemble` and the commands."""

import json
import shutil
from dataclasses import replace

import pandas
import pytest
import torch
from graphs import make_random_dataset, write_dataset_directory
from markdown_pages import ROOT

import neuralkg_sf
from neuralkg_sf.data.demo import build_demo_dataset
from neuralkg_sf.inference.ensemble_weights import fit_member_weights
from neuralkg_sf.inference.names import triples_to_frame

DEMO = build_demo_dataset()
FACTS = triples_to_frame(DEMO, DEMO.train)
MEMBER_OPTIONS = {
    "NBFNet": {"num_layers": 2, "emb_dim": 8, "max_steps": 15, "lr": 0.02},
    "RGCN": {"emb_dim": 8, "max_steps": 10, "quality_refresh": 2},
    "ComplEx": {"emb_dim": 16, "max_steps": 20},
}
TRIPLE = ("Uma Ashby", "grandparent_of", "Elsa Ashby")


def train_member(model_name, output_dir, **options):
    options = {"data_path": FACTS, "backend": "torch", **MEMBER_OPTIONS[model_name], **options}
    return neuralkg_sf.train(model_name=model_name, output_dir=output_dir, **options)


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    """Runs on one table, so that those with entity embeddings have refits."""
    return {name: train_member(name, tmp_path_factory.mktemp(name)) for name in MEMBER_OPTIONS}


@pytest.fixture
def combine_members(members, tmp_path):
    def create_run(*names):
        paths = [members[name].path for name in names]
        return neuralkg_sf.ensemble(paths, tmp_path / "ensemble", backend="torch")

    return create_run


def test_ensemble_adds_weighted_logits_of_members_and_of_their_refits(members, combine_members):
    run = combine_members(*members)
    weights = run.model.member_weights.tolist()
    assert min(weights) > 0 and sum(weights) == pytest.approx(1)
    triples = FACTS.iloc[:4]
    for select_run in (lambda each: each, lambda each: each.without_held_out()):
        scores = [select_run(member).score(triples)["score"] for member in members.values()]
        expected = sum(weight * score for weight, score in zip(weights, scores, strict=True))
        actual = select_run(run).score(triples)["score"]
        assert actual.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert run.metrics["Eval|mrr"] >= max(m.metrics["Eval|mrr"] for m in members.values())


def test_ensemble_command_writes_a_self_contained_run(members, run_cli, tmp_path):
    for name in ("ComplEx", "NBFNet"):
        shutil.copytree(members[name].path, tmp_path / name)
    output = run_cli("ensemble", "ComplEx", "NBFNet", "--output_dir", "both", "--backend", "torch")
    assert output.count("Member") == 2 and "Baseline" in output
    for name in ("ComplEx", "NBFNet"):
        shutil.rmtree(tmp_path / name)
    run = neuralkg_sf.load(tmp_path / "both")
    metrics = json.loads(run_cli("evaluate", "both", "--json"))
    assert metrics["Test|mrr"] == pytest.approx(run.metrics["Test|mrr"], abs=1e-3)
    assert len(run.predict(*TRIPLE[:2])) == 10
    assert TRIPLE[2] in run.explain(*TRIPLE)["path"][0]
    assert len(run.export().filter(regex=r"^x\d").columns) == 16
    assert len(run.export(head=TRIPLE[0], relation=TRIPLE[1]).filter(regex=r"^x\d").columns) == 24
    assert "Ensemble on" in run.report().read_text("utf-8")
    for flags in (("--checkpoint_dir", "both"), ("--output_dir", "both", "--resume")):
        assert "cannot be trained" in run_cli("train", *flags, fails=True)


def test_capabilities_follow_from_members(combine_members):
    run = combine_members("ComplEx", "RGCN")
    assert list(run.explain(*TRIPLE)) == ["head", "relation", "tail", "support"]
    with pytest.raises(neuralkg_sf.UserError, match="Only inductive models"):
        run.on([("new", "grandparent_of", "other")])


def test_ensemble_of_inductive_members_takes_new_entities_and_nests(combine_members, tmp_path):
    inner = combine_members("NBFNet", "NBFNet")
    run = neuralkg_sf.ensemble([inner.path, inner.path], tmp_path / "outer")
    renamed = FACTS.assign(head="x " + FACTS["head"], tail="x " + FACTS["tail"])
    expected = inner.score([TRIPLE])["score"][0]
    actual = run.on(renamed).score([(f"x {TRIPLE[0]}", TRIPLE[1], f"x {TRIPLE[2]}")])["score"][0]
    assert actual == pytest.approx(expected, abs=1e-4)


def test_members_with_other_ids_are_matched_by_name(tmp_path):
    dataset = make_random_dataset(0)
    last_ids = (
        torch.tensor([dataset.num_entities, len(dataset.relations), dataset.num_entities]) - 1
    )
    splits = {name: last_ids - getattr(dataset, name) for name in ("train", "valid", "test")}
    other = replace(
        dataset, entities=dataset.entities[::-1], relations=dataset.relations[::-1], **splits
    )
    runs = [
        train_member("ComplEx", tmp_path / name, data_path=write_dataset_directory(each, path))
        for name, each in (("first", dataset), ("second", other))
        for path in [tmp_path / f"{name}-data"]
    ]
    run = neuralkg_sf.ensemble([each.path for each in runs], tmp_path / "ensemble")
    triples, columns = triples_to_frame(dataset, dataset.test), ["score", "inverse_score"]
    weights = run.model.member_weights.tolist()
    expected = sum(w * each.score(triples)[columns] for w, each in zip(weights, runs, strict=True))
    pandas.testing.assert_frame_equal(run.score(triples)[columns], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_seed": 1}, "different train splits"),
        ({"data_path": FACTS.replace("Uma Ashby", "Uma")}, "different entities"),
        ({"data_path": FACTS.replace("grandparent_of", "g")}, "different relations"),
    ],
)
def test_members_with_other_data_are_refused(members, run_cli, tmp_path, options, message):
    other = train_member("ComplEx", tmp_path / "other", max_steps=1, **options)
    arguments = ("ensemble", members["ComplEx"].path, other.path, "--output_dir", "ensemble")
    assert message in run_cli(*arguments, fails=True)
    assert not (tmp_path / "ensemble").exists()


def test_invalid_arguments_are_refused(members, run_cli):
    path = members["ComplEx"].path
    node_run = "tests/stored_runs/format_2/OrderedGNN"
    for arguments, message in (
        ((path, "--output_dir", "new"), "at least two runs"),
        ((path, "missing", "--output_dir", "new"), "not a run directory"),
        ((path, ROOT / node_run, "--output_dir", "new"), "classifies nodes"),
        ((path, path, "--output_dir", path), "is not empty"),
    ):
        assert message in run_cli("ensemble", *arguments, fails=True)
    assert "neuralkg-sf ensemble" in run_cli("train", "--model_name", "Ensemble", fails=True)


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_fitted_weights_balance_equally_informative_members_and_suppress_noise(scale):
    informative = torch.randn(2000, 20, 2) - 1.5
    margins = torch.cat([informative, 10 * torch.randn(2000, 20, 1)], dim=2)
    weights = fit_member_weights(margins * torch.tensor([scale, 1, 1]))
    assert 0.5 < scale * weights[0] / weights[1] < 2
    assert 10 * weights[2] < 0.3 * weights[1]


def test_pretrained_member_takes_the_graph_of_the_others(tmp_path):
    data_path = write_dataset_directory(make_random_dataset(0), tmp_path / "data")
    member = train_member("ComplEx", tmp_path / "member", data_path=data_path)
    run = neuralkg_sf.ensemble(["pretrained", member.path], tmp_path / "ensemble")
    triples = triples_to_frame(member.dataset, member.dataset.test)
    members = (neuralkg_sf.load("pretrained").on(data_path), member)
    terms = zip(run.model.member_weights.tolist(), members, strict=True)
    expected = sum(weight * each.score(triples)["score"] for weight, each in terms)
    assert run.score(triples)["score"].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert run.explain(*triples.iloc[0]).columns[0] == "path"
    widths = [each.export("relations").shape[1] - 1 for each in (run, *members)]
    assert widths[0] == widths[1] + widths[2]
    with pytest.raises(neuralkg_sf.UserError, match="have no graph"):
        neuralkg_sf.ensemble(["pretrained", "pretrained"], tmp_path / "other")


def test_review_commands_accept_an_ensemble_or_refuse_it_clearly(combine_members, run_cli):
    path = combine_members("ComplEx", "NBFNet").path
    arguments = ("--top_k", 3, "--relation", TRIPLE[1], "--format", "json", "--backend", "torch")
    rows = json.loads(run_cli("complete", path, *arguments))
    assert len(rows) == 3 and all(0 < row["probability"] < 1 for row in rows)
    assert "pretrained" in run_cli("audit", path, fails=True)
