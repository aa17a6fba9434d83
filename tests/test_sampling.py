"""Training batches from both samplers, and the losses on them."""

import pytest
import torch
import torch.nn.functional as F
from graphs import assert_all_close, compute_gradients, make_model, make_random_dataset

from neuralkg_sf.config.options import LossOptions
from neuralkg_sf.data.device_sampling import DeviceSampler
from neuralkg_sf.data.sampling import Sampler
from neuralkg_sf.ops.backend import use_backend
from neuralkg_sf.training.losses import compute_link_loss

DATASET = make_random_dataset(2, num_entities=9)
TRAIN = [tuple(triple) for triple in DATASET.add_inverse_triples(DATASET.train).tolist()]


@pytest.fixture(params=[Sampler, DeviceSampler])
def make_sampler(request):
    def make(batch_size=5, **options):
        defaults = {"loss_name": "bce", "num_neg": 6, "message_graph": "all", "self_negative": True}
        return request.param(DATASET, LossOptions(**defaults | options), batch_size, seed=0)

    return make


def list_triples(*columns):
    return list(zip(*(column.tolist() for column in columns), strict=True))


def list_positives(batch):
    return list_triples(*batch.get_triples())


def list_edges(graph):
    graph = graph.compact()
    return sorted(list_triples(graph.source, graph.relation, graph.target))


def join_candidates(batch):
    """Return the node in each cell of the score matrix."""
    if batch.shared_candidates is None:
        return batch.candidates
    chunks = zip(
        batch.shared_candidates, batch.heads.chunk(len(batch.shared_candidates)), strict=True
    )
    shared = torch.stack([sample for sample, heads in chunks for _ in heads])
    return torch.cat([batch.candidates, shared], dim=1)


def build_known_mask(batch, column_count):
    """Return the known cells, the targets included, from either representation."""
    if batch.known.dtype == torch.bool:
        assert not batch.known[:, 0].any()
        return batch.known.index_fill(1, torch.tensor(0), True)
    mask = torch.zeros(len(batch.heads), column_count, dtype=torch.bool)
    return mask.index_put_(tuple(batch.known), torch.tensor(True))


def sample_epoch(sampler):
    return map(sampler.sample, range(sampler.batch_sampler.steps_per_epoch))


def test_epoch_has_every_triple_in_both_directions(make_sampler):
    triples = [t for batch in sample_epoch(make_sampler(7)) for t in list_positives(batch)]
    assert sorted(triples[: len(TRAIN)]) == sorted(TRAIN)


@pytest.mark.parametrize(
    "options",
    [{}, {"loss_name": "all_softmax"}, {"loss_name": "all_bce"}, {"message_graph": "half_batch"}],
    ids=str,
)
def test_get_triples_covers_the_training_split(make_sampler, options):
    found = set()
    for batch in sample_epoch(make_sampler(**options)):
        triples = torch.stack(batch.get_triples(), dim=1)
        if batch.entities is not None:
            triples[:, ::2] = batch.entities[triples[:, ::2]]
        found |= set(map(tuple, triples.tolist()))
    assert found == set(TRAIN)


def test_batch_size_is_capped_at_the_number_of_examples(make_sampler):
    assert sorted(list_positives(make_sampler(10**6).sample(3))) == sorted(TRAIN)


@pytest.mark.parametrize("step", range(14))
def test_batch_edges_are_removed_with_duplicates_and_inverses(make_sampler, step):
    batch = make_sampler(message_graph="without_batch").sample(step)
    removed = {e for h, r, t in list_positives(batch) for e in ((h, r, t), (t, (r + 3) % 6, h))}
    assert list_edges(batch.graph) == sorted(edge for edge in TRAIN if edge not in removed)
    assert torch.equal(batch.graph.degree, batch.graph.compact().degree)
    pairs = {(h, t) for h, _, t in removed}
    graph = make_sampler(message_graph="without_pairs").sample(step).graph
    assert list_edges(graph) == sorted(edge for edge in TRAIN if edge[::2] not in pairs)


def test_rm_rate_is_the_probability_that_an_example_is_removed(make_sampler):
    sampler = make_sampler(1, message_graph="without_batch", rm_rate=0.3)
    is_removed = [len(list_edges(sampler.sample(step).graph)) < len(TRAIN) for step in range(300)]
    assert sum(is_removed) / 300 == pytest.approx(0.3, abs=0.08)


def test_half_batch_graph_has_the_first_half_of_the_batch(make_sampler):
    batch = make_sampler(10, message_graph="half_batch").sample(0)
    assert list_edges(batch.graph) == sorted(list_positives(batch)[:5])
    entity = batch.entities.tolist()
    assert all((entity[h], r, entity[t]) in TRAIN for h, r, t in list_positives(batch))


