"""Sources of options, such as YAML files and flags, and the order in which they apply."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from neuralkg_sf.errors import UserError

Source = Mapping[str, Any]
DATA_SOURCE_OPTIONS = ("dataset_name", "data_path")

# Each limit applies to the file as written, and again with its aliases expanded.
MAX_YAML_BYTES = 2**20
MAX_YAML_VALUES = 100_000
MAX_YAML_DEPTH = 50

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# The repository's config/ directory: inside the package in a wheel, beside it in a checkout.
_SHIPPED_DIRECTORIES = (_PACKAGE_DIRECTORY / "shipped_config", _PACKAGE_DIRECTORY.parent / "config")


class _LimitExceededError(Exception):
    """A YAML document exceeds the limit that the message names."""


def _check_limits(byte_count: int = 0, value_count: int = 0, depth: int = 0) -> None:
    if byte_count > MAX_YAML_BYTES:
        raise _LimitExceededError(f"{MAX_YAML_BYTES:,} bytes")
    if value_count > MAX_YAML_VALUES:
        raise _LimitExceededError(f"{MAX_YAML_VALUES:,} values")
    if depth > MAX_YAML_DEPTH:
        raise _LimitExceededError(f"{MAX_YAML_DEPTH} levels of nesting")


class _Loader(yaml.SafeLoader):
    """A safe loader that enforces the limits, and has no base-60 numbers."""

    _depth = 0
    _value_count = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        # YAML 1.1 reads the duration 10:00:00:00 as the integer 2,160,000.
        if kind is yaml.ScalarNode and ":" in value:
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        self._value_count += 1
        _check_limits(value_count=self._value_count, depth=self._depth)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, node: Any) -> Any:
        """Check the expanded size first. An aliased node is visited once per reference."""
        pending, byte_count, value_count = [(node, 1)], 0, 1
        while pending:
            current, depth = pending.pop()
            children = current.value
            if isinstance(current, yaml.ScalarNode):
                children, byte_count = [], byte_count + len(current.value)
            elif isinstance(current, yaml.MappingNode):
                children = [child for pair in current.value for child in pair]
            value_count += len(children)
            _check_limits(byte_count, value_count, depth)
            pending += [(child, depth + 1) for child in children]
        return super().construct_document(node)


def _find_config_file(path: str | Path) -> Path:
    """Return `path`, or the shipped file if it starts with `config/` and does not exist."""
    local_path = Path(path).expanduser()
    if local_path.parts[:1] != ("config",) or local_path.exists():
        return local_path
    shipped_directory = next(filter(Path.is_dir, _SHIPPED_DIRECTORIES), Path("config"))
    return shipped_directory / local_path.relative_to("config")


def read_yaml(path: str | Path) -> dict[str, Any]:
    """Read a YAML mapping.

    Args:
        path: The file. A relative `config/...` path that does not exist names a shipped config.

    Raises:
        UserError: If the file cannot be read, exceeds a limit, or holds no mapping.
    """
    try:
        with _find_config_file(path).open("rb") as file:
            content = file.read(MAX_YAML_BYTES + 1)
        _check_limits(byte_count=len(content))
        options = yaml.load(content, _Loader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except _LimitExceededError as error:
        raise UserError(
            f"{path} exceeds the limit of {error} for a YAML file, with aliases expanded."
        ) from None
    # PyYAML's constructors raise built-in errors for values such as 2024-13-01 or `!!bool maybe`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        reason = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise UserError(f"{path} is not valid YAML: {reason:.400}") from error
    if not isinstance(options, dict | None):
        raise UserError(f"{path} must hold lines of the form 'option: value'.")
    return {str(key): value for key, value in (options or {}).items()}


def merge_sources(*sources: Source) -> dict[str, Any]:
    """Merge sources; the last wins. One that selects data replaces both data options."""
    merged: dict[str, Any] = {}
    for source in sources:
        if any(source.get(key) is not None for key in DATA_SOURCE_OPTIONS):
            merged |= dict.fromkeys(DATA_SOURCE_OPTIONS)
        merged |= {key: str(v) if isinstance(v, Path) else v for key, v in source.items()}
    return merged
