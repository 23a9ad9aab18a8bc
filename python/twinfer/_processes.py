"""The processes that do a sweep's simulations of Python classes, since one interpreter runs one thread at a time.

They are new interpreters. A fork would hang in a library that has threads, such as PyTorch, and multiprocessing's
`spawn` would run the user's script again. Each runs `_job_server`.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from twinfer._native import Call

POLL_INTERVAL_S = 0.1
STDERR = 2
# It is run by its path, since with `-m` the user's files could hide modules of Python's own.
JOB_SERVER = Path(__file__).with_name("_job_server.py")


class _Process:
    def __init__(self) -> None:
        self.connection: Connection
        self.connection, other_end = Pipe()
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        # There is a process for each core already.
        environment.setdefault("OMP_NUM_THREADS", "1")
        # A result must not depend on which process has taken the job.
        environment.setdefault("PYTHONHASHSEED", "0")
        with other_end:
            self.child = subprocess.Popen(
                [sys.executable, "-u", JOB_SERVER, str(other_end.fileno())],
                pass_fds=[other_end.fileno()],
                env=environment,
                stdout=STDERR,
                # Ctrl-C is for the parent alone.
                start_new_session=True,
            )

    def end(self) -> None:
        self.child.kill()
        self.child.wait()
        self.connection.close()


class Processes:
    """One for each thread that has a job at the same time. They start when they are needed."""

    def __init__(self, call: Call, makers: Mapping[str, Any], warn: Callable[[str], None]) -> None:
        self._call = call
        self._makers = makers
        self._warn = warn
        self._lock = threading.Lock()
        self._pickling_lock = threading.Lock()
        self._pickled_makers = b""
        self._idle: list[_Process] = []
        self._takes_jobs = True

    def answer(self, job: str) -> str | None:
        """`None` if the job is to be done in this process.

        That is also how an exception in a policy gets here: with its own frames, and whether or not it can be pickled.
        """
        if not self._takes_jobs:
            return None
        process = self._idle_process() or self._new_process()
        if process is None:
            return None
        try:
            return self._ask(process, job)
        except (EOFError, ConnectionError):
            code = process.child.wait()
            raise RuntimeError(f"a process of the sweep has ended with code {code}; try it with jobs=1") from None
        finally:
            self._put_back(process)

    def close(self) -> None:
        with self._lock:
            self._takes_jobs = False
            self._pickled_makers = b""
            while self._idle:
                self._idle.pop().end()

    def _idle_process(self) -> _Process | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def _new_process(self) -> _Process | None:
        # Only a sweep needs cloudpickle, which is slow to import.
        from twinfer._pickling import dumps

        try:
            # Once for all processes, since the makers may hold a large model.
            with self._pickling_lock:
                makers = self._pickled_makers or dumps(self._makers)
                self._pickled_makers = makers
        except Exception as error:  # noqa: BLE001
            self._give_up(repr(error))
            return None
        process = _Process()
        process.connection.send_bytes(makers)
        return process

    def _ask(self, process: _Process, job: str) -> str | None:
        process.connection.send(job)
        while not process.connection.poll(POLL_INTERVAL_S):
            if self._call.is_stopped():
                return None
        answer, exception = process.connection.recv()
        if exception is not None:
            self._give_up(exception)
        return answer

    def _put_back(self, process: _Process) -> None:
        with self._lock:
            if self._takes_jobs and not self._call.is_stopped():
                self._idle.append(process)
            else:
                process.end()

    def _give_up(self, reason: str) -> None:
        with self._lock:
            if self._takes_jobs:
                self._warn(f"the sweep goes on with one core for Python, since another process failed on {reason}")
            self._takes_jobs = False
