//! Tables of measured runs with their corrections and their servers' flags, and the results of benchmarks.

use proptest::prelude::*;
use proptest::sample::select;
use twinfer::report;
use twinfer::validate::Measurements;

use crate::damage::{damaged, edits, without_slashes};
use crate::harness::{fuzz, write};

const TABLES: &[&str] = &[
    "id,model,gpu,engine,engine_version,precision,tp,ep,spec_decode,accept_length,isl,osl,range_ratio,concurrency,\
     num_gpus,ttft_mean_ms,tpot_mean_ms,total_tok_s_per_gpu,distinct_prompts,enable_prefix_caching\n\
     1,qwen3.5-35b-a3b,h100,sglang,0.5.12,fp8,2,2,mtp2,2.1,64,8,0.8,4,4,30.5,9.4,100.3,2,true\n\
     2,qwen3-8b,h200,vllm,0.24.0,,1,,none,,32,4,,2,1,20,7,,,\n",
    "id;model;gpu;engine;mode;tp;dp;pp;prefill_tp;prefill_workers;decode_workers;isl;osl;request_rate;tok_s_per_user;source\n\
     1;qwen3-8b;h100;vllm;disaggregated;1;1;1;2;1;2;100;8;2,5;80;nvidia\n",
];
const CORRECTIONS: &str = "id,column,value\n1,isl,48\n2,tp,2\n1,gpu,h200\n";

const FLAGS: &[(&str, &str)] = &[
    (
        "vllm",
        "vllm serve m -tp 2 -dp 1 -pp 1 --max-model-len 32k --max-num-seqs=64 --max-num-batched-tokens 8K \
        --gpu-memory-utilization 0.9 --block-size 16 --kv-offloading-size 8 --long-prefill-token-threshold 64 \
        --speculative-config '{\"method\": \"mtp\", \"num_speculative_tokens\": 2}' -cc.max_cudagraph_capture_size 48",
    ),
    (
        "sglang",
        "--tp 4 --dp-size 2 --enable-dp-attention --ep-size 4 --pp-size 1 --mem-fraction-static 0.75 --page-size 1 \
        --max-running-requests 64 --chunked-prefill-size 8192 --cuda-graph-max-bs <concurrency> --max-mamba-cache-size 90 \
        --context-length <isl+osl+20> --speculative-num-steps 2 --stream-interval 50 --scheduler-recv-interval 4",
    ),
];

const RESULTS: &[&str] = &[
    r#"{"backend": "sglang", "dataset_name": "random", "request_rate": Infinity, "max_concurrency": null,
"random_input_len": 64, "random_output_len": 8, "random_range_ratio": 0.5, "completed": 8,
"output_throughput": 2051.3, "mean_e2e_latency_ms": 271.8, "median_ttft_ms": 61.3, "median_itl_ms": 12.48}"#,
    r#"{"model_id": "qwen3-8b", "num_prompts": 10, "request_rate": "inf", "burstiness": 1.0, "max_concurrency": 4,
"completed": 10, "total_input_tokens": 640, "total_output_tokens": 80,
"mean_ttft_ms": 20.5, "median_tpot_ms": 7.25, "total_token_throughput": 900}"#,
];

/// Predicts two short requests of each run, and reports on them. Returns the number of runs.
fn validate(measurements: Measurements) -> twinfer::Result<usize> {
    let validation = measurements
        .set("workload.num_prompts", 2)?
        .set("workload.max_tokens", 4)?
        .validate();
    report::validation(&validation, None)?;
    Ok(validation.rows.len())
}

#[test]
fn a_table_of_runs_is_refused_or_has_each_of_its_rows_predicted_or_skipped() {
    let inputs = (select(TABLES), edits(), any::<bool>());
    fuzz(
        "measured",
        inputs,
        &[".csv"],
        |folder, (valid, edits, is_in_corrections)| {
            let mut texts = [valid, CORRECTIONS].map(|text| text.as_bytes().to_vec());
            if is_in_corrections {
                texts[1] = without_slashes(damaged(CORRECTIONS, &edits));
            } else {
                texts[0] = without_slashes(damaged(valid, &edits));
            }
            let table = write(folder, "runs.csv", &texts[0]);
            let corrections = write(folder, "corrections.csv", &texts[1]);
            let runs = validate(Measurements::read_all(&[table], None, Some(&corrections))?)?;

            let text = String::from_utf8_lossy(&texts[0]);
            let under_header = text.lines().skip_while(|line| !line.contains("isl"));
            let rows = under_header.filter(|line| line.contains("qwen3") && !line.contains("isl"));
            assert!(runs >= rows.count());
            Ok(())
        },
    );
}

#[test]
fn any_flags_give_a_prediction_or_a_reason() {
    fuzz(
        "flags",
        (select(FLAGS), edits()),
        &[],
        |folder, ((engine, valid), edits)| {
            let flags = without_slashes(damaged(valid, &edits));
            let cell = String::from_utf8_lossy(&flags).replace('"', "\"\"");
            let table = format!(
                "model,gpu,engine,isl,osl,concurrency,tpot_mean_ms,flags\nqwen3.5-35b-a3b,h100,{engine},64,4,2,9,\"{cell}\""
            );
            let measurements = Measurements::read(write(folder, "runs.csv", table), None);
            assert_eq!(validate(measurements.unwrap()).unwrap(), 1);
            Ok(())
        },
    );
}

#[test]
fn a_benchmarks_result_is_refused_or_predicted() {
    fuzz(
        "bench-results",
        (select(RESULTS), edits()),
        &["result.json"],
        |folder, (valid, edits)| {
            write(folder, "server.toml", "model.name = 'qwen3-8b'");
            let file = write(
                folder,
                "result.json",
                without_slashes(damaged(valid, &edits)),
            );
            validate(Measurements::read(file, None)?).map(drop)
        },
    );
}
