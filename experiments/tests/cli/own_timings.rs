//! Calibrating one operation on a plain table of timings.

use std::sync::Arc;

use twinfer::{Scenario, ScenarioBuilder};
use twinfer_model::Op;
use twinfer_sim::CostModel;

use super::*;

/// What the cost model gives the routed experts of the default scenario on this GPU.
fn experts_micros(gpu: &str, tokens: u32) -> f64 {
    let scenario: Scenario = ScenarioBuilder::load("qwen35-h100")
        .unwrap()
        .gpu(gpu)
        .build()
        .unwrap();
    let deployment = scenario.deploy().unwrap();
    let shard = &deployment.groups[0].shard;
    let mut shape = twinfer::StepShape::default();
    shape.push(twinfer::Chunk { start: 0, tokens }, 1);
    let (experts, _) = shard
        .operations(&shape)
        .into_iter()
        .find(|(op, _)| matches!(op, Op::Experts { .. }))
        .unwrap();
    // With no overheads of a step, an operation takes what its benchmark would.
    let cost = CostModel::new(
        shard,
        scenario.engine(),
        Arc::new(scenario.profile().clone()),
    );
    cost.with_host(Default::default()).op_micros(&experts)
}

#[test]
fn a_kernel_model_follows_the_timings_and_keeps_its_form_between_and_beyond_them() {
    let folder = TempDir::new().unwrap();
    let factor = |tokens: u32| if tokens < 100 { 1.5 } else { 3.0 };
    let mut table = "My MoE kernel\nTokens;Time (ms)\n".to_owned();
    for tokens in [1, 4, 16, 512, 2048, 8192] {
        table += &format!(
            "{tokens};{}\n",
            factor(tokens) * experts_micros("h100", tokens) / 1e3
        );
    }
    let out = folder.path().display().to_string();
    let report = json(&format!(
        "calibrate --timings {} --op moe --out {out}",
        write(&folder, "moe.csv", table)
    ));
    assert_eq!(report["laws"][0]["rows"], 6);
    for tokens in [1, 8, 16, 512, 1000, 8192, 30000] {
        let ratio = experts_micros(&out, tokens) / experts_micros("h100", tokens);
        assert!(
            (ratio / factor(tokens) - 1.0).abs() < 0.1,
            "{tokens}: {ratio}"
        );
    }
}

#[test]
fn each_operation_has_its_columns_and_slow_timings_slow_its_share_of_a_step() {
    let folder = TempDir::new().unwrap();
    let out = folder.path().display();
    let load = set(
        "workload.num_prompts=4 workload.output_len=8 engine.num_speculative_tokens=0 report.interval=false",
    );
    for (op, columns, other_cells, category) in [
        ("gemm", "m,n,k", "4096,4096,", "gemm"),
        (
            "attention_decode",
            "batch_size,context",
            "1024,",
            "attention",
        ),
        ("attention_prefill", "tokens", "", "attention"),
        ("gdn_decode", "batch_size", "", "gdn"),
        ("gdn_prefill", "tokens,batch_size", "1,", "gdn"),
        ("all_reduce", "bytes", "", "communication"),
    ] {
        let rows = [2, 64, 1024]
            .map(|size| format!("{size},{other_cells}90000\n"))
            .concat();
        let table = write(&folder, "t.csv", format!("{columns},time_us\n{rows}"));
        json(&format!(
            "calibrate --timings {table} --op {op} --out {out}"
        ));
        let run = json(&format!("simulate{load} --set hardware.gpu={out}"));
        assert!(
            number(&run["roles"]["combined"]["step_time_shares"][category]) > 0.5,
            "{op}"
        );
    }
}

#[test]
fn times_in_the_wrong_unit_get_a_warning() {
    let folder = TempDir::new().unwrap();
    for (column, is_warned_of) in [("time_us", false), ("time_ms", true)] {
        let rows =
            [1, 64, 4096].map(|tokens| format!("{tokens},{}\n", experts_micros("h100", tokens)));
        let table = write(
            &folder,
            "moe.csv",
            format!("tokens,{column}\n{}", rows.concat()),
        );
        let (_, _, warnings) = process(&format!(
            "calibrate --timings {table} --op moe --out {}/{column}",
            folder.path().display()
        ));
        assert_eq!(
            warnings.contains("check their unit"),
            is_warned_of,
            "{warnings}"
        );
    }
}

#[test]
fn a_table_that_is_too_small_to_fit_is_refused() {
    let folder = TempDir::new().unwrap();
    let out = folder.path().display();
    let timings = |text: &str| {
        format!(
            "calibrate --timings {} --op moe --out {out}",
            write(&folder, "t.csv", text)
        )
    };
    assert_refused(
        &timings("tokens,time_us\n1,9\n2,9"),
        &["t.csv", "too small to fit", "2 rows", "at least 3"],
    );
    assert_refused(&timings("tokens,seconds\n1,9"), &["t.csv", "time_us"]);
    assert_refused(&timings("tokens,time_us\n1,0"), &["line 2", "time_us"]);
    assert_refused(
        &format!("{} llama8b-h100", timings("tokens,time_us\n1,9")),
        &["no such operation"],
    );

    write(
        &folder,
        "gemm_vllm-1.csv",
        "gemm_dtype,m,n,k,latency_ms\nbfloat16,1,64,64,0.01",
    );
    assert_refused(
        &format!("calibrate --tables {out} --out {out}"),
        &["too small to fit", "1 row of", "at least 3"],
    );
    assert!(!folder.path().join("profile.toml").exists());

    let runs = write(
        &folder,
        "runs.csv",
        "model,gpu,engine,isl,osl,concurrency,tpot_mean_ms\nqwen3-8b,h100,vllm,9,9,2,7.5",
    );
    assert_refused(
        &format!("validate {runs} --cross-validate"),
        &["too small to fit"],
    );
}
