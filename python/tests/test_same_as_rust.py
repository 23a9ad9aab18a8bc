"""Classes in Python make exactly the decisions of the same ones in Rust."""

import functools
from pathlib import Path

import pytest
from conftest import (
    AGING,
    CROWDED,
    EXAMPLES,
    RUST_EXAMPLES,
    TINY,
    assert_same_decisions,
    command,
    command_json,
    scenario_file,
)

import twinfer

CONVERSATIONS = {
    "model.name": "llama-3.1-8b",
    "engine.replicas": 2,
    "engine.max_num_seqs": 4,
    "engine.max_model_len": 8192,
    "engine.num_gpu_blocks_override": 800,
    "workload.turns": [2, 5],
    "workload.input_len": [200, 800],
    "workload.output_len": [20, 100],
    "workload.think_time_s": 1.0,
    "workload.num_conversations": 60,
    "workload.request_rate": 6.0,
    "report.interval": False,
}
HYBRID = {**CONVERSATIONS, "model.name": "qwen3.5-27b", "engine.num_gpu_blocks_override": 40}
UNEVEN = {**CROWDED, "engine.replicas": 2, "workload.output_len": [10, 2000]}
SWAPPING = {**CROWDED, "engine.kv_offloading_size": 16}


def assert_same_files(example, scenario, in_rust, in_python):
    """The Rust example's run, the Python one's, and the run with neither."""
    file = scenario_file(scenario)
    options = [f"--set={key}={value}" for key, value in in_rust.items()]
    summary = command_json("simulate", file, *options, "--out=rust", program=RUST_EXAMPLES / example)
    assert twinfer.simulate(file, in_python, out="python").summary == summary
    twinfer.simulate(file, out="plain")
    for name in ["steps.csv", "requests.csv"]:
        assert Path("python", name).read_bytes() == Path("rust", name).read_bytes()
        assert Path("python", name).read_bytes() != Path("plain", name).read_bytes()
    return summary


def test_aging_makes_the_decisions_of_the_rust_example():
    parameters = {"policy.nanos_per_token": 2_000_000}
    summary = assert_same_files(
        "aging", CROWDED, {"engine.policy": "aging", **parameters}, {"engine.policy": AGING, **parameters}
    )
    assert summary["preemptions"] > 10


def test_aging_replays_a_real_run_of_the_rust_example():
    in_rust = ["--set=engine.policy=aging", "--set=policy.nanos_per_token=100000"]
    command_json("run", scenario_file(TINY), *in_rust, "--out=rust", program=RUST_EXAMPLES / "aging")
    assert command("replay", "rust/recording.json", "--policy", AGING).returncode == 0
    assert command("replay", "rust/recording.json", "--policy", "fcfs").returncode == 1


def test_a_stateful_policy_and_router_make_the_decisions_of_the_rust_example():
    file = EXAMPLES / "stateful.py"
    assert_same_files(
        "stateful",
        CONVERSATIONS,
        {"engine.policy": "least-attained", "engine.router": "gate", "router.max_open": 8},
        {"engine.policy": f"{file}:LeastAttained", "engine.router": f"{file}:Gate", "router.max_open": 8},
    )


class HeadsFirst(twinfer.Eviction):
    def __init__(self, tokens):
        self.tokens = tokens

    def score(self, block):
        return 1 if block.end <= self.tokens else 0

    def keeps_state(self, state):
        return super().keeps_state(state) or state.position <= self.tokens


class SwapLong(twinfer.Policy):
    def __init__(self, min_tokens):
        self.min_tokens = min_tokens

    def preemption_mode(self, victim, step):
        return "swap" if victim.computed >= self.min_tokens else super().preemption_mode(victim, step)


@pytest.mark.parametrize("scenario", [CONVERSATIONS, HYBRID], ids=["dense", "hybrid"])
def test_an_eviction_policy_makes_the_decisions_of_the_rust_example(scenario):
    in_rust = {"engine.eviction": "heads-first", "eviction.tokens": 1600}
    assert_same_files("kv_memory", scenario, in_rust, {**in_rust, "engine.eviction": HeadsFirst})


def test_a_choice_of_whom_to_swap_is_that_of_the_rust_example():
    in_rust = {"engine.policy": "swap-long", "policy.min_tokens": 1500}
    summary = assert_same_files("kv_memory", SWAPPING, in_rust, {**in_rust, "engine.policy": SwapLong})
    assert 0 < summary["swaps"] < summary["preemptions"]


class Defaults(twinfer.Policy):
    """Each default crosses into Python."""

    def rank(self, request):
        return super().rank(request)

    def victim(self, step):
        return super().victim(step)

    def preemption_mode(self, victim, step):
        return super().preemption_mode(victim, step)

    def plan(self, step):
        super().plan(step)


class ByHand(twinfer.Policy):
    def plan(self, step):
        step.advance_running()
        while not step.preempted and step.head and not isinstance(step.admit(step.head), twinfer.Blocked):
            pass


