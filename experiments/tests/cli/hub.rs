//! Models by their Hugging Face id, from a mock of the hub.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Output, Stdio};

use twinfer::ScenarioBuilder;

use super::hub_mock::{
    FIRST, Fault, Hub, ID, OLD_ID, SECOND, SHARDED, Style, WEIGHTS, checkpoint_at, etag_of,
    offset_of,
};
use super::launch::commands_of;
use super::mock_server::Delivery;
use super::real::joined;
use super::*;

const REPO_FOLDER: &str = "models--org--model";
const ALWAYS: usize = usize::MAX;
/// Every file's name ends so.
const ANY_FILE: &str = "";
const OFFLINE: (&str, &str) = ("HF_HUB_OFFLINE", "1");

/// A user with an empty cache, and a hub.
struct User {
    hub: Hub,
    home: TempDir,
    variables: Vec<(&'static str, String)>,
}

impl User {
    fn of(style: Style) -> Self {
        Self {
            hub: Hub::start(style),
            home: TempDir::new().unwrap(),
            variables: Vec::new(),
        }
    }

    fn set(&mut self, (name, value): (&'static str, &str)) {
        self.variables.push((name, value.into()));
    }

    fn command(&self, line: &str) -> Command {
        let mut command = command(line);
        command
            .env_clear()
            .env("HF_ENDPOINT", &self.hub.url)
            .env("HF_HOME", self.home.path())
            .envs(self.variables.clone());
        command
    }

    /// The command that continues the first prompt of a commit's checkpoint.
    fn generate(&self, commit: &str, options: &str) -> Command {
        let prompt = joined(&first_case(commit)["input_ids"]);
        let model = if options.contains("--model") {
            ""
        } else {
            "--model org/model"
        };
        self.command(&format!(
            "generate {model} --token-ids {prompt} --max-tokens 24 --ignore-eos --dtype float32 --json {options}"
        ))
    }

    /// Returns the warnings.
    #[track_caller]
    fn assert_gets(&self, commit: &str, options: &str) -> String {
        assert_has_tokens_of(commit, self.generate(commit, options).output().unwrap())
    }

    #[track_caller]
    fn assert_fails(&self, options: &str, words: &[&str]) {
        assert_failed(self.generate(FIRST, options), words);
    }

    fn plan(&self) -> Command {
        self.command("plan smollm2-cpu --set model.name=org/model --set engine.max_model_len=64")
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub").join(REPO_FOLDER).join(path)
    }

    fn recorded_commit(&self, revision: &str) -> String {
        fs::read_to_string(self.cached(&format!("refs/{revision}"))).unwrap()
    }

    /// Where each request for the weights began, since the last call.
    fn offsets_asked_for(&self) -> Vec<usize> {
        let mut requests = self.hub.take_requests();
        requests.retain(|request| request.method == "GET" && request.path.ends_with(WEIGHTS));
        Vec::from_iter(
            requests
                .iter()
                .map(|request| offset_of(request).unwrap_or(0)),
        )
    }
}

fn first_case(commit: &str) -> Value {
    read_json(format!("{}/expected.json", checkpoint_at(commit)))["cases"][0].take()
}

fn weights_etag() -> String {
    etag_of(&fs::read(format!("{}/{WEIGHTS}", checkpoint_at(FIRST))).unwrap())
}

#[track_caller]
fn assert_has_tokens_of(commit: &str, output: Output) -> String {
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{stderr}");
    let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(answer["token_ids"], first_case(commit)["greedy"]);
    stderr
}

#[track_caller]
fn assert_failed(mut command: Command, words: &[&str]) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(2), "{stderr}");
    let error = stderr.lines().last().unwrap();
    for word in words {
        assert!(error.contains(word), "`{word}` is not in: {error}");
    }
}

