"""What one call of a function holds until it returns."""

import contextlib
import inspect
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from twinfer._arguments import Arguments, PathLike
from twinfer._errors import ScenarioError, TwinferWarning
from twinfer._native import Call
from twinfer._plugins import Plugins
from twinfer._progress import Progress


@contextlib.contextmanager
def invoke(
    *, out: PathLike | None = None, jobs: int | None = None, progress: bool = True
) -> Iterator[tuple[Call, Arguments]]:
    """Shows progress until it ends, and then gives its warnings."""
    if jobs is not None and jobs < 1:
        raise ScenarioError("jobs must be at least 1, or None for all cores")
    call = Call(jobs)
    own_warnings: list[str] = []
    with contextlib.ExitStack() as held:

        def folder_for_frames() -> Path:
            # The scenario that is written into `out` names the frame's file, which must then stay.
            return Path(out or held.enter_context(tempfile.TemporaryDirectory(prefix="twinfer-"))).absolute()

        plugins = Plugins(call, own_warnings.append, delegates=jobs != 1)
        held.callback(plugins.close)
        if progress:
            held.enter_context(Progress(call))
        arguments = Arguments(plugins, folder_for_frames)
        try:
            yield call, arguments
        except ScenarioError as error:
            error.args = (arguments.in_terms_of_frames(str(error)),)
            raise
    for message in call.warnings() + own_warnings:
        warnings.warn(message, TwinferWarning, stacklevel=_level_of_users_code())


def _level_of_users_code() -> int:
    frame = inspect.currentframe()
    level = 0
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("twinfer.", "contextlib", "functools")):
        frame = frame.f_back
        level += 1
    return level
