"""Training behavior of the link predictors, through `neuralkg_sf.train` and `neuralkg_sf.load`."""

import json
from dataclasses import replace
from itertools import product
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from graphs import (
    EMBEDDING_MODELS,
    LINK_MODELS,
    MESSAGE_PASSING_MODELS,
    assert_all_close,
    load_last_weights,
    make_random_dataset,
    write_dataset_directory,
)

import neuralkg_sf
from neuralkg_sf.config.options import LossName, MessageGraph
from neuralkg_sf.models.registry import build_model
from neuralkg_sf.nn.stack import StackTrace

SMALL_MODEL = {"num_layers": 3, "emb_dim": 8, "num_blocks": 2, "conv_filters": 3, "conv_kernel": 2}
DEMO_OPTIONS = {"num_layers": 2, "emb_dim": 32, "train_bs": 128, "lr": 0.02}
DEMO_OPTIONS |= {"max_epochs": 12, "check_per_epoch": 100}
CONVE_OPTIONS = {"decoder_model": "ConvE", "conv_filters": 16, "conv_kernel": 3}
CONVE_OPTIONS |= {"hid_drop": 0, "fet_drop": 0}


@pytest.fixture
def train_model(tmp_path):
    """Train for a few steps on a small random graph."""

    def train_run(run_name="run", dataset=None, **options):
        data_path = tmp_path / f"{run_name}-data"
        write_dataset_directory(dataset or make_random_dataset(0), data_path)
        options = SMALL_MODEL | {"train_bs": 16, "num_neg": 5, "max_steps": 5} | options
        return neuralkg_sf.train(data_path=data_path, output_dir=tmp_path / run_name, **options)

    return train_run


@pytest.mark.parametrize(
    ("model_name", "options"),
    [
        ("NBFNet", {"max_epochs": 2}),
        ("NBFNet", {"max_epochs": 2, "aggregation": "sum", "query_dependent": True}),
        ("RGCN", {"num_blocks": 16}),
        ("RGCN", {"decomposition": "basis", "decoder_model": "TransE"}),
        (
            "RGCN",
            {"decoder_model": "ComplEx", "num_blocks": 16, "num_neg": 128, "negative_draws": 4},
        ),
        ("CompGCN", {}),
        ("CompGCN", {"decoder_model": "RotatE"}),
        ("CompGCN", {"opn": "sub", "decoder_model": "TransE"}),
        ("CompGCN", {"opn": "corr", "dropout": 0, **CONVE_OPTIONS}),
    ],
    ids=str,
)
def test_model_learns_both_directions_and_reloads(tmp_path, model_name, options):
    run = neuralkg_sf.train(model_name=model_name, output_dir=tmp_path, **DEMO_OPTIONS | options)
    ranks = run.ranks()
    mrr_by_direction = (1 / ranks["rank"]).groupby(ranks["direction"]).mean()
    assert min(mrr_by_direction["head"], mrr_by_direction["tail"]) > 0.4  # Random: 0.024.
    assert neuralkg_sf.load(run.path).evaluate().items() <= run.metrics.items()


@pytest.mark.parametrize("loss_name", get_args(LossName))
@pytest.mark.parametrize(
    ("model_name", "message_graph"),
    [*product(MESSAGE_PASSING_MODELS, get_args(MessageGraph)), *product(EMBEDDING_MODELS, ["all"])],
)
def test_training_updates_every_parameter(train_model, model_name, loss_name, message_graph):
    options = {"model_name": model_name, "loss_name": loss_name, "message_graph": message_graph}
    if message_graph == "half_batch" and loss_name.startswith("all_"):
        with pytest.raises(neuralkg_sf.UserError, match="half_batch"):
            train_model(**options)
        return
    if model_name == "RuleNBFNet" and not message_graph.startswith("without_"):
        with pytest.raises(neuralkg_sf.UserError, match="must not count"):
            train_model(**options)
        return
    run = train_model(**options)
    initial = build_model(run.config, run.dataset).state_dict()
    unchanged = {key for key, value in run.model.named_parameters() if value.equal(initial[key])}
    assert unchanged <= {"decoder.output.bias"}  # A softmax is invariant to this bias.


