"""twinfer's exceptions, and its kind of warning."""


class ScenarioError(ValueError):
    """Bad input. The message is the command's: it names the file, line or key, and the cure."""

    __module__ = "twinfer"


class ViewError(RuntimeError):
    """A view, such as a `Request` or a `Step`, was used outside the call that it was given to."""

    __module__ = "twinfer"


class TwinferWarning(UserWarning):
    """What the command would print as a warning."""

    __module__ = "twinfer"