#[test]
fn the_cache_has_the_layout_of_huggingface_hub() {
    for style in [Style::HuggingFace, Style::Mirror] {
        let user = User::of(style);
        let small_files = [
            "chat_template.json",
            "special_tokens_map.json",
            "chat_template.jinja",
            "additional_chat_templates/tool_use.jinja",
        ];
        let texts = small_files.map(|file| (file, "{}".into()));
        user.hub.state().small_files.extend(texts);
        user.assert_gets(FIRST, "");

        let in_snapshot = |file| user.cached(&format!("snapshots/{FIRST}/{file}"));
        let blob = format!("../../blobs/{}", weights_etag());
        assert_eq!(in_snapshot(WEIGHTS).read_link().unwrap(), Path::new(&blob));
        for file in small_files {
            assert_eq!(fs::read_to_string(in_snapshot(file)).unwrap(), "{}");
        }
        assert_eq!(user.recorded_commit("main"), FIRST);

        // A mirror's 404 gives no reason, and so holds for one process.
        let is_certain = style == Style::HuggingFace;
        let mark = user.cached(&format!(".no_exist/{FIRST}/tokenizer.json"));
        assert_eq!(mark.is_file(), is_certain);
        user.hub.take_requests();
        user.assert_gets(FIRST, "");
        let paths = Vec::from_iter(
            user.hub
                .take_requests()
                .into_iter()
                .map(|request| request.path),
        );
        let looks_up_only_the_branch = paths.len() == 1;
        assert_eq!(looks_up_only_the_branch, is_certain, "{paths:?}");
        assert_eq!(
            std::collections::BTreeSet::from_iter(&paths).len(),
            paths.len()
        );
    }
}

#[test]
fn all_files_are_of_one_commit_though_the_branch_moves() {
    let user = User::of(Style::Mirror);
    user.hub
        .plan("HEAD", "main/config.json", Fault::MoveBranch, 1);
    user.assert_gets(FIRST, "");
    assert!(!user.cached(&format!("snapshots/{SECOND}")).exists());

    user.assert_gets(SECOND, "");
    assert_eq!(user.recorded_commit("main"), SECOND);
}

#[test]
fn a_whole_copy_stays_the_fallback_until_a_newer_one_is_whole() {
    let mut user = User::of(Style::Mirror);
    user.assert_gets(FIRST, "");
    user.hub.state().branches.insert("main", SECOND);
    user.hub.plan("GET", WEIGHTS, Fault::Status(500), ALWAYS);
    user.assert_fails("", &[WEIGHTS, "500"]);
    user.set(OFFLINE);
    user.assert_gets(FIRST, "");
}

#[test]
fn a_revision_is_a_branch_a_tag_or_a_commit() {
    let user = User::of(Style::HuggingFace);
    let names = [("refs/pr/Big", SECOND), ("1.10", SHARDED)];
    user.hub.state().branches.extend(names);
    user.assert_gets(SECOND, "--revision refs/pr/Big");
    assert_eq!(user.recorded_commit("refs/pr/Big"), SECOND);
    user.assert_gets(SHARDED, "--set model.revision=1.10");

    user.hub.take_requests();
    user.assert_gets(SECOND, &format!("--revision {SECOND}"));
    assert_eq!(user.hub.take_requests().len(), 0, "a commit cannot move");

    user.assert_fails("--revision nightly", &["`nightly`", "no such branch"]);
    user.assert_fails("--revision ../../up", &["model.revision is no name"]);
    let serve = user.command("serve --simulated --port 0 --model org/model --revision nightly");
    assert_failed(serve, &["`nightly`", "no such branch"]);
}

#[test]
fn a_revision_is_imported_and_printed() {
    for server in ["vllm serve", "python -m sglang.launch_server --model-path"] {
        let line = format!("{server} Qwen/Qwen3.5-9B --revision 1.10");
        let imported = twinfer::import::from_text(&line).unwrap();
        assert_eq!(imported.settings["model.revision"].as_str(), Some("1.10"));
        let unknown = twinfer::import::from_text(&line.replace("1.10", "$(cat rev)")).unwrap();
        assert_eq!(unknown.ignored, ["--revision"]);
    }
    let command_with = |settings: &str| {
        let settings = set(&format!(
            "model.name=qwen3.5-27b model.revision=RC1 engine.max_num_seqs=8 {settings}"
        ));
        commands_of(&json(&format!("plan llama8b-h100 {settings}"))).remove(0)
    };
    let command = command_with("model.quantization=bf16 engine.tensor_parallel_size=2");
    assert!(
        command.contains("Qwen/Qwen3.5-27B --revision RC1 "),
        "{command}"
    );
    let of_another_repository = command_with("model.quantization=fp8");
    assert!(!of_another_repository.contains("--revision"));

    let builder = ScenarioBuilder::new("qwen3.5-9b").set("model.revision", "RC1");
    let resolved = builder.unwrap().build().unwrap().to_toml().unwrap();
    assert!(resolved.contains("revision = \"RC1\""), "{resolved}");
}

