"""NeuralKG's YAML files, script flags and checkpoints on the native engine. No test needs DGL."""

import os

import pytest
import torch
import yaml
from graphs import make_random_dataset, write_dataset_directory

import neuralkg_sf
from neuralkg_sf.training.options import find_unused_options, resolve_options


def make_dump(model_name, **options):
    """Return a config in the form that NeuralKG saves, with options of every model."""
    unset = ["amp_level", "gpus", "strategy", "accelerator", "decoder_model", "max_time"]
    return {
        **dict.fromkeys(unset),
        "axiom_types": 10,
        "num_ent": 40943,
        "num_rel": 4,
        "filter_flag": True,
        "optim_name": "Adam",
        "checkpoint_dir": "",
        "margin": 12.0,
        "lr": 1e-4,
        "dropout": 0.5,
        "weight_decay": 0.01,
        "opn": "corr",
        "out_dim": 200,
        "num_neg": 10,
        "dataset_name": "demo",
        "data_path": "dataset/demo",
        "num_layers": 2,
        "train_bs": 30000,
        "model_name": model_name,
        "litmodel_name": f"{model_name}LitModel",
        **options,
    }


def assert_has_options(config, **expected):
    options = config.as_options()
    assert {key: options[key] for key in expected} == expected


def test_rgcn_dump_has_its_neuralkg_meaning(run_cli, tmp_path):
    dump = make_dump("RGCN", emb_dim=8, loss_name="RGCN_Loss", regularization=1e-5)
    (tmp_path / "dump.yaml").write_text(yaml.safe_dump(dump))
    flags = ["--num_workers=4", "--bn=False", "--max_steps=1", "--output_dir=run"]
    output = run_cli("--load_config", "--config_path=dump.yaml", *flags)
    config = neuralkg_sf.load("run").config
    assert_has_options(config, loss_name="bce", message_graph="half_batch", two_sided=True)
    assert_has_options(config, dropout=0.2, weight_decay=0, lr_schedule="step", method="sf")
    (unused,) = (line for line in output.splitlines() if line.startswith("Unused"))
    for key in ("dropout", "weight_decay", "opn", "num_ent", "num_workers"):
        assert key in unused
    assert "regularization" not in unused


