"""The `pretrain` command, its episodes, and the weights in the package."""

import json
import signal
from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import torch
from graphs import load_last_weights, make_random_dataset, write_dataset_directory
from hypothesis import given, settings
from hypothesis import strategies as st

import neuralkg_sf
from neuralkg_sf.config.options import LossOptions
from neuralkg_sf.config.pretraining import PretrainingOptions
from neuralkg_sf.config.sources import read_yaml
from neuralkg_sf.data.demo import build_demo_dataset
from neuralkg_sf.data.episodes import Corpus, EpisodeSampler
from neuralkg_sf.data.subgraphs import find_bfs_tree
from neuralkg_sf.errors import InterruptedRun
from neuralkg_sf.runs.directory import PRETRAINED_PATH
from neuralkg_sf.training import link_prediction
from neuralkg_sf.training.losses import compute_link_loss

SMALL = {"num_layers": 3, "emb_dim": 16, "relation_dim": 8, "train_bs": 8, "steps_per_epoch": 4}
SMALL |= {"max_epochs": 2, "limit_val_batches": 0.1}


@pytest.fixture
def facts_path(tmp_path):
    """A table of drugs whose class determines what they treat, without one such fact."""
    rows = [(f"drug{i}", "is_a", f"class{i % 6}") for i in range(48)]
    rows += [(f"drug{i}", "treats", f"disease{i % 6}") for i in range(1, 48)]
    rows += [(f"class{i}", "indicated_for", f"disease{i}") for i in range(6)]
    path = tmp_path / "facts.csv"
    path.write_text("head,relation,tail\n" + "".join(f"{','.join(row)}\n" for row in rows))
    return path


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), step=st.integers(0, 99), size=st.sampled_from([1, 3, 30, 400]))
def test_episode_graph_lacks_its_targets(seed, step, size):
    triples = make_random_dataset(seed, 40, 5, size + 3).train.unique(dim=0)[:size]
    options = PretrainingOptions(min_triples=10, first_max_triples=50, max_triples=300)
    batches = [
        EpisodeSampler(Corpus(options, [triples], {}), 6, seed, 100, torch.device("cpu")).sample(
            step
        )
        for _ in range(2)
    ]
    graph, targets = batches[0].graph, torch.stack(batches[0].get_triples(), 1)
    edges = torch.stack([graph.source, graph.relation, graph.target], 1)
    assert len(targets) == 6 and targets.equal(torch.stack(batches[1].get_triples(), 1))
    rows, tails = batches[0].target_mask.nonzero().T
    all_targets = torch.cat([targets[rows, :2], tails[:, None]], 1)
    assert (targets[:, None] == all_targets).all(2).any(1).all()
    assert not (edges[:, None] == all_targets).all(2).any()


@given(seed=st.integers(0, 1000), size=st.integers(1, 60))
def test_bfs_tree_keeps_distances_from_its_root(seed, size):
    triples = np.random.default_rng(seed).integers(25, size=(size, 3))
    graph, tree = (
        nx.MultiGraph(each[:, ::2].tolist()) for each in (triples, triples[find_bfs_tree(triples)])
    )
    tree.add_node(root := triples[0, 0])
    assert nx.is_tree(tree)
    assert nx.shortest_path_length(tree, root) == nx.shortest_path_length(graph, root)


@pytest.mark.parametrize("rate", [0, 1])
def test_pair_holdout_leaves_no_edge_between_ends_of_target(rate):
    sizes = {"min_triples": 200, "first_max_triples": 200, "max_triples": 1000}
    options = PretrainingOptions(crawl_rate=0, pair_holdout_rates=[rate], **sizes)
    demo = build_demo_dataset()
    triples = demo.add_inverse_triples(demo.train)  # Two triples link each pair.
    sampler = EpisodeSampler(Corpus(options, [triples], {}), 32, 0, 1, torch.device("cpu"))
    linked_shares = []
    for batch in map(sampler.sample, range(8)):
        heads, _, tails = (each[:, None] for each in batch.get_triples())
        is_linked = (batch.graph.source == heads) & (batch.graph.target == tails)
        linked_shares.append(is_linked.any(1).float().mean().item())
    # An added false edge may link a few.
    assert np.mean(linked_shares) < 0.02 if rate else np.mean(linked_shares) > 0.2


