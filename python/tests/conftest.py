"""These tests run against the installed package. Some also need Rust's examples, which `cargo test` builds."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "python" / "examples"
RUST_EXAMPLES = ROOT / "target" / "debug" / "examples"
COMMAND = Path(sys.executable).with_name("twinfer")
AGING = f"{EXAMPLES / 'aging.py'}:Aging"

SMALL = {"model.name": "llama-3.1-8b", "workload.num_prompts": 40, "workload.request_rate": 20.0}
# More than the pool holds, so requests queue and are preempted.
CROWDED = {
    "model.name": "llama-3.1-8b",
    "engine.max_model_len": 8192,
    "engine.num_gpu_blocks_override": 1000,
    "workload.input_len": [100, 3000],
    "workload.output_len": [50, 800],
    "workload.num_prompts": 200,
    "workload.request_rate": 8.0,
    "report.interval": False,
}
# With a GPU named, `compare` does not time the backend.
TINY = {
    "model.name": str(ROOT / "engine" / "tests" / "checkpoints" / "llama"),
    "hardware.gpu": "h100",
    "engine.max_num_seqs": 2,
    "workload.input_len": [4, 60],
    "workload.output_len": [2, 12],
    "workload.num_prompts": 12,
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scenario_file(settings, name="scenario.toml"):
    Path(name).write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    return name


def command(*arguments, program=COMMAND):
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, check=False)


def command_json(*arguments, program=COMMAND):
    done = command(*arguments, "--json", program=program)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_same_decisions(run, other):
    assert run.steps == other.steps
    assert run.requests == other.requests
