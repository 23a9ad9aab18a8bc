"""Work that may wait for a download, a device or other threads, where Ctrl-C could not reach it."""

import contextvars
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from twinfer._native import Call

T = TypeVar("T")

# A wait with no end would miss a signal that another thread has taken.
POLL_INTERVAL_S = 0.1
# After this long, work that has been stopped is left to end by itself.
STOP_TIME_S = 0.3

# The threads of the real runs that have been left to do so.
_stopped_runs: list[threading.Thread] = []


def interruptibly(call: Call, work: Callable[[], T], *, is_real_run: bool = False) -> T:
    """Does `work` of `call` on another thread, while this one waits for it or for Ctrl-C.

    A real run first waits for any that has been stopped, whose last step would spoil its times.
    """
    if is_real_run:
        while any(stopped.is_alive() for stopped in _stopped_runs):
            time.sleep(POLL_INTERVAL_S)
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
        if not has_ended.wait(STOP_TIME_S) and thread.is_alive():
            _raise_system_exit_in(thread)
            if is_real_run:
                _stopped_runs.append(thread)
        raise
    if exceptions:
        raise exceptions.pop()
    return results[0]


def _raise_system_exit_in(thread: threading.Thread) -> None:
    """This ends a policy that loops for ever."""
    import ctypes

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