def test_episode_loss_is_mean_softmax_loss_of_each_querys_targets():
    corpus = Corpus(PretrainingOptions(crawl_rate=0), [build_demo_dataset().train], {})
    batch = EpisodeSampler(corpus, 32, 0, 1, torch.device("cpu")).sample(0)
    scores = torch.randn(batch.target_mask.shape, generator=torch.Generator().manual_seed(0))
    options, expected = LossOptions(loss_name="all_softmax"), []
    for row, mask in enumerate(batch.target_mask):
        query = replace(batch.select(torch.tensor([row])), target_mask=None)
        losses = [
            compute_link_loss(scores[[row]], replace(query, target_index=target), options)
            for target in mask.nonzero()
        ]
        expected.append(torch.stack(losses).mean())
    assert batch.target_mask.sum(1).max() > 1
    actual = compute_link_loss(scores, batch, options)
    torch.testing.assert_close(actual, torch.stack(expected).mean())


def test_pretrain_on_own_graphs_answers_on_another(run_cli, tmp_path, facts_path):
    directory = write_dataset_directory(build_demo_dataset(), tmp_path / "family")
    flags = [f"--{key}={value}" for key, value in (SMALL | {"steps_per_epoch": 40}).items()]
    output = run_cli("pretrain", "--graphs", directory, facts_path, "--output_dir=own", *flags)
    assert "family" in output and "facts.csv" in output
    run = neuralkg_sf.load("own")
    assert list(run.about["pretraining"]["data"]) == [str(directory), str(facts_path)]
    assert run.history[-1][f"Graph|{directory}"] > 0.3  # A random ranking gives 0.024.
    assert run.on(dataset_name="demo").evaluate()["Test|mrr"] > 0.3


def pretrain_until_step_five(monkeypatch, **options):
    sample = EpisodeSampler.sample

    def interrupt_at_step_five(sampler, step, rank):
        if step == 5:
            signal.raise_signal(signal.SIGTERM)
        return sample(sampler, step, rank)

    with monkeypatch.context() as patch:
        patch.setattr(EpisodeSampler, "sample", interrupt_at_step_five)
        with pytest.raises(InterruptedRun, match="143"):
            neuralkg_sf.pretrain(**options)


def test_resumed_pretraining_equals_uninterrupted(tmp_path, monkeypatch):
    options = SMALL | {"max_epochs": 3}  # SOAP updates its bases at step 11.
    expected = load_last_weights(neuralkg_sf.pretrain(output_dir=tmp_path / "whole", **options))
    pretrain_until_step_five(monkeypatch, output_dir=tmp_path / "parts", **options)
    with pytest.raises(neuralkg_sf.UserError, match="pretraining options have changed"):
        neuralkg_sf.pretrain(output_dir=tmp_path / "parts", resume=True, min_triples=20)
    with pytest.raises(neuralkg_sf.UserError, match="Resume it with pretrain"):
        neuralkg_sf.train(output_dir=tmp_path / "parts", resume=True)
    actual = load_last_weights(neuralkg_sf.pretrain(output_dir=tmp_path / "parts", resume=True))
    assert actual["step"] == 12 and all(actual[key].equal(expected[key]) for key in expected)


def test_run_without_stored_holdout_resumes_with_earlier_values(tmp_path, monkeypatch):
    earlier = {"max_holdout": 0.2, "crawl_rate": 0.0, "pair_holdout_rates": None}
    options = SMALL | earlier | {"optimizer": "adam"}
    expected = load_last_weights(neuralkg_sf.pretrain(output_dir=tmp_path / "whole", **options))
    tmp_path /= "parts"
    pretrain_until_step_five(monkeypatch, output_dir=tmp_path, **options)
    metadata = json.loads((tmp_path / "run.json").read_text())
    for key in earlier:
        del metadata["pretraining"]["options"][key]
    (tmp_path / "run.json").write_text(json.dumps(metadata))
    run = neuralkg_sf.pretrain(output_dir=tmp_path, resume=True)
    actual = load_last_weights(run)
    assert actual["step"] == 8 and all(actual[key].equal(expected[key]) for key in expected)


