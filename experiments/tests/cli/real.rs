use super::serve_limits::checkpoint_with_tokenizer;
use super::*;

pub(crate) fn checkpoint(name: &str) -> String {
    format!(
        "{}/../engine/tests/checkpoints/{name}",
        env!("CARGO_MANIFEST_DIR")
    )
}

pub(crate) fn joined(ids: &Value) -> String {
    ids.as_array()
        .unwrap()
        .iter()
        .map(Value::to_string)
        .collect::<Vec<_>>()
        .join(",")
}

/// Holds `generate` to some of a checkpoint's cases.
pub(crate) fn assert_generates(
    folder: &str,
    options: &str,
    cases: impl IntoIterator<Item = usize>,
) {
    let expected = read_json(format!("{folder}/expected.json"));
    for case in cases.into_iter().map(|index| &expected["cases"][index]) {
        let flags = "--max-tokens 24 --ignore-eos --logits --dtype float32";
        let answer = json(&format!(
            "generate --model {folder} --token-ids {} {flags} {options}",
            joined(&case["input_ids"])
        ));
        assert_eq!(answer["token_ids"], case["greedy"], "{folder} {options}");
        assert_logits(&answer["prompt_logits"], &case["logits"]);
        if options.contains("num_speculative_tokens") {
            assert_logits(&answer["mtp_logits"], &case["mtp_logits"]);
        }
    }
}

#[track_caller]
pub(crate) fn assert_logits(got: &Value, wanted: &Value) {
    let [got, wanted] = [got, wanted].map(|logits| logits.as_array().unwrap());
    assert!(
        got.len() == wanted.len()
            && got
                .iter()
                .zip(wanted)
                .all(|(a, b)| (number(a) - number(b)).abs() < 1e-3)
    );
}

/// A small hybrid under pressure, whose prompts differ in length and priority.
fn busy() -> String {
    let engine = "engine.max_num_seqs=3 engine.max_num_batched_tokens=96 engine.num_gpu_blocks_override=24 hardware.gpu=h100";
    let workload = "workload.num_prompts=16 workload.input_len=[5,200] workload.priorities=[0,1,2] workload.prefix_len=130";
    set(&format!(
        "model.name={} {engine} {workload} workload.max_tokens=100",
        checkpoint("qwen3-next")
    ))
}

#[test]
fn generate_takes_token_ids_and_needs_no_tokenizer() {
    for options in ["", "--backend reference", "--set engine.preset=sglang"] {
        assert_generates(&checkpoint("moe-fp8"), options, [0, 4]);
    }
}

/// The model stays in float32, and the prompt takes two steps, so that the second reads what the first has stored.
#[test]
fn narrow_caches_and_states_run() {
    let generate = |setting: &str| {
        let settings = format!("engine.dtype=float32 engine.max_num_batched_tokens=2 {setting}");
        json(&format!(
            "generate --model {} --token-ids 5,6,7 --max-tokens 1 --logits {}",
            checkpoint("qwen3-next"),
            set(&settings)
        ))
    };
    let exact = generate("engine.kv_cache_dtype=auto");
    assert_eq!(generate("engine.mamba_ssm_cache_dtype=float32"), exact);
    for setting in [
        "engine.kv_cache_dtype=fp8",
        "engine.kv_cache_dtype=fp8_e5m2",
        "engine.mamba_ssm_cache_dtype=bfloat16",
    ] {
        let answer = generate(setting);
        assert_eq!(answer["token_ids"], exact["token_ids"], "{setting}");
        assert!(
            answer["prompt_logits"] != exact["prompt_logits"],
            "{setting}"
        );
    }
}

#[test]
fn a_broken_template_tokenizer_or_image_is_refused_with_its_cause() {
    for (file, content, cause) in [
        ("tokenizer_config.json", "{\"a\": 1,}", "trailing comma"),
        ("tokenizer.json", "{", "EOF while parsing"),
        ("chat_template.jinja", "{% if %}", "syntax error"),
        (
            "chat_template.jinja",
            "{{ raise_exception('No users') }}",
            "No users",
        ),
        ("a.png", "text", "could not be determined"),
    ] {
        let folder = checkpoint_with_tokenizer();
        let path = write(&folder, file, content);
        let mut line = format!(
            "generate --model {} --chat --prompt Hi",
            folder.path().display()
        );
        if file == "a.png" {
            line += &format!(" --image {path}");
        }
        assert_refused(&line, &[cause]);
    }
}

