"""Lets pickle and `copy` take the native constants and values, which a class may hold."""

import copyreg
import inspect
from types import SimpleNamespace
from typing import Any

from twinfer import _native

CONSTANTS = [_native.Blocked, _native.Hold, _native.Rank]
RECORDS = [
    _native.CacheMisses,
    _native.Emitted,
    _native.Image,
    _native.Load,
    _native.RequestRecord,
    _native.Slo,
    _native.TimeSplit,
    _native.Turn,
]


def register() -> None:
    for constants in CONSTANTS:
        copyreg.pickle(constants, _by_name)
    for record in RECORDS:
        copyreg.pickle(record, _as_namespace)
    copyreg.pickle(_native.Chunk, lambda chunk: (_native.Chunk, (chunk.start, chunk.tokens)))


def _by_name(constant: object) -> tuple[Any, ...]:
    name = repr(constant).rpartition(".")[2]
    return getattr, (type(constant), name)


def _as_namespace(record: object) -> tuple[Any, ...]:
    """Only the scheduler can make a record, so the copy is a plain object with the same attributes."""
    fields = inspect.getmembers(type(record), inspect.isdatadescriptor)
    return SimpleNamespace, (), {name: getattr(record, name) for name, _ in fields if not name.startswith("_")}
