"""Finds what `file.py:Class` and `module:Class` name."""

import contextlib
import importlib
import inspect
import sys
import threading
import types
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from twinfer._classes import BASE_CLASSES
from twinfer._errors import ScenarioError

# The folder of each module that a file has imported from beside itself.
_neighbours: dict[str, Path] = {}


class Loader:
    """Runs each file once. The next call has a new loader, so an edit counts there."""

    def __init__(self) -> None:
        self._files: dict[Path, types.ModuleType] = {}
        self._lock = threading.Lock()

    def find(self, name: str) -> Callable[..., Any]:
        source, _, attribute = name.rpartition(":")
        module = self._load(Path(source).resolve()) if source.endswith(".py") else _import(source)
        maker = getattr(module, attribute, None)
        if not callable(maker):
            raise ScenarioError(f"{source} has no class `{attribute}`; {_list_classes(module)}")
        return maker

    def _load(self, path: Path) -> types.ModuleType:
        with self._lock:
            if path not in self._files:
                self._files[path] = _run_file(path)
            return self._files[path]


def _run_file(path: Path) -> types.ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ScenarioError(f"cannot read {path}: {error.strerror}") from None
    module = types.ModuleType(f"_twinfer_file_{zlib.crc32(bytes(path)):x}")
    module.__file__ = str(path)
    # Dataclasses and pickle look a class's module up here.
    sys.modules[module.__name__] = module
    with _importing_from(path.parent):
        exec(compile(source, path, "exec"), vars(module))  # noqa: S102
    return module


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """The folder's modules come first, as under `python file.py`, even where another file's had the same names."""
    for name, other_folder in list(_neighbours.items()):
        if other_folder != folder:
            del _neighbours[name]
            sys.modules.pop(name, None)
    known = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        # For the imports within methods.
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        for name in set(sys.modules) - known:
            top = folder / name.partition(".")[0]
            file = Path(getattr(sys.modules[name], "__file__", None) or "")
            if file == top.with_suffix(".py") or file.is_relative_to(top):
                _neighbours[name] = folder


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
