"""The commands, as functions."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from twinfer import _native
from twinfer._arguments import PathLike, Settings
from twinfer._classes import Eviction, Policy, Router
from twinfer._errors import ScenarioError
from twinfer._invocation import invoke
from twinfer._results import Comparison, Result, Run, Sweep, Validation
from twinfer._threads import interruptibly

PolicyChoice = str | Callable[..., Policy]
RouterChoice = str | Callable[..., Router]
EvictionChoice = str | Callable[..., Eviction]
# A path, a DataFrame of pandas or polars, or a dict of columns.
Table = Any

SIMULATED_SCENARIO = "qwen35-h100"
REAL_SCENARIO = "smollm2-cpu"


def plan(
    scenario: PathLike | Settings = SIMULATED_SCENARIO,
    settings: Settings | None = None,
    *,
    policy: PolicyChoice | None = None,
    router: RouterChoice | None = None,
    eviction: EvictionChoice | None = None,
    workload: Table | None = None,
    out: PathLike | None = None,
    progress: bool = True,
) -> Result:
    """The memory budget of one GPU, the limit that binds, and the launch commands. It takes what `simulate` does."""
    with invoke(out=out, progress=progress) as (call, arguments):
        given = arguments.scenario(scenario, settings, _keywords(policy, router, eviction, workload))
        return Result(interruptibly(call, lambda: call.plan(given, out)))


def simulate(
    scenario: PathLike | Settings = SIMULATED_SCENARIO,
    settings: Settings | None = None,
    *,
    policy: PolicyChoice | None = None,
    router: RouterChoice | None = None,
    eviction: EvictionChoice | None = None,
    workload: Table | None = None,
    out: PathLike | None = None,
    progress: bool = True,
) -> Run:
    """Simulates a scenario. Your classes' methods run on the calling thread, so debuggers and profilers see them.

    Args:
        scenario: The name of a built-in scenario, the path of a TOML file, or a dict of its sections.
        settings: Dotted keys and their values on top of that, as `--set` gives them. The keywords below go on top.
        policy: A name, a subclass of `Policy`, or anything else that makes one when called with the keys of `[policy]`.
        router: The same for a `Router`, with the keys of `[router]`.
        eviction: The same for an `Eviction`, with the keys of `[eviction]`.
        workload: A trace, such as one with `arrival_s`, `input_len` and `output_len`: a DataFrame of pandas or polars,
            a dict of columns, or a path.
        out: A folder for the files that `--out` writes.
        progress: Whether a call that takes over a second shows how far it has got.

    Raises:
        ScenarioError: The input is bad. An exception in one of your classes comes out as it is.
    """
    with invoke(out=out, progress=progress) as (call, arguments):
        given = arguments.scenario(scenario, settings, _keywords(policy, router, eviction, workload))
        prepared = interruptibly(call, lambda: call.prepare(given, out))
        return Run(call.simulate(prepared))


def run(
    scenario: PathLike | Settings = REAL_SCENARIO,
    settings: Settings | None = None,
    *,
    policy: PolicyChoice | None = None,
    router: RouterChoice | None = None,
    eviction: EvictionChoice | None = None,
    workload: Table | None = None,
    out: PathLike | None = None,
    progress: bool = True,
) -> Run:
    """Runs a scenario on the real engine, in real time. The arguments are those of `simulate`."""
    with invoke(out=out, progress=progress) as (call, arguments):
        given = arguments.scenario(scenario, settings, _keywords(policy, router, eviction, workload))
        return Run(interruptibly(call, lambda: call.run(given, out), is_real_run=True))


def compare(
    scenario: PathLike | Settings = REAL_SCENARIO,
    settings: Settings | None = None,
    *,
    policy: PolicyChoice | None = None,
    router: RouterChoice | None = None,
    eviction: EvictionChoice | None = None,
    workload: Table | None = None,
    out: PathLike | None = None,
    progress: bool = True,
) -> Comparison:
    """Runs a scenario on the real engine, replays its decisions, and simulates it.

    Unless the scenario names a GPU, the backend is timed first, which takes about half a minute. The arguments are
    those of `simulate`.
    """
    with invoke(out=out, progress=progress) as (call, arguments):
        given = arguments.scenario(scenario, settings, _keywords(policy, router, eviction, workload))
        return Comparison(interruptibly(call, lambda: call.compare(given, out), is_real_run=True))


def sweep(
    scenario: PathLike | Settings = SIMULATED_SCENARIO,
    settings: Settings | None = None,
    *,
    axes: Settings | None = None,
    policy: PolicyChoice | Sequence[PolicyChoice] | Mapping[str, Callable[..., Policy]] | None = None,
    router: RouterChoice | Sequence[RouterChoice] | Mapping[str, Callable[..., Router]] | None = None,
    eviction: EvictionChoice | Sequence[EvictionChoice] | Mapping[str, Callable[..., Eviction]] | None = None,
    workload: Table | None = None,
    seeds: int | None = None,
    max_load: Literal["rate", "users"] | None = None,
    gpus: int | None = None,
    fewest_gpus: bool | None = None,
    speedups: bool | None = None,
    jobs: int | None = None,
    out: PathLike | None = None,
    progress: bool = True,
) -> Sweep:
    """Simulates a grid of settings, finds the most load within the SLO, or searches for the best deployment.

    Your classes run in other processes, one for each core, so what they record does not come back. The arguments
    that are not listed here are those of `simulate`.

    Args:
        axes: Dotted keys, each with the values to try, beside those of the scenario's `[sweep]`.
        policy: One, or a list to try, whose first is the baseline of the differences, or a dict of classes by the
            names that results give them. So are `router` and `eviction`.
        seeds: Repeats each simulation with this many seeds, for confidence intervals.
        max_load: Finds at each point the most requests per second, or users, that are kept up within the SLO.
        gpus: Searches for the deployment of this many GPUs that takes the most load within the SLO.
        fewest_gpus: Searches for the smallest deployment, or with prices the cheapest, that keeps up the workload within
            the SLO. An axis of `hardware.gpu` lists the types of GPU.
        speedups: Ranks the kinds of operation by the load that making each twice as fast would gain.
        jobs: How many simulations run at once; by default one for each core. With 1, all run in this process.
    """
    keywords = _keywords(policy, router, eviction, workload)
    for key in ["engine.policy", "engine.router", "engine.eviction"]:
        if isinstance(keywords.get(key), Iterable) and not isinstance(keywords[key], str):
            keywords[f"sweep.{key}"] = keywords.pop(key)
    options = _given({"sweep.seeds": seeds, "sweep.max_load": max_load, "sweep.gpus": gpus})
    options |= _given({"sweep.fewest_gpus": fewest_gpus, "sweep.speedups": speedups})
    with invoke(out=out, jobs=jobs, progress=progress) as (call, arguments):
        given = arguments.scenario(scenario, settings, keywords, _given({"sweep": axes}), options)
        return Sweep(interruptibly(call, lambda: call.sweep(given, out)))


def validate(
    measured: Table | Sequence[Table] | None = None,
    settings: Settings | None = None,
    *,
    scenario: PathLike | None = None,
    corrections: Table | None = None,
    cross_validate: bool = False,
    policy: PolicyChoice | None = None,
    router: RouterChoice | None = None,
    eviction: EvictionChoice | None = None,
    jobs: int | None = None,
    out: PathLike | None = None,
    progress: bool = True,
) -> Validation:
    """Predicts measured runs, and reports the errors. The arguments that are not listed here are those of `sweep`.

    Args:
        measured: A table of measured runs, a file or folder of benchmark results, or a list of such. By default, some
            public runs on H100s.
        settings: Dotted keys and their values for every run.
        scenario: For benchmark results, how the server was set up. By default, the one TOML file beside them.
        corrections: A table whose rows each give a new `value` to one `column` of the run with their `id`.
        cross_validate: Predicts each group of one model, GPU and engine by overheads that are fitted to the others.
    """
    if measured is None and (scenario is not None or corrections is not None):
        raise ScenarioError("`scenario` and `corrections` are for measured runs of your own; give those first")
    tables = measured if isinstance(measured, list | tuple) else [measured]
    if not tables:
        raise ScenarioError("the list of measured runs is empty; give None for the built-in ones")
    with invoke(out=out, jobs=jobs, progress=progress) as (call, arguments):
        given = _native.Measurements(
            [Path(arguments.file_of(table)) for table in tables if table is not None],
            None if scenario is None else os.fspath(scenario),
            None if corrections is None else Path(arguments.file_of(corrections)),
            arguments.settings(settings, _keywords(policy, router, eviction, None)),
            arguments.plugins,
        )
        return Validation(interruptibly(call, lambda: call.validate(given, cross_validate, out)))


def _keywords(policy: Any, router: Any, eviction: Any, workload: Any) -> dict[str, Any]:
    keys = {"engine.policy": policy, "engine.router": router, "engine.eviction": eviction, "workload.trace": workload}
    return _given(keys)


def _given(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
