"""Long calls: other threads go on, progress shows, and Ctrl-C stops them. `scripts/bench_python.py` times that."""

import os
import pty
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import CROWDED, TINY

import twinfer

# Each of these would take far longer than the test waits, so a test that passes has stopped it.
ENDLESS = {"model.name": "llama-3.1-8b", "workload.max_concurrency": 256, "workload.duration_s": 1e8}
IDLE = {**TINY, "workload.request_rate": 1e-5}
PATIENCE_S = 60


class Looping(twinfer.Policy):
    def rank(self, request):
        while True:
            pass


class Planning(twinfer.Policy):
    def plan(self, step):
        super().plan(step)


@pytest.fixture(autouse=True)
def with_pythons_own_handler():
    """A shell starts a job in the background with SIGINT ignored, and Python then leaves it so."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def threads():
    return set(os.listdir("/proc/self/task"))


@pytest.mark.parametrize(
    "call",
    [
        lambda: twinfer.simulate(ENDLESS),
        lambda: twinfer.simulate(ENDLESS, policy=Planning),
        lambda: twinfer.simulate(ENDLESS, policy=Looping),
        lambda: twinfer.sweep(ENDLESS, seeds=3),
        lambda: twinfer.sweep(ENDLESS, seeds=3, policy=Looping, jobs=2),
        lambda: twinfer.validate(settings={"workload.num_prompts": 5 * 10**7}),
        lambda: twinfer.run(IDLE),
        lambda: twinfer.run(TINY, policy=Looping),
    ],
    ids=["simulate", "plan", "loop", "sweep", "sweep of a loop", "validate", "run", "run of a loop"],
)
def test_ctrl_c_stops_the_work_and_leaves_the_interpreter_usable(call):
    # This starts the threads that the engine keeps.
    twinfer.run(TINY)
    threads_before = threads()
    # The timer's thread can run only because the call has let go of the GIL.
    threading.Timer(0.7, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        call()

    deadline = time.monotonic() + PATIENCE_S
    while threads() - threads_before:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert twinfer.simulate(CROWDED)["completed"] == 200


def test_one_calls_failure_leaves_those_on_other_threads_alone():
    has_started, has_failed = threading.Event(), threading.Event()

    class Waiting(twinfer.Policy):
        def on_arrival(self, request):
            has_started.set()
            assert has_failed.wait(PATIENCE_S)

    class Failing(twinfer.Policy):
        def rank(self, request):
            return 1 / 0

    with ThreadPoolExecutor() as pool:
        other = pool.submit(twinfer.simulate, CROWDED, policy=Waiting)
        assert has_started.wait(PATIENCE_S)
        with pytest.raises(ZeroDivisionError):
            twinfer.simulate(CROWDED, policy=Failing)
        has_failed.set()
        assert other.result().summary == twinfer.simulate(CROWDED).summary


@pytest.mark.parametrize("is_terminal", [True, False], ids=["terminal", "log"])
def test_a_long_call_shows_its_progress_and_a_short_one_nothing(is_terminal):
    script = """
import sys, twinfer
twinfer.plan()
print("planned", file=sys.stderr)
twinfer.simulate("llama8b-h100", {"workload.num_prompts": 5 * 10**7})
"""
    reader, writer = pty.openpty() if is_terminal else os.pipe()
    with subprocess.Popen([sys.executable, "-c", script], stderr=writer) as child:
        os.close(writer)
        shown = b""
        while b"requests" not in shown and len(shown) < 1000 and child.poll() is None:
            shown += os.read(reader, 1000)
        child.kill()
    os.close(reader)
    assert shown.startswith(b"planned")
    assert b"/50,000,000 requests" in shown
    assert ("░".encode() in shown) == is_terminal


def test_a_real_run_waits_for_one_that_was_stopped():
    events = []

    class Slow(twinfer.Policy):
        def rank(self, request):
            os.kill(os.getpid(), signal.SIGINT)
            try:
                time.sleep(1.5)
            finally:
                events.append("the first ends")

    class Next(twinfer.Policy):
        def on_arrival(self, request):
            events.append("the next runs")

    with pytest.raises(KeyboardInterrupt):
        twinfer.run(TINY, policy=Slow)
    twinfer.run(TINY, policy=Next)
    assert events[0] == "the first ends"
