"""Shows how far a long call has got: in a notebook, on a terminal, or in a log."""

import html
import sys
import threading
import time
from typing import Any

from twinfer._native import Call

# A shorter call shows nothing.
DELAY_S = 1.0
BAR_WIDTH = 30


class _Log:
    interval_s = 10.0

    def show(self, share: float | None, text: str) -> None:
        print(f"twinfer: {text}", file=sys.stderr, flush=True)

    def clear(self) -> None:
        pass


class _Terminal:
    interval_s = 0.2
    ERASE_LINE = "\r\x1b[K"

    def show(self, share: float | None, text: str) -> None:
        bar = "" if share is None else ("█" * round(share * BAR_WIDTH)).ljust(BAR_WIDTH, "░") + " "
        print(self.ERASE_LINE + bar + text, end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        print(self.ERASE_LINE, end="", file=sys.stderr, flush=True)


class _Notebook:
    interval_s = 0.5

    def __init__(self) -> None:
        self._display = sys.modules["IPython.display"].display
        self._handle: Any = None

    def show(self, share: float | None, text: str) -> None:
        value = "" if share is None else f' value="{share}"'
        self._draw(f"<progress{value}></progress> {html.escape(text)}", text)

    def clear(self) -> None:
        self._draw("", "")

    def _draw(self, markup: str, text: str) -> None:
        bundle = {"text/html": markup, "text/plain": text}
        if self._handle is None:
            self._handle = self._display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


def _new_display() -> _Log | _Terminal | _Notebook:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _Notebook()
    return _Terminal() if sys.stderr.isatty() else _Log()


class Progress:
    """Follows a call from a thread of its own, within a `with`."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="twinfer progress", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *exception: object) -> None:
        self._has_ended.set()
        self._thread.join()

    def _follow(self) -> None:
        start = time.monotonic()
        if self._has_ended.wait(DELAY_S):
            return
        display = _new_display()
        while True:
            done, total, label = self._call.progress()
            elapsed = f"({time.monotonic() - start:.0f} s)"
            if total > 0:
                display.show(min(done / total, 1.0), f"{done:,}/{total:,} {label} {elapsed}")
            elif done > 0:
                display.show(None, f"{done:,} {label} {elapsed}")
            else:
                display.show(None, f"{label or 'working'} {elapsed}")
            if self._has_ended.wait(display.interval_s):
                return display.clear()
