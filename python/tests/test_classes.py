"""What users' classes are shown, and what becomes of their mistakes."""

import dataclasses
import inspect
import pickle
import re
import sys
import threading
import traceback

import pytest
from conftest import CROWDED, ROOT, SMALL, TINY

import twinfer

REPLICAS = {**CROWDED, "engine.replicas": 2, "workload.request_rate": 16.0}
CACHING = {**CROWDED, "model.name": "qwen3.5-27b", "engine.num_gpu_blocks_override": 40, "engine.max_num_seqs": 8}


class Mistake(Exception):
    pass


class Base(twinfer.Router):
    def route(self, request, workers):
        return workers.least_loaded

    def rebalance_interval(self):
        return 10**9


METHODS = [
    *[("policy", twinfer.Policy, CROWDED, name) for name in vars(twinfer.Policy) if not name.startswith("_")],
    *[("router", Base, REPLICAS, name) for name in vars(twinfer.Router) if not name.startswith("_")],
    *[("eviction", twinfer.Eviction, CACHING, name) for name in vars(twinfer.Eviction) if not name.startswith("_")],
]
for_each_method = pytest.mark.parametrize(
    ("kind", "base", "scenario", "name"), METHODS, ids=[f"{kind}.{name}" for kind, _, _, name in METHODS]
)


def fail(self, *arguments):
    raise Mistake("of the user's")


def assert_has_its_traceback(raised):
    assert "fail" in [frame.name for frame in traceback.extract_tb(raised.tb)]


@for_each_method
def test_an_exception_comes_out_with_its_traceback(kind, base, scenario, name, capfd):
    with pytest.raises(Mistake, match="of the user's") as raised:
        twinfer.simulate(scenario, **{kind: type("Failing", (base,), {name: fail})})
    assert_has_its_traceback(raised)
    assert capfd.readouterr().err == ""


def validate(scenario, policy):
    return twinfer.validate(policy=policy)


@pytest.mark.parametrize("function", [twinfer.run, twinfer.compare, twinfer.sweep, validate])
@pytest.mark.parametrize("name", ["__init__", "rank"])
def test_an_exception_comes_out_of_every_function(function, name):
    with pytest.raises(Mistake) as raised:
        function(TINY, policy=type("Failing", (twinfer.Policy,), {name: fail}))
    assert_has_its_traceback(raised)


def test_an_exception_passes_through_a_move_to_the_plan_that_made_it():
    caught = []

    class Careful(twinfer.Policy):
        victim = fail

        def plan(self, step):
            try:
                step.advance_running()
            except Mistake as mistake:
                caught.append(mistake)
            if not step.preempted:
                step.admit_waiting()

    run = twinfer.simulate(CROWDED, policy=Careful)
    assert run.requests == twinfer.simulate(CROWDED).requests
    assert 0 < len(caught) <= run["preemptions"]


def test_an_eviction_policys_exception_within_a_move_ends_the_run_whatever_the_plan_catches(capfd):
    class Deaf(twinfer.Policy):
        def plan(self, step):
            for move in [step.advance_running, step.admit_waiting]:
                try:
                    move()
                except BaseException:  # noqa: BLE001, S110
                    pass

    with pytest.raises(Mistake) as raised:
        twinfer.simulate(CROWDED, policy=Deaf, eviction=type("Failing", (twinfer.Eviction,), {"on_evict": fail}))
    assert_has_its_traceback(raised)
    assert capfd.readouterr().err == ""


VIEWS = (
    twinfer.SentRequest,
    twinfer.Step,
    twinfer.Workers,
    twinfer.Rebalance,
    twinfer.CachedBlock,
    twinfer.StateCandidate,
    twinfer.StepCost,
)


def views_in(value):
    if isinstance(value, list | tuple):
        return [view for each in value for view in views_in(each)]
    return [value] if isinstance(value, VIEWS) else []


def properties_of(view):
    return [name for name, _ in inspect.getmembers(type(view), inspect.isgetsetdescriptor) if name[0] != "_"]


@for_each_method
def test_every_view_raises_once_its_call_has_returned(kind, base, scenario, name):
    kept = []

    def keep(self, *arguments):
        for view in views_in(arguments) if len(kept) < 20 else []:
            kept.extend([view, *views_in([getattr(view, each) for each in properties_of(view)])])
        return getattr(base, name)(self, *arguments)

    twinfer.simulate(scenario, **{kind: type("Keeping", (base,), {name: keep})})
    annotations = str(inspect.signature(getattr(twinfer.Router if kind == "router" else base, name)).parameters)
    assert bool(kept) == bool(re.search(r"(Request|Step|Workers|Rebalance|Block|Candidate|Cost)\b", annotations))
    for view in kept:
        for each in properties_of(view):
            with pytest.raises(twinfer.ViewError, match="has returned"):
                getattr(view, each)
        repr(view)


