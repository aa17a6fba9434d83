"""Reads a study file: grids of options, on top of a recipe for each dataset and model."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, unquote

from pydantic import BeforeValidator, Field

from neuralkg_sf.config.sources import Source, read_yaml
from neuralkg_sf.errors import UserError
from neuralkg_sf.experiments.strict_file import MAX_RUN_COUNT, StrictModel
from neuralkg_sf.training.options import resolve_options

_MAX_RUN_NAME_LENGTH = 255  # The limit of common file systems.
_Values = Annotated[
    list[Any],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
]


class StudyFile(StrictModel):
    """The contents of a study file.

    Attributes:
        recipes: The path of each run's YAML file, with placeholders such as `{dataset_name}`.
        options: Options of every run.
        grids: Each maps options to a value or a list of values, and gives their product.
    """

    recipes: str | None = None
    options: dict[str, Any] = {}
    grids: list[dict[str, _Values]] = Field(min_length=1)

    def count_points(self) -> int:
        """Return the number of points in all grids, without enumerating them."""
        return sum(math.prod(map(len, grid.values())) for grid in self.grids)

    def iterate_points(self) -> Iterator[dict[str, Any]]:
        """Yield the options of each point of each grid."""
        for grid in self.grids:
            yield from (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))


@dataclass(frozen=True)
class Study:
    """A validated study.

    Attributes:
        name: The stem of its file.
        runs: The sources of each run's options, by the name of the run's directory.
    """

    name: str
    runs: dict[str, tuple[Source, ...]]


def read_study(path: str, flags: dict[str, Any]) -> Study:
    """Read a study file, and validate the options of every run.

    Args:
        path: The file.
        flags: Options that override each run's recipe, `options` and grid point.

    Raises:
        UserError: If the file or a run's options are invalid, or there are too many runs.
    """
    file = StudyFile.read_file(path)
    if file.count_points() > MAX_RUN_COUNT:
        raise UserError(f"{path}: the grids exceed the limit of {MAX_RUN_COUNT:,} runs.")
    runs: dict[str, tuple[Source, ...]] = {}
    read_recipe = cache(read_yaml)
    for point in file.iterate_points():
        overrides = point | flags
        options = file.options | overrides
        if options.get("method", "sf") != "sf":  # No other method reads the gate.
            overrides.pop("gate", None)
        recipe = (
            read_recipe(_format_recipe_path(file.recipes, options, path)) if file.recipes else {}
        )
        resolve_options(recipe, file.options, overrides)
        name = _format_run_name({key: overrides[key] for key in overrides if key in point})
        runs[name] = (recipe, file.options, overrides)
    return Study(Path(path).stem, runs)


def parse_run_name(name: str) -> dict[str, str]:
    """Return the grid point that a run's name encodes, with its values as text."""
    return {key: unquote(value) for key, value in re.findall(r"([^,=]+)=([^,]*)", name)}


def _format_run_name(point: Source) -> str:
    name = ",".join(f"{key}={quote(str(point[key]), '')}" for key in sorted(point))
    if len(name) > _MAX_RUN_NAME_LENGTH:
        raise UserError(
            f"The run name {name:.60}... exceeds the limit of {_MAX_RUN_NAME_LENGTH} characters. "
            "Move constant options from grids to options."
        )
    return name or "default"


def _format_recipe_path(template: str, options: Source, study_path: str) -> str:
    try:
        return re.sub(r"\{(\w+)\}", lambda match: str(options[match[1]]), template)
    except KeyError as error:
        raise UserError(
            f"{study_path}: recipes needs {error.args[0]}, which a grid does not set."
        ) from None
