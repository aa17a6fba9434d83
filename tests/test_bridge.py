"""The subclasses of NeuralKG's models, the neuralkg engine, and stock checkpoints."""

import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest
import torch
from graphs import assert_all_close, make_model, make_random_dataset, write_dataset_directory
from safetensors.torch import load_file

import neuralkg_sf
from neuralkg_sf.bridge.weights import convert_to_native
from neuralkg_sf.config.sources import read_yaml
from neuralkg_sf.data.demo import build_demo_dataset
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.data.sampling import Batch
from neuralkg_sf.evaluation.ranking import rank_triples
from neuralkg_sf.training.fit import build_task
from neuralkg_sf.training.options import resolve_options

pytest.importorskip("dgl", reason="Needs DGL: run `make test-neuralkg`.")

from neuralkg import data  # noqa: E402
from neuralkg.eval_task import link_predict  # noqa: E402
from neuralkg.loss import RGCN_Loss  # noqa: E402
from neuralkg.model import RGCN, CompGCN  # noqa: E402

from neuralkg_sf import bridge  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
DATASET = make_random_dataset(0, num_entities=30, num_triples=80)
STOCK_CLASSES = {"RGCN": RGCN, "CompGCN": CompGCN}
STOCK_OPTIONS = {
    "RGCN": {"emb_dim": 300, "num_layers": 2, "decoder_model": "DistMult", "num_blocks": 100},
    "CompGCN": {"emb_dim": 100, "out_dim": 200, "num_layers": 1, "decoder_model": "ConvE"},
}


def make_args_and_batch(name, directory, **options):
    """Return NeuralKG's args, and its test batch of the test triples followed by their inverses."""
    defaults = {"inp_drop": 0.2, "hid_drop": 0.3, "fet_drop": 0.2, "opn": "mult"}
    args = Namespace(
        data_path=str(write_dataset_directory(DATASET, directory)),
        use_weight=False,
        **defaults | options,
    )
    kind = "Graph" if name == "RGCN" else "CompGCN"
    sampler = getattr(data, f"{kind}Sampler")(args)
    return args, getattr(data, f"{kind}TestSampler")(sampler).sampling(sampler.get_test())


def randomize_statistics(network):
    for key, tensor in network.state_dict().items():
        if key.endswith(("running_var", "gate.w")):
            tensor.uniform_(0.5, 1.5)
        elif key.endswith(("bias", "running_mean")):
            tensor.normal_(std=0.2)
    return network.eval()


def compute_native_scores(name, native):
    scores = (
        native.eval().encode(DATASET.graph).score(*DATASET.add_inverse_triples(DATASET.test).T[:2])
    )
    return scores if name == "RGCN" else scores.sigmoid()


def record_gates(model):
    """Return a list to which each later forward pass appends every layer's gate values."""
    values = []
    model.stack.gate.register_forward_hook(lambda _, __, output: values.append(output.value))
    return values


def save_checkpoint(network, path):
    weights = network.state_dict()
    prefixed = {
        prefix + key: t for prefix in ("model.", "loss.model.") for key, t in weights.items()
    }
    torch.save({"epoch": 9, "state_dict": prefixed}, path)
    return path


@pytest.mark.parametrize(
    ("name", "opn"),
    [("RGCN", "mult"), ("CompGCN", "mult"), ("CompGCN", "sub"), ("CompGCN", "corr")],
)
def test_stock_checkpoint_gives_stock_scores_and_ranks_on_the_native_engine(tmp_path, name, opn):
    args, batch = make_args_and_batch(name, tmp_path / "data", **STOCK_OPTIONS[name], opn=opn)
    stock = randomize_statistics(STOCK_CLASSES[name](args))
    expected = stock.get_score(batch, "tail_predict")  # This adds a key to its state dict.
    run = neuralkg_sf.train(
        checkpoint_dir=save_checkpoint(stock, tmp_path / "stock.ckpt"),
        test_only=True,
        data_path=tmp_path / "data",
        opn=opn,
        output_dir=tmp_path / "run",
    )
    with torch.no_grad():
        torch.testing.assert_close(
            compute_native_scores(name, run.model), expected, atol=1e-4, rtol=1e-4
        )
        stock_ranks = link_predict(batch, stock, prediction="tail")
        ranks = rank_triples(run.model.encode(DATASET.graph), DATASET, DATASET.test, 256)
    assert ranks.flatten().tolist() == stock_ranks.tolist()
    assert run.metrics["Test|mrr"] == pytest.approx(stock_ranks.reciprocal().mean().item())


