"""A swept parameter, with W&B's distributions.

Optuna searches over a coordinate: the index of a listed value, the unquantized value of a bounded
range, or a quantile for any other distribution. `Parameter.decode` maps it to the option's value.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np
from optuna import Trial
from pydantic import Field, model_validator
from scipy import special

from neuralkg_sf.experiments.strict_file import StrictModel

# In the tables below, each name also covers its quantized variant, which has the prefix `q_`.
_BOUND_TRANSFORMS: dict[str, Callable[[float], float]] = {
    "int_uniform": int,
    "uniform": float,
    "log_uniform": math.exp,
    "log_uniform_values": float,
    "inv_log_uniform": lambda bound: math.exp(-bound),
    "inv_log_uniform_values": float,
}
_QUANTILE_FUNCTIONS: dict[str, Callable[["Parameter", float], Any]] = {
    "normal": lambda self, level: self.mu + self.sigma * special.ndtri(level),
    "log_normal": lambda self, level: np.exp(self.mu + self.sigma * special.ndtri(level)),
    "beta": lambda self, level: special.betaincinv(self.a, self.b, level),
}
# The required keys, then the optional ones.
_KEYS: dict[str, tuple[set[str], set[str]]] = {
    "constant": ({"value"}, set()),
    "categorical": ({"values"}, {"probabilities"}),
    "categorical_w_probabilities": ({"values", "probabilities"}, set()),
    **{name: ({"min", "max"}, set()) for name in _BOUND_TRANSFORMS},
    "normal": (set(), {"mu", "sigma"}),
    "log_normal": (set(), {"mu", "sigma"}),
    "beta": (set(), {"a", "b"}),
}
_QUANTILE_MARGIN = 1e-9  # Keeps an unbounded distribution's values finite.

Distribution = Literal[
    "constant",
    "categorical",
    "categorical_w_probabilities",
    "int_uniform",
    "uniform",
    "q_uniform",
    "log_uniform",
    "q_log_uniform",
    "log_uniform_values",
    "q_log_uniform_values",
    "inv_log_uniform",
    "inv_log_uniform_values",
    "normal",
    "q_normal",
    "log_normal",
    "q_log_normal",
    "beta",
    "q_beta",
]


class Parameter(StrictModel):
    """An entry of a sweep file's `parameters`. The keys and their defaults are W&B's."""

    value: Any = None
    values: list[Any] | None = Field(None, min_length=1)
    min: int | float | None = None
    max: int | float | None = None
    q: int | float = Field(1, gt=0)
    distribution: Distribution | None = None
    probabilities: list[float] | None = None
    mu: float = 0
    sigma: float = Field(1, gt=0)
    a: float = Field(1, gt=0)
    b: float = Field(1, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _reject_nesting(cls, content: Any) -> Any:
        if isinstance(content, dict) and "parameters" in content:
            raise ValueError("options are flat, so list nested parameters at the top level")
        return content

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        required, optional = _KEYS[self.family]
        given = {key for key in self.model_fields_set if getattr(self, key) is not None}
        given |= self.model_fields_set & {"value"}
        if missing := required - given:
            if self.distribution is None:
                raise ValueError("give value, values, min and max, or a distribution")
            raise ValueError(f"{self.distribution} needs {' and '.join(sorted(missing))}")
        allowed = {"distribution", *required, *optional, *(["q"] if self.is_quantized else [])}
        if unused := given - allowed:
            raise ValueError(f"distribution {self.family} does not read {min(unused)}")
        if self.family in _BOUND_TRANSFORMS:
            self._check_bounds()
        if (weights := self.probabilities) is not None:
            is_distribution = np.isclose(sum(weights), 1) and min(weights) >= 0
            if not is_distribution or len(weights) != len(self.choices):
                raise ValueError("expected one probability for each value, and a sum of 1")
        return self

    def _check_bounds(self) -> None:
        if (self.min or 0) > (self.max or 0):
            raise ValueError(f"min {self.min} exceeds max {self.max}")
        try:
            low, high = self.bounds
        except OverflowError:
            raise ValueError(f"min or max overflows in distribution {self.family}") from None
        if self.is_logarithmic and low <= 0:
            raise ValueError("a logarithmic range needs a min above 0")
        if self.family == "int_uniform" and (low, high) != (self.min, self.max):
            raise ValueError("int_uniform needs integers for min and max")

    @property
    def family(self) -> str:
        """The distribution, inferred from the keys if it is omitted, without a `q_` prefix."""
        if self.distribution:
            return self.distribution.removeprefix("q_")
        if "value" in self.model_fields_set:
            return "constant"
        if self.values:
            return "categorical"
        has_integer_bounds = isinstance(self.min, int) and isinstance(self.max, int)
        return "int_uniform" if has_integer_bounds else "uniform"

    @property
    def is_quantized(self) -> bool:
        """Whether a sample is rounded to a multiple of `q`."""
        return (self.distribution or "").startswith("q_")

    @property
    def is_logarithmic(self) -> bool:
        """Whether the logarithm of a sample is uniform."""
        return "log_uniform" in self.family

    @property
    def choices(self) -> list[Any]:
        """The listed values; empty for a numeric distribution."""
        return [self.value] if self.family == "constant" else self.values or []

    @property
    def bounds(self) -> tuple[Any, Any]:
        """The smallest and the largest coordinate, unless it is the index of a listed value."""
        if transform := _BOUND_TRANSFORMS.get(self.family):
            low, high = sorted(transform(bound or 0) for bound in (self.min, self.max))
            return low, high
        return _QUANTILE_MARGIN, 1 - _QUANTILE_MARGIN

    def suggest_value(self, trial: Trial, name: str) -> Any:
        """Return this parameter's value in `trial`, which samples it only on the first call."""
        if self.choices and not self.probabilities:
            return self.decode(trial.suggest_categorical(name, range(len(self.choices))))
        if self.family == "int_uniform":
            return trial.suggest_int(name, *self.bounds)
        return self.decode(trial.suggest_float(name, *self.bounds, log=self.is_logarithmic))

    def decode(self, coordinate: Any) -> Any:
        """Return the value at a coordinate of random or Bayesian search."""
        if self.probabilities:
            cumulative = np.cumsum(self.probabilities)
            coordinate = np.searchsorted(cumulative, coordinate * cumulative[-1])
        if self.choices:
            return self.choices[coordinate]
        if quantile_function := _QUANTILE_FUNCTIONS.get(self.family):
            coordinate = float(quantile_function(self, coordinate))
        if self.is_quantized and math.isfinite(coordinate):
            return round(coordinate / self.q) * self.q
        return coordinate

    def list_boundary_values(self) -> list[Any]:
        """Return values to validate before a random or Bayesian search starts.

        These are the listed values, the ends of a bounded range, or else the median.
        """
        if self.choices:
            return self.choices
        if self.family in _QUANTILE_FUNCTIONS:
            return [self.decode(0.5)]
        low, high = self.bounds
        # A continuous range has probability 0 at its ends, so `lr: {min: 0, max: 0.1}` is valid.
        margin = 0 if self.family == "int_uniform" else (high - low) * _QUANTILE_MARGIN
        return [self.decode(low + margin), self.decode(high - margin)]

    def count_grid_values(self) -> int:
        """Return the length of this parameter's axis in a grid; 0 if it cannot be in one.

        As in W&B, a `q_uniform` axis is min, min + q, ... and excludes max.
        """
        if self.choices:
            return 0 if self.probabilities else len(self._list_distinct_choices())
        low, high = self.bounds
        if self.distribution == "q_uniform":
            return math.ceil((high - low) / self.q)
        return high - low + 1 if self.family == "int_uniform" else 0

    def get_grid_value(self, index: int) -> Any:
        """Return the value at `index` of this parameter's axis in a grid."""
        if self.choices:
            return self._list_distinct_choices()[index]
        return self.bounds[0] + index if not self.is_quantized else (self.min or 0) + index * self.q

    def _list_distinct_choices(self) -> list[Any]:
        return list({repr(choice): choice for choice in self.choices}.values())
