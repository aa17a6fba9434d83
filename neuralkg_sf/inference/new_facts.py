"""Adds a table's triples to a dataset, keeping the existing ids."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.io.names import unescape_formula
from neuralkg_sf.data.io.triples import TripleTable
from neuralkg_sf.data.splitting import find_mirror_groups
from neuralkg_sf.errors import UserError
from neuralkg_sf.inference.names import Vocabulary, find_cell_id
from neuralkg_sf.models.base import Model

_TRAINING_ADVICE = "To learn it, train with --checkpoint_dir RUN and a --data_path of all facts."


def extend_dataset(
    dataset: Dataset,
    vocabulary: Vocabulary,
    model: Model,
    table: TripleTable[str],
    rows: Sequence[int],
) -> Dataset:
    """Return `dataset` with the `rows` of `table` in its training split, unless they already are.

    A held-out triple that an added one copies or mirrors would leak, so it moves to training.

    Raises:
        UserError: If `model` has no weights for a new name. The message gives the row.
    """
    new_entities: dict[str, int] = {}
    new_relations: dict[str, int] = {}
    entity_column = ("entity", vocabulary.entities, new_entities, model.is_inductive)
    relation_column = ("relation", vocabulary.relations, new_relations, model.accepts_new_relations)
    named_triples, ids = table.rows, []
    for row in rows:
        columns = (entity_column, relation_column, entity_column)
        for name, (kind, index, new_ids, is_open) in zip(named_triples[row], columns, strict=True):
            if (found := find_cell_id(table, row, name, index)) is None:
                if not is_open:
                    raise UserError(
                        f"{table.format_location(row)}: this model has no weights for the new "
                        f"{kind} {name!r}.{index.suggest_names(name)} {_TRAINING_ADVICE}"
                    )
                found = new_ids.setdefault(unescape_formula(name), len(index.labels) + len(new_ids))
            ids.append(found)
    dataset = replace(
        dataset,
        entities=[*dataset.entities, *new_entities],
        relations=[*dataset.relations, *new_relations],
    )
    added = torch.tensor(ids, dtype=torch.long).view(-1, 3)
    added = added[~dataset.build_answer_index(dataset.train).contains(*added.T)]
    if not len(added):
        return dataset
    splits = (added, dataset.valid, dataset.test, dataset.train)
    boundaries = np.cumsum([len(split) for split in splits[:-1]])
    added_group, *groups, _ = np.split(find_mirror_groups(torch.cat(splits)), boundaries)
    in_valid, in_test = (torch.from_numpy(np.isin(group, added_group)) for group in groups)
    added = torch.cat([added, dataset.valid[in_valid], dataset.test[in_test]]).unique(dim=0)
    train = torch.cat([dataset.train, added])
    return replace(
        dataset, train=train, valid=dataset.valid[~in_valid], test=dataset.test[~in_test]
    )
