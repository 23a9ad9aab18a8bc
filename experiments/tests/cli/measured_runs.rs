//! What `validate` makes of tables, flags and the benchmark tools' result files.

use serde_json::json;

use super::validate::validate;
use super::*;

/// The predictions for rows that add the `columns` to a small run of Qwen3-8B or `model`.
fn predictions(model: &str, engine: &str, columns: &str, rows: &[&str]) -> Vec<Value> {
    let mut table = format!("model,gpu,engine,isl,osl,concurrency,{columns}");
    for row in rows {
        table += &format!("\n{model},h100,{engine},500,20,4,{row}");
    }
    let rows = validate(table)["rows"].take();
    let predicted = |row: &Value| {
        assert!(row["predicted"].is_object(), "{row}");
        row["predicted"].clone()
    };
    rows.as_array().unwrap().iter().map(predicted).collect()
}

#[test]
fn each_misread_flag_is_predicted_like_its_plain_twin() {
    let rows = json(&format!("validate {CASES}/flags-misread/runs.csv"))["rows"].take();
    let rows = rows.as_array().unwrap();
    assert_eq!(rows.len(), 16);
    for twins in rows.chunks(2) {
        assert!(twins[0]["predicted"].is_object(), "{}", twins[0]);
        assert_eq!(
            twins[0]["predicted"], twins[1]["predicted"],
            "{}",
            twins[0]["id"]
        );
    }
}

#[test]
fn other_spellings_of_a_flag_mean_the_same() {
    let sglang = [
        [
            "--max-running-requests 4 --tp-size 2 --attn-dp-size 2",
            "--dp 2 --enable-dp-attention --tp=2 --max-running 4",
        ],
        ["--chunked-prefill-size 1Ki", "--chunked_prefill_size 1024"],
        ["--chunked-prefill-size -1", "--chunked-prefill-size 16384"],
        [
            "--tp 2 --ep 2",
            "--tensor-parallel-size 2 --expert-parallel-size 2",
        ],
    ];
    let vllm = [
        [
            "-tp 2 -ep",
            "--tensor-parallel-size 2 --enable-expert-parallel",
        ],
        [
            "--max-num-batched-tokens 1K",
            "--max-num-batched-tokens 9 --max-num-batched-tokens 1024",
        ],
        ["--max-num-batched-tokens 0.6k", "--max-num-batched 600"],
        [
            "-cc.cudagraph_mode=NONE",
            "--compilation-config '{\"cudagraph_mode\":\"NONE\"}'",
        ],
        [
            "--speculative-config.num_speculative_tokens 2",
            "-sc '{\"num_speculative_tokens\":2}'",
        ],
    ];
    for (engine, pairs) in [("sglang", &sglang[..]), ("vllm", &vllm[..])] {
        for [one, other] in pairs {
            let rows =
                [one, other, &"--max-num-batched-tokens 700"].map(|flags| format!("fp8,{flags}"));
            let all = predictions(
                "qwen3.5-35b-a3b",
                engine,
                "precision,flags",
                &rows.each_ref().map(String::as_str),
            );
            assert_eq!(all[0], all[1], "{one}");
            assert_ne!(all[0], all[2], "{one}");
        }
    }
}

#[test]
fn replicas_follow_from_the_gpus_and_the_flags_together() {
    let all = predictions(
        "qwen3-8b",
        "sglang",
        "num_gpus,flags",
        &["4,--tp 2", ",--tp 2 --dp 2"],
    );
    assert_eq!(all[0], all[1]);
    assert_eq!(all[0]["roles"]["combined"]["topology"], "2 x TP2");
}

#[test]
fn a_rows_version_may_be_stated_or_follow_from_its_day() {
    let rows = [
        "v0.5.8.post1,,,",
        "nightly-dev-20260216-d3bae71e,,,",
        ",2026-02-01,,",
        ",13.02.2026,,",
        ",,under SGLang 0.5.8,",
        "0.5.9,,,",
        ",,,a blog",
        ",,,",
    ];
    let all = predictions(
        "qwen3-8b",
        "sglang",
        "engine_version,date,notes,source",
        &rows,
    );
    assert!(all[1..5].iter().all(|each| *each == all[0]));
    assert_eq!(all[5], all[6]);
    assert!(all[5] != all[0] && all[7] != all[0] && all[7] != all[5]);
}

#[test]
fn a_rows_drafts_and_their_acceptance_are_followed() {
    let rows = ["fp8,mtp,1,", "fp8,mtp1,,", "fp8,mtp,1,1.2"];
    let all = predictions(
        "qwen3.5-35b-a3b",
        "vllm",
        "precision,spec_decode,mtp_tokens,accept_length",
        &rows,
    );
    assert_eq!(all[0], all[1]);
    assert_near(&all[2]["spec_decode_acceptance_length"], 1.2, 0.05);
}

