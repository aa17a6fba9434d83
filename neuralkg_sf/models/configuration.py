"""Combines the shared option sections with those of the registered models and decoders."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic.fields import FieldInfo

from neuralkg_sf.config.flags import describe_field
from neuralkg_sf.config.options import SHARED_SECTIONS, Config, ModelSelection
from neuralkg_sf.config.sections import Section, get_requirement
from neuralkg_sf.config.sources import Source, merge_sources
from neuralkg_sf.errors import UserError, check_known_options, format_suggestions
from neuralkg_sf.models.base import Model
from neuralkg_sf.models.registry import MODELS
from neuralkg_sf.nn.decoders import DECODERS

_COMMON_SECTIONS: list[type[Section]] = [ModelSelection, *SHARED_SECTIONS.values()]


@dataclass
class DeclaredOption:
    """An option of any section, model or decoder.

    Attributes:
        section: The first section that declares it.
        readers: The models that read it, or the decoders.
    """

    name: str
    section: type[Section]
    readers: list[str] = field(default_factory=list)

    @property
    def info(self) -> FieldInfo:
        """Its type, default and description."""
        return self.section.model_fields[self.name]

    def describe(self) -> str:
        """Return the help text, with the choices and the models that read the option."""
        text = describe_field(self.info)
        for registry in (MODELS, DECODERS):
            if registry.option_name == self.name:
                text += f" One of {', '.join(registry)}."
        return text if self.readers == list(MODELS) else f"{text} For {', '.join(self.readers)}."


def list_options() -> dict[str, DeclaredOption]:
    """Return every option of the registered models and decoders, by name."""
    options: dict[str, DeclaredOption] = {}
    for section, name, reader in _iterate_readers():
        options.setdefault(name, DeclaredOption(name, section)).readers.append(reader)
    return options


def _iterate_readers() -> Iterator[tuple[type[Section], str, str]]:
    for section in _COMMON_SECTIONS:
        for name, info in section.model_fields.items():
            for reader, model_class in MODELS.items():
                is_read = model_class.meets_requirement(get_requirement(info))
                if is_read and name not in model_class.fixed_options:
                    yield section, name, reader
    for reader, model_class in MODELS.items():
        for name in model_class.Options.model_fields:
            if name not in model_class.fixed_options:
                yield model_class.Options, name, reader
    for reader, decoder_class in DECODERS.items():
        for name in decoder_class.Options.model_fields:
            yield decoder_class.Options, name, reader


def build_config(*sources: Source) -> Config:
    """Resolve flat options on top of their model's defaults. The last source wins.

    An option that the model does not read is validated, and then left out.

    Raises:
        UserError: If an option is unknown, or a value or a combination is invalid.
    """
    given, declared = merge_sources(*sources), list_options()
    model_name = MODELS.find_name(ModelSelection.from_options(given).model_name)
    model_class = MODELS[model_name]
    check_known_options(given, [*declared, *model_class.Options.model_fields])
    values = model_class.apply_defaults(given)
    model = model_class.Options.from_options(values)
    decoder = model_class.get_decoder_section(model).from_options(values)
    _check_declarations(model_class, type(decoder), declared)
    names = {"model_name", *type(model).model_fields, *type(decoder).model_fields}
    names.update(
        name
        for section in SHARED_SECTIONS.values()
        for name, info in section.model_fields.items()
        if model_class.meets_requirement(get_requirement(info))
    )
    names -= model_class.fixed_options.keys()
    for key in given.keys() - names:
        if (key, given[key]) not in model_class.fixed_options.items():
            declared[key].section.from_options({key: given[key]})
    values = {key: values[key] for key in values.keys() & {*names, *model_class.fixed_options}}
    shared: dict[str, Any] = {
        name: section.from_options(values) for name, section in SHARED_SECTIONS.items()
    }
    config = Config(
        model_name,
        model_class.task,
        model=model,
        decoder=decoder,
        option_names=frozenset(names),
        **shared,
    )
    model_class.check_config(config)
    return config


def _check_declarations(
    model_class: type[Model], decoder_section: type[Section], declared: Collection[str]
) -> None:
    """Reject a default for an undeclared option, and a flat name that two sections declare."""
    for key in model_class.get_defaults():
        if key not in declared:
            raise UserError(
                f"Unknown option {key!r} in {model_class.__name__}.defaults."
                f"{format_suggestions(key, declared)}"
            )
    owners: dict[str, type[Section]] = {}
    for section in (*_COMMON_SECTIONS, decoder_section, model_class.Options):
        for key in section.model_fields:
            if (owner := owners.setdefault(key, section)) is not section:
                raise UserError(
                    f"The option {key} is declared by both {owner.__qualname__} and "
                    f"{section.__qualname__}. Rename it, or set its value in the model's defaults."
                )
