"""What the Python package costs, each case beside its peer in Rust in the same run.

    cargo build --release --bin twinfer --example aging
    pip install .
    python scripts/bench_python.py

Times are wall-clock medians. A call is timed without the interpreter's start, and a command as a whole process.
"""

import functools
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import twinfer

ROOT = Path(__file__).parents[1]
RELEASE = ROOT / "target" / "release"
SCENARIO = "llama8b-h100"
TURNS = 15
SWEEP_TURNS = 3
NO_SKIPPING = {"engine.skip_steps": False, "report.interval": False}
ENDLESS = {"workload.num_prompts": 50_000_000}
SECONDS_BEFORE_CTRL_C = 3.0


class Aging(twinfer.Policy):
    def rank(self, request: twinfer.Request) -> int:
        return request.arrival + 100_000 * request.prompt_len


class Planning(twinfer.Policy):
    """vLLM's two passes, as `fcfs` has them."""

    def plan(self, step: twinfer.Step) -> None:
        step.advance_running()
        if not step.preempted:
            step.admit_waiting()


class PlanningByHand(twinfer.Policy):
    """The same step with a move for each request, while none needs to be preempted."""

    def plan(self, step: twinfer.Step) -> None:
        for request in step.running:
            step.advance(request)
        step.admit_waiting()


def command(program: str, settings: dict[str, Any]) -> Callable[[], object]:
    options = [f"--set={key}={str(value).lower()}" for key, value in settings.items()]
    arguments = [str(RELEASE / program), "simulate", SCENARIO, *options]
    return lambda: subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)


def call(settings: dict[str, Any], policy: type[twinfer.Policy] | None = None) -> Callable[[], object]:
    return lambda: twinfer.simulate(SCENARIO, settings, policy=policy, progress=False)


def first_call_seconds() -> float:
    """In a new interpreter, whose memory has yet to be touched."""
    timed = f"import timeit, twinfer; print(timeit.timeit(lambda: twinfer.simulate({SCENARIO!r}), number=1))"
    return float(subprocess.check_output([sys.executable, "-c", timed]))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(
    title: str, ours: Callable[[], object], peer: str, theirs: Callable[[], object], turns: int = TURNS
) -> None:
    report(title, peer, [(seconds(ours), seconds(theirs)) for _ in range(turns)])


def report(title: str, peer: str, pairs: list[tuple[float, float]]) -> None:
    our_time, their_time = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"{title}: {our_time:.3f} s; {peer}: {their_time:.3f} s; {our_time / their_time:.2f} times")


def time_ctrl_c(title: str, work: Callable[[], object]) -> None:
    start = time.perf_counter()
    threading.Timer(SECONDS_BEFORE_CTRL_C, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        work()
    except KeyboardInterrupt:
        print(f"Ctrl-C stops {title} in {time.perf_counter() - start - SECONDS_BEFORE_CTRL_C:.2f} s")


def main() -> None:
    plain_command = command("twinfer", {})
    compare("A built-in policy", call({}), "the command", plain_command)
    report("The first call", "the command", [(first_call_seconds(), seconds(plain_command)) for _ in range(TURNS)])

    rust_aging = command("examples/aging", {**NO_SKIPPING, "engine.policy": "aging", "policy.nanos_per_token": 100_000})
    compare("`rank` without skipping", call(NO_SKIPPING, Aging), "the Rust example", rust_aging)
    compare("`rank` as it runs by default", call({}, Aging), "the Rust example", rust_aging)

    rust_fcfs = command("twinfer", NO_SKIPPING)
    compare("`plan` of two passes", call({}, Planning), "fcfs without skipping", rust_fcfs)
    compare("`plan` with a move for each request", call({}, PlanningByHand), "fcfs without skipping", rust_fcfs)

    sweep = functools.partial(twinfer.sweep, SCENARIO, policy=PlanningByHand, seeds=8, progress=False)
    compare(f"A sweep on {os.cpu_count()} cores", sweep, "on one", functools.partial(sweep, jobs=1), SWEEP_TURNS)

    time_ctrl_c("simulate", call(ENDLESS))
    time_ctrl_c("sweep", functools.partial(sweep, ENDLESS))
    time_ctrl_c("run", functools.partial(twinfer.run, progress=False))
    time_ctrl_c("compare", functools.partial(twinfer.compare, progress=False))


if __name__ == "__main__":
    main()