#[test]
fn prompts_that_come_again_hit_the_prefix_cache_if_it_is_on() {
    let all = predictions(
        "qwen3-8b",
        "vllm",
        "distinct_prompts,enable_prefix_caching",
        &["2,TRUE", "2,no", ",true"],
    );
    let hits = |row: usize| number(&all[row]["prefix_hit_rate"]);
    assert!(hits(0) > 0.85 && hits(1) == 0.0 && hits(2) == 0.0);
}

#[test]
fn a_median_is_compared_with_a_median_and_doubtful_figures_do_not_count() {
    let report = validate(
        "model,gpu,engine,isl,osl,concurrency,ttft_p50_ms,tpot_p50_ms,caveats
qwen3-8b,h100,vllm,2000,20,16,100,10,
qwen3-8b,h100,vllm,2000,20,16,100,10,burst;cold_start
qwen3-8b,h100,vllm,2000,20,16,100,10,Outlier",
    );
    let row = &report["rows"][0];
    assert_near(
        &row["errors"]["ttft"],
        number(&row["predicted"]["median_ttft_ms"]) / 100.0 - 1.0,
        1e-9,
    );
    let all = &report["groups"]["all"];
    assert_eq!([&all["ttft"]["rows"], &all["tpot"]["rows"]], [1, 2]);
}

