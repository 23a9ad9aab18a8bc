"""A function's arguments in the library's terms."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from twinfer import _native
from twinfer._classes import BASE_CLASSES
from twinfer._errors import ScenarioError
from twinfer._frames import is_frame, to_csv
from twinfer._plugins import Plugins

PathLike = str | os.PathLike[str]
Settings = Mapping[str, Any]

# A frame's first row comes after its header, and lines count from 1.
FIRST_ROWS_LINE = 2


class Arguments:
    """Classes become names, and frames become files."""

    def __init__(self, plugins: Plugins, folder_for_frames: Callable[[], Path]) -> None:
        self.plugins = plugins
        self._folder_for_frames = folder_for_frames
        self._frame_files: list[str] = []

    def scenario(self, source: PathLike | Settings, *layers: Settings | None) -> _native.Scenario:
        """A name, a path or a dict, with each layer of settings on top of those before."""
        if isinstance(source, Mapping):
            dotted = {key: value for key, value in source.items() if "." in str(key)}
            sections = {str(name): self._section(name, value) for name, value in source.items() if name not in dotted}
            return _native.Scenario(sections, self.settings(dotted, *layers), self.plugins)
        if isinstance(source, str | os.PathLike):
            return _native.Scenario(source, self.settings(*layers), self.plugins)
        raise ScenarioError(f"a scenario is a name, a path or a dict, and no {type(source).__name__}")

    def settings(self, *layers: Settings | None) -> list[tuple[str, Any]]:
        settings = []
        for layer in layers:
            for key, value in _dotted({} if layer is None else layer):
                settings.append((key, self._plain(key, value)))
        return settings

    def file_of(self, table: Any) -> str:
        """A path as it is, or the file that a frame has been written to."""
        if isinstance(table, str | os.PathLike):
            return os.fspath(table)
        content = to_csv(table).encode()
        # With this name it replaces no other table in a folder of results.
        path = self._folder_for_frames() / f"table-{hashlib.sha256(content).hexdigest()[:16]}.csv"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except OSError as error:
            raise ScenarioError(f"cannot write {path}: {error.strerror}") from None
        self._frame_files.append(str(path))
        return str(path)

    def in_terms_of_frames(self, message: str) -> str:
        """The user knows no file and no line, but a frame and its rows, which count from 0."""
        for path in self._frame_files:
            if path in message:
                message = message.replace(path, "in the DataFrame")
                return re.sub(r"\bline (\d+)", lambda line: f"row {int(line[1]) - FIRST_ROWS_LINE}", message)
        return message

    def _section(self, name: str, value: Any) -> Any:
        if name == "workload" and is_frame(value):
            value = {"trace": value}
        return self._plain(name, value)

    def _plain(self, key: str, value: Any) -> Any:
        """What TOML can hold."""
        last_word = key.rpartition(".")[2]
        if isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if last_word == "trace" and (is_frame(value) or isinstance(value, Mapping)):
            return self.file_of(value)
        if last_word in BASE_CLASSES and callable(value):
            return self.plugins.add(value)
        if key.startswith("sweep.") and last_word in BASE_CLASSES and isinstance(value, Mapping):
            return [self.plugins.add(each, str(name)) if callable(each) else each for name, each in value.items()]
        if isinstance(value, Mapping):
            return {str(inner): self._plain(f"{key}.{inner}", each) for inner, each in value.items()}
        if hasattr(value, "tolist"):
            return self._plain(key, value.tolist())
        if isinstance(value, Iterable) and not is_frame(value):
            return [self._plain(key, each) for each in value]
        raise ScenarioError(f"{key}: {_why_not_plain(value)}")


def _why_not_plain(value: Any) -> str:
    name = type(value).__name__
    if value is None:
        return "None is no value; leave the key out"
    if isinstance(value, tuple(BASE_CLASSES.values())):
        return f"each worker needs a {name} of its own; give the class, or a function that makes one"
    return f"a scenario cannot hold a {name}; give it to a class of your own with functools.partial"


def _dotted(settings: Settings) -> Iterator[tuple[str, Any]]:
    """A section may also be a dict of its keys, and the workload a frame."""
    if not isinstance(settings, Mapping):
        raise ScenarioError(f"settings are a dict, as in {{'workload.seed': 1}}, and no {type(settings).__name__}")
    for key, value in settings.items():
        if key == "workload" and is_frame(value):
            yield "workload.trace", value
        elif "." not in str(key) and isinstance(value, Mapping):
            yield from ((f"{key}.{inner}", each) for inner, each in value.items())
        else:
            yield str(key), value
