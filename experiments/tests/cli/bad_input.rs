use super::*;

#[test]
fn bad_settings_exit_with_2_and_name_the_cause_and_the_cure() {
    let cases: [(&str, &[&str]); 11] = [
        (
            "engine.max_num_seq=4",
            &["engine.max_num_seq`", "did you mean `max_num_seqs`"],
        ),
        ("engin.max_num_seqs=4", &["did you mean `engine`"]),
        ("max_num_seqs=4", &["engine.max_num_seqs"]),
        (
            "engine.tensor_parallel_size=4",
            &["does not fit", "engine.tensor_parallel_size=8"],
        ),
        (
            "engine.tensor_parallel_size=6",
            &["does not divide", "[1, 2, 4, 8, 16]"],
        ),
        (
            "engine.policy=shortest",
            &["did you mean `shortest-prompt`"],
        ),
        ("engine.preset=trt", &["engine.preset", "sglang"]),
        (
            "model.name=qwen3.5-397",
            &["did you mean `qwen3.5-397b-a17b`"],
        ),
        ("hardware.gpu=h10", &["did you mean `h100`"]),
        (
            "workload.input_len=[9,1]",
            &["workload.input_len", "smaller bound first"],
        ),
        ("workload.trace=missing.csv", &["missing.csv"]),
    ];
    for (setting, words) in cases {
        assert_refused(&format!("simulate --set {setting}"), words);
    }
    assert_refused("plan --set workload.trace=", &["workload.trace is empty"]);
    assert_refused("simulate qwen35", &["did you mean `qwen35-h100`"]);
}

#[test]
fn a_broken_scenario_file_is_named_with_its_line() {
    let folder = TempDir::new().unwrap();
    assert_refused(
        &format!("plan {}", write(&folder, "a.toml", "[model]\nname = llama")),
        &["a.toml", "line 2"],
    );
    assert_refused(
        &format!("plan {}", write(&folder, "b.toml", "")),
        &["names no model"],
    );
    assert_refused(
        &format!("plan {}", write(&folder, "c.toml", "[model]\nname = ''")),
        &["model.name is empty"],
    );
}

#[test]
fn letter_case_and_hyphens_in_a_scenario_do_not_matter() {
    let folder = TempDir::new().unwrap();
    let text = "\u{feff}[Model]\r\nName = 'Llama-3.1-8B'\r\n[ENGINE]\r\nkv-cache-dtype = 'FP8'\r\n[workload]\r\noutput_len = 256";
    assert_eq!(
        json(&format!("plan {}", write(&folder, "a.toml", text))),
        json("plan llama8b-h100 --set engine.kv_cache_dtype=fp8")
    );
}

#[test]
fn no_number_in_any_key_panics_or_hangs() {
    let engine =
        serde_aux::serde_introspection::serde_introspect::<twinfer_model::EngineSettings>();
    let workload = "input_len max_tokens request_rate burstiness rate_multiplier max_concurrency prefix_len num_prefixes seed \
         images_per_prompt frames_per_prompt image_size num_distinct_images prompts_per_client";
    let others = "slo.ttft_ms slo.tpot_ms policy.schedule_conservativeness hardware.linked_gpus hardware.link_gb_per_s \
                  hardware.network_gb_per_s hardware.pcie_gb_per_s hardware.transfer_gb_per_s hardware.transfer_latency_ms";
    let keys = engine
        .iter()
        .map(|key| format!("engine.{key}"))
        .chain(workload.split(' ').map(|key| format!("workload.{key}")));
    for key in keys.chain(others.split(' ').map(String::from)) {
        for value in [
            "0",
            "1",
            "-1",
            "nan",
            "inf",
            "1e-300",
            "1e300",
            "4294967295",
            "9223372036854775807",
        ] {
            for preset in ["vllm", "sglang"] {
                let settings = format!(
                    "workload.num_prompts=2 workload.output_len=3 engine.preset={preset} {key}={value}"
                );
                if let Ok(summary) = twinfer::App::new()
                    .call(format!("simulate {}", set(&settings)).split_whitespace())
                {
                    assert_eq!(
                        number(&summary["completed"]) + number(&summary["failed"]),
                        2.0,
                        "{settings}"
                    );
                }
            }
        }
    }
}

#[test]
fn what_is_past_a_limit_is_refused_at_once_in_little_memory() {
    let folder = TempDir::new().unwrap();
    let huge = folder.path().join("huge.csv");
    std::fs::File::create(&huge)
        .unwrap()
        .set_len(3 << 30)
        .unwrap();
    let axes = ["max_num_seqs", "max_model_len", "block_size"]
        .map(|key| format!("engine.{key} = {:?}\n", Vec::from_iter(1..1000)));
    for (line, words) in [
        (
            format!("simulate --set workload.trace={}", huge.display()),
            "2048 MiB",
        ),
        ("simulate /dev/zero".into(), "16 MiB"),
        (
            format!(
                "simulate {}",
                write(
                    &folder,
                    "a.toml",
                    format!("[model]\nname = {}", "[".repeat(100_000))
                )
            ),
            "recurs",
        ),
        (
            format!(
                "plan --set model.name={}",
                write(&folder, "config.json", r#"{"a":"#.repeat(100_000))
            ),
            "recursion",
        ),
        (
            "simulate --set workload.num_prompts=60000000".into(),
            "50000000",
        ),
        (
            "simulate --set workload.input_len=100000000".into(),
            "input_len",
        ),
        ("simulate --set engine.replicas=20000".into(), "131072"),
        (
            format!(
                "sweep {}",
                write(
                    &folder,
                    "b.toml",
                    format!("[model]\nname = 'qwen3-8b'\n[sweep]\n{}", axes.concat())
                )
            ),
            "100000 points",
        ),
    ] {
        let capped = format!(
            "ulimit -d 500000 -t 10; exec {} {line}",
            env!("CARGO_BIN_EXE_twinfer")
        );
        let output = Command::new("bash").args(["-c", &capped]).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && stderr.contains(words) && stderr.len() < 2000,
            "{line}: {stderr:.500}"
        );
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (_, writer) = std::io::pipe().unwrap();
    assert!(command("plan").stdout(writer).status().unwrap().success());
}