@pytest.mark.parametrize("draws", [0, 1, 2, 4, 9])
@pytest.mark.parametrize("graph", ["all", "half_batch"])
def test_every_known_candidate_is_marked(make_sampler, draws, graph):
    options = {"shared_negatives": draws > 0, "negative_draws": draws or 1, "message_graph": graph}
    batch = make_sampler(**options).sample(1)
    entity = range(9) if batch.entities is None else batch.entities.tolist()
    expected = [
        [(entity[h], r, entity[candidate]) in TRAIN for candidate in row]
        for (h, r, _), row in zip(
            list_positives(batch), join_candidates(batch).tolist(), strict=True
        )
    ]
    assert build_known_mask(batch, len(expected[0])).tolist() == expected


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("graph", ["all", "half_batch"])
def test_answers_compete_excludes_only_the_target(make_sampler, shared, graph):
    options = {"shared_negatives": shared, "message_graph": graph, "answers_compete": True}
    batch = make_sampler(40, loss_name="sampled_softmax", **options).sample(1)
    candidates = join_candidates(batch)
    is_known = build_known_mask(batch, candidates.shape[1])
    assert torch.equal(is_known, candidates == candidates[:, :1])
    binary_batch = make_sampler(40, loss_name="bce", **options).sample(1)
    assert build_known_mask(binary_batch, candidates.shape[1]).sum() > is_known.sum()


def test_select_keeps_each_querys_known_cells(make_sampler):
    batch, rows = make_sampler().sample(0), torch.tensor([3, 0])
    assert torch.equal(build_known_mask(batch.select(rows), 8), build_known_mask(batch, 8)[rows])


@pytest.mark.parametrize("decoder", ["DistMult", "ComplEx", "TransE", "ConvE"])
@pytest.mark.parametrize("batch_size", [5, 6])
def test_each_chunk_is_scored_against_its_own_negatives(make_sampler, decoder, batch_size):
    batch = make_sampler(batch_size, shared_negatives=True, negative_draws=3, num_neg=4).sample(0)
    samples = batch.shared_candidates.sort().values
    assert len(samples.unique(dim=0)) == 3 and (samples.diff() > 0).all()
    model = make_model(DATASET, model_name="CompGCN", emb_dim=8, decoder_model=decoder)
    scorer = model.eval().encode(batch.graph)
    torch.testing.assert_close(
        scorer.score(batch.heads, batch.relations, batch.candidates, batch.shared_candidates),
        scorer.score(batch.heads, batch.relations).gather(1, join_candidates(batch)),
    )


@pytest.mark.parametrize("name", ["bce", "adversarial", "sampled_softmax"])
def test_sampled_loss_follows_its_equation_without_known_triples(make_sampler, name):
    batch, scores = make_sampler(loss_name=name).sample(0), torch.randn(5, 8)
    known = build_known_mask(batch, 8)
    assert known[:, 1:].any()
    terms = []
    for row, is_known in zip(scores, known, strict=True):
        true, false = row[0], row[~is_known]
        if name == "bce":
            terms += [-(F.logsigmoid(true) + F.logsigmoid(-false).sum()) / 8]
        elif name == "adversarial":
            terms += [-(F.logsigmoid(true) + (2 * false).softmax(0) @ F.logsigmoid(-false)) / 2]
        else:
            terms += [(true.exp() + false.exp().sum()).log() - true]
    actual = compute_link_loss(scores, batch, LossOptions(loss_name=name, adv_temp=2))
    torch.testing.assert_close(actual, torch.stack(terms).mean())


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("scale", [1, 1000])
def test_softmax_loss_matches_cross_entropy(make_sampler, backend, scale):
    batch, scores = make_sampler(loss_name="all_softmax").sample(0), torch.randn(5, 9) * scale
    is_excluded = build_known_mask(batch, 9) & ~F.one_hot(batch.target_index, 9).bool()
    scores.requires_grad_()
    expected = F.cross_entropy(scores.masked_fill(is_excluded, -torch.inf), batch.target_index)
    with use_backend(backend):
        actual = compute_link_loss(scores.clone(), batch, LossOptions(loss_name="all_softmax"))
    assert_all_close(*(compute_gradients(loss, [scores]) for loss in (actual, expected)), 1e-6)


def test_all_bce_matches_bce_with_a_label_matrix(make_sampler):
    batch, scores = make_sampler(loss_name="all_bce").sample(0), torch.randn(5, 9)
    queries = list_triples(batch.heads, batch.relations)
    labels = torch.tensor([[(h, r, t) in TRAIN for t in range(9)] for h, r in queries])
    scores.requires_grad_()
    expected = F.binary_cross_entropy_with_logits(scores, 0.8 * labels + 1 / 9)
    options = LossOptions(loss_name="all_bce", smoothing=0.2)
    actual = compute_link_loss(scores.clone(), batch, options)
    assert_all_close(*(compute_gradients(loss, [scores]) for loss in (actual, expected)), 1e-6)
