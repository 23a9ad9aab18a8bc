"""Scenarios in, and results out."""

import datetime
import gc
import json
import pickle
import re
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from conftest import CROWDED, SMALL, TINY, command, command_json, scenario_file

import twinfer

pytestmark = pytest.mark.filterwarnings("ignore:the model `no-such-model`", "ignore:the trace takes the place")

GRID = {**SMALL, "sweep.seeds": 2, "sweep.engine.policy": ["fcfs", "sjf"], "sweep.engine.max_num_seqs": [0, 4]}
TRACE = {"arrival_s": [0.0, 0.25, 1.0], "input_len": [100, 2000, 300], "output_len": [10, 20, 30]}
MEASURED = {
    "id": ["a", "b"],
    "model": ["llama-3.1-8b", "no-such-model"],
    "gpu": ["h100_sxm"] * 2,
    "engine": ["vllm"] * 2,
    "tp": [1, 1],
    "isl": [128, 128],
    "osl": [16, 16],
    "concurrency": [2, 2],
    "tpot_mean_ms": [7.0, 7.0],
}


@pytest.mark.parametrize("name", ["plan", "simulate", "sweep"])
def test_a_function_gives_what_its_command_prints(name):
    file = scenario_file(GRID if name == "sweep" else SMALL)
    result = getattr(twinfer, name)(file, {"workload.seed": 7})
    assert result.summary == command_json(name, file, "--set", "workload.seed=7")
    assert repr(result) + "\n" == command(name, file, "--set", "workload.seed=7").stdout


def test_the_main_job_needs_no_arguments():
    assert twinfer.simulate().summary == command_json("simulate")


def test_a_scenario_may_be_spelt_in_many_ways():
    expected = twinfer.simulate(Path(scenario_file({**SMALL, "workload.input_len": [10, 99]}))).summary
    workload = {"num_prompts": np.int64(40), "request_rate": np.float32(20), "input_len": (10, 99)}
    assert twinfer.simulate({"model": {"name": "llama-3.1-8b"}, "workload": workload}).summary == expected
    assert twinfer.simulate({"model.name": "llama-3.1-8b"}, {"workload": workload}).summary == expected
    assert twinfer.simulate(SMALL, {"workload.input_len": np.array([10, 99])}).summary == expected
    assert twinfer.simulate({**SMALL, "prefill": {}, "decode": {}})["num_gpus"] == 2


@pytest.mark.parametrize(
    ("scenario", "key", "value"),
    [
        ("no-such-scenario", "workload.seed", 1),
        ("llama8b-h100", "engine.max_num_seq", 1),
        ("llama8b-h100", "engine.max_num_seqs", "many"),
        ("llama8b-h100", "engine.policy", "fcsf"),
        ("llama8b-h100", "engine.policy", "missing.py:Policy"),
        ("llama8b-h100", "model.name", "qwen3.5-397b-a17b"),
        ("llama8b-h100", "workload.trace", "missing.csv"),
    ],
)
@pytest.mark.parametrize("name", ["plan", "simulate"])
def test_bad_input_has_the_commands_message(name, scenario, key, value):
    with pytest.raises(twinfer.ScenarioError) as raised:
        getattr(twinfer, name)(scenario, {key: value})
    done = command(name, scenario, f"--set={key}={value}")
    assert (done.returncode, done.stderr) == (2, f"error: {raised.value}\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scenario": 3}, "a name, a path or a dict"),
        ({"scenario": {"name": "llama-3.1-8b"}}, "outside every section"),
        ({"settings": {"request_rate": 3}}, "write it as workload.request_rate"),
        ({"policy": type("Flagged", (twinfer.Policy,), {"can_skip": False})}, "Flagged.can_skip must be a method"),
        ({"settings": ["workload.seed=1"]}, "settings are a dict"),
        ({"settings": {"workload.seed": None}}, "workload.seed: None is no value"),
        ({"settings": {"workload.seed": 2**70}}, "workload.seed"),
        ({"settings": {"policy.model": object()}}, "functools.partial"),
        ({"policy": twinfer.Policy()}, "give the class"),
        ({"policy": twinfer.Router}, "must be a subclass of twinfer.Policy"),
        ({"workload": {"input_len": [1], "output_len": [1]}}, "the trace in the DataFrame"),
        ({"workload": {**TRACE, "input_len": [1]}}, "differ in length"),
        ({"workload": pd.DataFrame({**TRACE, "input_len": [1, None, 3]})}, "DataFrame: row 1"),
        ({"workload": pl.DataFrame(TRACE).clear()}, "no requests"),
    ],
)
def test_what_only_python_can_get_wrong_is_bad_input_too(arguments, message):
    with pytest.raises(twinfer.ScenarioError, match=message):
        twinfer.simulate(**arguments)


