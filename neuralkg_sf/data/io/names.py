"""Normalization and lookup of entity, relation and node names."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property

_NO_BREAK_SPACE = re.compile("[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{FIGURE SPACE}]")
_ZERO_WIDTH_PADDING = "\N{ZERO WIDTH NO-BREAK SPACE}\N{ZERO WIDTH SPACE}"
_ESCAPED_FORMULA = re.compile(r"'+[=+\-@]")


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC, without padding, and with no-break spaces as plain spaces.

    NFKC is not applied, because it would merge distinct names such as 10² and 102.
    """
    if name.isascii():
        return name.strip()
    name = _NO_BREAK_SPACE.sub(" ", name).strip().strip(_ZERO_WIDTH_PADDING).strip()
    return unicodedata.normalize("NFC", name)


def unescape_formula(name: str) -> str:
    """Remove the apostrophe that CSV and TSV output puts before a leading `=`, `+`, `-` or `@`."""
    return name[1:] if _ESCAPED_FORMULA.match(name) else name


class NameIndex:
    """Maps names to ids, regardless of the Unicode normalization of either side.

    Args:
        names: The names in id order. They need not be normalized: format 1 runs store them as read.

    Attributes:
        ids: The id of each name, exactly as given.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.ids = {name: index for index, name in enumerate(names)}

    def find_id(self, name: str) -> int | None:
        """Return the id of `name`, or `None` if it is unknown.

        An exact match has priority, then the normalized name, then the name without its formula
        escape.
        """
        if name in self.ids:
            return self.ids[name]
        normalized = normalize_name(name)
        for spelling in (normalized, unescape_formula(normalized)):
            if (index := self.ids.get(spelling, self._normalized_ids.get(spelling))) is not None:
                return index
        return None

    @cached_property
    def _normalized_ids(self) -> dict[str, int]:
        """The ids of the names that are not stored in normal form, by their normal form."""
        pairs = ((normalize_name(name), index) for name, index in self.ids.items())
        return {name: index for name, index in pairs if name not in self.ids}
