"""Reads a graph: one table of triples, or a directory with a table for each split."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from neuralkg_sf.data.io.tables import (
    TABLE_SUFFIXES,
    CsvOptions,
    TableSource,
    get_suffix,
    read_table,
)
from neuralkg_sf.data.io.triples import TripleTable, read_triples
from neuralkg_sf.errors import UserError

_SPLIT_STEMS = {
    "train": ["train"],
    "valid": ["valid", "validation", "val", "dev"],
    "test": ["test"],
}


class _Layout(NamedTuple):
    """The file names of a dataset directory."""

    split_suffixes: Sequence[str]
    entity_file: str
    relation_file: str
    id_column: int = 0  # in the entity and relation files; the other column has the name
    id_triple_columns: tuple[int, int, int] | None = None  # set if the splits hold ids


_LAYOUTS = (
    _Layout(TABLE_SUFFIXES, "entities.dict", "relations.dict"),  # plain, or NeuralKG
    _Layout(["2id.txt"], "entity2id.txt", "relation2id.txt", 1, (1, 3, 2)),  # OpenKE
    _Layout([".del"], "entity_ids.del", "relation_ids.del", 0, (1, 2, 3)),  # LibKGE
)


@dataclass
class NamedGraph:
    """A graph as it was read.

    Attributes:
        splits: The (head, relation, tail) names of each split that the source has.
        entities: The entity names in id order, if the source assigns ids.
        relations: The relation names in id order, if the source assigns ids.
        warnings: Messages for the user on how the source was read.
    """

    splits: dict[str, list[tuple[str, str, str]]] = field(default_factory=dict)
    entities: list[str] | None = None
    relations: list[str] | None = None
    warnings: list[str] = field(default_factory=list)


def read_graph(source: TableSource, options: CsvOptions = CsvOptions()) -> NamedGraph:
    """Read a graph.

    Args:
        source: One table, which becomes the `train` split, or a directory of splits in the plain,
            NeuralKG, OpenKE or LibKGE layout.
        options: Parser overrides for the tables of triples.

    Raises:
        UserError: If a file is missing, malformed or ambiguous.
    """
    if isinstance(source, str | Path) and (directory := Path(source).expanduser()).is_dir():
        return _read_directory(directory, options)
    graph = NamedGraph()
    _add_split(graph, "train", read_triples(source, options, is_graph=True))
    return graph


def find_file(
    directory: Path, stems: Sequence[str], suffixes: Sequence[str] = TABLE_SUFFIXES
) -> Path | None:
    """Return the file in `directory` with one of `stems` and `suffixes`, in any letter case.

    Raises:
        UserError: If several files match.
    """
    names = {stem + suffix for stem in stems for suffix in suffixes}
    paths = [path for path in directory.iterdir() if path.name.lower().removesuffix(".gz") in names]
    if len(paths) > 1:
        first, second, *_ = sorted(paths)
        raise UserError(f"{first} and {second.name} are both {stems[0]} files. Move one.")
    return paths[0] if paths else None


def _add_split(graph: NamedGraph, split: str, triples: TripleTable[str]) -> None:
    graph.splits[split] = triples.rows
    graph.warnings += triples.warnings
    if names := triples.extra_column_names.values():
        graph.warnings.append(f"{triples.origin}: ignored columns: {', '.join(names):.200}")


def _read_directory(directory: Path, options: CsvOptions) -> NamedGraph:
    layout, paths = _find_splits(directory)
    if layout.id_triple_columns:
        options = replace(
            options, header=False, columns=options.columns or layout.id_triple_columns
        )
    entity_path, relation_path = directory / layout.entity_file, directory / layout.relation_file
    entities = _read_id_file(entity_path, layout.id_column, options.encoding)
    relations = _read_id_file(relation_path, layout.id_column, options.encoding)
    graph = NamedGraph(entities=entities, relations=relations)
    for split, path in paths.items():
        triples = read_triples(path, options, is_graph=split == "train")
        for column, names, id_path in (
            (triples.heads, entities, entity_path),
            (triples.relations, relations, relation_path),
            (triples.tails, entities, entity_path),
        ):
            if names is None:
                continue
            keys = map(str, range(len(names))) if layout.id_triple_columns else names
            try:
                column[:] = map(dict(zip(keys, names, strict=True)).__getitem__, column)
            except KeyError as error:
                raise UserError(
                    f"{triples.format_location(column.index(error.args[0]))} has {error}, which "
                    f"{id_path} lacks. Add it there, or remove {id_path.name}."
                ) from error
        _add_split(graph, split, triples)
    return graph


def _find_splits(directory: Path) -> tuple[_Layout, dict[str, Path]]:
    """Return the first layout that has a training file, with the file of each split."""
    for layout in _LAYOUTS:
        paths = {
            split: path
            for split, stems in _SPLIT_STEMS.items()
            if (path := find_file(directory, stems, layout.split_suffixes))
        }
        if "train" not in paths:
            continue
        # Another table may be a test split under an unknown name, which must not be ignored.
        known = {paths["train"].name, layout.entity_file, layout.relation_file}
        others = (path for path in directory.iterdir() if path.name not in known)
        if "test" in paths or (
            layout.id_triple_columns
            and not any(get_suffix(path) in (*TABLE_SUFFIXES, ".del") for path in others)
        ):
            return layout, paths
        missing = f"test{layout.split_suffixes[0]}"
        break
    else:
        missing = "train.txt"
    raise UserError(
        f"{directory} has no {missing} (in any supported format). To split one file "
        "automatically, set data_path to that file."
    )


def _read_id_file(path: Path, id_column: int, encoding: str | None) -> list[str] | None:
    """Return the names of a file of ids and names in id order, or `None` if it does not exist."""
    if not path.exists():
        return None
    table = read_table(path, CsvOptions(encoding=encoding), min_columns=2)
    if len(table) and table.get_row(0) == [str(len(table) - 1)]:  # OpenKE's row count
        table = table.select_rows(slice(1, None))
    names_by_id: dict[int, str] = {}
    seen_names: set[str] = set()
    has_surplus = table.cells[:, 2:].astype(bool).any(axis=1).tolist()
    pairs = zip(table.get_names(id_column), table.get_names(1 - id_column), strict=True)
    for row, (id_text, name) in enumerate(pairs):
        if has_surplus[row] or not id_text.isdecimal() or len(id_text) > 18 or not name:
            expected = "a name and an id" if id_column else "an id and a name"
            problem = f"expected {expected}, but found {table.get_row(row)!s:.200}."
            raise table.build_error(row, problem)
        if int(id_text) >= len(table) or int(id_text) in names_by_id:
            raise table.build_error(row, f"ids must be 0 to {len(table) - 1}, each once.")
        if name in seen_names:
            raise table.build_error(row, f"{name!r} already has an id.")
        names_by_id[int(id_text)] = name
        seen_names.add(name)
    return [names_by_id[index] for index in range(len(table))]
