"""TransE, DistMult, ComplEx and RotatE as models, through the commands."""

import io
import json

import pandas
import pytest
import torch
from graphs import EMBEDDING_MODELS, make_model, make_random_dataset

import neuralkg_sf
from neuralkg_sf.training.options import find_unused_options, resolve_options

QUERY = ("--head", "Uma Ashby", "--relation", "grandparent_of")


@pytest.fixture(scope="module")
def complex_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("complex")
    return neuralkg_sf.train(model_name="ComplEx", emb_dim=32, max_steps=40, output_dir=directory)


def to_complex(vectors):
    return torch.complex(*vectors.chunk(2, dim=-1))


SCORE_FUNCTIONS = {
    "TransE": lambda h, r, t: 9 - (h + r - t).norm(dim=-1),
    "DistMult": lambda h, r, t: (h * r * t).sum(-1),
    "ComplEx": lambda h, r, t: (to_complex(h) * to_complex(r) * to_complex(t).conj()).real.sum(-1),
    "RotatE": lambda h, r, t: (
        9 - (to_complex(h) * to_complex(r).sgn() - to_complex(t)).abs().norm(dim=-1)
    ),
}


@pytest.mark.parametrize("model_name", EMBEDDING_MODELS)
def test_scores_match_the_published_function_on_any_graph(model_name):
    dataset = make_random_dataset(0)
    model = make_model(dataset, model_name=model_name, emb_dim=6).double().eval()
    entities, relations = model.get_entity_embeddings(), model.get_relation_embeddings()
    assert len(list(model.parameters())) == 2
    heads, relation_ids, tails = dataset.add_inverse_triples(dataset.test).T
    expected = SCORE_FUNCTIONS[model_name](
        entities[heads, None], relations[relation_ids, None], entities
    )
    for graph in (dataset.graph, make_random_dataset(1).graph):
        scorer = model.encode(graph)
        torch.testing.assert_close(scorer.score(heads, relation_ids), expected)
        actual = scorer.score(heads, relation_ids, tails[:, None])
        torch.testing.assert_close(actual, expected.gather(1, tails[:, None]))


def test_encoder_options_are_unused_and_not_stored():
    options = {"model_name": "ComplEx", "num_layers": 3, "decoder_model": "TransE", "rm_rate": 1}
    config = resolve_options(options)
    assert config == resolve_options({"model_name": "ComplEx"})
    assert find_unused_options(config, options) == ["decoder_model", "num_layers", "rm_rate"]
    assert not {"num_layers", "message_graph", "gate"} & config.as_options().keys()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model_name ComplEx --emb_dim 7", "ComplEx needs an even width"),
        ("--model_name RotatE --emb_dim 7", "RotatE needs an even width"),
        ("--model_name RotatE --relation_loss 1", "relation_loss needs the decoder"),
        ("--model_name TransE --engine neuralkg", "engine neuralkg supports"),
        ("--model_name DistMult --method sf", "does not support method sf"),
    ],
)
def test_train_rejects_unsupported_options(run_cli, flags, message):
    assert message in run_cli("train", *flags.split(), fails=True)


def test_commands_answer_from_an_embedding_run(complex_run, run_cli, tmp_path):
    metrics = json.loads(run_cli("evaluate", complex_run.path, "--json"))
    assert metrics["Test|mrr"] == pytest.approx(complex_run.metrics["Test|mrr"])
    arguments = ("predict", complex_run.path, *QUERY, "--keep_known", "--format", "csv")
    answers = pandas.read_csv(io.StringIO(run_cli(*arguments)))
    assert answers["known"][0] and answers["score"].is_monotonic_decreasing
    assert pandas.read_csv(io.StringIO(run_cli("export", complex_run.path))).shape == (261, 33)
    run_cli("report", complex_run.path, "--output_dir", tmp_path / "report")
    assert "ComplEx on demo" in (tmp_path / "report/index.html").read_text("utf-8")
    assert "explain needs" in run_cli("explain", complex_run.path, *QUERY, fails=True)