@pytest.mark.parametrize(
    "options",
    [
        *({"model_name": name} for name in LINK_MODELS),
        {"model_name": "CompGCN", "decoder_model": "ConvE", "loss_name": "all_bce"},
    ],
    ids=str,
)
def test_held_out_triples_do_not_affect_weights_or_gates(train_model, options):
    first, other = make_random_dataset(0), make_random_dataset(1)
    second = replace(first, valid=other.valid, test=other.test[:5])
    runs = [
        train_model(name, dataset, **options, max_steps=12, check_per_epoch=1)
        for name, dataset in (("first", first), ("second", second))
    ]
    assert runs[0].metrics["Test|mrr"] != runs[1].metrics["Test|mrr"]
    torch.testing.assert_close(*map(load_last_weights, runs), rtol=0, atol=0)
    if options["model_name"] in EMBEDDING_MODELS:
        return
    gates = []
    for run in runs:
        trace = StackTrace()
        run.model.compute_entity_states(run.dataset.graph, first.train[5, :2], trace)
        gates.append(torch.cat([output.value for output in trace.gates.values()]))
    assert torch.equal(*gates)


@pytest.mark.parametrize("model_name", LINK_MODELS)
def test_numba_and_torch_backends_converge_to_same_scores(train_model, model_name):
    # Not ConvE: Adam scales the rounding error in a bias before BatchNorm up to full steps.
    options = {"model_name": model_name, "decoder_model": "DistMult", "lr": 1e-3}
    runs = [train_model(backend, backend=backend, **options) for backend in ("auto", "torch")]
    backends = [json.loads((run.path / "run.json").read_text())["backend"] for run in runs]
    assert backends == ["numba", "torch"]
    queries = runs[0].dataset.test.T[:2]
    scores = [run.model.encode(run.dataset.graph).score(*queries) for run in runs]
    if runs[0].config.loss.loss_name == "all_softmax":  # The same holds for the output bias here.
        scores = [each - each.mean() for each in scores]
    assert_all_close(scores[:1], scores[1:], 2e-3)


@pytest.mark.parametrize("model_name", LINK_MODELS)
@pytest.mark.parametrize("check_per_epoch", [1, 100])
def test_divergence_raises_and_saves_no_best_weights(
    train_model, tmp_path, model_name, check_per_epoch
):
    with pytest.raises(neuralkg_sf.UserError, match="diverged|not finite"):
        train_model(model_name=model_name, lr=1e30, check_per_epoch=check_per_epoch, max_steps=20)
    assert not (tmp_path / "run/best.safetensors").exists()
    assert not (tmp_path / "run/metrics.json").exists()


def test_early_stopping_restores_best_weights(train_model):
    options = {"max_steps": -1, "max_epochs": 300, "early_stop_patience": 2, "check_per_epoch": 1}
    run = train_model(model_name="RGCN", **options)
    history = [record["Eval|mrr"] for record in run.history]
    assert run.metrics["ended_by"] == "early_stop_patience"
    assert history.index(max(history)) == len(history) - 3
    assert run.evaluate()["Eval|mrr"] == run.metrics["Eval|mrr"] == max(history)


def test_run_is_validated_and_tested_after_max_time(train_model):
    metrics = train_model(max_time="00:00:00:00", limit_test_batches=0.5).metrics
    assert metrics["Baseline|triples"] == 6 and 0 < metrics["Baseline|mrr"] < 1
    assert metrics["ended_by"] == "max_time"
    assert (metrics["Eval|partial"], metrics["Test|partial"]) == (False, True)
    assert metrics["Test|triples"] == 6


def test_relation_loss_improves_relation_prediction(train_model):
    options = {"model_name": "RGCN", "decoder_model": "ComplEx", "max_steps": 60}
    options |= {"emb_dim": 32, "identity_init": True, "dropout": 0}
    options |= {"max_epochs": 99, "check_per_epoch": 99}
    losses = []
    for weight in (0, 4):
        run = train_model(str(weight), relation_loss=weight, **options)
        heads, relations, tails = run.dataset.train.unbind(1)
        logits = run.model.encode(run.dataset.graph).score_relations(heads, tails)
        losses.append(F.cross_entropy(logits, relations))
    assert losses[1] < 0.9 * losses[0]


def test_n3_reduces_norm_of_states_and_relations(train_model):
    runs = [train_model(str(n3), model_name="RGCN", n3=n3, max_steps=30) for n3 in (0, 1)]
    baseline, penalized = (
        run.model.encode(run.dataset.graph).compute_mean_square() for run in runs
    )
    assert penalized < baseline / 2


def test_layer_lr_scale_applies_only_to_layers(train_model):
    run = train_model(model_name="CompGCN", layer_lr_scale=0.25, lr=0.04, max_steps=1)
    initial = build_model(run.config, run.dataset).state_dict()
    for key in ("entity_embeddings", "stack.layers.0.self_loop", "stack.layers.1.norm.weight"):
        update = (run.model.state_dict()[key] - initial[key]).abs().max()  # Adam's first is lr.
        assert update.item() == pytest.approx(0.01 if "layers" in key else 0.04, rel=0.01)
