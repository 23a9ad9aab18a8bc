"""The package's `twinfer` command."""

import csv
import http.client
import json
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from conftest import AGING, COMMAND, CROWDED, EXAMPLES, RUST_EXAMPLES, SMALL, TINY, command, command_json, scenario_file

import twinfer

REFUSING = """
import twinfer
from reasons import REASON

class Refusing(twinfer.Policy):
    def plan(self, step):
        print("planning")
        for request in step.waiting:
            if request.prompt_len % 2:
                step.reject(request, REASON)
        super().plan(step)

class Failing(twinfer.Policy):
    def rank(self, request):
        return 1 / 0

class Last(twinfer.Router):
    def route(self, request, workers):
        return workers.count - 1

class Stuck(twinfer.Policy):
    def rank(self, request):
        print("stuck", flush=True)
        while True:
            pass
"""


@pytest.fixture
def file():
    """In a folder whose name has capitals and a space, with a module beside it."""
    folder = Path("My Policies")
    folder.mkdir()
    (folder / "reasons.py").write_text("REASON = 'its length is odd'")
    (folder / "mine.py").write_text(REFUSING)
    return folder / "mine.py"


def test_every_command_takes_a_class_from_a_file(file):
    scenario = scenario_file(TINY)
    policy = f"--set=engine.policy={file}:Refusing"
    failed = command_json("simulate", scenario, policy)["failed"]
    assert 0 < failed < 12
    assert command_json("plan", scenario, policy)["num_blocks"] > 0
    assert command_json("run", scenario, policy)["failed"] == failed
    sweep = command_json("sweep", scenario, policy, "--set=sweep.engine.max_num_seqs=[1,2]")
    assert [point["summary"]["failed"] for point in sweep["points"]] == [failed, failed]
    rows = command_json("validate", policy, "--set=workload.num_prompts=4", "--set=workload.output_len=2")["rows"]
    assert any(row.get("predicted", {}).get("failed") for row in rows)

    generate = ["generate", "--model", TINY["model.name"], "--max-tokens=2", "--ignore-eos", policy]
    assert len(command_json(*generate, "--token-ids=1,2")["token_ids"]) == 2
    assert "its length is odd" in command(*generate, "--token-ids=1,2,3").stderr

    assert command_json("compare", scenario, policy, "--out=out")["decisions_identical"]
    Path("elsewhere").mkdir()
    for arguments in [["replay", "../out/recording.json"], ["simulate", "../out/resolved-scenario.toml"]]:
        assert subprocess.run([COMMAND, *arguments], cwd="elsewhere", capture_output=True, check=False).returncode == 0


def test_a_replay_under_the_recorded_file_has_the_recorded_parameters():
    shutil.copy(EXAMPLES / "aging.py", "aging.py")
    policy = ["--set=engine.policy=aging.py:Aging", "--set=policy.nanos_per_token=-10000000"]
    command_json("run", scenario_file(TINY), *policy, "--out=out")
    assert command("replay", "out/recording.json", "--policy=aging.py:Aging").returncode == 0


def test_a_scenarios_file_is_relative_to_it(file):
    scenario = scenario_file({**TINY, "engine.policy": "mine.py:Refusing"}, file.with_name("one.toml"))
    assert command_json("simulate", scenario)["failed"] > 0
    file.with_name("two.toml").write_text(
        Path(scenario_file(TINY)).read_text() + '[sweep]\n"engine.policy" = ["fcfs", "mine.py:Refusing"]'
    )
    points = command_json("sweep", file.with_name("two.toml"))["points"]
    assert [point["summary"]["failed"] > 0 for point in points] == [False, True]


def test_a_module_may_be_named_and_an_edit_of_a_file_counts():
    assert twinfer.simulate(SMALL, policy="twinfer:Policy")["completed"] == 40
    figures = set()
    for sign in "+-":
        Path("edited.py").write_text(f"import twinfer\nclass P(twinfer.Policy): rank = lambda _, r: {sign}r.prompt_len")
        figures.add(twinfer.simulate(CROWDED, policy="edited.py:P")["mean_ttft_ms"])
    assert len(figures) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.py:Mine", r"error: engine.policy: cannot read .*missing.py: No such file"),
        ("{file}:refusing", r"error: engine.policy: .* has no class `refusing`; it has Failing, Last, Refusing, Stuck"),
        ("{file}", r"error: engine.policy: .*name its class too"),
        ("missing:Mine", r"error: engine.policy: there is no module `missing`"),
        ("{file}:Failing", r'mine.py", line 15, in rank\n.*ZeroDivisionError'),
    ],
)
def test_a_mistake_in_a_file_is_bad_input(file, name, message):
    done = command("simulate", "--set", f"engine.policy={name.format(file=file)}")
    assert (done.returncode, done.stdout) == (2, "")
    assert re.search(message, done.stderr, re.DOTALL), done.stderr


