"""The labels, types and verified false triples of CoDEx (Safavi and Koutra 2020)."""

import json
from typing import Any

from pandas import DataFrame

from neuralkg_sf.data.downloads import (
    CODEX_GRAPHS,
    fetch_file,
    get_data_directory,
    parse_published_triples,
    read_known_graph,
)
from neuralkg_sf.errors import UserError


def read_codex_negatives(dataset_name: str, split: str) -> DataFrame:
    """Download the false triples that CoDEx's annotators verified, one for each held-out triple.

    Args:
        dataset_name: `CoDEx-S` or `CoDEx-M`.
        split: `valid` or `test`.

    Returns:
        The columns head, relation and tail.

    Raises:
        UserError: If an argument has another value, or the download fails.
    """
    _check_dataset_name(dataset_name)
    if split not in ("valid", "test"):
        raise UserError(f"split must be valid or test, not {split!r}.")
    file_name = f"{split}_negatives.txt"
    target = get_data_directory() / dataset_name / file_name
    content = fetch_file(f"{CODEX_GRAPHS[dataset_name]}/{file_name}", target).read_bytes()
    rows = parse_published_triples(content, str(target))
    return DataFrame(rows, columns=["head", "relation", "tail"])


def read_codex_labels(dataset_name: str) -> DataFrame:
    """Download the English Wikidata labels of a graph's entities, their types and its relations.

    Args:
        dataset_name: `CoDEx-S` or `CoDEx-M`.

    Returns:
        The columns id, label and type: a row for each type of each entity, then a row for each
        relation, whose type is empty. An id that has no English label is its own label.

    Raises:
        UserError: If `dataset_name` has another value, or the download fails.
    """
    _check_dataset_name(dataset_name)
    triples = [row for rows in read_known_graph(dataset_name).splits.values() for row in rows]
    heads, relations, tails = map(set, zip(*triples, strict=True))
    entity_labels, relation_labels, type_labels = (
        {key: entry["label"] or key for key, entry in _read_json(f"en/{kind}.json").items()}
        for kind in ("entities", "relations", "types")
    )
    entity_types = _read_json("entity2types.json")
    rows = [
        (entity, entity_labels[entity], type_labels[type_id])
        for entity in sorted(heads | tails)
        for type_id in entity_types[entity]
    ]
    rows += [(relation, relation_labels[relation], "") for relation in sorted(relations)]
    # Distinct types may have the same label.
    return DataFrame(rows, columns=["id", "label", "type"]).drop_duplicates(ignore_index=True)


def _check_dataset_name(dataset_name: str) -> None:
    if dataset_name not in CODEX_GRAPHS:
        raise UserError(f"dataset_name must be {' or '.join(CODEX_GRAPHS)}, not {dataset_name!r}.")


def _read_json(url_suffix: str) -> dict[str, Any]:
    target = get_data_directory() / "CoDEx" / url_suffix
    return json.loads(fetch_file(url_suffix, target).read_bytes())
