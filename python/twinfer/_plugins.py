"""The policies, routers and eviction policies in Python that one call may name."""

import functools
import importlib
import inspect
import sys
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from twinfer._classes import BASE_CLASSES
from twinfer._errors import ScenarioError
from twinfer._native import Call, is_built_in
from twinfer._processes import Processes

Maker = Callable[..., Any]

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Plugins:
    """Those that were passed as objects, and any `file.py:Class` or `module:Class`. The library calls its methods."""

    def __init__(self, call: Call, warn: Callable[[str], None], *, delegates: bool = True) -> None:
        # By their names in lower case, as a scenario has them.
        self.makers: dict[str, Maker] = {}
        self._files: dict[Path, types.ModuleType] = {}
        self._loading = threading.Lock()
        self._processes = Processes(call, self.makers, warn) if delegates else None

    def close(self) -> None:
        if self._processes is not None:
            self._processes.close()

    def add(self, maker: Maker) -> str:
        """Returns its name: its own, with a number if another has that."""
        own_name = _name_of(maker)
        name = own_name
        number = 1
        while is_built_in(name) or self.makers.setdefault(name.lower(), maker) is not maker:
            number += 1
            name = f"{own_name}-{number}"
        return name

    def signature(self, kind: str, name: str) -> tuple[list[str], list[str], bool] | None:
        """The names of its parameters, those that have no default, and whether it takes any other."""
        maker = self._find(name)
        if maker is None:
            return None
        parameters = inspect.signature(maker).parameters.values()
        named = [each for each in parameters if each.kind in _NAMED]
        required = [each.name for each in named if each.default is each.empty]
        is_open = any(each.kind is each.VAR_KEYWORD for each in parameters)
        return [each.name for each in named], required, is_open

    def make(self, kind: str, name: str, parameters: dict[str, Any]) -> object:
        maker = self._find(name)
        assert maker is not None, "the library has asked for its signature"
        instance = maker(**parameters)
        base = BASE_CLASSES[kind]
        if not isinstance(instance, base):
            made = type(instance).__name__
            raise ScenarioError(f"`{name}` makes a {made}, which must be a subclass of twinfer.{base.__name__}")
        return instance

    def delegate(self, job: str) -> str | None:
        return None if self._processes is None else self._processes.answer(job)

    def _find(self, name: str) -> Maker | None:
        source, colon, attribute = name.rpartition(":")
        if name.endswith(".py"):
            raise ScenarioError(f"`{name}` is a file; name its class too, as in my_policy.py:MyPolicy")
        if not colon:
            return self.makers.get(name.lower())
        module = self._load_file(Path(source)) if source.endswith(".py") else _import(source)
        maker = getattr(module, attribute, None)
        if not callable(maker):
            raise ScenarioError(f"{source} has no class `{attribute}`; {_list_classes(module)}")
        return maker

    def _load_file(self, path: Path) -> types.ModuleType:
        path = path.resolve()
        with self._loading:
            if path not in self._files:
                self._files[path] = _run_file(path)
            return self._files[path]


def _name_of(maker: Maker) -> str:
    while isinstance(maker, functools.partial):
        maker = maker.func
    return getattr(maker, "__name__", type(maker).__name__).strip("<>")


def _run_file(path: Path) -> types.ModuleType:
    """Runs it anew, so that an edit counts in the next call. As under `python file.py`, it can import its neighbours."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ScenarioError(f"cannot read {path}: {error.strerror}") from None
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = types.ModuleType(f"_twinfer_file_{path.stem}")
    module.__file__ = str(path)
    # Dataclasses and pickle look a class's module up here.
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), vars(module))  # noqa: S102
    return module


def _import(name: str) -> types.ModuleType:
    advice = ScenarioError(f"there is no module `{name}`; name a file, as in my_policy.py:MyPolicy")
    if not all(part.isidentifier() for part in name.split(".")):
        raise advice
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        is_the_one_named = f"{name}.".startswith(f"{error.name}.")
        if is_the_one_named:
            raise advice from None
        raise


def _list_classes(module: types.ModuleType) -> str:
    bases = tuple(BASE_CLASSES.values())
    classes = inspect.getmembers(module, inspect.isclass)
    names = [name for name, each in classes if issubclass(each, bases) and each not in bases]
    if not names:
        return "it has no subclass of twinfer.Policy, Router or Eviction"
    return f"it has {', '.join(names)}"
