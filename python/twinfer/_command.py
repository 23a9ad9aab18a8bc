"""The `twinfer` command, with classes in Python as policies, routers and eviction policies."""

import contextlib
import signal
import sys
import traceback

from twinfer._native import Call
from twinfer._plugins import Plugins

BAD_INPUT = 2


def main() -> int:
    """Runs the process's command line, and returns its exit code."""
    # Ctrl-C ends a command at once, and `serve` puts a handler of its own in the place of this.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    call = Call.of_command()
    plugins = Plugins(call, warn=_print_warning)
    # What a policy prints must not spoil the JSON.
    with contextlib.closing(plugins), contextlib.redirect_stdout(sys.stderr):
        try:
            return call.command(["twinfer", *sys.argv[1:]], plugins)
        except Exception:  # noqa: BLE001
            traceback.print_exc()
            return BAD_INPUT


def _print_warning(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