#[test]
fn corrections_replace_cells_and_add_columns() {
    let folder = TempDir::new().unwrap();
    let table = "id,model,gpu,engine,isl,osl,concurrency,tp\na,qwen3-8b,h100,vllm,500,20,4,8\nb,qwen3-8b,h100,vllm,500,20,4,8";
    let table = write(&folder, "a.csv", table);
    let with = |corrections: &str| {
        format!(
            "validate {table} --corrections {}",
            write(&folder, "b.csv", corrections)
        )
    };

    let rows = json(&with("ID;Column;Value\na;TP;2\na;num_prompts;7"))["rows"].take();
    let figures =
        |row: usize| ["num_gpus", "completed"].map(|key| number(&rows[row]["predicted"][key]));
    assert_eq!([figures(0), figures(1)], [[2.0, 7.0], [8.0, 40.0]]);

    assert_refused(
        &with("id,column,value\na,tp,2\na,tp,4"),
        &["b.csv", "line 3", "line 2"],
    );
    assert_refused(
        &with("id,column,value\na,tp,two"),
        &["corrections", "line 2", "two"],
    );
    assert!(process(&with("id,column,value\nc,tp,2")).2.contains("`c`"));
    assert!(
        process(&with("id,column,value\na,tpp,2"))
            .2
            .contains("`tpp`")
    );
    assert_refused(&format!("validate {table} {table}"), &["given twice"]);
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
fn sglangs_unlimited_rate_sends_every_request_at_once() {
    let rows = json(&format!("validate {CASES}/bench-sglang-infinity"))["rows"].take();
    let [row] = &rows.as_array().unwrap()[..] else {
        panic!("{rows}")
    };
    assert_eq!(row["predicted"]["completed"], 800);
    assert!(number(&row["predicted"]["peak_running"]) > 300.0);
}

#[test]
fn sglangs_results_are_compared_on_the_figures_that_they_have() {
    for path in ["bench-sglang-online", "bench-sglang-online/online.jsonl"] {
        let rows = json(&format!("validate {CASES}/{path}"))["rows"].take();
        assert_eq!(rows.as_array().unwrap().len(), 3);
        let measured = json!({"median_ttft_ms": 85.75, "output_throughput": 537.4, "median_itl_ms": 13.64, "mean_e2el_ms": 7840.6});
        assert_eq!(rows[0]["measured"], measured);
        assert!(
            ["ttft", "itl", "e2el", "throughput"]
                .iter()
                .all(|key| rows[2]["errors"][key].is_number())
        );
        // Lengths run from 1 to 1,024, and so do the times of whole requests.
        let predicted = &rows[0]["predicted"];
        assert!(number(&predicted["std_e2el_ms"]) > 0.4 * number(&predicted["mean_e2el_ms"]));
    }
}

#[test]
fn a_results_own_model_and_lengths_go_before_the_scenarios() {
    let folder = TempDir::new().unwrap();
    write(
        &folder,
        "server.toml",
        "[model]\nname = 'llama-3.1-8b'\n[workload]\ninput_len = [1, 8000]",
    );
    for (file, model) in [("a.json", "Qwen/Qwen3-14B"), ("b.json", "chat")] {
        let result = json!({"model_id": model, "completed": 4, "total_input_tokens": 400, "total_output_tokens": 40, "mean_tpot_ms": 7.0});
        write(&folder, file, result.to_string());
    }
    let rows = json(&format!("validate {}", folder.path().display()))["rows"].take();
    assert!(
        rows[0]["deployment"]
            .as_str()
            .unwrap()
            .starts_with("qwen3-14b")
    );
    assert!(
        rows[1]["deployment"]
            .as_str()
            .unwrap()
            .starts_with("llama-3.1-8b")
    );
    assert_eq!(rows[0]["predicted"]["total_input_tokens"], 400);
}

#[test]
fn a_result_with_nothing_to_compare_is_refused() {
    let folder = TempDir::new().unwrap();
    write(&folder, "server.toml", "[model]\nname = 'llama-3.1-8b'");
    write(
        &folder,
        "a.json",
        r#"{"completed": 4, "total_input_tokens": 400, "total_output_tokens": 40, "mean_tpot_ms": "inf", "mean_ttft_ms": NaN}"#,
    );
    assert_refused(
        &format!("validate {}", folder.path().display()),
        &["a.json", "no TTFT"],
    );
}

#[test]
fn a_results_numbers_may_be_text_but_a_rate_must_be_a_number() {
    let folder = TempDir::new().unwrap();
    write(&folder, "server.toml", "[model]\nname = 'llama-3.1-8b'");
    for (file, ratio, rate) in [
        ("a.json", json!(0.5), json!(2)),
        ("b.json", json!("0.5"), json!("2")),
        ("c.json", json!(0.5), json!("n/a")),
    ] {
        let result = json!({"dataset_name": "random", "random_input_len": 100, "random_output_len": 20, "random_range_ratio": ratio,
            "request_rate": rate, "completed": 4, "median_ttft_ms": 7.0});
        write(&folder, file, result.to_string());
    }
    let rows = json(&format!("validate {}", folder.path().display()))["rows"].take();
    assert!(rows[0]["predicted"].is_object() && rows[0]["predicted"] == rows[1]["predicted"]);
    assert!(
        rows[2]["skipped"]
            .as_str()
            .unwrap()
            .contains("request_rate")
    );
}

/// The folders `monday` and `tuesday`, each with a scenario and one result, `run.json`.
fn two_days() -> TempDir {
    let folder = TempDir::new().unwrap();
    let result = json!({"completed": 2, "total_input_tokens": 200, "total_output_tokens": 8, "mean_ttft_ms": 20});
    for day in ["monday", "tuesday"] {
        std::fs::create_dir(folder.path().join(day)).unwrap();
        write(&folder, &format!("{day}/run.json"), result.to_string());
        write(
            &folder,
            &format!("{day}/server.toml"),
            "model.name = 'qwen3-8b'",
        );
    }
    folder
}

#[test]
fn no_file_counts_twice_however_it_is_named() {
    let folder = two_days();
    let root = folder.path().display();
    std::os::unix::fs::symlink("monday", folder.path().join("latest")).unwrap();
    write(
        &folder,
        "runs.csv",
        "model,gpu,engine,isl,osl,concurrency\nqwen3-8b,h100,vllm,9,2,1",
    );
    for (first, again) in [
        ("monday", "monday/"),
        ("monday", "monday/run.json"),
        ("monday/run.json", "tuesday/../monday"),
        ("monday", "latest"),
        ("runs.csv", "monday/../runs.csv"),
    ] {
        let line = format!("validate {root}/{first} {root}/{again}");
        assert_refused(&line, &[again, "given twice"]);
    }
}

#[test]
fn results_of_one_name_are_told_apart_by_their_folders() {
    let folder = two_days();
    let root = folder.path().display();
    let [monday, tuesday] = ["monday", "tuesday"].map(|day| format!("{root}/{day}/run.json"));
    for paths in [
        format!("{monday} {tuesday}"),
        format!("{root}/monday {tuesday}"),
    ] {
        let rows = &json(&format!("validate {paths}"))["rows"];
        assert_eq!(
            [&rows[0]["id"], &rows[1]["id"]],
            [&json!(monday), &json!(tuesday)]
        );
    }
}

#[test]
fn a_scenario_without_results_is_warned_of() {
    let (code, _, log) = process("validate --scenario llama8b-h100 --set workload.num_prompts=2");
    assert!(
        code == 0 && log.contains("--scenario does nothing"),
        "{log}"
    );
}