def test_a_warning_points_at_the_users_line():
    with pytest.warns(twinfer.TwinferWarning, match="the trace takes the place of input_len") as caught:
        twinfer.simulate("llama8b-h100", {"workload.input_len": 5}, workload=TRACE)
    assert [warning.filename for warning in caught] == [__file__]


def assert_same_table(columns, file):
    stored = pl.read_csv(file, infer_schema_length=None)
    frame = pl.DataFrame(columns)
    assert frame.columns == stored.columns == list(pd.DataFrame(columns))
    for name in stored.columns:
        cells = stored[name].to_list()
        if frame[name].dtype == pl.List:
            cells = [cell and json.loads(cell) for cell in cells]
        assert frame[name].to_list() == cells, name


def test_columns_are_those_of_the_files():
    run = twinfer.simulate(CROWDED, out="run")
    assert_same_table(run.requests, "run/requests.csv")
    assert_same_table(run.steps, "run/steps.csv")
    assert_same_table(twinfer.sweep(GRID, out="sweep").points, "sweep/points.csv")


def test_a_column_of_settings_has_one_type():
    axes = {"workload.request_rate": [5, 7.5, float("inf")], "workload.input_len": [10, [10, 20]]}
    points = pl.DataFrame(twinfer.sweep(SMALL, axes=axes).points)
    assert set(points["workload.request_rate"]) == {5.0, 7.5, float("inf")}
    assert set(points["workload.input_len"]) == {"10", "[10, 20]"}


def trace_with(name, times):
    return {name: times, "input_len": TRACE["input_len"], "output_len": TRACE["output_len"]}


DELAYS = pd.to_timedelta(TRACE["arrival_s"], unit="s")
DATES = pd.Timestamp("2024-05-06 23:59:59.5", tz="UTC") + DELAYS
FRAMES = {
    "dict": TRACE,
    "pandas": pd.DataFrame(TRACE),
    "by index": pd.DataFrame(TRACE).to_dict(),
    "with a table in a text": {**TRACE, "prompt": ["hi", "sum this:\n1,2,3,4\n5,6,7,8", "x"]},
    "polars": pl.DataFrame(TRACE),
    "floats": pd.DataFrame(TRACE, dtype=float),
    "shuffled": pd.DataFrame(TRACE).iloc[::-1],
    "indexed": pd.DataFrame(TRACE).set_index("arrival_s"),
    "with gaps": pd.DataFrame({**TRACE, "priority": pd.array([None, 0, None]), "note": ['"', "a,\nb", None]}),
    "dates": pd.DataFrame(trace_with("timestamp", DATES)),
    "polars dates": pl.DataFrame(trace_with("timestamp", list(DATES.to_pydatetime()))),
    "delays": pd.DataFrame(trace_with("timestamp", DELAYS)),
    "delays in ms": trace_with("arrival_ms", [datetime.timedelta(seconds=each) for each in TRACE["arrival_s"]]),
    "numpy delays": trace_with("arrival_s", DELAYS.to_numpy().astype("timedelta64[ns]")),
}


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_a_frame_is_a_workload(frame):
    requests = twinfer.simulate("llama8b-h100", workload=frame).requests
    assert {name: requests[name] for name in TRACE} == TRACE


def test_a_frame_may_stand_wherever_a_trace_does():
    frame = pd.DataFrame(TRACE)
    expected = twinfer.simulate("llama8b-h100", workload=frame).summary
    assert twinfer.simulate("llama8b-h100", {"workload.trace": frame}).summary == expected
    assert (
        twinfer.simulate({"model.name": "llama-3.1-8b", "hardware.gpu": "h100", "workload": frame}).summary == expected
    )
    assert twinfer.sweep("llama8b-h100", axes={"workload.trace": [frame, frame.head(2)]}).points["completed"] == [3, 2]


