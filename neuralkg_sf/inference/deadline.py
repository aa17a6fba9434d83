"""A time limit for work that can return a partial result."""

from time import monotonic

from neuralkg_sf.errors import UserError


class Deadline:
    """Expires `max_seconds` after its creation, or never if that is None.

    Raises:
        UserError: If `max_seconds` is not positive.
    """

    def __init__(self, max_seconds: float | None) -> None:
        if max_seconds is not None and not max_seconds > 0:
            raise UserError(f"max_seconds must be positive, not {max_seconds}.")
        self._start, self._max_seconds = monotonic(), max_seconds

    @property
    def is_set(self) -> bool:
        """Whether there is a limit."""
        return self._max_seconds is not None

    def has_passed(self, fraction: float = 1.0) -> bool:
        """Return whether `fraction` of the time has been used."""
        limit = self._max_seconds
        return limit is not None and monotonic() - self._start >= fraction * limit
