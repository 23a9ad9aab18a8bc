"""The classes that users subclass.

The scheduler calls only the methods that a subclass overrides. For the others it has the same defaults in Rust, and
those here are for `super()`.
"""

from collections.abc import Callable
from typing import Any, Literal

from twinfer._native import (
    CachedBlock,
    Config,
    Emitted,
    Hold,
    NewRequest,
    Rank,
    Rebalance,
    Request,
    RequestRecord,
    StateCandidate,
    Step,
    StepCost,
    Workers,
)


class Policy:
    """The decisions of one worker's scheduler. Each method has vLLM's behaviour as its default.

    Each worker gets an instance of its own, made with the keys of `[policy]` as keyword arguments. It must depend only
    on what it is shown (no clock, and no unseeded randomness, which the `hash` of a string is), or runs cannot be
    replayed. It need not be careful otherwise: every move is checked, and if it stalls the scheduler takes over.
    """

    def rank(self, request: Request) -> float | Rank | tuple[float, float]:
        """Where a request goes in the queue: the smallest first, and equal ranks in order of arrival.

        It is asked on arrival, and after each preemption.
        """
        return Rank.FRONT if request.preemptions > 0 else Rank.BACK

    def victim(self, step: Step) -> Request | int | None:
        """Whom to preempt when a running request needs a block and none is free. With `None`, the one in need goes."""
        running = step.running
        return running[-1] if running else None

    def preemption_mode(self, victim: Request, step: Step) -> Literal["recompute", "swap"]:
        """Whether a request that is being preempted is computed again or swapped out."""
        return step.config.preemption_mode

    def plan(self, step: Step) -> None:
        """Builds a step from its moves."""
        step.advance_running(self)
        if not step.preempted:
            step.admit_waiting()

    def can_skip(self) -> bool:
        """Whether a simulation may skip over the requests that only decode, which makes it many times faster.

        It is asked once. By default it may, unless the class overrides a method that could tell.
        """
        return overrides(self).keys().isdisjoint({"plan", "on_tokens", "preemption_mode"})

    def preempts_last_admitted(self) -> bool:
        """Whether `victim` is the default, which makes preemptions cheap for a simulation that skips."""
        return "victim" not in overrides(self)

    def on_arrival(self, request: Request) -> None:
        """A new request is about to be ranked and queued."""

    def on_tokens(self, tokens: list[tuple[Request, int]]) -> None:
        """A step has given each of these requests so many tokens, which it already counts."""

    def on_finish(self, record: RequestRecord) -> None:
        """A request has left this worker, in whatever way."""


class Router:
    """Picks the worker that a request goes to. Only `route` has no default.

    Each role gets an instance of its own, made with the keys of `[router]` as keyword arguments.
    """

    def route(self, request: NewRequest, workers: Workers) -> int:
        """A number below `workers.count`; a larger one wraps around."""
        raise NotImplementedError(f"{type(self).__name__} must override Router.route")

    def hold(self, request: NewRequest, workers: Workers, now: int) -> Hold | float:
        """Whether to keep a request back. A time holds it until then, or until the load changes.

        It is asked before `route`, and again for as long as it holds the request, the oldest request first.
        """
        return Hold.NO

    def rebalance_interval(self) -> float | None:
        """The least nanoseconds between two calls of `rebalance`. It is asked once. With `None`, nothing migrates."""
        return None

    def rebalance(self, moves: Rebalance) -> None:
        """Moves requests between the workers, just after one of them has completed a step."""

    def can_skip(self) -> bool:
        """As for a policy. By default a simulation may skip, unless the class overrides `on_tokens`."""
        return "on_tokens" not in overrides(self)

    def on_arrival(self, request: NewRequest) -> None:
        """A request has come, and is about to be held or routed."""

    def on_tokens(self, worker: int, tokens: list[Emitted]) -> None:
        """A worker's step has given these tokens."""

    def on_finish(self, worker: int | None, record: RequestRecord) -> None:
        """This role is done with a request. It has no `worker` if it ended while held."""


class Eviction:
    """What leaves each tier of a worker's cache, and which GDN states enter it. The defaults are vLLM's LRU.

    Each worker gets an instance of its own, made with the keys of `[eviction]` as keyword arguments. It only orders the
    blocks that nobody needs, so no answer can lose a block or hold up a request.
    """

    def score(self, block: CachedBlock) -> float:
        """What a block is worth. A tier evicts its lowest score first, and among equals the one used longest ago."""
        return 0.0

    def pinned_until(self, block: CachedBlock) -> float | None:
        """Until this time the block is evicted only after all unpinned ones."""
        return None

    def keeps_state(self, state: StateCandidate) -> bool:
        """Whether a GDN state goes into the prefix cache."""
        return state.is_kept_by_default

    def prepare(self, config: Config, cost: StepCost) -> None:
        """Called once, as the first step is planned."""

    def on_evict(self, tier: Literal["gpu", "host", "storage"], hash: int) -> None:
        """A block that had been scored has left a tier."""


# Each by the key of `[engine]` that names one.
BASE_CLASSES: dict[str, type] = {"policy": Policy, "router": Router, "eviction": Eviction}


def overrides(instance: object) -> dict[str, Callable[..., Any]]:
    """The methods in which a policy, a router or an eviction policy differs from its base class, bound to it."""
    if not isinstance(instance, tuple(BASE_CLASSES.values())):
        raise TypeError(f"{instance!r} is no instance of twinfer.Policy, Router or Eviction")
    methods = {}
    for base in BASE_CLASSES.values():
        if not isinstance(instance, base):
            continue
        for name, default in vars(base).items():
            if name.startswith("_"):
                continue
            method = getattr(instance, name)
            if getattr(method, "__func__", None) is not default:
                methods[name] = method
    return methods
