"""A mapping from the values of an option to the classes that they select."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Generic, TypeVar

from neuralkg_sf.errors import UserError

T = TypeVar("T", bound=type)


class Registry(Mapping[str, T], Generic[T]):
    """Classes by name. The built-in ones register themselves when their module is imported.

    Args:
        option_name: The option whose value selects a class, for error messages.
        package: The package whose modules are all imported before the first lookup.
    """

    def __init__(self, option_name: str, package: str) -> None:
        self.option_name = option_name
        self._package = package
        self._classes: dict[str, T] = {}
        self._builtin_names: set[str] = set()
        self._is_discovered = False

    def register(self, name: str) -> Callable[[T], T]:
        """Return a class decorator that registers its class as `name`.

        Raises:
            UserError: If `name` is that of a built-in class.
        """

        def add_class(registered: T) -> T:
            is_builtin = registered.__module__.startswith(f"{self._package}.")
            if not is_builtin:
                self._discover()
            if name in self._builtin_names:
                raise UserError(f"{self.option_name} {name} is built in. Choose another name.")
            if is_builtin:
                self._builtin_names.add(name)
            self._classes[name] = registered
            return registered

        return add_class

    def find_name(self, given: object) -> str:
        """Return the registered name that equals `given`, ignoring letter case and hyphens.

        Raises:
            UserError: If there is none.
        """
        if isinstance(given, str) and given in self:
            return given
        for name in self:
            if name.replace("-", "").lower() == str(given).replace("-", "").lower():
                return name
        raise UserError(
            f"Bad value {given!r} for {self.option_name}: expected one of {', '.join(self)}, or a "
            "name that your program has registered."
        )

    def __getitem__(self, name: str) -> T:
        return self._discover()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._discover()))

    def __len__(self) -> int:
        return len(self._discover())

    def _discover(self) -> dict[str, T]:
        if not self._is_discovered:
            for module in pkgutil.iter_modules(import_module(self._package).__path__):
                import_module(f"{self._package}.{module.name}")
            self._is_discovered = True
        return self._classes
