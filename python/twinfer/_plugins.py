"""The policies, routers and eviction policies in Python that one call may name."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from twinfer._classes import BASE_CLASSES
from twinfer._errors import ScenarioError
from twinfer._loading import Loader
from twinfer._mistakes import check_methods
from twinfer._native import Call, is_built_in
from twinfer._processes import Processes

Maker = Callable[..., Any]

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Plugins:
    """Those that were passed as objects, and any `file.py:Class` or `module:Class`. The library calls its methods."""

    def __init__(self, call: Call, warn: Callable[[str], None], *, delegates: bool = True) -> None:
        # By their names in lower case, as a scenario has them.
        self.makers: dict[str, Maker] = {}
        self._loader = Loader()
        self._warn = warn
        self._checked_classes: set[type] = set()
        self._is_closed = False
        self._processes = Processes(call, self.makers, warn) if delegates else None

    def close(self) -> None:
        """Lets go of the user's objects, since a result holds on to this where the garbage collector cannot see it.

        A result's page builds its scenarios again, but runs none. Base classes then stand in for the user's.
        """
        self._is_closed = True
        self.makers.clear()
        self._checked_classes.clear()
        self._loader = Loader()
        if self._processes is not None:
            self._processes.close()

    def add(self, maker: Maker, label: str | None = None) -> str:
        """Returns its name: `label` or else its own, with a number if another has that."""
        own_name = (label or _name_of(maker)).strip()
        name = own_name
        number = 1
        while is_built_in(name) or self.makers.setdefault(name.lower(), maker) is not maker:
            number += 1
            name = f"{own_name}-{number}"
        return name

    def signature(self, kind: str, name: str) -> tuple[list[str], list[str], bool] | None:
        """The names of its parameters, those that have no default, and whether it takes any other."""
        if self._is_closed:
            return [], [], True
        maker = self._find(name)
        if maker is None:
            return None
        parameters = inspect.signature(maker).parameters.values()
        named = [each for each in parameters if each.kind in _NAMED]
        required = [each.name for each in named if each.default is each.empty]
        is_open = any(each.kind is each.VAR_KEYWORD for each in parameters)
        return [each.name for each in named], required, is_open

    def make(self, kind: str, name: str, parameters: dict[str, Any]) -> object:
        base = BASE_CLASSES[kind]
        if self._is_closed:
            return base()
        maker = self._find(name)
        assert maker is not None, "the library has asked for its signature"
        instance = maker(**parameters)
        if not isinstance(instance, base):
            made = type(instance).__name__
            raise ScenarioError(f"`{name}` makes a {made}, which must be a subclass of twinfer.{base.__name__}")
        if type(instance) not in self._checked_classes:
            self._checked_classes.add(type(instance))
            check_methods(instance, base, self._warn)
        return instance

    def delegate(self, job: str) -> str | None:
        return None if self._processes is None else self._processes.answer(job)

    def _find(self, name: str) -> Maker | None:
        if name.lower() in self.makers:
            return self.makers[name.lower()]
        if name.endswith(".py"):
            raise ScenarioError(f"`{name}` is a file; name its class too, as in my_policy.py:MyPolicy")
        if ":" in name:
            return self._loader.find(name)
        return None


def _name_of(maker: Maker) -> str:
    while isinstance(maker, functools.partial):
        maker = maker.func
    return getattr(maker, "__name__", type(maker).__name__).strip("<>")