#[test]
fn a_benchmarks_model_keeps_its_scenarios_revision() {
    let user = User::of(Style::Mirror);
    let scenario = format!("[model]\nname = '{ID}'\nrevision = '{SECOND}'");
    write(&user.home, "server.toml", scenario);
    let result = r#"{"model_id": "org/model", "completed": 4, "max_concurrency": 1,
        "total_input_tokens": 32, "total_output_tokens": 16, "mean_ttft_ms": 10}"#;
    let result = write(&user.home, "result.json", result);
    let output = user.command(&format!("validate {result}")).output();
    assert!(output.unwrap().status.success());
    assert!(user.cached(&format!("snapshots/{SECOND}")).exists());
    assert!(!user.cached(&format!("snapshots/{FIRST}")).exists());
}

#[test]
fn the_token_follows_a_renamed_repository_and_does_not_go_to_another_host() {
    let user = User::of(Style::HuggingFace);
    user.hub.state().token = Some("hf_made_up");
    write(&user.home, "token", "hf_made_up\n");
    user.assert_gets(FIRST, &format!("--model {OLD_ID}"));

    let mut to_storage = user.hub.take_requests();
    to_storage.retain(|request| request.path.starts_with("/storage"));
    assert_eq!(to_storage.len(), 1);
    assert!(!to_storage[0].headers.contains_key("authorization"));
}

#[test]
fn a_refusal_says_that_the_name_may_be_misspelt() {
    for (style, status) in [(Style::HuggingFace, "401"), (Style::Mirror, "403")] {
        let user = User::of(style);
        user.assert_fails(
            "--model org/modle",
            &["org/modle", status, "misspelt", "HF_TOKEN"],
        );
        assert_eq!(user.hub.take_requests().len(), 1);
    }
}

#[test]
fn a_download_that_is_cut_goes_on_from_where_it_was_as_long_as_it_gets_further() {
    const STEP: usize = 10_000;
    const CUTS: usize = 7;
    let user = User::of(Style::Mirror);
    user.hub.plan(
        "GET",
        WEIGHTS,
        Fault::Deliver(Delivery::CutAfter(STEP)),
        CUTS,
    );
    user.assert_gets(FIRST, "");
    let expected = Vec::from_iter((0..=CUTS).map(|cuts| cuts * STEP));
    assert_eq!(user.offsets_asked_for(), expected);
}

#[test]
fn a_download_begins_anew_where_the_server_takes_no_ranges() {
    let user = User::of(Style::Mirror);
    user.hub
        .plan("GET", WEIGHTS, Fault::Deliver(Delivery::CutAfter(5000)), 1);
    user.hub.plan("GET", WEIGHTS, Fault::IgnoreRange, 1);
    user.assert_gets(FIRST, "");
    assert_eq!(user.offsets_asked_for(), [0, 5000]);
}

#[test]
fn a_later_run_goes_on_from_what_a_failed_one_has_kept() {
    let user = User::of(Style::Mirror);
    fs::create_dir_all(user.cached("blobs")).unwrap();
    let of_another_program = user.cached(&format!("blobs/{}.incomplete", weights_etag()));
    fs::write(of_another_program, [0; 9000]).unwrap();
    user.hub
        .plan("GET", WEIGHTS, Fault::Deliver(Delivery::CutAfter(5000)), 1);
    user.hub.plan("GET", WEIGHTS, Fault::Status(503), ALWAYS);
    user.assert_fails("", &[WEIGHTS, "503"]);
    assert!(
        !user
            .cached(&format!("snapshots/{FIRST}/{WEIGHTS}"))
            .exists()
    );

    user.hub.heal();
    user.hub.take_requests();
    user.assert_gets(FIRST, "");
    assert_eq!(user.offsets_asked_for(), [5000]);
}

#[test]
fn a_request_that_stalls_or_is_turned_away_is_made_again() {
    let mut user = User::of(Style::HuggingFace);
    user.set(("HF_HUB_ETAG_TIMEOUT", "1"));
    user.set(("HF_HUB_DOWNLOAD_TIMEOUT", "1"));
    let stored = "/storage/1111111111111111111111111111111111111111/model.safetensors";
    user.hub.plan(
        "HEAD",
        "main/config.json",
        Fault::Deliver(Delivery::Never),
        1,
    );
    user.hub.plan("HEAD", WEIGHTS, Fault::Status(429), 2);
    user.hub.plan(
        "GET",
        stored,
        Fault::Deliver(Delivery::StalledAfter(5000)),
        1,
    );
    let warnings = user.assert_gets(FIRST, "");
    for reason in ["the request timed out", "429", "the download timed out"] {
        assert!(warnings.contains(reason), "{warnings}");
    }
    assert_eq!(user.offsets_asked_for().last(), Some(&5000));
}

