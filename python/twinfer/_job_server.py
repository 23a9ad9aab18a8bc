"""A process that does simulations for `_processes`.

It is sent the pickled makers, and then jobs. To each it replies with the answer, or else an exception's text.
"""

import os
import pickle
import queue
import sys
import threading
from multiprocessing.connection import Connection

from twinfer._native import Call, JobRunner
from twinfer._plugins import Plugins


def serve(connection: Connection) -> None:
    pickled_makers = connection.recv_bytes()
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(connection, jobs), daemon=True).start()
    call = Call()
    # The parent has given the same warnings.
    plugins = Plugins(call, warn=lambda _: None, delegates=False)
    runner = JobRunner(plugins)
    job = jobs.get()
    try:
        plugins.makers.update(pickle.loads(pickled_makers))
        while True:
            connection.send((call.job(runner, job), None))
            job = jobs.get()
    except BaseException as exception:  # noqa: BLE001
        connection.send((None, repr(exception)))


def _receive(connection: Connection, jobs: "queue.SimpleQueue[str]") -> None:
    """The exit comes from this thread, so that no simulation outlives the parent."""
    try:
        while True:
            jobs.put(connection.recv())
    finally:
        os._exit(0)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
