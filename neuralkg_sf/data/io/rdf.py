"""Parses RDF with Oxigraph, which resolves no IRI and loads no external entity."""

import re
from pathlib import Path
from typing import Any

from neuralkg_sf.data.io.cells import Table, build_table, pad_rows
from neuralkg_sf.data.io.limits import MAX_LINE_LENGTH, check_size
from neuralkg_sf.errors import UserError

RDF_FORMATS = {
    ".nt": "N_TRIPLES",
    ".nq": "N_QUADS",
    ".ttl": "TURTLE",
    ".trig": "TRIG",
    ".rdf": "RDF_XML",
    ".owl": "RDF_XML",
    ".xml": "RDF_XML",
}
_BASE_IRI = "file:///"  # A constant, so that names do not depend on the file's location.
_XML_ENTITY = re.compile(r'<!ENTITY\s*%?\s*([^\s"]+)\s*"([^"]*)"')
_XML_REFERENCE = re.compile(r"&([^\s&;]+);")
_GENERATED_LABEL = re.compile(r"\b[0-9a-f]{24,32}\b")


def parse_rdf(text: str, origin: str, suffix: str) -> Table:
    """Return the subject, predicate and object of each statement. Graph names are ignored.

    An IRI is named by its text, and a literal keeps its quotes, language and datatype. Anonymous
    blank nodes are numbered in order of appearance, so their names are reproducible.

    Args:
        text: The document.
        origin: The file's name.
        suffix: A key of `RDF_FORMATS`.

    Raises:
        UserError: If the document is malformed, or exceeds a size limit once expanded.
    """
    import pyoxigraph

    if RDF_FORMATS[suffix] == "RDF_XML":
        _check_entity_expansion(text, origin)
    rdf_format = getattr(pyoxigraph.RdfFormat, RDF_FORMATS[suffix])
    written_labels: set[str] | None = None
    names: dict[Any, str] = {}
    character_count = 0

    def format_term(term: Any) -> str:
        nonlocal written_labels, character_count
        name = term.value if isinstance(term, pyoxigraph.NamedNode) else str(term)
        if isinstance(term, pyoxigraph.BlankNode) and _GENERATED_LABEL.fullmatch(term.value):
            if written_labels is None:
                written_labels = set(_GENERATED_LABEL.findall(text))
            if term.value not in written_labels:  # The parser drew this label at random.
                name = f"_:{Path(origin).name.partition('.')[0]}-{len(names)}"
        character_count += len(name)
        check_size(origin, byte_count=character_count, row_count=len(cells) // 3)
        names[term] = name
        return name

    cells: list[str] = []
    try:
        for quad in pyoxigraph.parse(text, rdf_format, base_iri=_BASE_IRI):
            for term in (quad.subject, quad.predicate, quad.object):
                cells.append(names.get(term) or format_term(term))
    except SyntaxError as error:
        location = f"{origin}, line {error.lineno}" if error.lineno else origin
        raise UserError(f"{location}: invalid {rdf_format.name}: {error.msg}") from error
    return build_table(
        origin,
        pad_rows(origin, cells, [3] * (len(cells) // 3)),
        row_unit="triple",
        headings=["subject", "predicate", "object"],
        is_structured=True,
    )


def _check_entity_expansion(text: str, origin: str) -> None:
    """Bound the expanded size of XML entities, which Oxigraph does not limit."""
    lengths: dict[str, int] = {}

    def compute_expanded_length(value: str) -> int:
        return len(value) + sum(
            lengths.get(match[1], 0) for match in _XML_REFERENCE.finditer(value)
        )

    for name, value in _XML_ENTITY.findall(text):
        lengths[name] = max(compute_expanded_length(value), lengths.get(name, 0))
        if lengths[name] > MAX_LINE_LENGTH:
            raise UserError(
                f"{origin}: the XML entity {name!r} exceeds the limit of {MAX_LINE_LENGTH:,} "
                "characters."
            )
    if lengths:
        check_size(origin, byte_count=compute_expanded_length(text))