def test_pretrain_on_two_processes_uses_both_batches(tmp_path):
    one, two = (
        load_last_weights(neuralkg_sf.pretrain(output_dir=tmp_path / str(n), devices=n, **SMALL))
        for n in (1, 2)
    )
    key = "model.decoder.output.weight"
    assert two["step"] == 8 and two[key].isfinite().all() and not two[key].allclose(one[key])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_name": "NBFNet"}, "Pretrain RuleNBFNet"),
        ({"data_path": "facts.csv"}, "List the data in graphs"),
        ({"loss_name": "bce"}, "always all_softmax"),
        ({"graph_weights": [1, 2]}, "one value for each"),
        ({"pair_holdout_rates": [0, 1]}, "one value for each"),
        ({"graphs": ["missing.csv"]}, "missing.csv"),
        ({"grahps": ["demo"]}, "graphs"),
    ],
)
def test_pretrain_rejects_bad_options(tmp_path, options, message):
    with pytest.raises(neuralkg_sf.UserError, match=message):
        neuralkg_sf.pretrain(output_dir=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_pretrained_answers_without_training(run_cli, facts_path):
    files_before = sorted(PRETRAINED_PATH.iterdir())
    query = ("--head", "drug0", "--relation", "treats", "--data_path", facts_path)
    answers = json.loads(run_cli("predict", "pretrained", *query, "--format", "json"))
    assert answers[0]["entity"] == "disease0"
    paths = json.loads(run_cli("explain", "pretrained", *query, "--format", "json"))
    assert "class0" in paths[0]["path"]
    assert sorted(PRETRAINED_PATH.iterdir()) == files_before


@pytest.mark.parametrize("command", [["evaluate"], ["train", "--checkpoint_dir"]])
def test_pretrained_needs_graph(run_cli, command):
    assert "data_path" in run_cli(*command, "pretrained", fails=True)


def test_directory_named_pretrained_wins(run_cli, tmp_path):
    neuralkg_sf.pretrain(output_dir="pretrained", **SMALL)
    assert neuralkg_sf.load("pretrained").config.model.emb_dim == 16


def test_shipped_weights_come_from_shipped_config():
    run, options = neuralkg_sf.load("pretrained"), read_yaml("config/pretrain.yaml")
    stored = run.config.as_options() | run.about["pretraining"]["options"]
    assert {key: stored[key] for key in options} == options
    assert len(run.about["revision"]) == 40  # A commit with no uncommitted change.
    assert sum(path.stat().st_size for path in PRETRAINED_PATH.iterdir()) < 2_000_000


def test_fine_tuning_keeps_zero_shot_weights_if_they_are_better(tmp_path, monkeypatch):
    compute_loss = link_prediction.compute_link_loss
    monkeypatch.setattr(link_prediction, "compute_link_loss", lambda *args: -compute_loss(*args))
    zero_shot = neuralkg_sf.load("pretrained").on(dataset_name="demo").evaluate()["Eval|mrr"]
    options = {"dataset_name": "demo", "lr": 0.01, "max_steps": 5, "output_dir": tmp_path}
    run = neuralkg_sf.train(checkpoint_dir="pretrained", **options)
    assert run.history[-1]["Eval|mrr"] < zero_shot
    assert (run.metrics["best_step"], run.metrics["Eval|mrr"]) == (0, pytest.approx(zero_shot))


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"seed": 1}, "RuleNBFNet"), ({"num_layers": 2}, "NBFNet"), ({"model_name": "RGCN"}, "RGCN")],
)
def test_own_file_is_fine_tuned_unless_model_is_described(run_cli, facts_path, options, expected):
    facts_path.with_name("pretrained").mkdir()  # An unrelated directory must not be read.
    for _ in range(2):  # The same options also resume the run.
        run = neuralkg_sf.train(
            data_path=facts_path, max_steps=1, output_dir="run", resume=True, **options
        )
    assert run.config.model_name == expected
    assert (run.history[0]["step"] == 0) == (expected == "RuleNBFNet")
    vectors = run.export("relations").set_index("name")
    assert len(vectors) == 6 and not vectors.loc["treats"].equals(vectors.loc["treats (inverse)"])
