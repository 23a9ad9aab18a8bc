"""What the functions return."""

from functools import cached_property
from typing import Any

from twinfer._invocation import invoke
from twinfer._native import Finished

Columns = dict[str, list[Any]]


class Result:
    """What a command would print. In a notebook it shows its tables and plots.

    `result[key]` is `result.summary[key]`. A result can be pickled, as a process of a pool does to return it.
    """

    summary: dict[str, Any]
    """What the command prints with `--json`."""

    def __init__(self, finished: Finished) -> None:
        self._finished = finished
        self._text = finished.text()
        self.summary = finished.json()

    def __getitem__(self, key: str) -> Any:
        return self.summary[key]

    def __contains__(self, key: str) -> bool:
        return key in self.summary

    # Without this, Python would go through it by asking for the keys 0, 1 and so on.
    __iter__ = None

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._html

    def __getstate__(self) -> dict[str, Any]:
        """All that it would have worked out when asked, in place of the library's own result."""
        cls = type(self)
        lazy = [name for name in dir(cls) if isinstance(getattr(cls, name), cached_property)]
        state = {**vars(self), **{name: getattr(self, name) for name in lazy}}
        state.pop("_finished", None)
        return state

    @cached_property
    def _html(self) -> str:
        with invoke(progress=False) as (call, _):
            return call.html(self._finished)

    def _columns(self, table: str) -> Columns:
        with invoke(progress=False) as (call, _):
            return call.columns(self._finished, table)


class Run(Result):
    """A run on the simulator or on the real engine."""

    @cached_property
    def requests(self) -> Columns:
        """The columns of `requests.csv`, as `pandas.DataFrame` and `polars.DataFrame` take them. They are a workload too."""
        return self._columns("requests")

    @cached_property
    def steps(self) -> Columns:
        """The columns of `steps.csv`, for the first 500,000 steps."""
        return self._columns("steps")


class Comparison(Result):
    """A scenario on both twins."""

    @property
    def decisions_identical(self) -> bool:
        """Whether a new scheduler with a new policy, given the real run's calls, makes all its decisions again."""
        return self.summary["decisions_identical"]

    @property
    def simulated(self) -> Run:
        """The simulator's run."""
        return self._halves[0]

    @property
    def measured(self) -> Run:
        """The real engine's."""
        return self._halves[1]

    @cached_property
    def _halves(self) -> tuple[Run, Run]:
        with invoke(progress=False) as (call, _):
            simulated, measured = call.halves(self._finished)
        return Run(simulated), Run(measured)


class Sweep(Result):
    """The points of a sweep. Its summary also has the `winner`, with its launch commands."""

    @cached_property
    def points(self) -> Columns:
        """The columns of `points.csv`: each point's settings, figures, intervals and paired differences."""
        return self._columns("points")


class Validation(Result):
    """Predictions beside measurements. Its summary has the errors of each group."""

    @cached_property
    def rows(self) -> Columns:
        """For each measured run, its `id`, and `measured.*`, `predicted.*` and `errors.*`, or why it was `skipped`."""
        return self._columns("rows")
