//! The files that a sweep reads and writes.

use std::io::Write;
use std::process::Stdio;

use super::*;

const TRACE: &str = "arrival_s,input_len,output_len\n0,100,4\n1,100,4\n2,100,4\n";

/// A pipe can be read only once.
fn json_with_piped(line: &str, input: &str) -> Value {
    let mut command = command(&format!("{line} --json"));
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{line}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn completed(report: &Value) -> Vec<Value> {
    let points = report["points"].as_array().unwrap().iter();
    Vec::from_iter(points.map(|point| point["summary"]["completed"].clone()))
}

#[test]
fn each_kind_of_input_is_read_once() {
    let dataset = r#"[{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}]"#;
    let config = r#"{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 256,
"intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4,
"vocab_size": 1000, "max_position_embeddings": 4096, "torch_dtype": "bfloat16"}"#;
    // Each axis changes how its file is understood.
    for (key, input, axis) in [
        (
            "workload.trace",
            TRACE,
            "workload.trace_time_unit=['s','ms']",
        ),
        ("workload.dataset", dataset, "workload.seed=[1,2]"),
        ("model.name", config, "model.quantization=['bf16','fp8']"),
        (
            "hardware.gpu",
            "like = 'h100'",
            "hardware.link_gb_per_s=[100,200]",
        ),
    ] {
        let settings = set(&format!(
            "{key}=/dev/stdin workload.num_prompts=3 sweep.{axis}"
        ));
        let report = json_with_piped(&format!("sweep llama8b-h100{settings}"), input);
        assert_eq!(completed(&report), [3, 3], "{key}");
    }
}

#[test]
fn a_trace_is_parsed_once_for_all_points() {
    let folder = TempDir::new().unwrap();
    let trace = write(&folder, "trace.csv", TRACE);
    let settings = set(&format!(
        "workload.trace={trace} sweep.engine.max_num_seqs=[1,2,3,4]"
    ));
    let (_, _, log) = process(&format!("sweep llama8b-h100 -v{settings}"));
    assert_eq!(log.matches("read 3 requests from").count(), 1, "{log}");
}

#[test]
fn validate_reads_a_profile_once_for_all_rows() {
    let report = json_with_piped("validate --set hardware.gpu=/dev/stdin", "like = 'h100'");
    let rows = report["rows"].as_array().unwrap();
    assert!(rows.len() > 1 && rows.iter().all(|row| row["predicted"].is_object()));
}

#[test]
fn validate_reads_its_scenario_once_for_all_results() {
    let folder = TempDir::new().unwrap();
    let result = r#"{"completed": 2, "total_input_tokens": 200, "total_output_tokens": 8, "mean_ttft_ms": 20}"#;
    let results = ["a.json", "b.json"].map(|name| write(&folder, name, result));
    let line = format!("validate {} --scenario /dev/stdin", results.join(" "));
    let report = json_with_piped(&line, "model.name = 'qwen3-8b'");
    let rows = &report["rows"];
    assert!(rows[0]["predicted"].is_object(), "{rows}");
    assert_eq!(rows[1]["predicted"], rows[0]["predicted"]);
}

#[test]
fn an_input_that_cannot_be_read_is_an_error_and_no_infeasible_point() {
    let folder = TempDir::new().unwrap();
    let good = write(&folder, "good.csv", TRACE);
    let bad = write(&folder, "bad.csv", "no,header\n");
    let missing = format!("{}/missing.csv", folder.path().display());
    for trace in [&bad, &missing] {
        // The load is swept, and then the trace itself.
        assert_refused(
            &format!("sweep llama8b-h100 --set workload.trace={trace}"),
            &[trace],
        );
        let axis = format!("--set sweep.workload.trace=['{good}','{trace}']");
        assert_refused(&format!("sweep llama8b-h100 {axis}"), &[trace]);
    }
}

#[test]
fn a_sweep_that_cannot_save_its_runs_fails_and_leaves_no_receipt() {
    let small = set("workload.num_prompts=20 workload.output_len=2 slo.ttft_ms=100");
    for options in ["--seeds 2", "--max-load", "--gpus 2"] {
        let folder = TempDir::new().unwrap();
        let line = format!(
            "sweep llama8b-h100{small} {options} --out {}",
            folder.path().display()
        );
        // Files of over 512 bytes cannot be written, as on a full disk. A receipt is smaller.
        let script = format!("trap '' XFSZ; ulimit -f 1; exec \"$0\" {line} --shard 1/1");
        let shell = Command::new("sh")
            .args(["-c", &script, env!("CARGO_BIN_EXE_twinfer")])
            .output();
        let output = shell.unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{options}: {stderr}");
        assert!(stderr.contains("cannot write"), "{stderr}");
        assert_refused(
            &format!("{line} --merge"),
            &["no shard of this sweep has run"],
        );
    }
}

#[test]
fn a_search_gives_the_same_on_any_threads_and_from_its_folder() {
    let folder = TempDir::new().unwrap();
    let small = set("workload.num_prompts=20 workload.output_len=4 slo.ttft_ms=100");
    let line = format!("sweep llama8b-h100 --gpus 4 --json{small}");
    let saved = format!("{line} --out {}", folder.path().display());
    let on_threads = |line: &str, threads| {
        let output = command(line).env("RAYON_NUM_THREADS", threads).output();
        serde_json::from_slice::<Value>(&output.unwrap().stdout).unwrap()
    };
    let alone = on_threads(&line, "1");
    assert_eq!(on_threads(&saved, "5"), alone);
    assert_eq!(on_threads(&saved, "2"), alone);
    let winner = &alone["points"][number(&alone["winner"]["index"]) as usize];
    assert_eq!(
        number(&winner["summary"]["completed"]),
        20.0 * number(&winner["lengthened_by"])
    );
}
