"""The decoders against their equations."""

import copy

import pytest
import torch
import torch.nn.functional as F
from graphs import assert_all_close, compute_gradients, make_model, make_random_dataset

from neuralkg_sf.nn.decoders import DECODERS
from neuralkg_sf.nn.decoders.conve import ConvE

DATASET = make_random_dataset(0)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("width", [8, 11])
def test_conve_matches_unfused_reference_and_running_statistics(training, width):
    options = {"conv_filters": 6, "conv_kernel": 3, "fet_drop": 0, "hid_drop": 0}
    decoder = ConvE(5, width, **options).double().train(training)
    decoder.query_chunk_size = 2  # The statistics must cover the whole batch, not one chunk.
    for parameter in decoder.parameters():
        parameter.data.normal_()
    reference, side = copy.deepcopy(decoder), decoder.side

    def normalize(norm, values):
        statistics = norm.running_mean, norm.running_var
        return F.batch_norm(values, *statistics, norm.weight, norm.bias, training)

    pairs = torch.randn(7, 2 * width, dtype=torch.float64, requires_grad=True)
    image = F.pad(pairs, (0, side**2 - 2 * width)).view(7, 1, side, side)
    features = reference.conv(normalize(reference.input_norm, image))
    features = normalize(reference.feature_norm, features).relu()
    hidden = normalize(reference.hidden_norm, reference.project(features.flatten(1))).relu()
    expected = compute_gradients(hidden, [pairs, *reference.parameters()])
    queries = decoder.encode_query(*pairs.chunk(2, 1))
    actual = compute_gradients(queries, [pairs, *decoder.parameters()])
    # In training, the gradient of a bias that precedes BatchNorm is mathematically zero.
    assert_all_close(actual, expected, 1e-9, atol=1e-12)
    assert_all_close(decoder.buffers(), list(reference.buffers()), 1e-9)


def test_complex_and_n3_match_complex_arithmetic():
    model = make_model(DATASET, model_name="RGCN", emb_dim=6, decoder_model="ComplEx")
    scorer = model.eval().encode(DATASET.graph)
    states, embeddings = (
        torch.complex(*vectors.chunk(2, 1)) for vectors in (scorer.tails.vectors, scorer.relations)
    )
    heads, relations = torch.tensor([0, 4, 4]), torch.tensor([1, 5, 0])
    expected = (states[heads] * embeddings[relations] @ states.conj().T).real
    torch.testing.assert_close(scorer.score(heads, relations), expected)
    cubes = 2 * states[heads].abs() ** 3 + embeddings[relations].abs() ** 3
    torch.testing.assert_close(scorer.compute_n3(heads, relations), cubes.sum() / 3)


@pytest.mark.parametrize("name", [name for name in DECODERS if DECODERS[name].predicts_relations()])
def test_score_relations_matches_tail_scores(name):
    model = make_model(DATASET, model_name="CompGCN", emb_dim=6, decoder_model=name)
    scorer = model.eval().encode(DATASET.graph)
    heads, tails = torch.tensor([0, 4, 4, 2]), torch.tensor([1, 5, 4, 0])
    tail_scores = [
        scorer.score(heads, torch.full_like(heads, relation), tails[:, None])
        for relation in range(DATASET.num_directed_relations)
    ]
    torch.testing.assert_close(scorer.score_relations(heads, tails), torch.cat(tail_scores, dim=1))