#[test]
fn a_small_file_that_failed_is_not_taken_as_absent() {
    for (method, file, status) in [
        ("HEAD", "generation_config.json", 500),
        ("GET", "generation_config.json", 404),
        ("HEAD", "hf_quant_config.json", 403),
    ] {
        let mut user = User::of(Style::Mirror);
        let small_file = ("generation_config.json", "{}".into());
        user.hub.state().small_files.extend([small_file]);
        user.hub.plan(method, file, Fault::Status(status), ALWAYS);
        user.assert_fails("", &[file, &status.to_string()]);
        assert!(!user.cached(&format!(".no_exist/{FIRST}/{file}")).exists());

        user.set(OFFLINE);
        user.assert_fails("", &["HF_HUB_OFFLINE"]);
        let knows_the_format = file != "hf_quant_config.json";
        assert_eq!(
            user.plan().output().unwrap().status.success(),
            knows_the_format
        );

        user.variables.clear();
        user.hub.heal();
        user.assert_gets(FIRST, "");
        assert!(
            user.cached(&format!("snapshots/{FIRST}/generation_config.json"))
                .exists()
        );
    }
}

#[test]
fn offline_the_cache_that_is_named_is_all_there_is() {
    let mut user = User::of(Style::Mirror);
    let cache = TempDir::new().unwrap();
    user.set(("HF_HUB_CACHE", cache.path().to_str().unwrap()));
    // As large as Python takes it.
    user.set(("HF_HUB_ETAG_TIMEOUT", "1500000000000000000000"));
    user.assert_gets(FIRST, "");
    assert!(cache.path().join(REPO_FOLDER).is_dir());
    assert!(!user.cached("").exists());

    user.hub.state().branches.insert("main", SECOND);
    user.hub.take_requests();
    user.set(("HF_HUB_OFFLINE", "yes"));
    user.assert_gets(FIRST, "");
    user.assert_fails("--revision v2", &[ID, "config.json", "HF_HUB_OFFLINE"]);
    assert_eq!(user.hub.take_requests().len(), 0);
}

/// It has plain files, and no note of those that the repository lacks.
#[test]
fn a_cache_of_the_first_release_serves_when_the_hub_does_not() {
    let mut user = User::of(Style::Mirror);
    let snapshot = user.cached(&format!("snapshots/{FIRST}"));
    fs::create_dir_all(&snapshot).unwrap();
    for file in ["config.json", WEIGHTS] {
        fs::copy(
            format!("{}/{file}", checkpoint_at(FIRST)),
            snapshot.join(file),
        )
        .unwrap();
    }
    fs::create_dir(user.cached("refs")).unwrap();
    fs::write(user.cached("refs/main"), FIRST).unwrap();

    user.set(("HF_HUB_ETAG_TIMEOUT", "0.2"));
    for fault in [Fault::Deliver(Delivery::Never), Fault::Status(503)] {
        user.hub.plan("HEAD", ANY_FILE, fault, ALWAYS);
        for options in [String::new(), format!("--revision {FIRST}")] {
            let warnings = user.assert_gets(FIRST, &options);
            assert_eq!(warnings.matches("the cached copy").count(), 1, "{warnings}");
        }
        user.hub.heal();
    }
    assert!(!user.cached(".no_exist").exists());

    user.variables.clear();
    user.assert_gets(FIRST, "");
    assert!(user.offsets_asked_for().is_empty());
}

/// The test takes the part of the other process, as `huggingface_hub` plays it.
#[test]
fn a_file_that_another_process_is_downloading_is_waited_for() {
    let user = User::of(Style::Mirror);
    let locks = user.home.path().join("hub/.locks").join(REPO_FOLDER);
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join(format!("{}.lock", weights_etag()))).unwrap();
    lock.lock().unwrap();

    let mut generate = user.generate(FIRST, "");
    generate.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = generate.spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    let waits = log.any(|line| line.unwrap().contains("Waiting for another download"));
    let blob = user.cached(&format!("blobs/{}", weights_etag()));
    fs::copy(format!("{}/{WEIGHTS}", checkpoint_at(FIRST)), blob).unwrap();
    lock.unlock().unwrap();

    assert_has_tokens_of(FIRST, child.wait_with_output().unwrap());
    assert!(waits);
    assert!(user.offsets_asked_for().is_empty());
}

#[test]
fn an_index_cannot_name_a_file_outside_the_cache() {
    let user = User::of(Style::Mirror);
    let index = r#"{"weight_map": {"lm_head.weight": "../../../escaped"}}"#;
    let small_file = ("model.safetensors.index.json", index.into());
    user.hub.state().small_files.extend([small_file]);
    user.assert_fails("", &["outside the cache"]);
}
