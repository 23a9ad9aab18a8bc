"""Simulate LLM serving on a scheduler that also drives a real engine.

>>> import twinfer
>>> class ShortestFirst(twinfer.Policy):
...     def rank(self, request):
...         return request.prompt_len
>>> result = twinfer.simulate("llama8b-h100", {"workload.num_prompts": 100}, policy=ShortestFirst)
>>> result.summary["completed"]
100

`plan`, `simulate`, `run`, `compare`, `sweep` and `validate` are the commands of those names. A `Policy`, a `Router` or
an `Eviction` of your own runs unchanged on the simulator and on the real engine. Its times are integer nanoseconds.
"""

import sys
from pathlib import Path

from twinfer import _copying, _native
from twinfer._classes import Eviction, Policy, Router
from twinfer._errors import ScenarioError, TwinferWarning, ViewError
from twinfer._functions import compare, plan, run, simulate, sweep, validate
from twinfer._native import (
    Blocked,
    CachedBlock,
    CacheMisses,
    Chunk,
    Config,
    Emitted,
    Hold,
    Image,
    Load,
    NewRequest,
    Rank,
    Rebalance,
    Request,
    RequestRecord,
    SentRequest,
    Slo,
    StateCandidate,
    Step,
    StepCost,
    StepShape,
    TimeSplit,
    Turn,
    Workers,
    built_in_scenarios,
)
from twinfer._results import Comparison, Result, Run, Sweep, Validation

__version__: str = _native.VERSION

__all__ = [
    "Blocked",
    "CacheMisses",
    "CachedBlock",
    "Chunk",
    "Comparison",
    "Config",
    "Emitted",
    "Eviction",
    "Hold",
    "Image",
    "Load",
    "NewRequest",
    "Policy",
    "Rank",
    "Rebalance",
    "Request",
    "RequestRecord",
    "Result",
    "Router",
    "Run",
    "ScenarioError",
    "SentRequest",
    "Slo",
    "StateCandidate",
    "Step",
    "StepCost",
    "StepShape",
    "Sweep",
    "TimeSplit",
    "Turn",
    "TwinferWarning",
    "Validation",
    "ViewError",
    "Workers",
    "built_in_scenarios",
    "compare",
    "plan",
    "run",
    "simulate",
    "sweep",
    "validate",
]

_copying.register()
_native.embed(Path(sys.executable), Path(__file__).with_name("__main__.py"), Path(_native.__file__))
