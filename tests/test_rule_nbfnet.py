"""RuleNBFNet: its statistics, its evidence kernels, and what its scores may depend on."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from graphs import assert_all_close, compute_gradients, make_model, make_random_dataset
from hypothesis import given, settings
from hypothesis import strategies as st

import neuralkg_sf
from neuralkg_sf.data import relation_statistics
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.relation_statistics import RelationStatistics
from neuralkg_sf.models import path_model
from neuralkg_sf.ops.backend import use_backend
from neuralkg_sf.ops.query_layout import LayerSubgraph, NodeIndex
from neuralkg_sf.training.link_prediction import LinkTraining

SEEDS = st.integers(0, 1000)


def make_rule_model(**options):
    options = {"model_name": "RuleNBFNet", "num_layers": 4, "emb_dim": 8} | options
    return make_model(Dataset.from_names({}), relation_dim=8, **options).eval()


def score_test_queries(model, dataset):
    heads, relations, _ = dataset.add_inverse_triples(dataset.test).T
    with torch.no_grad():
        return model.encode(dataset.graph).score(heads, relations)


def list_profiles(dataset, seed=0):
    statistics = RelationStatistics(dataset.graph, dataset.num_directed_relations, seed)
    return [statistics.get_profile(query) for query in range(dataset.num_directed_relations)]


@settings(max_examples=10)
@given(seed=SEEDS)
def test_rule_weights_equal_counted_paths(seed):
    dataset = make_random_dataset(seed, 11, 2, 35)
    edges = set(map(tuple, dataset.add_inverse_triples(dataset.train).tolist()))
    paths = [(x, a, z, b, y) for x, a, z in edges for w, b, y in edges if w == z]
    path_counts = Counter(4 * a + b for x, a, _, b, y in paths if (y, b) != (x, (a + 2) % 4))
    for query, profile in enumerate(list_profiles(dataset)):
        pairs = {(x, y) for x, relation, y in edges if relation == query}
        closed = [
            (4 * a + b, x, y) for x, a, z, b, y in paths if (x, y) in pairs and len({x, y, z}) == 3
        ]
        support, covered = (Counter(body for body, *_ in each) for each in (closed, set(closed)))
        assert profile.rule_bodies.tolist() == sorted(support)
        for body, weights in zip(sorted(support), profile.rule_weights.tolist(), strict=True):
            precision = support[body] / (path_counts[body] + 5)
            recall = covered[body] / (sum(x != y for x, y in pairs) + 2)
            assert weights == pytest.approx([precision, (precision * recall) ** 0.5], rel=1e-5)
        for other in set(range(4)) - {query}:
            others = {(x, y) for x, relation, y in edges if relation == other}
            expected = len(pairs & others) / (len(others) + 2)
            assert profile.pair_precision[other].item() == pytest.approx(expected)


def test_statistics_seed_selects_edge_sample(monkeypatch):
    monkeypatch.setattr(relation_statistics, "_SAMPLED_EDGES", 10)
    dataset = make_random_dataset(0, 30, 2, 200)
    first, again, other = (
        score_test_queries(make_rule_model(statistics_seed=seed), replace(dataset))
        for seed in (1, 1, 2)
    )
    assert first.equal(again) and not first.allclose(other)


@settings(max_examples=10)
@given(seed=SEEDS, entity_ids=st.permutations(range(30)), relation_ids=st.permutations(range(3)))
def test_scores_are_invariant_to_ids_and_order_when_sampled(seed, entity_ids, relation_ids):
    dataset, model = make_random_dataset(seed, 30, 3, 150), make_rule_model()
    entity_ids, relation_ids = torch.tensor(entity_ids), torch.tensor(relation_ids)

    def renumber_triples(triples):
        heads, relations, tails = triples.T
        return torch.stack([entity_ids[heads], relation_ids[relations], entity_ids[tails]], 1)

    train = renumber_triples(dataset.train)[torch.randperm(len(dataset.train))]
    renumbered = replace(dataset, train=train, test=renumber_triples(dataset.test))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(relation_statistics, "_SAMPLED_EDGES", 10)
        expected, actual = (score_test_queries(model, each) for each in (dataset, renumbered))
    assert_all_close([actual[:, entity_ids]], [expected], 1e-4)


def test_held_out_triples_and_their_names_change_no_score():
    model, train = make_rule_model(), make_random_dataset(1, 20, 3, 80).train.tolist()
    named = [(f"e{head:02}", f"r{relation}", f"e{tail:02}") for head, relation, tail in train]
    held_out = {"valid": [("e01", "r0", "e02"), ("new", "unseen", "e03")]}
    small, large = (Dataset.from_names({"train": named} | extra) for extra in ({}, held_out))
    with torch.no_grad():
        expected, actual = (
            model.encode(each.graph).score(*small.train.T[:2]) for each in (small, large)
        )
    assert_all_close([actual[:, :-1]], [expected], 1e-5)


def test_training_step_computes_statistics_without_its_batch(tmp_path, monkeypatch):
    leaked_counts = []
    compute_objective = LinkTraining._compute_objective

    def count_leaks(task, scorer, batch, scores):
        edges = scorer.statistics.edges
        columns = edges.group_source[edges.edge_group], edges.get_relations(...), edges.target
        counted = set(map(tuple, torch.stack(columns, 1).tolist()))
        targets = torch.stack(batch.get_triples(), 1).tolist()
        leaked_counts.append(len(counted & set(map(tuple, targets))))
        return compute_objective(task, scorer, batch, scores)

    monkeypatch.setattr(
        "neuralkg_sf.training.link_prediction.LinkTraining._compute_objective", count_leaks
    )
    neuralkg_sf.train(model_name="RuleNBFNet", num_layers=2, max_steps=3, output_dir=tmp_path)
    assert leaked_counts == [0, 0, 0]


@pytest.mark.parametrize("options", [{"message_graph": "all"}, {"rm_rate": 0.5}])
def test_train_rejects_batch_in_statistics(options):
    with pytest.raises(neuralkg_sf.UserError, match="must not count a batch's own triples"):
        neuralkg_sf.train(model_name="RuleNBFNet", **options)


@pytest.mark.parametrize("num_triples", [8, 40, 200])
@pytest.mark.parametrize("method", ["sf", "fa"])
def test_kernels_equal_reference(thread_count, num_triples, method):
    dataset, model = make_random_dataset(2, 25, 3, num_triples), make_rule_model(method=method)
    heads, relations, _ = dataset.add_inverse_triples(dataset.train[:9]).T
    results = []
    for backend in ("auto", "torch"):
        with use_backend(backend):
            scores = model.encode(dataset.graph).score(heads, relations)
            results.append(compute_gradients(scores, model.parameters()))
    assert_all_close(*results, 1e-3)


@settings(max_examples=10)
@given(seed=SEEDS, is_one_relation=st.booleans())
def test_receptive_fields_give_dense_scores(seed, is_one_relation):
    dataset, model = make_random_dataset(seed, 60, 2, 70), make_rule_model(method="base")
    heads, relations = dataset.train[:6].T[:2]
    relations = relations * (not is_one_relation)  # One relation uses the cached base states.

    def plan_dense_subgraphs(graph, layout, targets, num_layers):
        count, nodes = len(layout.source), torch.arange(graph.num_nodes)
        rows = NodeIndex(torch.arange(count + 1) * len(nodes), nodes.repeat(count))
        first = plan_subgraphs(graph, layout, None, num_layers)[0].inputs
        inputs = [first] + [rows] * (num_layers - 1)
        return [LayerSubgraph.from_indices(graph, layout, each, rows) for each in inputs]

    plan_subgraphs = path_model.plan_subgraphs
    with torch.no_grad():
        actual = model.encode(dataset.graph).score(heads, relations)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(path_model, "plan_subgraphs", plan_dense_subgraphs)
        expected = model.encode(dataset.graph).score(heads, relations)
    assert_all_close([actual], [expected], 1e-4)


def test_edge_weight_gradient_matches_finite_difference():
    dataset, model = make_random_dataset(3, 12, 2, 30), make_rule_model(method="base").double()
    graph, (heads, relations, tails) = dataset.graph, dataset.train[5:6].T
    weight = (0.5 + torch.rand(len(graph.source), dtype=torch.float64)).requires_grad_()
    direction = 1e-4 * torch.randn_like(weight)

    def compute_score(edge_weight):
        return model.encode(graph, None, edge_weight).score(heads, relations, tails[None])

    expected = (compute_score(weight + direction) - compute_score(weight - direction)) / 2
    actual = torch.autograd.grad(compute_score(weight), weight)[0] @ direction
    assert actual.item() == pytest.approx(expected.item(), rel=0.02)
