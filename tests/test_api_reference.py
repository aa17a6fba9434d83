"""The generated reference pages, and the docstrings and signatures of the public API."""

import document_api
import document_options
import pytest
from markdown_pages import ROOT

import neuralkg_sf

TOP_LEVEL = [each for section in document_api.load_sections().values() for each in section.values()]
DOCUMENTED = [each for owner in TOP_LEVEL for each in (owner, *document_api.list_members(owner))]


@pytest.mark.parametrize(
    ("filename", "generator"), [("api.md", document_api), ("options.md", document_options)]
)
def test_generated_page_is_up_to_date(filename, generator):
    assert (ROOT / "docs" / filename).read_text("utf-8") == generator.render_page() + "\n", (
        f"Run: python scripts/{generator.__name__}.py > docs/{filename}"
    )


def test_reference_covers_every_export_and_its_public_methods():
    page = document_api.render_page()
    for name in neuralkg_sf.__all__:
        assert f"### `{name}`" in page
        for base in getattr(getattr(neuralkg_sf, name), "__mro__", ()):
            if base.__module__.startswith("neuralkg_sf"):
                members = [member for member in vars(base) if not member.startswith("_")]
                assert [member for member in members if f"`{name}.{member}`" not in page] == []


@pytest.mark.parametrize("documented", DOCUMENTED, ids=lambda each: each.path.split(".", 1)[1])
def test_public_object_documents_arguments_and_declares_return_type(documented):
    sections = document_api.parse_docstring(documented)
    assert sections, "The docstring is missing."
    kinds = ("parameters", "attributes") if "dataclass" in documented.labels else ("parameters",)
    described = [
        item.name.lstrip("*")
        for section in sections
        if section.kind.value in kinds
        for item in section.value
    ]
    assert described == [each.name for each in document_api.list_parameters(documented)]
    # Like pydantic's `Field`, `option` must return Any to be a valid default of any field type.
    if not documented.is_class and documented.name != "option":
        annotation = documented.returns if documented.is_function else documented.annotation
        assert annotation is not None and str(annotation) != "Any"