def test_a_column_of_lists_gives_prefix_hits():
    trace = {
        "timestamp": [0, 5000],
        "input_length": [1024, 1024],
        "output_length": [1, 1],
        "hash_ids": [[-1, 2], [-1, 3]],
    }
    for frame in [pl.DataFrame(trace), pd.DataFrame({**trace, "hash_ids": list(np.array(trace["hash_ids"]))})]:
        assert twinfer.simulate("llama8b-h100", workload=frame).requests["cached_tokens"] == [0, 512]


def test_a_runs_requests_play_again_and_its_folder_keeps_the_frame():
    first = twinfer.simulate(CROWDED)
    again = twinfer.simulate(scenario_file(CROWDED), workload=first.requests, out="again")
    assert again.requests["e2el_ms"] == first.requests["e2el_ms"]
    assert command_json("simulate", "again/resolved-scenario.toml") == again.summary


def test_validate_takes_files_and_frames():
    pd.DataFrame(MEASURED).to_csv("measured.csv", index=False)
    validation = twinfer.validate(pl.DataFrame(MEASURED))
    assert validation.summary == twinfer.validate("measured.csv").summary == command_json("validate", "measured.csv")
    rows = pl.DataFrame(validation.rows)
    assert rows["errors.tpot"][0] == pytest.approx(rows["predicted.mean_tpot_ms"][0] / 7.0 - 1)
    assert list(rows["skipped"].is_null()) == [True, False]


@pytest.mark.parametrize(
    "result",
    [
        lambda: twinfer.plan("qwen35-h100-pd"),
        lambda: twinfer.simulate(SMALL),
        lambda: twinfer.run(TINY),
        lambda: twinfer.compare(TINY),
        lambda: twinfer.sweep(GRID),
        lambda: twinfer.validate(MEASURED),
    ],
    ids=["plan", "simulate", "run", "compare", "sweep", "validate"],
)
def test_every_result_shows_tables_and_plots_and_can_be_pickled(result):
    result = result()
    page = result._repr_html_()
    assert "<table" in page
    assert "<svg" in page
    style = page[page.index("<style>") + len("<style>") : page.index("</style>")]
    selectors = [each.strip() for rule in re.findall(r"^([^@{}]*){", style, re.MULTILINE) for each in rule.split(",")]
    assert selectors and all(each.startswith(".twinfer") for each in selectors)

    copy = pickle.loads(pickle.dumps(result))
    assert (copy.summary, repr(copy), copy._repr_html_()) == (result.summary, repr(result), page)
    for table in ["requests", "steps", "points", "rows"]:
        assert getattr(copy, table, None) == getattr(result, table, None)


def test_users_text_stays_text():
    names = ["=1+1", "<script>", "=1+1"]
    run = twinfer.simulate("llama8b-h100", workload={**TRACE, "class": names}, out="run")
    assert run.requests["class"] == names
    assert "<script>" not in run._repr_html_()
    assert "'=1+1" in Path("run/requests.csv").read_text()


def test_a_keyword_goes_on_top_of_the_settings():
    run = twinfer.simulate(CROWDED, {"engine.policy": "fcfs"}, policy="sjf")
    assert run.summary == twinfer.simulate(CROWDED, policy="sjf").summary != twinfer.simulate(CROWDED).summary


def test_a_result_does_not_keep_the_users_objects_alive():
    class Study:
        def make(self, weight):
            return twinfer.Policy()

    study = Study()
    study.result = twinfer.sweep(SMALL, axes={"policy.weight": [1, 2]}, policy=["sjf", study.make], jobs=1)
    result, reference = study.result, weakref.ref(study)
    del study
    gc.collect()
    assert reference() is None
    assert "<svg" in result._repr_html_()


def test_a_regressors_floats_are_rounded_and_whole_floats_are_whole():
    frame = pd.DataFrame({**TRACE, "predicted_output_len": [10.3, 1.234, -5.5], "tenant": [1, None, 2]})
    requests = twinfer.simulate("llama8b-h100", workload=frame.assign(arrival_s=[0, 1.234, 2.5])).requests
    assert requests["predicted_output_len"] == [10, 1, 1]
    assert requests["class"] == ["1", None, "2"]
    assert requests["arrival_s"] == [0, 1.234, 2.5]
