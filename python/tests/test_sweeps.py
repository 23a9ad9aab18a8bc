"""Sweeps of classes in Python, which run in other processes."""

import functools
import importlib
import multiprocessing
import os
import threading
import time
from pathlib import Path

import pytest
from conftest import CROWDED, SMALL

import twinfer

# A process of the sweep that gave up would hide behind this one, which does its job instead.
pytestmark = pytest.mark.filterwarnings("error:the sweep goes on")

SEARCH = {
    "model.name": "llama-3.1-8b",
    "engine.max_model_len": 4096,
    "workload.input_len": [500, 3000],
    "workload.output_len": 16,
    "workload.num_prompts": 100,
    "workload.request_rate": 2.0,
    "slo.ttft_ms": 300,
    "slo.tpot_ms": 20,
}
CLASSES = {
    "model": {"name": "llama-3.1-8b"},
    "workload": {
        "num_prompts": 50,
        "output_len": {"distribution": "lognormal", "mean": 30, "std": 10},
        "classes": [{"name": "Chat", "request_rate": 9.0}, {"name": "batch", "request_rate": float("inf")}],
    },
}


def shortest_prompt_elsewhere():
    """A class as a notebook has it, which no other process can import."""
    parent = os.getpid()

    class Shortest(twinfer.Policy):
        def rank(self, request):
            assert os.getpid() != parent
            return twinfer.Rank.FRONT if request.preemptions else request.prompt_len

    return Shortest


@pytest.mark.parametrize(
    ("scenario", "options"),
    [
        (CROWDED, {"axes": {"workload.request_rate": [4, 8.5], "engine.max_num_seqs": [0, 16]}, "seeds": 2}),
        (CLASSES, {"seeds": 2}),
        (SEARCH, {"max_load": "rate"}),
        (SEARCH, {"max_load": "users"}),
        (SEARCH, {"gpus": 2}),
        (SEARCH, {"fewest_gpus": True}),
        (SEARCH, {"speedups": True}),
    ],
    ids=["grid", "classes", "rate", "users", "search", "fewest", "speedups"],
)
def test_other_processes_give_the_figures_of_the_built_in_policy(scenario, options):
    settings = {"report.interval": "gpus" not in options}
    sweep = twinfer.sweep(scenario, settings, policy=shortest_prompt_elsewhere(), jobs=2, **options)
    expected = twinfer.sweep(scenario, settings, policy="shortest-prompt", **options)
    assert sweep["points"] == expected["points"]
    assert sweep["pruned"] == expected["pruned"]
    if "speedups" in options:
        assert sweep["speedups"][0]["gain"] > 0
    else:
        assert sweep["winner"]["index"] == expected["winner"]["index"]


@pytest.mark.parametrize("options", [{"seeds": 3}, {"axes": {"workload.seed": [1, 2, 3]}}], ids=["seeds", "points"])
def test_as_many_processes_as_jobs_work_at_once(options):
    class Meeting(twinfer.Policy):
        def on_arrival(self, request):
            Path(f"{os.getpid()}.pid").touch()
            deadline = time.monotonic() + 30
            while len(list(Path().glob("*.pid"))) < 3:
                assert time.monotonic() < deadline
                time.sleep(0.01)

    twinfer.sweep(SMALL, policy=["fcfs", Meeting], jobs=3, **options)
    processes = [int(path.stem) for path in Path().glob("*.pid")]
    assert len(processes) == 3
    assert not any(Path(f"/proc/{each}").exists() for each in processes)


def test_each_policy_gets_its_own_parameters_and_a_name_of_its_own():
    class Sjf(twinfer.Policy):
        def __init__(self, sign, offset=0):
            self.sign = sign

        def rank(self, request):
            return self.sign * request.prompt_len

    def with_any(**parameters):
        assert parameters == {}
        return twinfer.Policy()

    policies = ["sjf", functools.partial(Sjf, 1), functools.partial(Sjf, -1), with_any, "vtc"]
    points = twinfer.sweep(CROWDED, {"policy.offset": 1, "policy.input_cost": 3}, policy=policies).points
    assert points["engine.policy"] == ["sjf", "Sjf-2", "Sjf-3", "with_any", "vtc"]
    assert len(set(points["mean_ttft_ms"][:4])) == 4
    assert points["infeasible"] == [None] * 5
    named = twinfer.sweep(CROWDED, policy={"Short first": policies[1], "w: -1": policies[2]}).points
    assert named["engine.policy"] == ["Short first", "w: -1"]
    assert named["mean_ttft_ms"] == points["mean_ttft_ms"][1:3]


