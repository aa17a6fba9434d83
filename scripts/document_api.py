"""Prints docs/api.md from the signatures and Google-style docstrings of the public API.

griffe reads the source without importing it, so the page is the same on every Python version.
"""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import griffe

INTRODUCTION = """# API reference

[Options](options.md) lists the keyword `options`, and [Extending](extending.md) has examples for
the base classes. In shapes, N counts entities or nodes, E counts edges, and d is the width.
`python scripts/document_api.py > docs/api.md` generates this page."""

RESULT_TYPES = [
    "inference.predictor.Answers",
    "inference.explanations.SupportingPath",
    "inference.calibration.Calibration",
    "inference.calibration.ReliabilityBin",
]
EXTENSION_API = [
    "config.sections.option",
    "models.base.Model",
    "models.base.LinkPredictor",
    "models.base.Scorer",
    "models.base.NodeModel",
    "models.entity_model.EntityModel",
    "models.entity_model.EntityScorer",
    "models.node_classifier.NodeClassifier",
    "nn.stack.LayerOutput",
    "nn.layers.context.LayerContext",
    "nn.decoders.base.Decoder",
    "nn.decoders.base.Tails",
]
_PREFIXES = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


@cache
def load_sections() -> dict[str, dict[str, griffe.Object]]:
    """Return each section's functions and classes, by the path under which users import them."""
    package = griffe.load(
        "neuralkg_sf", search_paths=[Path(__file__).parent.parent], docstring_parser="google"
    )
    assert isinstance(package, griffe.Module)
    exports = sorted(map(str, package.exports or ()), key=lambda name: name[0].isupper())
    sections = {"Package": exports, "Result types": RESULT_TYPES, "Extension API": EXTENSION_API}
    return {
        title: {f"{package.name}.{name}": _resolve_alias(package[name]) for name in names}
        for title, names in sections.items()
    }


def list_members(owner: griffe.Object) -> list[griffe.Object]:
    """Return a class's public methods and properties, except those of a base on this page."""
    if not isinstance(owner, griffe.Class):
        return []
    documented_bases = [base for base in owner.mro() if _is_listed(base)]
    members: dict[str, griffe.Object] = {}
    for source in (owner, *(base for base in owner.mro() if not _is_listed(base))):
        for name, member in source.members.items():
            is_inherited = any(name in base.members for base in documented_bases)
            is_method = member.is_function or "property" in member.labels
            if is_method and not name.startswith("_") and not is_inherited:
                members.setdefault(name, _resolve_alias(member))
    return list(members.values())


def list_parameters(documented: griffe.Object) -> list[griffe.Parameter]:
    """Return the parameters of a function, or of a class's constructor, without `self`."""
    if isinstance(documented, griffe.Class) and "__init__" not in documented.members:
        return []  # An inherited constructor is documented at its base class, or is internal.
    if not isinstance(documented, griffe.Function | griffe.Class):
        return []
    return [each for each in documented.parameters if each.name not in ("self", "cls")]


def format_signature(name: str, documented: griffe.Object) -> str:
    """Return the signature, with one parameter on each line if it is long."""
    if _is_property(documented):
        annotation = getattr(documented, "annotation", None) or getattr(documented, "returns", None)
        return f"{name}: {annotation}"
    parameters: list[str] = []
    for parameter in list_parameters(documented):
        prefix = _PREFIXES.get(parameter.kind, "") if parameter.kind else ""
        is_keyword_only = parameter.kind is griffe.ParameterKind.keyword_only
        if is_keyword_only and not any(text.startswith("*") for text in parameters):
            parameters.append("*")
        default = "" if prefix or parameter.default is None else f" = {parameter.default}"
        parameters.append(f"{prefix}{parameter.name}: {parameter.annotation}{default}")
    if isinstance(documented, griffe.Function):
        start, end = name, f" -> {documented.returns}"
    elif not parameters:
        return f"class {name}"
    else:
        start, end = f"class {name}", ""
    line = f"{start}({', '.join(parameters)}){end}"
    if len(line) <= 100:
        return line
    return "\n".join([f"{start}(", *(f"    {text}," for text in parameters), f"){end}"])


def parse_docstring(documented: griffe.Object) -> list[griffe.DocstringSection]:
    """Return the sections of the docstring; none if there is no docstring."""
    if documented.docstring is None:
        return []
    return documented.docstring.parse(
        "google", returns_multiple_items=False, returns_named_value=False, warnings=False
    )


def render_docstring(documented: griffe.Object) -> Iterator[str]:
    """Yield the Markdown paragraphs of the docstring."""
    for section in parse_docstring(documented):
        kind, value = section.kind.value, section.value
        if kind == "text":
            yield value
        elif kind in ("parameters", "attributes"):
            items = (f"- `{item.name}`: {_join_lines(item.description)}" for item in value)
            yield "\n".join([f"**{kind.capitalize()}**\n", *items])
        elif kind == "raises":
            yield from (f"**Raises** `{e.annotation}`: {_join_lines(e.description)}" for e in value)
        elif kind in ("returns", "yields"):
            # From the source, as griffe reads any text before a colon as a type.
            assert documented.docstring is not None
            text = re.findall(r"(?:Returns|Yields):\n((?: .*\n?)+)", documented.docstring.value)[0]
            yield f"**{kind.capitalize()}:** {_join_lines(text)}"
        else:
            raise ValueError(f"{documented.path} has a docstring section of unknown kind {kind}.")


def render_object(path: str, documented: griffe.Object) -> Iterator[str]:
    """Yield the Markdown paragraphs of a function, or of a class and its members."""
    yield f"### `{documented.name}`"
    yield f"```text\n{format_signature(path, documented)}\n```"
    if isinstance(documented, griffe.Class):
        if base := next((base for base in documented.mro() if _is_listed(base)), None):
            yield f"Extends [`{base.name}`](#{base.name.lower()})."
    yield from render_docstring(documented)
    for member in list_members(documented):
        yield f"#### `{documented.name}.{member.name}`"
        labels = sorted(member.labels & {"abstractmethod", "classmethod", "staticmethod"})
        lines = [*(f"@{label}" for label in labels), format_signature(member.name, member)]
        yield "\n".join(["```text", *lines, "```"])
        yield from render_docstring(member)


def render_page() -> str:
    """Return the page, starting with an index."""
    index, paragraphs = [], []
    for title, section in load_sections().items():
        links = (f"[`{each.name}`](#{each.name.lower()})" for each in section.values())
        index.append(f"- **{title}:** {', '.join(links)}")
        paragraphs.append(f"## {title}")
        for path, documented in section.items():
            paragraphs += render_object(path, documented)
    return "\n\n".join([INTRODUCTION, "\n".join(index), *paragraphs])


def _resolve_alias(member: griffe.Object | griffe.Alias) -> griffe.Object:
    return member.final_target if isinstance(member, griffe.Alias) else member


def _is_property(member: griffe.Object) -> bool:
    decorators = getattr(member, "decorators", ())
    return "property" in member.labels or any("property" in str(d.value) for d in decorators)


def _is_listed(candidate: griffe.Object) -> bool:
    return any(candidate in section.values() for section in load_sections().values())


def _join_lines(text: str) -> str:
    return " ".join(text.split())


if __name__ == "__main__":
    print(render_page())
