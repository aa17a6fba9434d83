"""Whole runs on a GPU, against the same weights on a CPU. They need `pytest --gpu`."""

import pandas
import pytest
import torch
from graphs import assert_all_close
from safetensors.torch import load_file

import neuralkg_sf
from neuralkg_sf.data.demo import build_demo_dataset
from neuralkg_sf.training import session
from neuralkg_sf.training.fit import build_task
from neuralkg_sf.training.options import resolve_options

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a GPU and --gpu.")
SHORT_RUNS = {"NBFNet": {"num_layers": 3, "max_steps": 100}}


def train(output_directory, **options):
    """Return a run on the GPU, and the same run on a CPU with the reference operations."""
    run = neuralkg_sf.train(accelerator="gpu", output_dir=output_directory, **options)
    assert run.about["device"] == "cuda" and run.metrics["peak_gpu_memory_gb"] > 0
    return run, neuralkg_sf.load(output_directory, accelerator="cpu", backend="torch")


def assert_frames_close(get_frame, runs):
    pandas.testing.assert_frame_equal(*map(get_frame, runs), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("name", ["RGCN", "CompGCN", "NBFNet"])
@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_run_learns_and_predicts_as_on_cpu(tmp_path, name, backend):
    rng_state = torch.cuda.get_rng_state()
    options = {"model_name": name, "backend": backend} | SHORT_RUNS.get(name, {})
    run, cpu_run = runs = train(tmp_path, **options)
    assert run.about["backend"] == {"torch": "torch", "auto": "triton"}[backend]
    assert torch.equal(torch.cuda.get_rng_state(), rng_state)
    assert run.metrics["Test|mrr"] > 0.4
    assert cpu_run.evaluate()["Test|mrr"] == pytest.approx(run.metrics["Test|mrr"], abs=0.005)
    query = {"head": "Uma Ashby", "relation": "grandparent_of"}
    assert_frames_close(lambda run: run.predict(**query)[["score"]], runs)
    assert_frames_close(lambda run: run.export(**query).filter(regex="^x"), runs)
    assert_frames_close(lambda run: run.explain(**query, tail="Elsa Ashby")[["support"]], runs)
    assert run.by_relation()["queries"].sum() == 2 * len(run.dataset.test)


@pytest.mark.parametrize(
    "options",
    [
        {"model_name": "SEGNN"},
        {"model_name": "CompGCN", "decoder_model": "ConvE", "quality_refresh": 2},
        {"model_name": "CompGCN", "loss_name": "all_bce"},
        {"model_name": "RGCN", "message_graph": "half_batch"},
        {"model_name": "RGCN", "precision": "16-mixed", "devices": [0]},
        {"model_name": "NBFNet", "precision": "bf16"},
        {"model_name": "NBFNet", "query_dependent": True, "message_graph": "without_pairs"},
        *(
            {"model_name": name, "method": method}
            for name in ("RGCN", "NBFNet")
            for method in ("dense", "fa", "ordered")
        ),
    ],
    ids=str,
)
def test_other_options_rank_as_on_cpu(tmp_path, options):
    run, cpu_run = train(tmp_path, max_steps=5, **options)
    assert cpu_run.evaluate()["Test|mrr"] == pytest.approx(run.metrics["Test|mrr"], abs=0.005)


@pytest.mark.parametrize(
    "options",
    [
        {"model_name": "RGCN", "rm_rate": 0.5},
        {"model_name": "CompGCN", "decoder_model": "ComplEx", "n3": 0.05, "relation_loss": 0.1},
        {"model_name": "CompGCN", "decoder_model": "ConvE", "negative_draws": 3},
    ],
    ids=str,
)
def test_cuda_graph_gives_eager_losses_and_gradients(options):
    config = resolve_options(options, {"train_bs": 64, "num_neg": 50})
    results = []
    for uses_cuda_graph in (True, False):
        task = build_task(config, build_demo_dataset(), torch.device("cuda:0"))
        task.uses_cuda_graph &= uses_cuda_graph
        losses = []
        for _ in range(6):
            task.zero_grad()
            losses.append(task.training_step())
            losses[-1].backward()
            with torch.no_grad():  # The graph must read the updated weights.
                task.model.entity_embeddings -= task.model.entity_embeddings.grad
        assert (task.graphed_step is not None and bool(task.graphed_step.graph)) == uses_cuda_graph
        results.append([torch.stack(losses), task.model.entity_embeddings.grad])
    assert_all_close(*results, 2e-3)


@pytest.mark.parametrize("name", ["GAT", "GraphSAGE", "OrderedGNN", "VanillaGNN"])
def test_node_model_learns_and_classifies_as_on_cpu(tmp_path, name):
    run, _ = runs = train(tmp_path, model_name=name, max_epochs=30)
    assert run.history[-1]["Train|loss"] < run.history[0]["Train|loss"]
    assert_frames_close(lambda run: run.predict(keep_known=True)[["probability"]], runs)


@pytest.mark.parametrize("name", ["RGCN", "NBFNet"])
def test_resumed_run_matches_uninterrupted_run(tmp_path, name):
    options = {"model_name": name, "num_layers": 2, "train_bs": 256, "lr": 1e-3, "resume": True}
    options |= {"max_epochs": 2, "check_per_epoch": 1, "accelerator": "gpu"}

    def interrupt(record, best):
        raise KeyboardInterrupt

    with pytest.raises((KeyboardInterrupt, SystemExit)):
        session.train(options, {"output_dir": tmp_path / "resumed"}, on_validation=interrupt)
    assert load_file(tmp_path / "resumed/last.safetensors")["step"] == 10
    resumed, expected = (
        load_file(session.train(options, {"output_dir": tmp_path / run}) / "last.safetensors")
        for run in ("resumed", "expected")
    )
    # Adam's second moments span all steps, so they show whether its state was restored.
    keys = [key for key in expected if key.endswith(("embeddings", "embeddings.exp_avg_sq"))]
    assert len(keys) >= 2
    assert_all_close([resumed[key] for key in keys], [expected[key] for key in keys], 0.05)


def test_out_of_memory_names_the_options_to_lower(tmp_path):
    with pytest.raises(neuralkg_sf.UserError, match="Lower train_bs, num_neg"):
        train(tmp_path, num_neg=10**10)
