"""The tensor-level predictor: removal of a fact's own edges, top-k, ranking and threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from graphs import MESSAGE_PASSING_MODELS, make_model, make_random_dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from neuralkg_sf import Predictor, UserError
from neuralkg_sf.inference import predictor as predictor_module

# Its training triples 0 and 1 are self-loops, and 1 to 3 have duplicates.
DATASET = make_random_dataset(0)


def make_predictor(model_name, dataset=DATASET, backend="torch"):
    model = make_model(dataset, model_name=model_name, emb_dim=20, num_layers=2)
    return Predictor.from_dataset(model, dataset, backend)


def remove_fact(predictor, fact):
    """Return a predictor on the graph that never had `fact`."""
    reduced = replace(DATASET, train=DATASET.train[(DATASET.train != fact).any(1)])
    return Predictor.from_dataset(predictor.model, reduced, predictor.backend)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("model_name", MESSAGE_PASSING_MODELS)
def test_score_of_graph_fact_equals_score_without_it(model_name, backend):
    predictor, facts = make_predictor(model_name, backend=backend), DATASET.train[:6]
    directed = DATASET.add_inverse_triples(facts)
    expected = [
        remove_fact(predictor, fact).score(DATASET.add_inverse_triples(fact[None]))
        for fact in facts
    ]
    expected = torch.stack(expected, dim=1).flatten()
    torch.testing.assert_close(predictor.score(directed), expected, rtol=1e-4, atol=1e-7)
    with torch.no_grad():
        leaked = predictor.model.encode(DATASET.graph).score(*directed.T[:2], directed[:, 2:])
    assert not torch.allclose(leaked[:, 0], expected, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("model_name", MESSAGE_PASSING_MODELS)
def test_explanation_of_graph_fact_equals_explanation_without_it(model_name):
    predictor, fact = make_predictor(model_name), DATASET.train[2]
    for triple in DATASET.add_inverse_triples(fact[None]):
        expected = remove_fact(predictor, fact).explain_facts(triple, 100)
        assert len(expected[0])
        torch.testing.assert_close(predictor.explain_facts(triple, 100), expected)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("model_name", MESSAGE_PASSING_MODELS)
def test_only_fact_of_graph_is_scored_and_has_no_explanation(model_name, backend):
    fact = DATASET.train[5:6]
    predictor = make_predictor(model_name, replace(DATASET, train=fact), backend)
    assert predictor.score(fact).isfinite().all()
    assert predictor.explain_paths(fact[0]) == []
    assert len(predictor.explain_facts(fact[0])[0]) == 0


def test_score_with_folds_bounds_encodings_and_ignores_other_rows(monkeypatch):
    monkeypatch.setattr(predictor_module, "_EDGE_BUDGET", 1)
    monkeypatch.setattr(predictor_module, "_MIN_FOLD_COUNT", 4)
    predictor, graphs = make_predictor("RGCN"), []
    encode = predictor.model.encode
    predictor.model.encode = lambda graph: graphs.append(graph.compact()) or encode(graph)
    together = predictor.score(DATASET.train)
    assert len(graphs) == 4
    for fact, expected in zip(DATASET.train, together, strict=True):
        torch.testing.assert_close(predictor.score(fact[None])[0], expected, rtol=1e-4, atol=1e-8)
        edges = torch.stack([graphs[-1].source, graphs[-1].relation, graphs[-1].target], dim=1)
        assert not (edges[:, None] == DATASET.add_inverse_triples(fact[None])).all(2).any()


@pytest.mark.parametrize("model_name", ["RGCN", "NBFNet"])
def test_predict_with_keep_known_agrees_with_score(model_name):
    predictor, queries = make_predictor(model_name), DATASET.add_inverse_triples(DATASET.train[:4])
    answers = predictor.predict(queries[:, :2], top_k=100, keep_known=True)
    assert len(answers.entity) == len(queries) * DATASET.num_entities
    triples = torch.cat([queries[answers.query_index, :2], answers.entity[:, None]], dim=1)
    torch.testing.assert_close(answers.score, predictor.score(triples), rtol=1e-3, atol=1e-6)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, DATASET.num_entities - 1), max_size=30))
def test_rank_and_predict_among_candidates_match_brute_force(ids):
    predictor, triples = make_predictor("RGCN"), DATASET.add_inverse_triples(DATASET.test)
    candidates = torch.tensor(ids, dtype=torch.long)
    ranks = predictor.rank(triples, 5, candidates)
    counts = predictor.count_candidates(triples[:, :2], candidates)
    answers = predictor.predict(triples[:, :2], 3, candidates=candidates, targets=triples[:, 2])
    with torch.no_grad():
        scores = predictor.model.encode(DATASET.graph).score(*triples.T[:2])
    for row, (head, relation, tail) in enumerate(triples):
        allowed = {i for i in ids if i == tail or not DATASET.known.contains(head, relation, i)}
        ordered = sorted(allowed, key=scores[row].tolist().__getitem__, reverse=True)
        assert answers.entity[answers.query_index == row].tolist() == ordered[:3]
        if int(tail) in allowed:
            assert (ranks[row], counts[row]) == (1 + ordered.index(tail), len(ordered))
        else:
            assert ranks[row].isnan()


def test_empty_inputs_give_empty_results():
    predictor, triples = make_predictor("RGCN"), DATASET.test[:0]
    assert len(predictor.score(triples)) == len(predictor.rank(triples)) == 0
    assert len(predictor.predict(triples[:, :2], keep_known=True).entity) == 0


@pytest.mark.parametrize("triple", [[23, 0, 0], [0, 6, 0], [0, 0, -1], [0, 0], [0.0, 0.0, 1.0]])
def test_score_rejects_invalid_ids(triple):
    with pytest.raises(UserError, match=r"out of range|Expected int64"):
        make_predictor("RGCN").score(torch.tensor([triple]))


def test_concurrent_first_calls_encode_once():
    predictor, barrier, calls = make_predictor("RGCN"), threading.Barrier(4), []
    encode = predictor.model.encode

    def encode_slowly(graph):
        calls.append(graph)
        threading.Event().wait(0.1)
        return encode(graph)

    def predict(_):
        barrier.wait()
        return predictor.predict(DATASET.test[:, :2]).entity.tolist()

    predictor.model.encode = encode_slowly
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(predict, range(4))
    assert len(calls) == 1
    assert others == [first] * 3


def test_concurrent_build_model_is_deterministic_and_restores_generator():
    def build_weights(seed):
        return make_model(DATASET, model_name="CompGCN", seed=seed).state_dict()

    expected, state = list(map(build_weights, range(12))), torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(build_weights, range(12))), expected)
    assert torch.equal(torch.get_rng_state(), state)