def test_with_one_job_a_policy_records_in_this_process():
    finished = []

    class Recording(twinfer.Policy):
        def on_finish(self, record):
            finished.append(record)

    twinfer.sweep(SMALL, policy=Recording, seeds=2, jobs=1)
    assert len(finished) == 80


@pytest.mark.parametrize("fails_on", ["pickling", "unpickling"])
def test_a_class_that_cannot_travel_runs_here_with_a_warning(fails_on):
    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    class Holding(twinfer.Policy):
        held = threading.Lock() if fails_on == "pickling" else Unloadable()

    with pytest.warns(twinfer.TwinferWarning, match="goes on with one core"):
        sweep = twinfer.sweep(SMALL, policy=Holding, seeds=3, jobs=2)
    assert sweep.points["mean_ttft_ms"] == twinfer.sweep(SMALL, seeds=3).points["mean_ttft_ms"]


def test_a_process_that_dies_ends_the_sweep():
    class Dying(twinfer.Policy):
        def rank(self, request):
            os._exit(7)

    with pytest.raises(RuntimeError, match="has ended with code 7"):
        twinfer.sweep(SMALL, policy=Dying, seeds=2, jobs=2)


def test_a_trace_from_a_pipe_is_read_once():
    reader, writer = os.pipe()
    os.write(writer, b"arrival_s,input_len,output_len\n0,10,10\n1,10,10\n")
    os.close(writer)
    sweep = twinfer.sweep("llama8b-h100", policy=twinfer.Policy, workload=f"/dev/fd/{reader}", jobs=2)
    assert set(sweep.points["completed"]) == {2}


def test_a_sweep_into_a_folder_does_not_take_an_edited_class_for_the_old_one():
    def policy(sign):
        return type("Edited", (twinfer.Policy,), {"rank": lambda self, request: sign * request.prompt_len})

    before, after = (twinfer.sweep(CROWDED, policy=policy(sign), seeds=2, out="out") for sign in [1, -1])
    assert before.points["mean_ttft_ms"] != after.points["mean_ttft_ms"]


def small_sweep(seeds):
    return twinfer.sweep(SMALL, seeds=seeds)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_can_sweep_after_its_parent_has():
    expected = small_sweep(2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(small_sweep, [2]).get(timeout=60).points == expected.points


def test_an_imported_class_goes_as_it_is_now_and_not_as_its_file_has_it(monkeypatch):
    Path("my_weights.py").write_text("SIGN = 1")
    Path("my_policy.py").write_text(
        "import twinfer, my_weights\nclass P(twinfer.Policy): rank = lambda _, r: my_weights.SIGN * r.prompt_len"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    module = importlib.import_module("my_policy")
    module.my_weights.SIGN = -1
    sweep = twinfer.sweep(CROWDED, policy=[module.P], jobs=2)
    assert sweep.points["mean_ttft_ms"] == [twinfer.simulate(CROWDED, policy=module.P)["mean_ttft_ms"]]


@pytest.mark.parametrize("jobs", [1, 2])
def test_each_file_has_the_modules_beside_it(jobs):
    for folder, sign in [("up", 1), ("down", -1)]:
        Path(folder).mkdir()
        Path(folder, "signs.py").write_text(f"SIGN = {sign}")
        Path(folder, "mine.py").write_text(
            "import twinfer, signs\nclass P(twinfer.Policy): rank = lambda _, r: signs.SIGN * r.prompt_len"
        )
    up, down = twinfer.sweep(CROWDED, policy=["up/mine.py:P", "down/mine.py:P"], jobs=jobs).points["mean_ttft_ms"]
    assert up < down


def test_all_processes_hash_a_string_alike(monkeypatch):
    class Hashing(twinfer.Policy):
        def rank(self, request):
            return hash(str(request.id))

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    first, second = (twinfer.sweep(CROWDED, policy=[Hashing], jobs=2).points for _ in range(2))
    assert first == second
