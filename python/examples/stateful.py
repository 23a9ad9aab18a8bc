"""A policy and a router that keep state:

twinfer simulate affinity-study --set engine.policy=python/examples/stateful.py:LeastAttained \
    --set engine.router=python/examples/stateful.py:Gate --set router.max_open=8
"""

from collections import Counter

import twinfer


class LeastAttained(twinfer.Policy):
    """The conversation that has been given the fewest tokens goes first."""

    def __init__(self) -> None:
        self.served: Counter[int] = Counter()

    def on_tokens(self, tokens: list[tuple[twinfer.Request, int]]) -> None:
        for request, count in tokens:
            if turn := request.turn:
                self.served[turn.conversation] += count

    def rank(self, request: twinfer.Request) -> int | twinfer.Rank:
        if request.preemptions > 0:
            return twinfer.Rank.FRONT
        return self.served[request.turn.conversation] if request.turn else 0

    def plan(self, step: twinfer.Step) -> None:
        step.rerank_waiting()
        super().plan(step)


class Gate(twinfer.Router):
    """Keeps requests in one queue until a worker has room, so that none waits at a busy worker while another is free."""

    def __init__(self, max_open: int) -> None:
        self.max_open = max_open
        self.open = 0

    def hold(self, request: twinfer.NewRequest, workers: twinfer.Workers, now: int) -> twinfer.Hold:
        if self.open < self.max_open * workers.count:
            return twinfer.Hold.NO
        return twinfer.Hold.ALL_UNTIL_CHANGE

    def route(self, request: twinfer.NewRequest, workers: twinfer.Workers) -> int:
        self.open += 1
        return workers.least_loaded

    def on_finish(self, worker: int | None, record: twinfer.RequestRecord) -> None:
        if worker is not None:
            self.open -= 1
