"""Moves a link predictor's weights to a graph with other entity and relation ids."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from neuralkg_sf.config.options import Config
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.io.names import NameIndex
from neuralkg_sf.errors import UserError
from neuralkg_sf.models.registry import build_model
from neuralkg_sf.runs.checkpoint import remove_edge_caches


def transfer_weights(
    config: Config, weights: Mapping[str, Tensor], source: Dataset, target: Dataset
) -> dict[str, Tensor]:
    """Return the weights of a model of `source` for the ids of `target`, matched by name.

    The entity and relation axes of a tensor are those whose size is proportional to that count.

    Args:
        config: The model's options.
        weights: Its state on `source`.
        source: The dataset that it was trained on.
        target: A name that `source` lacks gets the model's initial weights.

    Raises:
        UserError: If a tensor's size depends on a count, but is not proportional to it.
    """
    transferred = remove_edge_caches(weights)
    if (source.entities, source.relations) == (target.entities, target.relations):
        return transferred
    initial = build_model(config, target).state_dict()
    relation_ids = _find_source_ids(source.relations, target.relations)
    inverse_ids = torch.where(relation_ids < 0, -1, relation_ids + len(source.relations))
    entity_ids = _find_source_ids(source.entities, target.entities)
    shapes = _compute_shapes(config, entity_count=2, relation_count=1)
    # For each kind of id: the source id of each target id, and the shapes at twice its count.
    id_maps = (
        (entity_ids, source.num_entities, _compute_shapes(config, 4, 1)),
        (
            torch.cat([relation_ids, inverse_ids]),
            source.num_directed_relations,
            _compute_shapes(config, 2, 2),
        ),
    )
    for key in transferred.keys() & shapes.keys():
        tensor, is_new = transferred[key], torch.tensor(False)
        for ids, source_count, doubled_shapes in id_maps:
            for axis in _find_doubled_axes(key, shapes[key], doubled_shapes[key]):
                # An axis may hold a block of several consecutive values for each id.
                block_size = tensor.shape[axis] // source_count
                indices = (ids[:, None] * block_size + torch.arange(block_size)).flatten()
                tensor = tensor.index_select(axis, indices.clamp(min=0))
                is_new = is_new | (indices < 0).view(-1, *[1] * (tensor.ndim - axis - 1))
        transferred[key] = torch.where(is_new, initial[key], tensor) if is_new.any() else tensor
    return transferred


def _find_source_ids(source_names: Sequence[str], target_names: Sequence[str]) -> Tensor:
    """Return each target name's index among `source_names`, or -1."""
    ids = map(NameIndex(source_names).find_id, target_names)
    return torch.tensor([-1 if index is None else index for index in ids])


def _compute_shapes(
    config: Config, entity_count: int, relation_count: int
) -> dict[str, torch.Size]:
    """Return the shapes of the model's state on a one-triple graph with these counts."""
    entities, relations = (list(map(str, range(n))) for n in (entity_count, relation_count))
    triples = torch.tensor([[0, 0, 1]])
    model = build_model(config, Dataset(entities, relations, triples, triples, triples))
    return {key: tensor.shape for key, tensor in model.state_dict().items()}


def _find_doubled_axes(key: str, shape: torch.Size, doubled_shape: torch.Size) -> list[int]:
    axes = [axis for axis, size in enumerate(shape) if doubled_shape[axis] != size]
    if any(doubled_shape[axis] != 2 * shape[axis] for axis in axes):
        raise UserError(
            f"The weight {key} has no separate values for each entity or relation, so it cannot "
            "be moved to a graph with other names."
        )
    return axes