@pytest.mark.parametrize("name", STOCK_OPTIONS)
def test_subclass_without_the_filter_matches_the_stock_model(tmp_path, name):
    args, batch = make_args_and_batch(name, tmp_path, **STOCK_OPTIONS[name], method="base")
    stock, subclass = (
        randomize_statistics(STOCK_CLASSES[name](args)),
        getattr(bridge, f"SF{name}")(args).eval(),
    )
    assert isinstance(subclass, type(stock))
    assert subclass.load_state_dict(stock.state_dict(), strict=False) == (["stack.gate.w"], [])
    assert_all_close(*([each.get_score(batch, "tail_predict")] for each in (subclass, stock)), 1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RGCN", {"num_blocks": 4, "decoder_model": "DistMult"}),
        ("RGCN", {"num_blocks": 4, "decoder_model": "TransE"}),
        ("RGCN", {"decomposition": "basis", "decoder_model": "ComplEx"}),
        ("RGCN", {"decomposition": "basis", "decoder_model": "TransE"}),
        ("CompGCN", {"opn": "corr", "decoder_model": "ConvE", "conv_kernel": 3}),
        ("CompGCN", {"opn": "sub", "decoder_model": "TransE", "out_dim": 10}),
        ("CompGCN", {"opn": "mult"}),
        ("NBFNet", {}),
    ],
)
def test_both_engines_give_the_same_scores_and_gates(tmp_path, name, options):
    options = {"model_name": name, "num_layers": 4, "emb_dim": 12} | options
    args, batch = make_args_and_batch(
        name, tmp_path, emb_dim=12, num_layers=4, sf_config=resolve_options(options)
    )
    subclass = randomize_statistics(getattr(bridge, f"SF{name}")(args))
    native = make_model(DATASET, **options)
    native.load_state_dict(convert_to_native(subclass.state_dict()))
    expected_gates, gates = (
        record_gates(getattr(subclass, "network", subclass)),
        record_gates(native),
    )
    expected = subclass.get_score(batch, "tail_predict")
    assert_all_close([compute_native_scores(name, native)], [expected], 1e-4)
    assert len(gates) >= 2
    assert_all_close(gates, expected_gates, 1e-4)
    head_scores = subclass.get_score(batch, "head_predict")
    assert_all_close([head_scores], [expected.roll(len(DATASET.test), 0)], 1e-5)


def test_block_subclass_rejects_a_decoder_that_depends_on_channel_order(tmp_path):
    options = {"model_name": "RGCN", "engine": "neuralkg", "decoder_model": "ComplEx"}
    with pytest.raises(neuralkg_sf.UserError, match="does not support decoder_model ComplEx"):
        neuralkg_sf.train(output_dir=tmp_path, max_steps=1, **options)


@pytest.mark.parametrize(
    "options",
    [
        {
            "model_name": "RGCN",
            "train_bs": 10**6,
            "max_epochs": 200,
            "num_neg": 2,
            "num_blocks": 16,
            "init_std": 1,
            "dropout": 0,
            "lr": 0.05,
        },
        {"model_name": "CompGCN", "train_bs": 128, "max_epochs": 25},
        {"model_name": "NBFNet", "train_bs": 32, "max_epochs": 3},
    ],
    ids=lambda options: options["model_name"],
)
def test_engine_learns_and_writes_a_native_run(tmp_path, options):
    sizes = {"num_layers": 2, "emb_dim": 32, "lr": 0.02, "check_per_epoch": 1000}
    run = neuralkg_sf.train(engine="neuralkg", output_dir=tmp_path / "run", **sizes | options)
    assert run.metrics["Test|mrr"] > 0.25  # Chance is 0.024.
    assert run.model.stack.gate.w[0] != 1
    assert neuralkg_sf.load(run.path).evaluate().items() <= run.metrics.items()
    assert run.dataset.entities == build_demo_dataset().entities


@pytest.mark.parametrize("name", ["RGCN", "CompGCN"])
def test_engine_resumes_exactly(tmp_path, name):
    from neuralkg_sf.training.session import train

    options = {
        "engine": "neuralkg",
        "model_name": name,
        "emb_dim": 8,
        "max_epochs": 3,
        "resume": True,
    }

    def interrupt(record, best):
        raise KeyboardInterrupt

    with pytest.raises((KeyboardInterrupt, SystemExit)):
        train(options, {"output_dir": tmp_path / "interrupted"}, on_validation=interrupt)
    interrupted, uninterrupted = (
        load_file(train(options, {"output_dir": tmp_path / run}) / "last.safetensors")
        for run in ("interrupted", "uninterrupted")
    )
    assert all(
        torch.equal(uninterrupted[key], interrupted[key])
        for key in uninterrupted.keys() - {"seconds"}
    )


@pytest.mark.parametrize("engine", ["native", "neuralkg"])
@pytest.mark.parametrize("name", STOCK_OPTIONS)
def test_stock_checkpoint_initializes_a_deeper_model(tmp_path, name, engine):
    args, _ = make_args_and_batch(name, tmp_path / "data", **STOCK_OPTIONS[name])
    stock = randomize_statistics(STOCK_CLASSES[name](args))
    run = neuralkg_sf.train(
        checkpoint_dir=save_checkpoint(stock, tmp_path / "stock.ckpt"),
        data_path=tmp_path / "data",
        output_dir=tmp_path / "run",
        engine=engine,
        num_layers=3,
        max_steps=1,
        lr=1e-4,
    )
    change = (
        run.model.entity_embeddings - convert_to_native(stock.state_dict())["entity_embeddings"]
    )
    assert 0 < change.abs().max() < 2e-4
    assert (run.config.model.method, len(run.model.stack.layers)) == ("sf", 3)


