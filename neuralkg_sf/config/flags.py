"""Command-line flags for declared options."""

import argparse
import ast
from collections.abc import Iterable
from typing import Any, NoReturn, get_args

from pydantic.fields import FieldInfo

from neuralkg_sf.config.options import SHARED_SECTIONS, ModelOptions, ModelSelection
from neuralkg_sf.config.sections import Section, get_choices, is_boolean
from neuralkg_sf.errors import UserError, format_suggestions

BOOLEAN_FLAG: dict[str, Any] = {"nargs": "?", "const": True, "metavar": "BOOL"}
_SECTIONS: list[type[Section]] = [ModelSelection, ModelOptions, *SHARED_SECTIONS.values()]
# The options that can be declared without importing a model class, and therefore torch.
SHARED_FIELDS: dict[str, FieldInfo] = {
    name: field for section in _SECTIONS for name, field in section.model_fields.items()
}


class Parser(argparse.ArgumentParser):
    """Raises a one-line `UserError` for a mistake, and omits flags that were not given."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            flag = unknown[0].split("=")[0]
            suggestions = format_suggestions(flag, self._option_string_actions)
            raise UserError(f"Unknown option {flag!r}.{suggestions}")
        return parsed, unknown


def parse_literal(text: str) -> Any:
    """Parse a value as Python and W&B agents write it; other text is returned unchanged."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None if text == "null" else text


def _parse_text(text: str) -> str | None:
    return None if text == "None" else text


class _ListAction(argparse.Action):
    """Accepts both `--calc_hits 1 3` and `--calc_hits=[1, 3]`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        if values == [None]:
            setattr(namespace, self.dest, None)
            return
        is_list = len(values) == 1 and isinstance(values[0], list | tuple)
        setattr(namespace, self.dest, list(values[0]) if is_list else values)


def describe_field(field: FieldInfo) -> str:
    """Return an option's help text, with its choices."""
    choices = get_choices(field)
    return f"{field.description or ''}" + (f" One of {', '.join(choices)}." if choices else "")


def add_flag(parser: Any, name: str, field: FieldInfo, help_text: str) -> None:
    """Add `--name` to an argparse parser or group."""
    settings: dict[str, Any] = {"type": parse_literal, "metavar": "X"}
    if is_boolean(field):
        settings |= BOOLEAN_FLAG
    elif "list[" in str(field.annotation):
        settings |= {"nargs": "+", "action": _ListAction}
    elif str in (field.annotation, *get_args(field.annotation)) or get_choices(field):
        settings["type"] = _parse_text
    parser.add_argument(f"--{name}", help=help_text.replace("%", "%%"), **settings)


def add_shared_flags(parser: Any, names: Iterable[str]) -> None:
    """Add a flag for each of the named `SHARED_FIELDS`."""
    for name in names:
        add_flag(parser, name, SHARED_FIELDS[name], describe_field(SHARED_FIELDS[name]))