def test_a_command_without_python_says_where_to_get_it():
    done = command("simulate", f"--set=engine.policy={AGING}", program=RUST_EXAMPLES / "aging")
    assert (done.returncode, "command of the Python package" in done.stderr) == (2, True)


@pytest.mark.parametrize("twin", [[], ["--simulated"]], ids=["real", "simulated"])
def test_the_server_schedules_by_a_class_and_stops_on_a_signal(file, twin):
    arguments = ["serve", scenario_file(TINY), "--port=0", f"--set=engine.policy={file}:Refusing", "--json", *twin]
    with subprocess.Popen([COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr if line.startswith("Listening on"))

            def complete(prompt):
                body = json.dumps({"prompt": prompt, "max_tokens": 3, "ignore_eos": True}).encode()
                request = urllib.request.Request(f"{url}/v1/completions", body, {"content-type": "application/json"})
                return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))

            assert complete([1, 2])["usage"]["completion_tokens"] == 3
            with pytest.raises(urllib.error.HTTPError) as raised:
                complete([1, 2, 3])
            assert b"its length is odd" in raised.value.read()
            server.send_signal(signal.SIGINT)
            assert json.loads(server.communicate(timeout=60)[0]) == {"requests": 2}
            assert server.returncode == 0
        finally:
            server.kill()


def test_the_front_and_workers_in_processes_take_classes(file):
    scenario = scenario_file(TINY)
    classes = [f"--set=engine.policy={file}:Refusing", f"--set=engine.router={file}:Last", "--set=engine.replicas=2"]
    measured = command_json("run", scenario, *classes, "--processes", "--out=out")
    assert measured["failed"] == command_json("simulate", scenario, *classes)["failed"] > 0
    with open("out/requests.csv", newline="") as rows:
        assert {row["worker"] for row in csv.DictReader(rows)} == {"1"}


def test_a_third_signal_ends_a_server_whose_policy_is_stuck(file):
    arguments = ["serve", scenario_file(TINY), "--port=0", f"--set=engine.policy={file}:Stuck", "--simulated"]
    with subprocess.Popen([COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line.split("//")[-1].strip() for line in server.stderr if line.startswith("Listening on"))
            client = http.client.HTTPConnection(address)
            client.request("POST", "/v1/completions", '{"prompt": [1]}', {"content-type": "application/json"})
            for awaited in ["stuck", "a second signal", "another signal"]:
                assert any(awaited in line for line in server.stderr)
                server.send_signal(signal.SIGINT)
            assert server.wait(timeout=60) == 130
        finally:
            server.kill()


def test_the_command_can_start_itself_again():
    # A module of the user's must not take the place of Python's own.
    Path("signal.py").write_text("raise SystemExit(9)")
    assert command_json("kernels", "check", "--backend=cpu", "--op=argmax")["cases"]
    sweep = command("sweep", scenario_file(SMALL), f"--set=engine.policy={AGING}", "--seeds=2")
    assert (sweep.returncode, sweep.stderr) == (0, "")


def test_slurms_tasks_start_the_command(monkeypatch):
    Path("sbatch").write_text('#!/bin/bash\nfor id in 1 2; do SLURM_ARRAY_TASK_ID=$id sh -c "${@: -1}"; done')
    Path("sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    arguments = ["sweep", scenario_file(SMALL), f"--set=engine.policy={AGING}", "--set=sweep.workload.seed=[1,2,3]"]
    assert command_json(*arguments, "--slurm=2", "--out=out") == command_json(*arguments)


def test_the_module_is_the_command_too():
    assert command("-m", "twinfer", "--version", program=sys.executable).stdout == f"twinfer {twinfer.__version__}\n"
