use serde_json::json;

use super::*;

const TABLE: &str =
    "id,model,gpu,engine,precision,tp,isl,osl,concurrency,ttft_mean_ms,tpot_mean_ms,flags
1,llama-3.1-8b,h100,vllm,bf16,1,1000,50,1,45.5,9.25,--max-num-seqs 4 --odd-flag
2,llama-3.1-8b,h100,vllm,bf16,1,1000,50,8,150.5,12.5,
3,unheard-of,h100,vllm,bf16,1,1000,50,8,80.5,7.5,
";

fn validate(table: impl AsRef<[u8]>) -> Value {
    let folder = TempDir::new().unwrap();
    json(&format!("validate {}", write(&folder, "a.csv", table)))
}

#[test]
fn the_error_on_the_embedded_table_does_not_grow() {
    let all = &json("validate")["groups"]["all"];
    for (metric, median, p90) in [
        ("ttft", 19.0, 78.0),
        ("tpot", 2.6, 10.0),
        ("throughput", 4.4, 8.0),
    ] {
        assert!(
            number(&all[metric]["median_percent"]) <= median
                && number(&all[metric]["p90_percent"]) <= p90,
            "{all}"
        );
    }
}

#[test]
fn rows_are_predicted_without_their_results_or_skipped_with_the_reason() {
    let (rows, other) = (
        validate(TABLE)["rows"].take(),
        validate(TABLE.replace("9.25", "925"))["rows"].take(),
    );
    assert!(
        rows[0]["predicted"] == other[0]["predicted"] && rows[0]["errors"] != other[0]["errors"]
    );
    assert_eq!(rows[0]["unmodelled_flags"], json!(["--odd-flag"]));
    assert!(rows[2]["skipped"].as_str().unwrap().contains("unheard-of"));
}

#[test]
fn a_table_as_a_european_spreadsheet_saves_it_gives_the_same_result() {
    let saved = TABLE
        .replace(',', ";")
        .replace(".5;", ",5;")
        .replace(".25;", ",25;")
        .replace("isl", " ISL ")
        .replace("seqs 4", "seqs\u{a0}4")
        .replace('\n', "\r\n");
    let text = format!("\u{feff}Our runs;;\r\n;;\r\n{saved}");
    assert_eq!(
        validate(Vec::from_iter(
            text.encode_utf16().flat_map(u16::to_le_bytes)
        )),
        validate(TABLE)
    );
}

#[test]
fn a_result_of_vllm_bench_serve_is_read_with_its_scenario() {
    let folder = TempDir::new().unwrap();
    write(&folder, "server.toml", "[model]\nname = 'llama-3.1-8b'");
    let result = json!({"num_prompts": 8, "completed": 8, "request_rate": "inf", "max_concurrency": 2, "total_input_tokens": 800, "total_output_tokens": 160, "mean_tpot_ms": 7.0});
    write(&folder, "run.json", result.to_string());
    let row = json(&format!("validate {}", folder.path().display()))["rows"][0].take();
    assert_eq!(
        [
            &row["predicted"]["total_output_tokens"],
            &row["predicted"]["peak_running"]
        ],
        [160, 2]
    );
    assert_near(
        &row["errors"]["tpot"],
        number(&row["predicted"]["mean_tpot_ms"]) / 7.0 - 1.0,
        1e-9,
    );
}

#[test]
fn overheads_that_are_fitted_to_a_users_runs_predict_them_better() {
    let folder = TempDir::new().unwrap();
    let (table, out) = (write(&folder, "a.csv", TABLE), folder.path().display());
    json(&format!("calibrate --measured {table} --out {out}"));
    let error = |options: &str| {
        number(
            &json(&format!("validate {table} {options}"))["groups"]["all"]["tpot"]["median_percent"],
        )
    };
    assert!(error(&format!("--set hardware.gpu={out}/profile.toml")) < error("") / 3.0);
}

/// Two deployments that contradict each other: one was measured as the profile predicts, and one far slower.
#[test]
fn cross_validation_predicts_each_deployment_from_the_other_alone() {
    let table = |tpot_ms: [f64; 2]| {
        format!(
            "model,gpu,engine,isl,osl,concurrency,tpot_mean_ms\n\
             llama-3.1-8b,h100,vllm,100,20,2,{}\nqwen3-8b,h100,vllm,100,20,2,{}",
            tpot_ms[0], tpot_ms[1]
        )
    };
    let plain = validate(table([1.0, 1.0]))["rows"].take();
    let [llama, qwen] = [0, 1].map(|row| number(&plain[row]["predicted"]["mean_tpot_ms"]));

    let folder = TempDir::new().unwrap();
    let file = write(&folder, "a.csv", table([llama, 1.5 * qwen]));
    let crossed = json(&format!("validate {file} --cross-validate"))["rows"].take();
    assert_near(&crossed[0]["predicted"]["mean_tpot_ms"], 1.5 * llama, 0.05);
    assert_near(&crossed[1]["predicted"]["mean_tpot_ms"], qwen, 0.05);
}
