//! Real runs whose requests or checkpoints are bad.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::json;
use twinfer_kernels_cpu::Reference;

use super::own_backends::FallenBack;
use super::real::checkpoint;
use super::serve::{KEY, Server};
use super::serve_limits::copy_of_checkpoint;
use super::*;

/// A copy of a checkpoint, in which `tensor` begins with NaN.
fn with_nan(name: &str, tensor: &str) -> TempDir {
    let folder = copy_of_checkpoint(name);
    for entry in folder.path().read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.extension().unwrap() != "safetensors" {
            continue;
        }
        let mut bytes = std::fs::read(&path).unwrap();
        let data_start = 8 + usize::from_le_bytes(bytes[..8].try_into().unwrap());
        let header: Value = serde_json::from_slice(&bytes[8..data_start]).unwrap();
        if let Some(offset) = header[tensor]["data_offsets"][0].as_u64() {
            // These bytes are NaN in every format.
            bytes[data_start + offset as usize..][..4].fill(0xff);
            std::fs::write(path, bytes).unwrap();
        }
    }
    folder
}

#[test]
fn logits_that_are_not_finite_fail_their_request_in_every_command() {
    // The token 0 has the NaN.
    let folder = with_nan("llama", "model.embed_tokens.weight");
    let model = folder.path().display();
    assert_refused(
        &format!("generate --model {model} --token-ids 0,2,3"),
        &["logits are not finite"],
    );

    // A thousand made-up tokens have every one of a tiny vocabulary.
    let workload = "workload.num_prompts=2 workload.input_len=1000 workload.output_len=2";
    let summary = json(&format!(
        "run {}",
        set(&format!(
            "model.name={model} engine.max_model_len=1024 {workload}"
        ))
    ));
    assert_eq!([&summary["completed"], &summary["failed"]], [0, 2]);
    assert!(
        summary["failure_reasons"]
            .to_string()
            .contains("logits are not finite")
    );

    let server = Server::start(&format!("--model {model}"));
    let post = |token| server.post(&json!({"prompt": [token, 2], "max_tokens": 1}));
    let (status, answer) = post(0);
    assert_eq!(status, 500);
    assert!(
        answer.to_string().contains("logits are not finite"),
        "{answer}"
    );
    assert_eq!(post(1).0, 200);
}

#[test]
fn a_damaged_tensor_is_named_even_if_the_logits_stay_finite() {
    let warnings = |folder: &TempDir| {
        process(&format!(
            "generate --model {} --token-ids 1,2 --max-tokens 1",
            folder.path().display()
        ))
        .2
    };
    assert!(!warnings(&copy_of_checkpoint("moe-fp8")).contains("NaN"));
    for tensor in [
        "0.linear_attn.A_log",
        "0.linear_attn.in_proj_a.weight",
        "3.self_attn.k_proj.weight",
    ] {
        let tensor = format!("model.language_model.layers.{tensor}");
        let folder = with_nan("moe-fp8", &tensor);
        assert!(
            warnings(&folder).contains(&format!("`{tensor}` has a number that is NaN")),
            "{tensor}"
        );
    }
}

#[test]
fn shards_without_their_index_get_no_random_weights() {
    let folder = copy_of_checkpoint("moe-fp8");
    std::fs::remove_file(folder.path().join("model.safetensors.index.json")).unwrap();
    let model = folder.path().display();
    for line in [
        format!("generate --model {model} --token-ids 1,2,3"),
        format!("run --set model.name={model}"),
    ] {
        assert_refused(&line, &["model.safetensors.index.json", "missing"]);
    }
}

/// Runs a command that may take at most 500 MB and ten seconds of CPU time, and returns its stdout and stderr.
fn within_limits(line: &str) -> (String, String) {
    let script = format!(
        "ulimit -d 500000 -t 10; exec {} {line}",
        env!("CARGO_BIN_EXE_twinfer")
    );
    let mut shell = Command::new("bash");
    shell
        .args(["-c", &script])
        .env("OPENAI_API_KEY", KEY)
        .env("RAYON_NUM_THREADS", "2");
    let output = shell.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (text(output.stdout), text(output.stderr))
}

#[test]
fn pictures_and_tokens_are_not_made_for_requests_that_never_run() {
    let model = format!(
        "model.name={} engine.kv_cache_memory_bytes=100000000",
        checkpoint("moe-fp8")
    );
    for (settings, failed, reason) in [
        (
            "engine.max_model_len=512 workload.input_len=8 workload.images_per_prompt=200 workload.image_size=4000",
            1,
            "max_model_len",
        ),
        (
            "engine.max_model_len=20000 workload.input_len=60000000",
            10_000,
            "max_model_len",
        ),
        // These fit, and wait in the queue until their clients give up.
        (
            "engine.max_model_len=5000 workload.input_len=8 workload.images_per_prompt=1 workload.image_size=2000 \
             workload.timeout_s=1e-9",
            100,
            "cancelled",
        ),
    ] {
        let load = format!(
            "workload.num_prompts={failed} workload.max_concurrency={failed} workload.output_len=2"
        );
        let (stdout, stderr) = within_limits(&format!(
            "run --json {}",
            set(&format!("{model} {load} {settings}"))
        ));
        let summary: Value =
            serde_json::from_str(&stdout).unwrap_or_else(|_| panic!("{settings}: {stderr}"));
        assert_eq!(summary["failed"], failed, "{settings}");
        assert!(
            summary["failure_reasons"].to_string().contains(reason),
            "{summary}"
        );
    }
}

#[test]
fn bench_makes_no_prompt_that_is_over_the_servers_context() {
    let server = Server::start("llama8b-h100 --simulated");
    let workload = set("workload.num_prompts=20 workload.input_len=60000000");
    let (_, stderr) = within_limits(&format!(
        "bench llama8b-h100 --url {} {workload}",
        server.address
    ));
    assert!(
        stderr.contains(
            "every request failed (refused: the prompt is not shorter than max_model_len)"
        ),
        "{stderr}"
    );
}

/// A server takes over its process's signals, so this test runs itself again as one.
#[test]
fn a_servers_title_names_a_fallback() {
    const AS_SERVER: &str = "TWINFER_TEST_AS_SERVER";
    if std::env::var_os(AS_SERVER).is_some() {
        let app = twinfer::App::new().backend("mine", |_| Ok(FallenBack(Reference::default())));
        let line = format!(
            "serve --port 0 --backend mine --max-model-len 8 --model {}",
            checkpoint("llama")
        );
        app.call(line.split(' ')).unwrap();
        return;
    }
    let mut server = Command::new(std::env::current_exe().unwrap())
        .args(["a_servers_title_names_a_fallback", "--nocapture"])
        .env(AS_SERVER, "1")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let log = BufReader::new(server.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let before_listening: Vec<String> = log
        .take_while(|line| !line.starts_with("Listening"))
        .collect();
    server.kill().and_then(|()| server.wait()).unwrap();
    let title = before_listening.last().unwrap();
    assert!(title.contains("with a fallback for FastGemm"), "{title}");
}