#[test]
fn what_cannot_be_generated_is_named() {
    let (folder, model) = (TempDir::new().unwrap(), checkpoint("llama"));
    assert_refused(
        &format!("generate --model {model} --token-ids 1,100"),
        &["token id 100", "ends at 99"],
    );
    assert_refused(
        &format!("generate --model {model} --prompt Hello"),
        &["tokenizer.json", "token ids"],
    );
    assert_refused(
        &format!("generate --model {model} --token-ids 1 --backend cpuu"),
        &["did you mean `cpu`"],
    );
    assert_refused(
        &format!("generate --model {model} --chat --prompt Hello --image a.png"),
        &["no vision tower"],
    );
    assert_refused(
        &format!("generate --model {model} --token-ids 1 --set model.quantization=fp8"),
        &["model.quantization"],
    );
    let config = write(&folder, "config.json", r#"{"model_type": "mamba"}"#);
    assert_refused(
        &format!("generate --model {config} --token-ids 1"),
        &["`mamba` is not supported"],
    );
    assert_refused("run --set model.name=qwen3.8-2.4t-a95b", &["does not fit"]);
}

#[test]
fn run_says_when_weights_are_random() {
    let (code, stdout, stderr) = process(&format!(
        "run --json --set model.name={}/config.json",
        checkpoint("moe-fp8")
    ));
    let summary: Value = serde_json::from_str(&stdout).unwrap();
    assert!(
        code == 0
            && stderr.contains("random")
            && summary["random_weights"] == true
            && summary["completed"] == 48
    );
}

#[test]
fn compare_replays_the_real_runs_decisions_under_every_policy() {
    #[derive(serde::Deserialize)]
    struct Aging {
        nanos_per_token: u64,
    }
    impl twinfer::Policy for Aging {
        fn rank(&self, request: &twinfer::Request) -> twinfer::Rank {
            (request.arrival() + twinfer::Nanos(self.nanos_per_token) * request.prompt_len()).into()
        }
    }
    let app = twinfer::App::new().policy::<Aging>("aging");
    for policy in [
        "fcfs",
        "priority",
        "sglang",
        "shortest-prompt",
        "delayed-prefill",
        "vtc",
        "sjf",
        "mlfq --set policy.quantum_ms=5",
        "edf --set slo.ttft_ms=1e7",
        "longest-prefix",
        "slo-aware --set slo.ttft_ms=50 --set slo.tpot_ms=5",
        "aging --set policy.nanos_per_token=100000",
    ] {
        let line = format!(
            "compare {} --set workload.max_concurrency=16 --set engine.policy={policy}",
            busy()
        );
        let report = app.call(line.split_whitespace()).unwrap();
        assert_eq!(
            (
                &report["decisions_identical"],
                &report["measured"]["completed"]
            ),
            (&true.into(), &16.into()),
            "{policy}"
        );
        assert_eq!(
            report["simulated"]["total_output_tokens"],
            report["measured"]["total_output_tokens"]
        );
        assert!(number(&report["measured"]["prefix_hit_rate"]) > 0.0);
    }
}

#[test]
fn a_replay_under_another_policy_differs() {
    let folder = TempDir::new().unwrap();
    let out = folder.path().display();
    let (code, stdout, _) = process(&format!(
        "compare {} --replay-policy shortest-prompt --json --out {out}",
        busy()
    ));
    assert_eq!(
        (
            code,
            &serde_json::from_str::<Value>(&stdout).unwrap()["decisions_identical"]
        ),
        (1, &false.into())
    );
    assert!(
        std::fs::read_to_string(folder.path().join("compare.svg"))
            .unwrap()
            .contains("TPOT, ms")
    );
    assert_eq!(
        json(&format!("replay {out}/recording.json"))["matches"],
        true
    );
    assert_eq!(
        json(&format!("replay {out}/recording.json --policy priority"))["matches"],
        false
    );
}

#[test]
fn calibrate_writes_a_profile_with_a_kernel_model_for_every_operation() {
    let (folder, model) = (
        TempDir::new().unwrap(),
        set(&format!(
            "model.name={} engine.max_model_len=600",
            checkpoint("qwen3-next")
        )),
    );
    let report = json(&format!(
        "calibrate {model} --set engine.max_num_batched_tokens=64 --out {}",
        folder.path().display()
    ));
    assert_eq!(report["laws"].as_array().unwrap().len(), 16);
    assert_eq!(
        json(&format!(
            "simulate smollm2-cpu {model} --set hardware.gpu={}",
            report["profile"].as_str().unwrap()
        ))["completed"],
        48
    );
}

#[test]
#[ignore = "downloads SmolLM2, and needs TWINFER_REFERENCE_DIR"]
fn smollm2_gives_the_texts_that_transformers_gives() {
    let expected = read_json(reference("reference/checkpoints/smollm2.json"));
    for case in expected["cases"].as_array().unwrap() {
        let mut args = vec![
            "generate",
            "--model",
            expected["model"].as_str().unwrap(),
            "--dtype",
            "float32",
            "--max-tokens",
            "48",
        ];
        let lone_message = case["messages"]
            .as_array()
            .filter(|messages| messages.len() == 1);
        args.extend(lone_message.map(|_| "--chat"));
        args.extend([
            "--prompt",
            lone_message
                .map_or(&case["prompt"], |messages| &messages[0]["content"])
                .as_str()
                .unwrap(),
        ]);
        let answer = twinfer::App::new().call(args).unwrap();
        for (ours, theirs) in [
            ("prompt_token_ids", "input_ids"),
            ("token_ids", "greedy"),
            ("text", "text"),
            ("finish_reason", "finish_reason"),
        ] {
            assert_eq!(answer[ours], case[theirs]);
        }
    }
}