@pytest.mark.parametrize(
    "use",
    [
        lambda old_step, old_request, step: old_step.admit_waiting(),
        lambda old_step, old_request, step: old_step.estimate(twinfer.StepShape()),
        lambda old_step, old_request, step: old_request.output_len,
        lambda old_step, old_request, step: step.advance(old_request),
        lambda old_step, old_request, step: step.cached_tokens(old_request),
    ],
)
def test_a_view_of_an_earlier_call_does_not_reach_this_one(use):
    class Keeping(twinfer.Policy):
        old = None

        def plan(self, step):
            if self.old:
                use(*self.old, step)
            self.old = step, step.head
            super().plan(step)

    with pytest.raises(twinfer.ViewError, match="has returned"):
        twinfer.simulate(SMALL, policy=Keeping)


def test_a_step_is_out_of_reach_from_another_thread_and_within_its_own_move():
    errors = set()

    def read(step, place):
        try:
            return step.budget
        except twinfer.ViewError:
            errors.add(place)

    class Reaching(twinfer.Policy):
        def plan(self, step):
            self.step = step
            if not errors:
                thread = threading.Thread(target=read, args=(step, "thread"))
                thread.start()
                thread.join()
            super().plan(step)
            read(step, "afterwards")

        def victim(self, step):
            read(self.step, "move")
            read(step, "its own")
            with pytest.raises(twinfer.ViewError, match="only `plan` can make moves"):
                step.admit_waiting()

    twinfer.simulate(CROWDED, policy=Reaching)
    assert errors == {"thread", "move"}


def test_moves_are_checked_and_views_follow_them():
    class Checking(twinfer.Policy):
        def plan(self, step):
            first, second, third = step.waiting
            assert (step.num_waiting, step.head, step.is_empty) == (3, first, True)
            assert step.advance(first) == step.preempt(first) == step.admit(99) == twinfer.Blocked.NOT_ELIGIBLE
            assert step.admit(first, limit=-5) == twinfer.Blocked.BUDGET
            assert not twinfer.Blocked.BUDGET

            assert step.rerank(third, -1.5) is True
            assert step.head == third
            assert step.admit(third.id, limit=64) == 64
            assert (third.computed, third.is_waiting, step.running) == (64, False, [third])
            assert step.budget == step.config.max_num_batched_tokens - 64
            assert step.shape.prefills == [twinfer.Chunk(0, 64)]
            assert step.admit(first) == twinfer.Blocked.SLOTS
            assert step.swap_out(third) in (twinfer.Blocked.NOT_ELIGIBLE, twinfer.Blocked.MEMORY)

            assert step.preempt(third) is True
            assert (third.preemptions, third.computed, step.preempted) == (1, 0, [third.id])
            for request in [first, second, third]:
                assert step.reject(request, f"no room for {request.prompt_len}") is True
            assert (first.is_waiting, step.request(first.id)) == (False, None)

    class Gathering(Checking):
        def plan(self, step):
            if step.num_waiting < 3:
                return step.idle_until(step.now + 1e9)
            return super().plan(step)

    trace = {"arrival_s": [0, 0.1, 0.2], "input_len": [100, 200, 300], "output_len": [5, 5, 5]}
    run = twinfer.simulate("llama8b-h100", {"engine.max_num_seqs": 1}, policy=Gathering, workload=trace)
    assert run.requests["ending"] == [f"refused: no room for {length}" for length in trace["input_len"]]


def test_requests_and_records_show_what_was_sent_and_done():
    seen = {}

    class Watching(twinfer.Policy):
        def on_arrival(self, request):
            seen["request"] = {name: getattr(request, name) for name in properties_of(request)}

        def on_finish(self, record):
            seen["record"] = record

    trace = {"arrival_s": [0, 1.5], "input_len": [9, 70], "output_len": [1, 5], "priority": [0, 2], "class": ["a", "b"]}
    settings = {"slo.tpot_ms": 30, "workload.max_tokens": 99}
    run = twinfer.simulate("llama8b-h100", settings, policy=Watching, workload=trace)
    request, record = seen["request"], seen["record"]
    expected = {"id": 1, "arrival": 1_500_000_000, "prompt_len": 70, "priority": 2, "class_": "b", "turn": None}
    assert expected.items() <= request.items()
    assert (request["max_tokens"], request["slo"].tpot, request["slo"].ttft) == (99, 30_000_000, None)
    assert {name: getattr(record, name) for name in expected} == expected
    assert (record.output_len, record.ending, record.ttft_ms) == (5, "stop", run.requests["ttft_ms"][1])


@pytest.mark.parametrize(
    ("kind", "base", "name", "answer"),
    [
        ("policy", twinfer.Policy, "rank", None),
        ("policy", twinfer.Policy, "rank", "1"),
        ("policy", twinfer.Policy, "rank", float("nan")),
        ("policy", twinfer.Policy, "rank", (0, 1, 2)),
        ("policy", twinfer.Policy, "victim", "last"),
        ("policy", twinfer.Policy, "preemption_mode", "drop"),
        ("policy", twinfer.Policy, "can_skip", None),
        ("router", Base, "route", -1),
        ("router", Base, "hold", True),
        ("eviction", twinfer.Eviction, "score", None),
    ],
)
def test_a_wrong_answer_names_the_method_and_what_it_must_return(kind, base, name, answer):
    def method(self, *arguments):
        return answer

    method.__qualname__ = f"Wrong.{name}"
    with pytest.raises(TypeError, match=re.escape(f"Wrong.{name} returned {answer!r}, and must return")):
        twinfer.simulate(REPLICAS, **{kind: type("Wrong", (base,), {name: method})})


