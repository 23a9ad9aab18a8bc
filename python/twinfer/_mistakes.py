"""Mistakes in a class that Python would let pass, and a compiler would not."""

import difflib
import inspect
from collections.abc import Callable

from twinfer._classes import overrides
from twinfer._errors import ScenarioError

# Two names that are this alike by difflib's measure may be a slip.
MIN_LIKENESS = 0.85


def check_methods(instance: object, base: type, warn: Callable[[str], None]) -> None:
    """Refuses a value in the place of a method, and warns of methods that twinfer will never call."""
    name = type(instance).__name__
    overridden = overrides(instance)
    for method, value in overridden.items():
        if not callable(value):
            raise ScenarioError(f"{name}.{method} must be a method, and is {value!r}")

    defaults = [method for method in vars(base) if not method.startswith("_") and method not in overridden]
    functions = inspect.getmembers(type(instance), inspect.isfunction)
    own_methods = [method for method, _ in functions if not method.startswith("_") and not hasattr(base, method)]
    for method in own_methods:
        for meant in difflib.get_close_matches(method.lower(), defaults, n=1, cutoff=MIN_LIKENESS):
            warn(f"twinfer never calls {name}.{method}; did you mean `{meant}`?")
            return
    if own_methods and not overridden:
        warn(f"{name} overrides no method of twinfer.{base.__name__}, which has {', '.join(defaults)}")
