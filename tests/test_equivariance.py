"""Property: renumbering the entities or nodes permutes every model's scores in the same way."""

from dataclasses import replace

import pytest
import torch
from graphs import LINK_MODELS, NODE_MODELS, assert_all_close, make_model, make_random_dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from neuralkg_sf.data.graph import Graph
from neuralkg_sf.data.loading import load_task_dataset
from neuralkg_sf.models.registry import MODELS
from neuralkg_sf.nn.decoders import DECODERS
from neuralkg_sf.training.options import resolve_options

NUM_ENTITIES = 13  # A prime that equals no other tensor size in these models.
NODE_DATASET = load_task_dataset(
    resolve_options({"model_name": NODE_MODELS[0]}).data, "node_classification"
)
SEEDS = st.integers(0, 1000)
PERMUTATIONS = st.permutations(range(NUM_ENTITIES)).map(torch.tensor)


def list_model_methods(model_names):
    return [(name, method) for name in model_names for method in MODELS[name].supported_methods]


def make_perturbed_model(dataset, seed, **options):
    """Return a float64 model in evaluation mode, with noise added to zero-initialized weights."""
    model = make_model(dataset, emb_dim=8, num_layers=3, seed=seed, **options).double().eval()
    torch.manual_seed(seed)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize(("model_name", "method"), list_model_methods(LINK_MODELS))
@settings(max_examples=5)
@given(seed=SEEDS, new_index=PERMUTATIONS, decoder=st.sampled_from(list(DECODERS)))
def test_link_scores_are_permutation_equivariant(model_name, method, seed, new_index, decoder):
    dataset = make_random_dataset(seed, NUM_ENTITIES, num_triples=20)
    options = {"model_name": model_name, "method": method, "decoder_model": decoder}
    model = make_perturbed_model(dataset, seed, **options, conv_filters=3)
    heads, relations = dataset.test.T[:2]
    expected = model.encode(dataset.graph).score(heads, relations)

    triples = dataset.train[torch.randperm(len(dataset.train))]
    triples[:, ::2] = new_index[triples[:, ::2]]
    for weight in model.parameters():
        if weight.shape[:1] == (NUM_ENTITIES,):
            weight.data = weight.data[new_index.argsort()]
    actual = model.encode(replace(dataset, train=triples).graph).score(new_index[heads], relations)
    assert expected.std(1).max() > 0
    # Graph statistics are summed in float32, whatever the weights' dtype.
    tolerance = 1e-6 if model.accepts_new_relations else 1e-8
    assert_all_close([actual[:, new_index]], [expected], tolerance)


@pytest.mark.parametrize(("model_name", "method"), list_model_methods(NODE_MODELS))
@settings(max_examples=5)
@given(seed=SEEDS, new_index=PERMUTATIONS)
def test_node_logits_are_permutation_equivariant(model_name, method, seed, new_index):
    dataset = replace(NODE_DATASET, edge_features=torch.zeros(NODE_DATASET.edges.shape[1], 2))
    model = make_perturbed_model(dataset, seed, model_name=model_name, method=method)
    features, edges = dataset.features[:NUM_ENTITIES].double(), torch.randint(11, (2, 25))
    edge_features, edge_order = torch.randn(25, 2).double(), torch.randperm(25)
    expected = model(features, Graph.from_pairs(edges, NUM_ENTITIES), edge_features)

    graph = Graph.from_pairs(new_index[edges[:, edge_order]], NUM_ENTITIES)
    actual = model(features[new_index.argsort()], graph, edge_features[edge_order])
    assert expected.std(0).max() > 0
    assert_all_close([actual[new_index]], [expected], 1e-8)
