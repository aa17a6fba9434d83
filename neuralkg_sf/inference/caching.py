"""A cached property for objects that threads share."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

Value = TypeVar("Value")


class locked_cached_property(cached_property[Value]):
    """A `cached_property` whose value is computed once, however many threads request it."""

    def __init__(self, function: Callable[[Any], Value]) -> None:
        super().__init__(function)
        self._lock = threading.RLock()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        # Python calls this only while the instance has no cached value.
        with self._lock:
            return super().__get__(instance, owner)