class Priority(twinfer.Policy):
    def rank(self, request):
        return request.priority

    def victim(self, step):
        return max(step.running, key=lambda request: (request.priority, request.arrival, request.id))


class Edf(twinfer.Policy):
    def rank(self, request):
        return twinfer.Rank.FRONT if request.preemptions else request.arrival + request.slo.ttft

    def plan(self, step):
        step.advance_running()
        busy_until = step.now
        for request in step.first_waiting(32):
            first_token = busy_until + step.estimate(twinfer.StepShape.of_prefill(step.uncached(request)))
            if first_token > request.arrival + request.slo.ttft and not request.preemptions:
                assert step.reject(request, "it could not have met its deadline") is True
            else:
                busy_until = first_token
        if not step.preempted:
            step.admit_waiting()


class Lfu(twinfer.Eviction):
    def score(self, block):
        return block.last_evicted_score + (1 + block.hits)


class Pin(twinfer.Eviction):
    def pinned_until(self, block):
        return block.now + 60e9 if block.request.turn else None


class RoundRobin(twinfer.Router):
    turn = -1

    def route(self, request, workers):
        self.turn += 1
        return self.turn


class Llumnix(twinfer.Router):
    def route(self, request, workers):
        return workers.least_loaded

    def rebalance_interval(self):
        return 20e6

    def rebalance(self, moves):
        def freeness(worker, tokens=0, requests=0):
            load = moves.workers.load(worker)
            demand = sum(request.num_tokens for request in moves.waiting(worker)[:1])
            free_tokens = load.free_blocks * moves.workers.config(worker).block_size - demand - tokens
            return free_tokens / max(load.running + requests, 1)

        source, destination = sorted(range(moves.workers.count), key=freeness)
        if freeness(source) >= 32:
            return
        decoding = [request for request in moves.running(source) if not request.is_prefilling]
        for request in moves.waiting(source)[:1] + sorted(decoding, key=lambda request: request.num_tokens):
            if freeness(destination, request.num_tokens, 1) > 64 and moves.migrate(request, source, destination):
                return


@pytest.mark.parametrize(
    ("kind", "in_python", "built_in", "scenario", "parameters", "figure"),
    [
        ("policy", twinfer.Policy, "fcfs", CROWDED, {}, "preemptions"),
        ("policy", Defaults, "fcfs", {**SWAPPING, "engine.preemption_mode": "swap"}, {}, "swaps"),
        ("policy", ByHand, "fcfs", CROWDED, {}, "preemptions"),
        ("policy", Priority, "priority", {**CROWDED, "workload.priorities": [0, 3]}, {}, "preemptions"),
        ("policy", Edf, "edf", {**CROWDED, "slo.ttft_ms": 2000}, {}, "failed"),
        ("eviction", Lfu, "lfu", CONVERSATIONS, {"eviction.aging": True}, "prefix_hit_rate"),
        ("eviction", Pin, "pin", CONVERSATIONS, {}, "prefix_hit_rate"),
        ("router", RoundRobin, "round-robin", CONVERSATIONS, {}, "completed"),
        ("router", Llumnix, "llumnix", UNEVEN, {}, "migrations"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_class_makes_the_decisions_of_the_built_in_one(kind, in_python, built_in, scenario, parameters, figure):
    run = twinfer.simulate(scenario, **{kind: in_python})
    assert_same_decisions(run, twinfer.simulate(scenario, parameters, **{kind: built_in}))
    assert run[figure] > 0
    assert run["fcfs_takeovers"] == 0


def test_floats_and_whole_numbers_rank_by_their_values():
    class Scaled(twinfer.Policy):
        def __init__(self, scale):
            self.scale = scale

        def rank(self, request):
            return twinfer.Rank.FRONT if request.preemptions else self.scale(request.prompt_len)

    expected = twinfer.simulate(CROWDED, policy="shortest-prompt")
    for scale in [
        lambda length: length * 1e-12,
        lambda length: 2**60 + length,
        lambda length: 2**80 * length,
        lambda length: length if length % 2 else float(length),
        lambda length: (length // 500 / 3, length * 10**10),
    ]:
        assert_same_decisions(twinfer.simulate(CROWDED, policy=functools.partial(Scaled, scale)), expected)


def test_the_real_engine_makes_the_same_decisions():
    comparison = twinfer.compare(TINY, policy=AGING)
    assert comparison.decisions_identical is True
    assert comparison.measured.summary == comparison["measured"]
    assert comparison.simulated.summary == comparison["simulated"]
    assert comparison.measured.requests["output_len"] == comparison.simulated.requests["output_len"]
    assert comparison.measured["completed"] == 12


def test_a_policy_that_depends_on_more_than_it_is_shown_is_found_out():
    class Fickle(twinfer.Policy):
        sign = 1

        def __init__(self):
            Fickle.sign = self.sign = -Fickle.sign

        def rank(self, request):
            return self.sign * request.prompt_len

    assert twinfer.compare(TINY, policy=Fickle).decisions_identical is False
