//! A folder of `--out` holds one result of each kind, and no command loses an input to it.

use std::collections::BTreeMap;
use std::fs;

use super::*;

const SMALL: &str =
    "--set workload.num_prompts=10 --set workload.output_len=3 --set report.interval=false";
const RUNS: &str =
    "model,gpu,engine,isl,osl,concurrency,tpot_mean_ms\nqwen3-8b,h100,vllm,9,9,2,7.5";

/// Runs a shell script in `folder`, in which `twinfer` is the program. Returns its exit code and stderr.
fn shell(folder: &TempDir, script: &str) -> (Option<i32>, String) {
    let program = env!("CARGO_BIN_EXE_twinfer");
    let script = format!("set -e; twinfer() {{ '{program}' \"$@\"; }}; {script}");
    let mut bash = Command::new("bash");
    let output = bash
        .args(["-c", &script])
        .current_dir(folder)
        .output()
        .unwrap();
    (
        output.status.code(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[track_caller]
fn succeed(folder: &TempDir, script: &str) -> String {
    let (code, stderr) = shell(folder, script);
    assert_eq!(code, Some(0), "{script}: {stderr}");
    stderr
}

/// Each file directly in a folder, hidden ones too.
fn contents(folder: &TempDir, name: &str) -> BTreeMap<String, String> {
    let entries = folder.path().join(name).read_dir().unwrap();
    let files = entries
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_file());
    let named = |path: PathBuf| {
        let name = path.file_name().unwrap().display().to_string();
        (name, fs::read_to_string(path).unwrap())
    };
    files.map(named).collect()
}

fn names(folder: &TempDir, name: &str) -> Vec<String> {
    contents(folder, name).into_keys().collect()
}

fn folder_with_a_run() -> TempDir {
    let folder = TempDir::new().unwrap();
    succeed(
        &folder,
        &format!("twinfer simulate llama8b-h100 {SMALL} --out own"),
    );
    folder
}

#[track_caller]
fn assert_spared(folder: &TempDir, command: &str, input: &str) {
    let before = contents(folder, "own");
    let (code, stderr) = shell(folder, &format!("twinfer {command}"));
    assert_eq!(code, Some(2), "{command}: {stderr}");
    assert!(
        stderr.contains(&format!("{input} is an input")),
        "{command}: {stderr}"
    );
    assert!(contents(folder, "own") == before, "{command}");
}

#[test]
fn a_trace_is_not_replaced_however_the_paths_are_spelt() {
    let folder = folder_with_a_run();
    let links =
        "ln -s own alias; ln -s own/requests.csv soft.csv; ln own/requests.csv hard.csv; mkdir sub";
    succeed(&folder, links);
    for (trace, out) in [
        ("own/requests.csv", "own"),
        ("sub/../own/requests.csv", "./own/"),
        ("own/requests.csv", "alias"),
        ("own/requests.csv", "new/../own"),
        ("soft.csv", "own"),
        ("hard.csv", "own"),
        ("/dev/stdin", "own <hard.csv"),
    ] {
        let command = format!("simulate llama8b-h100 --set workload.trace={trace} --out {out}");
        assert_spared(&folder, &command, trace);
    }
    // A pipe is no file of the folder's, and the check must leave it unread.
    succeed(
        &folder,
        "twinfer simulate llama8b-h100 --set workload.trace=<(cat hard.csv) --out own",
    );
    assert_eq!(
        read_json(folder.path().join("own/summary.json"))["completed"],
        10
    );
}

#[test]
fn no_command_replaces_or_removes_an_input_of_any_kind() {
    let folder = folder_with_a_run();
    write(&folder, "own/profile.toml", "like = 'h100'");
    write(&folder, "own/h100.toml", "like = 'h100'");
    write(
        &folder,
        "own/points.csv",
        "arrival_s,input_len,output_len\n0,9,2",
    );
    write(&folder, "own/report.html", "model.name = 'qwen3-8b'");
    let config = include_str!("../../../engine/tests/checkpoints/llama/config.json");
    write(&folder, "own/plan.json", config);
    write(&folder, "runs.csv", RUNS);
    let class = "[[workload.classes]]\nname = 'a'\ntrace = 'own/requests.csv'";
    write(
        &folder,
        "class.toml",
        format!("model.name = 'qwen3-8b'\n{class}"),
    );

    let trace = "llama8b-h100 --set workload.trace=own/requests.csv";
    for (command, input) in [
        ("simulate class.toml", "requests.csv"),
        (
            "simulate llama8b-h100 --set workload.dataset=own/timeline.json",
            "timeline.json",
        ),
        (
            "simulate own/resolved-scenario.toml --set workload.seed=5",
            "resolved-scenario.toml",
        ),
        (
            "plan own/resolved-scenario.toml --set workload.seed=5",
            "resolved-scenario.toml",
        ),
        (
            "plan llama8b-h100 --set model.name=own/plan.json",
            "plan.json",
        ),
        (&format!("run {trace}"), "requests.csv"),
        (&format!("compare {trace}"), "requests.csv"),
        (&format!("bench {trace} --url no-url"), "requests.csv"),
        (
            "sweep llama8b-h100 --set 'sweep.workload.trace=[\"own/points.csv\"]'",
            "points.csv",
        ),
        (
            "validate own/summary.json --scenario own/report.html",
            "report.html",
        ),
        (
            "calibrate --tables none --set hardware.gpu=own",
            "profile.toml",
        ),
        (
            "calibrate llama8b-h100 --set hardware.gpu=own/profile.toml",
            "profile.toml",
        ),
        (
            "calibrate --measured runs.csv --set hardware.gpu=own/h100.toml",
            "h100.toml",
        ),
    ] {
        assert_spared(&folder, &format!("{command} --out own"), input);
    }
}

#[test]
fn a_run_can_be_made_again_from_its_own_scenario_file_which_stays_as_it_is() {
    let folder = folder_with_a_run();
    let file = "resolved-scenario.toml";
    let edited =
        contents(&folder, "own")[file].replace("num_prompts = 10", "num_prompts = 4 # fewer");
    write(&folder, &format!("own/{file}"), &edited);
    succeed(&folder, &format!("twinfer simulate own/{file} --out own"));
    assert_eq!(contents(&folder, "own")[file], edited);
    assert_eq!(
        read_json(folder.path().join("own/summary.json"))["completed"],
        4
    );
}

#[test]
fn a_program_cannot_write_a_report_over_its_trace() {
    let folder = folder_with_a_run();
    let out = twinfer::report::OutDir::create(folder.path().join("own")).unwrap();
    let builder = twinfer::ScenarioBuilder::new("qwen3-8b");
    let builder = builder.set("workload.trace", out.path().join("requests.csv"));
    let scenario = builder.unwrap().build().unwrap();
    let run = twinfer::simulate(&scenario).unwrap();
    let error = twinfer::report::simulation(&scenario, &run, Some(&out)).unwrap_err();
    assert!(
        error.to_string().contains("requests.csv is an input"),
        "{error}"
    );
}

#[test]
fn a_write_that_fails_or_is_killed_leaves_the_earlier_result_as_it_was() {
    let folder = folder_with_a_run();
    write(&folder, "runs.csv", RUNS);
    let before = contents(&folder, "own");
    // The run's page and plots are within this limit, and its steps are not.
    let simulate = "ulimit -f 200; twinfer simulate llama8b-h100 --set workload.num_prompts=500";
    let validate = "ulimit -f 2; twinfer validate runs.csv";
    for command in [simulate, validate] {
        let (code, stderr) = shell(&folder, &format!("trap '' XFSZ; {command} --out own"));
        assert!(
            code == Some(2) && stderr.contains("cannot write own/"),
            "{stderr}"
        );
        assert!(contents(&folder, "own") == before, "{command}");

        // The signal kills it in mid-write, as Ctrl-C would.
        if cfg!(target_os = "linux") {
            let (code, _) = shell(&folder, &format!("ulimit -c 0; {command} --out own"));
            assert_eq!(code, Some(128 + 25));
            assert!(contents(&folder, "own") == before, "{command}");
        }
    }
}

#[test]
fn a_result_leaves_no_file_of_the_one_before_and_all_of_the_users() {
    let folder = TempDir::new().unwrap();
    let commands = [
        format!("simulate qwen35-h100-pd {SMALL}"),
        format!("simulate llama8b-h100 {SMALL}"),
        format!("simulate qwen35-h100 {SMALL}"),
    ];
    let own_files = "touch notes.txt profile.toml latency-old.svg recording.json";
    succeed(&folder, &format!("mkdir same; cd same; {own_files}"));
    for (fresh, command) in commands.iter().enumerate() {
        succeed(&folder, &format!("twinfer {command} --out same"));
        succeed(
            &folder,
            &format!("twinfer {command} --out {fresh}; cd {fresh}; {own_files}"),
        );
        assert_eq!(
            names(&folder, "same"),
            names(&folder, &fresh.to_string()),
            "{command}"
        );
    }
}

#[test]
fn a_real_runs_recording_goes_with_that_run() {
    let folder = folder_with_a_run();
    let summary = contents(&folder, "own")["summary.json"].replace("simulated", "measured");
    write(&folder, "own/summary.json", summary);
    let before = names(&folder, "own");
    succeed(
        &folder,
        "touch own/{recording.json,compare.json,compare.svg}",
    );
    succeed(
        &folder,
        &format!("twinfer simulate llama8b-h100 {SMALL} --out own"),
    );
    assert_eq!(names(&folder, "own"), before);
}

#[test]
fn a_plan_leaves_the_scenario_of_a_run_in_its_folder() {
    let folder = folder_with_a_run();
    succeed(
        &folder,
        &format!("twinfer plan llama8b-h100 {SMALL} --out own"),
    );
    succeed(
        &folder,
        &format!("twinfer simulate llama8b-h100 {SMALL} --out own"),
    );
    let both = contents(&folder, "own");
    assert!(both.contains_key("plan.json") && both.contains_key("summary.json"));

    let stderr = succeed(&folder, "twinfer plan qwen38-gb300 --out own");
    assert!(stderr.contains("a run of another scenario"), "{stderr}");
    let after = contents(&folder, "own");
    let changed = both.keys().filter(|&name| both[name] != after[name]);
    assert_eq!(Vec::from_iter(changed), ["plan.json"]);
}

#[test]
fn a_result_of_another_kind_takes_only_the_page() {
    let folder = folder_with_a_run();
    let before = contents(&folder, "own");
    for command in [
        format!("sweep llama8b-h100 {SMALL} --set sweep.workload.request_rate=[1,2]"),
        "validate own --scenario llama8b-h100".into(),
    ] {
        let stderr = succeed(&folder, &format!("twinfer {command} --out own"));
        assert!(stderr.contains("report.html"), "{stderr}");
        let after = contents(&folder, "own");
        let changed = before.keys().filter(|&name| before[name] != after[name]);
        assert_eq!(Vec::from_iter(changed), ["report.html"]);
    }
}

#[test]
fn another_tools_files_with_the_names_of_results_stay() {
    let folder = TempDir::new().unwrap();
    let names = "plan.json sweep.json points.csv goodput.svg validation.json tpot.svg";
    let script = format!(
        "mkdir out; for name in {names}; do echo '{{\"mine\": 1}}' > out/$name; done
        twinfer simulate llama8b-h100 {SMALL} --out out"
    );
    succeed(&folder, &script);
    let files = contents(&folder, "out");
    for name in names.split(' ') {
        assert_eq!(files[name], "{\"mine\": 1}\n");
    }
}