def test_stock_checkpoint_requires_the_dict_files(tmp_path):
    args, _ = make_args_and_batch("RGCN", tmp_path, **STOCK_OPTIONS["RGCN"])
    checkpoint = save_checkpoint(RGCN(args), tmp_path / "stock.ckpt")
    (tmp_path / "entities.dict").unlink()
    with pytest.raises(neuralkg_sf.UserError, match="entities.dict"):
        neuralkg_sf.train(checkpoint_dir=checkpoint, test_only=True, data_path=tmp_path)


def test_missing_dgl_fails_only_the_neuralkg_engine(tmp_path):
    script = (
        "import sys; sys.modules['dgl'] = sys.modules['neuralkg'] = None\n"
        "from neuralkg_sf.cli import main\n"
        "sys.exit(main(['--max_steps=1', '--model_name=RGCN']) or 10 * main(['--engine=neuralkg']))"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 10
    assert "needs neuralkg 1.0.17 and dgl 1.1.3" in process.stderr


def test_auto_accelerator_selects_the_cpu_with_a_cpu_build_of_dgl(tmp_path, monkeypatch, capsys):
    from neuralkg_sf.bridge.engine import dgl_has_cuda
    from neuralkg_sf.training import session

    if dgl_has_cuda():
        pytest.skip("This is a CUDA build of DGL.")
    monkeypatch.setattr(session, "choose_device", lambda _: torch.device("cuda:0"))
    neuralkg_sf.train(
        engine="neuralkg", model_name="RGCN", max_steps=1, output_dir=tmp_path / "run"
    )
    assert "the native engine could use the GPU" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["RGCN", "CompGCN", "NBFNet"])
def test_engine_trains_on_a_gpu(tmp_path, name):
    from neuralkg_sf.bridge.engine import dgl_has_cuda

    if not (torch.cuda.is_available() and dgl_has_cuda()):
        pytest.skip("Needs a GPU and a CUDA build of DGL.")
    options = {"engine": "neuralkg", "accelerator": "gpu", "max_steps": 3}
    run = neuralkg_sf.train(model_name=name, output_dir=tmp_path / "run", **options)
    assert run.metrics["steps"] == 3


def convert_stock_batch(batch, positive_count):
    """Return a stock batch without its head negatives, and the same batch for the native engine."""
    triples = torch.as_tensor(batch["triples"])
    tail_negatives = triples[positive_count:].chunk(2)[1]
    triples = torch.cat([triples[:positive_count], tail_negatives])
    source, target = batch["graph"].edges()
    edges = torch.stack([source, batch["relation"], target], dim=1)
    heads, relations, _ = triples[:positive_count].T
    native_batch = Batch(
        Graph.from_triples(edges, len(batch["entity"])),
        heads,
        relations,
        known=torch.empty(2, 0, dtype=torch.long),
        target_index=torch.zeros_like(heads),
        candidates=triples[:, 2].view(-1, positive_count).T.contiguous(),
        entities=batch["entity"].flatten(),
    )
    return batch | {"triples": triples, "label": batch["label"][: len(triples)]}, native_batch


def test_paper_recipe_follows_the_stock_learning_curve_from_the_same_weights_and_batches(tmp_path):
    """The weights are NeuralKG's initial ones, and all have one rate, as in NeuralKG."""
    config = resolve_options(
        read_yaml("config/paper/WN18RR/RGCN.yaml"),
        {"method": "base", "train_bs": 40, "emb_dim": 100, "lr": 0.005, "layer_lr_scale": 1},
    )
    options = {key: value for key, value in config.as_options().items() if key != "data_path"}
    args, _ = make_args_and_batch("RGCN", tmp_path, **options)
    sampler, stock = data.GraphSampler(args), RGCN(args).eval()  # Without dropout.
    task = build_task(config, DATASET, torch.device("cpu"))
    task.model.load_state_dict(convert_to_native(stock.state_dict()), strict=False)
    stock_loss, stock_adam = RGCN_Loss(args, stock), torch.optim.Adam(stock.parameters(), args.lr)
    np.random.seed(0)
    curves = []
    for _ in range(40):
        batch, native_batch = convert_stock_batch(sampler.sampling(sampler.get_train()), 40)
        scores = stock(*(batch[key] for key in ("graph", "entity", "relation", "norm", "triples")))
        losses = (stock_loss(scores, batch["label"]), task(native_batch))
        for loss, adam in zip(losses, (stock_adam, task.optimizer), strict=True):
            adam.zero_grad()
            loss.backward()
            adam.step()
        curves.append([loss.item() for loss in losses])
    expected, actual = torch.tensor(curves).T
    assert expected[-5:].mean() < expected[0] / 5
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
