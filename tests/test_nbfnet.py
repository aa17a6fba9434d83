"""NBFNet on its receptive fields against the dense model, in scores and in every gradient."""

import copy

import pytest
import torch
from bench.dense_nbfnet import compute_dense_scores
from graphs import assert_all_close, compute_gradients, make_model, make_random_dataset

from neuralkg_sf.ops.backend import use_backend

VARIANTS = [
    {},
    {"aggregation": "sum"},
    {"query_dependent": True},
    {"gate_unreached": True},
    {"gate_unreached": True, "query_dependent": True, "quality_gradient": True},
    {"quality_gradient": True},
    {"gate": "threshold", "gate_unreached": True},
    {"gate": "closed"},
    {"gate": "closed", "gate_unreached": True},
    {"gate": "random"},
    {"gate": "random", "gate_unreached": True},
    {"method": "base"},
    {"num_layers": 1},
]


@pytest.mark.parametrize("options", VARIANTS, ids=str)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [("torch", torch.float64, 1e-9), ("auto", torch.float32, 2e-3)],
)
@pytest.mark.parametrize("seed", range(2))
def test_scores_and_gradients_match_dense_model(options, training, backend, dtype, tolerance, seed):
    dataset = make_random_dataset(seed, num_entities=40, num_triples=35)
    model = make_model(dataset, **{"num_layers": 4, "emb_dim": 7, "seed": seed} | options)
    model.to(dtype).train(training)
    heads, relations = torch.randint(40, (9,)), torch.randint(6, (9,))
    heads[0] = 39  # isolated
    targets = torch.cat([heads[:, None], torch.randint(40, (9, 4))], dim=1) if training else None

    dense, noise = copy.deepcopy(model).double(), None
    if training:
        noise = torch.rand(4, 40, generator=dense.stack.gate.generator).logit(eps=1e-7).double()
    expected = compute_dense_scores(dense, dataset.graph, heads, relations, targets, noise)
    with use_backend(backend):
        scores = model.encode(dataset.graph).score(heads, relations, targets)
        actual = compute_gradients(scores, model.parameters())
    assert_all_close(actual, compute_gradients(expected, dense.parameters()), tolerance)


@pytest.mark.parametrize(
    "options", [*VARIANTS, {"method": "dense"}, {"method": "ordered"}], ids=str
)
def test_single_query_on_cached_base_state_matches_batch(options):
    dataset = make_random_dataset(3)
    scorer = make_model(dataset, **{"num_layers": 3} | options).eval().encode(dataset.graph)
    heads, relations = torch.randint(23, (70,)), torch.randint(6, (70,))
    with torch.no_grad():
        single_scores = [scorer.score(heads[i, None], relations[i, None]) for i in range(12)]
    assert_all_close([torch.cat(single_scores)], [scorer.score(heads, relations)[:12]], 1e-4)


@pytest.mark.parametrize("model_name", ["NBFNet", "RGCN", "CompGCN"])
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("num_queries", [1, 5])
def test_masked_graph_scores_match_compact_graph(model_name, backend, num_queries):
    dataset = make_random_dataset(0)
    model = make_model(dataset, model_name=model_name, num_layers=3, emb_dim=8).eval()
    masked = dataset.graph.mask_edges(dataset.graph.edge_id % 3 > 0)
    queries = dataset.train[:num_queries].T[:2]
    with use_backend(backend), torch.no_grad():
        scores = ([model.encode(graph).score(*queries)] for graph in (masked, masked.compact()))
        assert_all_close(*scores, 1e-5)
