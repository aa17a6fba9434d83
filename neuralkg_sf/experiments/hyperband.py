"""W&B's rule for stopping unpromising trials. An iteration is one validation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from neuralkg_sf.experiments.strict_file import StrictModel

# A trial's metric by iteration, from 1. It is negated if necessary, so that lower is better.
Losses = Mapping[int, float]
_MAX_BRACKET_COUNT = 100


class Hyperband(StrictModel):
    """A sweep file's `early_terminate`. The keys and their defaults are W&B's."""

    type: Literal["hyperband"]
    min_iter: int | None = Field(None, ge=1)
    max_iter: int | None = Field(None, ge=1, le=10**9)
    s: int = Field(1, ge=1)
    eta: float = Field(3, gt=1)
    strict: bool = True

    @model_validator(mode="after")
    def _check_brackets(self) -> Self:
        if next(self.iterate_brackets(), None) is None:
            raise ValueError("give min_iter, or s and a max_iter of at least eta")
        return self

    def iterate_brackets(self) -> Iterator[int]:
        """Yield the iterations at which trials are compared.

        They are max_iter / eta^k for k = 1..s, or else min_iter * eta^k for k >= 0, rounded down.
        """
        if self.max_iter and ("s" in self.model_fields_set or not self.min_iter):
            iteration, factor = self.max_iter / self.eta, None
        else:
            iteration, factor = self.min_iter or 0, self.eta
        for _ in range(_MAX_BRACKET_COUNT if factor else min(self.s, _MAX_BRACKET_COUNT)):
            if not 1 <= iteration <= 10**9:
                return
            yield int(iteration)
            iteration = iteration * factor if factor else iteration / self.eta

    def should_stop(self, losses: Losses, all_losses: Sequence[Losses]) -> bool:
        """Return whether a running trial is outside the best 1 / eta at its latest bracket.

        Args:
            losses: That trial's history. With `strict`, its value at the bracket is compared;
                otherwise its best value.
            all_losses: The histories of all trials in any state, that trial's included.
        """
        bracket = max((each for each in self.iterate_brackets() if each in losses), default=None)
        if bracket is None:
            return False
        ranked = sorted(other[bracket] for other in all_losses if bracket in other)
        threshold = ranked[int(1 / self.eta * len(ranked))]
        return (losses[bracket] if self.strict else min(losses.values())) > threshold
