use serde_json::json;

use super::*;

const TABLE: &str =
    "id,model,gpu,engine,precision,tp,isl,osl,concurrency,ttft_mean_ms,tpot_mean_ms,flags
1,llama-3.1-8b,h100,vllm,bf16,1,1000,50,1,45.5,9.25,--max-num-seqs 4 --odd-flag
2,llama-3.1-8b,h100,vllm,bf16,1,1000,50,8,150.5,12.5,
3,unheard-of,h100,vllm,bf16,1,1000,50,8,80.5,7.5,
";

pub(super) fn validate(table: impl AsRef<[u8]>) -> Value {
    let folder = TempDir::new().unwrap();
    json(&format!("validate {}", write(&folder, "a.csv", table)))
}

#[test]
fn the_error_on_the_embedded_table_does_not_grow() {
    let all = &json("validate")["groups"]["all"];
    for (metric, median, p90) in [
        ("ttft", 21.5, 81.0),
        ("tpot", 4.6, 11.0),
        ("throughput", 5.2, 9.5),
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

const SPLIT_COLUMNS: &str = "model,gpu,engine,precision,mode,isl,osl,concurrency,num_prompts,\
    tp,dp,ep,flags,prefill_tp,prefill_dp,prefill_ep,prefill_flags";

#[test]
fn each_side_of_a_split_row_has_its_own_layout_and_flags() {
    let row = "deepseek-r1,gb200,sglang,fp4,disagg,500,20,64,64,\
        1,8,8,--max-running-requests 16 --quantization modelopt,1,4,4,--chunked-prefill-size 1024 --disable-cuda-graph";
    let validated = validate(format!("{SPLIT_COLUMNS}\n{row}"))["rows"][0].take();

    // SGLang's two limits are totals over the data-parallel ranks.
    let scenario = "[model]\nname = 'deepseek-r1'\nquantization = 'fp4'\n[hardware]\ngpu = 'gb200'
[engine]\npreset = 'sglang'\nkv_cache_dtype = 'fp8'\nenable_prefix_caching = false\nmax_model_len = 540
[prefill]\ndata_parallel_size = 4\nexpert_parallel_size = 4\nmax_num_batched_tokens = 256\nenforce_eager = true
[decode]\ndata_parallel_size = 8\nexpert_parallel_size = 8\nmax_num_seqs = 2
[workload]\ninput_len = 500\noutput_len = 20\nmax_concurrency = 64\nnum_prompts = 64";
    let folder = TempDir::new().unwrap();
    let simulated = json(&format!("simulate {}", write(&folder, "a.toml", scenario)));
    for key in ["num_gpus", "mean_ttft_ms", "mean_tpot_ms"] {
        assert_eq!(validated["predicted"][key], simulated[key], "{key}");
    }
}

#[test]
fn a_rows_kv_format_and_evenly_spaced_arrivals_are_followed() {
    let table = "model,gpu,engine,precision,isl,osl,request_rate,num_prompts,kv_cache_dtype,notes
qwen3-8b,h100,vllm,fp8,8000,20,1,20,,
qwen3-8b,h100,vllm,fp8,8000,20,1,20,fp8,
qwen3-8b,h100,vllm,fp8,8000,20,1,20,auto,
qwen3-8b,h100,vllm,fp8,8000,20,1,20,auto,Evenly spaced arrivals";
    let rows = validate(table)["rows"].take();
    let figure = |row: usize, key: &str| number(&rows[row]["predicted"][key]);
    assert_eq!(rows[0]["predicted"], rows[1]["predicted"]);
    assert!(figure(2, "median_itl_ms") > figure(1, "median_itl_ms"));
    assert!(figure(2, "peak_running") > 1.0 && figure(3, "peak_running") == 1.0);
}

#[test]
fn each_unknown_label_is_named_with_the_rows_that_it_costs() {
    let table = "model,gpu,engine,precision,spec_decode,isl,osl,concurrency
qwen3-8b,h100,vllm,,,10,2,1
glm-9,h100,vllm,,,10,2,1
GLM-9,h100,vllm,,,10,2,2
qwen3-8b,mi300,vllm,,,10,2,1
qwen3-8b,h100,trtllm,,,10,2,1
qwen3-8b,h100,vllm,fp6,,10,2,1
qwen3-8b,h100,vllm,,mtp-eagle,10,2,1";
    let folder = TempDir::new().unwrap();
    let (code, stdout, stderr) = process(&format!(
        "validate {} --json",
        write(&folder, "a.csv", table)
    ));
    assert_eq!((code, stderr.lines().count()), (0, 5), "{stderr}");
    for (label, rows) in [
        ("glm-9", 2),
        ("mi300", 1),
        ("trtllm", 1),
        ("fp6", 1),
        ("mtp-eagle", 1),
    ] {
        let warning = format!("`{label}` is not known, which skips {rows} of the 7 rows");
        assert!(stderr.contains(&warning), "{stderr}");
    }
    let report: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(
        report["unknown_labels"][0],
        json!({"column": "model", "label": "glm-9", "rows": 2})
    );
}

/// A few requests each show whether a row's deployment can be simulated.
#[test]
#[ignore = "needs TWINFER_REFERENCE_DIR"]
fn nineteen_in_twenty_of_the_further_public_rows_are_predicted() {
    for name in ["inferencex", "disagg", "other"] {
        let table = reference(&format!("data/serving/more_{name}.csv"));
        let report = json(&format!(
            "validate {} --set workload.num_prompts=2",
            table.display()
        ));
        let rows = report["rows"].as_array().unwrap();
        let predicted = rows
            .iter()
            .filter(|row| row["predicted"].is_object())
            .count();
        assert!(20 * predicted >= 19 * rows.len(), "{name}: {predicted}");
    }
}

#[test]
#[ignore = "needs TWINFER_REFERENCE_DIR"]
fn the_public_runs_of_qwen35_with_drafts_are_predicted_on_each_gpu() {
    let [first, second, corrections] = ["measured", "more_other", "corrections"].map(|name| {
        reference(&format!("data/serving/{name}.csv"))
            .display()
            .to_string()
    });
    let report = json(&format!(
        "validate {first} {second} --corrections {corrections}"
    ));
    for (gpu, runs) in [("H100", 2), ("H200", 2), ("B200", 21)] {
        let is_wanted = |row: &&Value| {
            let deployment = row["deployment"].as_str().unwrap_or_default();
            deployment.starts_with(&format!("qwen3.5-397b-a17b on {gpu}"))
                && row["predicted"]["spec_decode_acceptance_length"].is_number()
        };
        let rows = report["rows"].as_array().unwrap().iter().filter(is_wanted);
        let errors: Vec<f64> = rows
            .map(|row| number(&row["errors"]["tpot"]).abs())
            .collect();
        assert_eq!(errors.len(), runs, "{gpu}");
        assert!(twinfer::metrics::Stats::of(errors).median < 0.15, "{gpu}");
    }
}
