"""Work that may wait for a download, a device or other threads, where Ctrl-C could not reach it."""

import contextvars
import threading
from collections.abc import Callable
from typing import TypeVar

from twinfer._native import Call

T = TypeVar("T")

# A wait with no end would miss a signal that another thread has taken.
POLL_INTERVAL_S = 0.1
# After this long, work that has been stopped is left to end by itself.
STOP_TIME_S = 0.3


def interruptibly(call: Call, work: Callable[[], T]) -> T:
    """Does `work` of `call` on another thread, while this one waits for it or for Ctrl-C."""
    results: list[T] = []
    exceptions: list[BaseException] = []
    has_ended = threading.Event()

    def keep_outcome() -> None:
        try:
            results.append(work())
        except BaseException as exception:  # noqa: BLE001
            exceptions.append(exception)
        finally:
            has_ended.set()

    thread = threading.Thread(target=contextvars.copy_context().run, args=(keep_outcome,), name="twinfer", daemon=True)
    try:
        thread.start()
        while not has_ended.wait(POLL_INTERVAL_S):
            pass
    except BaseException:
        call.stop()
        if not has_ended.wait(STOP_TIME_S):
            _raise_system_exit_in(thread)
        raise
    if exceptions:
        raise exceptions.pop()
    return results[0]


def _raise_system_exit_in(thread: threading.Thread) -> None:
    """This ends a policy that loops for ever."""
    import ctypes

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
