"""Seeded inputs and tensor comparisons shared by the test modules."""

import torch
from safetensors.torch import load_file

from neuralkg_sf.config.sections import LINK_PREDICTION, NODE_CLASSIFICATION
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.models.registry import MODELS, build_model
from neuralkg_sf.nn.layers.context import LayerContext
from neuralkg_sf.training.options import resolve_options

LINK_MODELS = [name for name in MODELS if MODELS[name].task == LINK_PREDICTION]
EMBEDDING_MODELS = [
    name for name in LINK_MODELS if MODELS[name].fixed_options.get("num_layers") == 0
]
MESSAGE_PASSING_MODELS = [name for name in LINK_MODELS if name not in EMBEDDING_MODELS]
NODE_MODELS = [name for name in MODELS if MODELS[name].task == NODE_CLASSIFICATION]


def make_random_dataset(seed, num_entities=23, num_relations=3, num_triples=30):
    """Create a dataset whose training graph has isolated nodes, self-loops and duplicate edges."""
    generator = torch.Generator().manual_seed(seed)

    def sample_triples(count, entity_limit):
        limits = (entity_limit, num_relations, entity_limit)
        return torch.stack([torch.randint(n, (count,), generator=generator) for n in limits], dim=1)

    train = sample_triples(num_triples, num_entities - 3)
    train[:2, 2] = train[:2, 0]
    train = torch.cat([train, train[1:4]])
    names = [f"e{i}" for i in range(num_entities)], [f"r{i}" for i in range(num_relations)]
    return Dataset(*names, train, sample_triples(9, num_entities), sample_triples(11, num_entities))


def make_model(dataset, **options):
    """Build a model for `dataset` from flat options, by default with random layer weights."""
    return build_model(resolve_options({"identity_init": False}, options), dataset)


def make_single_layer(dataset, model_name, width, **options):
    """Return an entity model's first layer in evaluation mode, then random arguments for it."""
    options = {"num_layers": 1, "emb_dim": width, "dropout": 0} | options
    model, graph = make_model(dataset, model_name=model_name, **options), dataset.graph
    norm, relations = model.compute_edge_norm(graph).float(), model.compute_relations()[0][0]
    state, message = torch.randn(2, graph.num_nodes, width)
    return model.stack.layers[0].eval(), state, message, LayerContext(graph, norm, relations)


def compute_gradients(output, inputs):
    """Return `output`, followed by the gradient for each input under a seeded `grad_output`."""
    grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return [output, *torch.autograd.grad(output, list(inputs), grad_output, materialize_grads=True)]


def assert_all_close(actual, expected, tolerance, atol=0.0):
    """Compare two sequences of tensors by the relative error of each pair.

    Args:
        actual: The tensors under test.
        expected: The reference tensors.
        tolerance: Maximum error, relative to the largest magnitude in the reference tensor.
        atol: Additional absolute tolerance. Only for tensors that are mathematically zero and
            contain rounding error, such as the gradient of a bias that precedes a normalization.
    """
    for index, (value, reference) in enumerate(zip(actual, expected, strict=True)):
        scale = reference.detach().abs().max().item() if reference.numel() else 0.0
        torch.testing.assert_close(
            value,
            reference.to(value),
            rtol=0,
            atol=tolerance * scale + atol,
            msg=lambda message, i=index, s=scale: f"Tensor {i} (magnitude {s:.3g}): {message}",
        )


def write_dataset_directory(dataset, directory):
    """Write `dataset` in NeuralKG's directory layout and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    entities, relations = dataset.entities, dataset.relations
    for filename, names in (("entities.dict", entities), ("relations.dict", relations)):
        (directory / filename).write_text("".join(f"{i}\t{name}\n" for i, name in enumerate(names)))
    for split in ("train", "valid", "test"):
        triples = getattr(dataset, split).tolist()
        lines = [f"{entities[h]}\t{relations[r]}\t{entities[t]}\n" for h, r, t in triples]
        (directory / f"{split}.txt").write_text("".join(lines))
    return directory


def get_filtered_message(output):
    """Return a layer's outgoing message with every gate closed."""
    return output.message(torch.zeros_like(output.state[:, 0]))


def load_last_weights(run):
    """Load the last checkpoint into `run.model`. Returns its tensors, without the elapsed time."""
    tensors = load_file(run.path / "last.safetensors")
    run.model.load_state_dict({key: tensors[f"model.{key}"] for key in run.model.state_dict()})
    return {key: value for key, value in tensors.items() if key != "seconds"}