@pytest.mark.parametrize(
    ("emb_dim", "flags", "expected"),
    [(330, [], 22), (300, [], 100), (330, ["--num_blocks=55"], 55)],
)
def test_rgcn_dump_caps_blocks_at_the_relation_count(run_cli, tmp_path, emb_dim, flags, expected):
    write_dataset_directory(make_random_dataset(0, num_relations=11), tmp_path / "data")
    dump = make_dump("RGCN", emb_dim=emb_dim, data_path="data", max_steps=1)
    (tmp_path / "dump.yaml").write_text(yaml.safe_dump(dump))
    arguments = ["--config_path=dump.yaml", *flags, "--output_dir=run", "--backend=torch"]
    assert f"{expected} blocks" in run_cli(*arguments)
    blocks = neuralkg_sf.load("run").model.stack.layers[0].neighbours.blocks
    assert blocks.shape == (22, emb_dim // expected, emb_dim // expected, expected)
    assert "Resume" in run_cli(*arguments, "--resume")


def test_compgcn_dump_has_its_neuralkg_meaning_and_yields_to_flags():
    dump = make_dump("CompGCN", emb_dim=100, decoder_model="ConvE", loss_name="Cross_Entropy_Loss")
    config = resolve_options(dump)
    assert_has_options(config, loss_name="all_bce", message_graph="all", opn="corr", num_layers=2)
    assert_has_options(config, dropout=0.1, encoder_drop=0.3, weight_decay=1e-7)
    assert_has_options(resolve_options(dump, {"dropout": 0.4}), dropout=0.4)
    names = {key: dump[key] for key in ("model_name", "litmodel_name")}
    assert_has_options(resolve_options(dump, names), emb_dim=100, lr=1e-4)


def test_segnn_dump_and_later_flags_use_segnns_names():
    options = {"kg_layer": 3, "ent_drop": 0.25, "ker_sz": 2, "out_channel": 5, "rm_rate": 0.3}
    dump = make_dump("SEGNN", emb_dim=8, loss_name="Cross_Entropy_Loss", bn=True, k_h=2, **options)
    config = resolve_options(dump)
    assert_has_options(config, num_layers=3, dropout=0.25, conv_kernel=2, conv_filters=5)
    assert_has_options(config, message_graph="without_batch", rm_rate=0.3, bn=True)
    assert_has_options(resolve_options(dump, {"kg_layer": 4}), num_layers=4)
    unused = find_unused_options(config, dump)
    assert "k_h" in unused and "kg_layer" not in unused


@pytest.mark.parametrize(
    ("model_name", "flags", "expected"),
    [
        ("RGCN", "--calc_hits 1,5", {"num_neg": 10, "num_layers": 2, "calc_hits": [1, 5]}),
        ("CompGCN", "--decoder_model DistMult", {"out_dim": 200, "opn": "corr", "eval_bs": 16}),
        (
            "SEGNN",
            "--inp_drop 0 --save_config --fc_bias",
            {"bn": False, "pred_rel_w": False, "warmup_epoch": 5, "rm_rate": 0.5, "num_layers": 1},
        ),
        ("SEGNN", "--bn --pred_rel_w", {"bn": True, "pred_rel_w": True, "conv_kernel": 3}),
    ],
)
def test_script_flags_get_neuralkgs_defaults(run_cli, model_name, flags, expected):
    names = f"--model_name {model_name} --litmodel_name {model_name}LitModel --num_workers 16"
    data = "--dataset_name demo --data_path dataset/demo --emb_dim 8 --train_bs 64"
    run_cli(*f"{names} {data} {flags} --max_steps 0 --backend torch --output_dir run".split())
    config = neuralkg_sf.load("run").config
    assert_has_options(config, lr=0.1, max_epochs=1000, check_per_epoch=5, **expected)


@pytest.mark.parametrize(
    ("dump", "message"),
    [
        (make_dump("RGCN", emb_dims=3), "Did you mean 'emb_dim'"),
        (make_dump("RGCN", num_worker=3), "Did you mean 'num_workers'"),
        (make_dump("KBAT"), "for KBAT. Such a config is supported for RGCN, CompGCN, SEGNN"),
        (make_dump("RGCN", optim_name="SGD"), "optim_name: SGD is not supported"),
    ],
)
def test_unsupported_dump_is_an_error(dump, message):
    with pytest.raises(neuralkg_sf.UserError, match=message):
        resolve_options(dump)


def test_neuralkg_engine_reports_the_options_that_its_sampler_overrides():
    given = {"model_name": "CompGCN", "engine": "neuralkg"}
    given |= {"loss_name": "sampled_softmax", "message_graph": "all"}
    config = resolve_options(given)
    assert config.loss.loss_name == "all_bce"
    assert find_unused_options(config, given) == ["loss_name"]


@pytest.mark.parametrize("with_dump", [False, True])
def test_dgl_0_7_checkpoint_gives_the_scores_of_its_layer(tmp_path, with_dump):
    dataset, width, block_count = make_random_dataset(0, num_triples=60), 12, 6
    weights = {
        "ent_emb.weight": torch.randn(dataset.num_entities, width),
        "rel_emb": torch.randn(6, width),
        "RGCN.0.weight": torch.randn(6, width**2 // block_count),
        "RGCN.0.h_bias": torch.randn(width),
        "RGCN.0.loop_weight": torch.randn(width, width),
    }
    torch.save({"state_dict": {f"model.{k}": v for k, v in weights.items()}}, tmp_path / "a.ckpt")
    options = make_dump("RGCN", emb_dim=width) if with_dump else {}
    options["data_path"] = write_dataset_directory(dataset, tmp_path / "data")
    options |= {"checkpoint_dir": tmp_path / "a.ckpt", "output_dir": tmp_path / "run"}
    run = neuralkg_sf.train(**options, test_only=True, backend="torch")

    # Each relation's row holds its square blocks in order, each stored as [input, output].
    blocks = weights["RGCN.0.weight"].view(6, block_count, 2, 2)
    matrices = torch.stack([torch.block_diag(*each) for each in blocks])
    graph, inputs = run.dataset.graph, weights["ent_emb.weight"]
    messages = (inputs[graph.source, None] @ matrices[graph.relation])[:, 0]
    states = inputs @ weights["RGCN.0.loop_weight"] + weights["RGCN.0.h_bias"]
    states.index_add_(0, graph.target, messages / graph.degree[graph.target, None])
    heads, relations, _ = run.dataset.test.T
    expected = states[heads] * weights["rel_emb"][relations] @ states.T
    with torch.no_grad():
        scores = run.model.encode(graph).score(heads, relations)
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=1e-4)


def test_loading_a_checkpoint_executes_no_code(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"state_dict": {}, "extra": CreatesDirectory()}, tmp_path / "a.ckpt")
    with pytest.raises(neuralkg_sf.UserError, match="could run code"):
        neuralkg_sf.train(checkpoint_dir=tmp_path / "a.ckpt", test_only=True)
    assert not (tmp_path / "created").exists()
