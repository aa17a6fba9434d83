"""Reads a sweep file in W&B's format."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from neuralkg_sf.config.flags import Parser
from neuralkg_sf.config.sources import Source, read_yaml
from neuralkg_sf.errors import UserError
from neuralkg_sf.experiments.hyperband import Hyperband
from neuralkg_sf.experiments.strict_file import StrictModel
from neuralkg_sf.experiments.sweep_parameters import Parameter
from neuralkg_sf.training.options import add_training_flags, resolve_options

Imputation = Literal["worst", "best", "latest"]
_ENVIRONMENT_MACRO = re.compile(r"\$\{envvar:([A-Z0-9_]*)\}")
_PROGRAM = re.compile(r"\$\{program\}|[^-].*\.py|(.*/)?neuralkg[-_]sf")


class Metric(StrictModel):
    """A sweep file's `metric`. The keys and their defaults are W&B's."""

    name: str
    goal: Literal["maximize", "minimize"] = "minimize"
    target: float | None = None
    impute: Imputation = "worst"
    impute_while_running: Imputation | Literal["false", False] = False

    @property
    def sign(self) -> int:
        """The factor that turns the metric into a loss, for which lower is better."""
        return 1 if self.goal == "minimize" else -1


class SweepFile(StrictModel):
    """The contents of a sweep file. The keys after `program` matter only to the W&B service."""

    method: Literal["grid", "random", "bayes"]
    parameters: dict[str, Parameter] = Field(min_length=1)
    metric: Metric | None = None
    early_terminate: Hyperband | None = None
    run_cap: int | None = Field(None, ge=1)
    command: list[Any] = []
    program: str | None = None
    name: str | None = None
    description: str | None = None
    project: str | None = None
    entity: str | None = None
    controller: dict[str, Any] | None = None
    kind: str | None = None
    api_version: str | None = Field(None, alias="apiVersion")

    def count_grid_points(self) -> int:
        """Return the size of the grid, without enumerating it."""
        return math.prod(parameter.count_grid_values() for parameter in self.parameters.values())

    def get_grid_point(self, index: int) -> dict[str, Any]:
        """Return the values of point `index`. As in W&B, the last sorted name varies fastest."""
        point = {}
        for name, parameter in sorted(self.parameters.items(), reverse=True):
            index, axis_index = divmod(index, parameter.count_grid_values())
            point[name] = parameter.get_grid_value(axis_index)
        return {name: point[name] for name in self.parameters}


@dataclass(frozen=True)
class Sweep:
    """A validated sweep.

    Attributes:
        name: The stem of its file.
        file: The file's contents.
        metric: The file's metric, or else the validation metric of the model.
        flags: The flags in the file's command, overridden by the user's.
    """

    name: str
    file: SweepFile
    metric: Metric
    flags: dict[str, Any]

    def get_sources(self, swept_values: Source) -> tuple[Source, ...]:
        """Return a trial's sources of options: the YAML file, then flags and swept values."""
        return _build_sources(self.flags, swept_values)


def read_sweep(path: str, flags: dict[str, Any]) -> Sweep:
    """Read a sweep file, and validate each listed value and bound before any trial starts.

    Args:
        path: The file.
        flags: Options of every trial, which override the flags in the file's command.

    Raises:
        UserError: If the file, a flag or a swept value is invalid.
    """
    file = SweepFile.read_file(path)
    flags = _parse_command(file, path) | flags
    values = {name: _list_values_to_validate(file, name) for name in file.parameters}
    first_point = {name: candidates[0] for name, candidates in values.items()}
    config = resolve_options(*_build_sources(flags, first_point))
    for name, candidates in values.items():
        for value in candidates[1:]:
            resolve_options(*_build_sources(flags, first_point | {name: value}))
    metric = file.metric or Metric(name=config.metric, goal="maximize")
    if not metric.name.startswith("Eval|"):
        raise UserError(
            f"{path}: metric.name is {metric.name}; expected a validation metric such as "
            f"{config.metric}."
        )
    return Sweep(Path(path).stem, file, metric, flags)


def _build_sources(flags: Source, swept_values: Source) -> tuple[Source, ...]:
    options = dict(flags)
    # An agent passes each value as a flag, so text such as "None" or "[1, 3]" is parsed as one.
    text_flags = [f"--{key}={v}" for key, v in swept_values.items() if isinstance(v, str)]
    options |= {**swept_values, **(_parse_flags(text_flags, "neuralkg-sf") if text_flags else {})}
    config_path = options.pop("config_path", None)
    options.pop("load_config", None)
    return (read_yaml(config_path) if config_path else {}, options)


def _parse_flags(arguments: list[str], program: str) -> dict[str, Any]:
    parser = Parser(prog=program)
    add_training_flags(parser)
    return vars(parser.parse_args(arguments))


def _parse_command(file: SweepFile, path: str) -> dict[str, Any]:
    """Return the flags after the program. Those before it belong to a launcher such as torchrun."""
    # As in W&B's agent, an unset variable expands to its own name.
    arguments = [
        _ENVIRONMENT_MACRO.sub(lambda match: os.environ.get(match[1], match[1]), str(argument))
        for argument in file.command
    ]
    for index, argument in enumerate(arguments):
        if argument == file.program or _PROGRAM.fullmatch(argument):
            arguments = arguments[index + 1 :]
            break
    arguments = [argument for argument in arguments if not re.fullmatch(r"\$\{.*\}", argument)]
    while arguments and not arguments[0].startswith("--"):
        del arguments[0]
    try:
        return _parse_flags(arguments, "neuralkg-sf train")
    except UserError as error:
        raise UserError(f"{path}, command: {error}") from None


def _list_values_to_validate(file: SweepFile, name: str) -> list[Any]:
    parameter = file.parameters[name]
    if file.method != "grid":
        return parameter.list_boundary_values()
    if not (value_count := parameter.count_grid_values()):
        raise UserError(
            f"A grid needs values for {name} without probabilities, an integer range, or a "
            "non-empty q_uniform range."
        )
    return parameter.choices or [parameter.get_grid_value(i) for i in (0, value_count - 1)]