def test_a_worker_that_does_not_exist_is_an_index_error():
    class Beyond(twinfer.Router):
        def route(self, request, workers):
            return workers.load(workers.count)

    with pytest.raises(IndexError, match="there is no worker 2; the last is 1"):
        twinfer.simulate(REPLICAS, router=Beyond)


def test_only_overridden_methods_cross_into_python():
    class Ranking(twinfer.Policy):
        def rank(self, request):
            return request.prompt_len

    called = []
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_name) if event == "call" else None)
    try:
        run = twinfer.simulate(CROWDED, policy=Ranking)
    finally:
        sys.setprofile(None)
    assert called.count("rank") == run["completed"] + run["preemptions"]
    assert not {"plan", "victim", "preemption_mode", "on_arrival", "on_tokens", "on_finish"} & set(called)


def test_a_simulation_skips_only_over_a_class_that_cannot_tell():
    class Counting(twinfer.Policy):
        tokens = 0

        def on_tokens(self, tokens):
            Counting.tokens += sum(count for _, count in tokens)

    assert twinfer.Policy().can_skip()
    assert twinfer.simulate(SMALL, policy=Counting)["total_output_tokens"] == Counting.tokens


def test_parameters_come_from_the_scenario_and_required_bounds_from_the_slo():
    made = []

    @dataclasses.dataclass
    class WithFields(twinfer.Policy):
        weights: dict
        ttft_ms: float
        tpot_ms: float = -1

        def __post_init__(self):
            made.append(self)

    def with_any(**parameters):
        made.append(parameters)
        return twinfer.Policy()

    slo = {"slo.ttft_ms": 500, "slo.tpot_ms": 30}
    twinfer.simulate(SMALL, {"policy.weights.Chat": 2, **slo}, policy=WithFields)
    assert made[-1] == WithFields({"Chat": 2}, 500)
    twinfer.simulate(SMALL, {"policy.Anything": [1, "Two"], **slo}, policy=with_any)
    assert made[-1] == {"Anything": [1, "Two"]}

    with pytest.raises(twinfer.ScenarioError, match="policy.weights has no default; set it"):
        twinfer.simulate(SMALL, slo, policy=WithFields)
    with pytest.raises(twinfer.ScenarioError, match="unknown key `policy.wieghts`; did you mean `weights`"):
        twinfer.simulate(SMALL, {"policy.wieghts": 1}, policy=WithFields)


@pytest.mark.parametrize(
    ("file", "classes"),
    [
        ("request.rs", [twinfer.Request]),
        ("step.rs", [twinfer.Step]),
        ("admission.rs", [twinfer.Step]),
        ("policy/interface.rs", [twinfer.Policy, twinfer.Step]),
        ("router/interface.rs", [twinfer.Router]),
        ("router/rebalance.rs", [twinfer.Rebalance]),
        ("router/workers.rs", [twinfer.Workers]),
        ("eviction/interface.rs", [twinfer.Eviction]),
    ],
)
def test_python_has_every_method_that_rust_has(file, classes):
    source = (ROOT / "scheduler" / "src" / file).read_text()
    traits = "".join(re.findall(r"^pub trait.*?^}", source, re.MULTILINE | re.DOTALL))
    names = set(re.findall(r"^    pub fn (\w+)", source, re.MULTILINE) + re.findall(r"    fn (\w+)", traits))
    deprecated = {"known"}
    assert len(names) >= 3
    assert names - deprecated <= {name.removesuffix("_") for each in classes for name in dir(each)}


@pytest.mark.parametrize(
    ("name", "warning"),
    [("Rank", "did you mean `rank`"), ("on_finished", "did you mean `on_finish`"), ("schedule", "overrides no method")],
)
def test_a_method_that_would_never_be_called_gets_a_warning(name, warning):
    with pytest.warns(twinfer.TwinferWarning, match=warning):
        twinfer.simulate(SMALL, policy=type("Misspelt", (twinfer.Policy,), {name: fail}))


def test_constants_and_records_can_be_pickled():
    records = []
    twinfer.simulate(SMALL, policy=type("Keeping", (twinfer.Policy,), {"on_finish": records.append}))
    copy = pickle.loads(pickle.dumps(records[-1]))
    assert (copy.id, copy.time_split.decode) == (records[-1].id, records[-1].time_split.decode)
    values = [twinfer.Rank.FRONT, twinfer.Hold.UNTIL_CHANGE, twinfer.Blocked.SLOTS, twinfer.Chunk(1, 2)]
    assert pickle.loads(pickle.dumps(values)) == values
