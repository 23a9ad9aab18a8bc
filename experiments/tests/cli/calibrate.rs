//! Fitting overheads to measured runs, and testing such fits on what they left out.

use serde_json::json;

use super::validate::validate;
use super::*;

const MODELS: [&str; 4] = ["llama-3.1-8b", "qwen3-8b", "qwen3-14b", "qwen3-32b"];
const LOADS: [u32; 6] = [1, 2, 4, 8, 16, 32];

/// Runs of each of `MODELS` at each of `LOADS`, whose TPOT is so many times what the built-in profile predicts.
fn table_with(slowdowns: [f64; 4]) -> String {
    let mut rows = Vec::new();
    for (model, slowdown) in MODELS.into_iter().zip(slowdowns) {
        rows.extend(LOADS.map(|clients| (format!("{model},h100,vllm,200,20,{clients}"), slowdown)));
    }
    let header = "model,gpu,engine,isl,osl,concurrency";
    let plain: Vec<&str> = rows.iter().map(|(row, _)| row.as_str()).collect();
    let predicted = validate(format!("{header}\n{}", plain.join("\n")))["rows"].take();
    let mut table = format!("{header},tpot_mean_ms");
    for (index, (row, slowdown)) in rows.iter().enumerate() {
        let tpot = slowdown * number(&predicted[index]["predicted"]["mean_tpot_ms"]);
        table += &format!("\n{row},{tpot}");
    }
    table
}

fn cross_validate(slowdowns: [f64; 4], options: &str) -> Value {
    let folder = TempDir::new().unwrap();
    let file = write(&folder, "a.csv", table_with(slowdowns));
    json(&format!("validate {file} --cross-validate {options}"))
}

#[test]
fn a_left_out_group_is_predicted_from_the_others_and_never_from_itself() {
    let first_row = |slowdowns| cross_validate(slowdowns, "")["rows"][0]["predicted"].take();
    let plain = first_row([1.0; 4]);
    assert_eq!(first_row([1.5, 1.0, 1.0, 1.0]), plain);
    let tpot = number(&plain["mean_tpot_ms"]);
    assert_near(
        &first_row([1.0, 1.25, 1.25, 1.25])["mean_tpot_ms"],
        1.25 * tpot,
        0.05,
    );
}

#[test]
fn one_odd_group_does_not_move_the_others() {
    let error = |slowdowns| number(&cross_validate(slowdowns, "")["rows"][0]["errors"]["tpot"]);
    assert!((error([1.0, 2.0, 1.0, 1.0]) - error([1.0; 4])).abs() < 0.03);
}

#[test]
fn a_few_of_a_left_out_groups_own_runs_bring_the_others_near() {
    let report = cross_validate([1.5, 1.0, 1.0, 1.0], "--own-runs 3");
    let own = &report["groups"]["llama-3.1-8b"]["tpot"];
    assert_eq!(own["rows"], 3);
    assert!(number(&own["median_percent"]) < 5.0, "{own}");
}

#[test]
fn an_old_versions_slowness_is_not_charged_to_the_newest() {
    let mut table = "model,gpu,engine,isl,osl,concurrency,tpot_mean_ms,engine_version".to_owned();
    for (slowdown, version) in [(1.08, "0.15.0"), (1.0, "0.20.0")] {
        for row in table_with([slowdown; 4]).lines().skip(1) {
            table += &format!("\n{row},{version}");
        }
    }
    let folder = TempDir::new().unwrap();
    let out = folder.path().display();
    json(&format!(
        "calibrate --from-scratch --measured {} --out {out}",
        write(&folder, "a.csv", table)
    ));
    let tpot = |settings: &str| {
        let load = set(
            "workload.request_rate=inf workload.num_prompts=8 workload.input_len=200 workload.output_len=20",
        );
        json(&format!("simulate llama8b-h100{load}{}", set(settings)))["mean_tpot_ms"].take()
    };
    let newest = tpot(&format!("hardware.gpu={out}"));
    assert_near(&newest, number(&tpot("")), 0.03);
    let older = tpot(&format!("hardware.gpu={out} engine.version=0.15.0"));
    assert!(number(&older) > 1.03 * number(&newest), "{older} {newest}");
}

const SERVER: &str =
    "[model]\nname = 'qwen2.5-7b'\n[workload]\ninput_len = 500\noutput_len = 50\nnum_prompts = 40";

/// A folder with a result for each of `loads`, from a server that is 30% slower than the built-in profile says.
fn slow_results(loads: &[u32]) -> TempDir {
    let folder = TempDir::new().unwrap();
    let server = write(&folder, "server.toml", SERVER);
    for clients in loads {
        let simulated = json(&format!(
            "simulate {server} --set workload.max_concurrency={clients}"
        ));
        let slower = |key: &str| 1.3 * number(&simulated[key]);
        let result = json!({"completed": 40, "max_concurrency": clients, "total_input_tokens": 20000, "total_output_tokens": 2000,
            "mean_ttft_ms": slower("mean_ttft_ms"), "mean_tpot_ms": slower("mean_tpot_ms")});
        write(&folder, &format!("{clients}.json"), result.to_string());
    }
    folder
}

#[test]
fn a_users_results_from_several_folders_move_the_prediction_and_narrow_its_range() {
    let folders = [slow_results(&[1, 4]), slow_results(&[2, 8, 20])];
    let out = TempDir::new().unwrap();
    let [first, second, out] =
        [&folders[0], &folders[1], &out].map(|folder| folder.path().display().to_string());
    let fitted = json(&format!(
        "calibrate --measured {first} --measured {second} --out {out}"
    ));

    let simulate = |gpu: &str| {
        json(&format!(
            "simulate {first}/server.toml --set workload.max_concurrency=10 --set hardware.gpu={gpu}"
        ))
    };
    let [before, after] = ["h100", &out].map(simulate);
    assert_near(
        &after["mean_tpot_ms"],
        1.3 * number(&before["mean_tpot_ms"]),
        0.03,
    );
    let width = |run: &Value, key: &str| {
        number(&run["interval"][key][1]) / number(&run["interval"][key][0])
    };
    for key in ["mean_ttft_ms", "mean_tpot_ms", "output_throughput"] {
        assert!(width(&after, key) < width(&before, key), "{key}");
    }
    assert_eq!(after["evidence"]["grade"], "measured");
    assert!(
        after["evidence"]["reasons"][0]
            .as_str()
            .unwrap()
            .contains("5 runs")
    );

    // A dense model on one GPU under vLLM tells nothing of these.
    let built_in = json!(twinfer::scenario::load_profile("h100").unwrap().host);
    let hosts = &fitted["hosts"]["H100 SXM"];
    assert_eq!(hosts["sglang"], built_in["sglang"]);
    for constant in [
        "routing_factor",
        "all_reduce_factor",
        "gdn_prefill_micros",
        "draft_micros",
    ] {
        assert_eq!(
            hosts["vllm"][constant], built_in["vllm"][constant],
            "{constant}"
        );
    }
}

#[test]
fn a_calibration_vouches_only_for_what_its_runs_had() {
    let results = slow_results(&[1, 2]);
    let folders = [(); 2].map(|()| TempDir::new().unwrap());
    let [first, second, results] =
        [&folders[0], &folders[1], &results].map(|folder| folder.path().display().to_string());
    json(&format!("calibrate --measured {results} --out {first}"));
    let evidence = |settings: &str| {
        let options = set(&format!(
            "workload.max_concurrency=2 hardware.gpu={first} {settings}"
        ));
        json(&format!("simulate {results}/server.toml{options}"))["evidence"].to_string()
    };
    assert!(evidence("").contains(r#""measured""#));
    for (settings, words) in [
        ("engine.tensor_parallel_size=2", "TP2"),
        ("workload.max_concurrency=40", "40 requests at once"),
        ("workload.input_len=3000", "3050 tokens"),
        ("engine.version=0.12.0", "version 0.12.0"),
    ] {
        let evidence = evidence(settings);
        assert!(
            evidence.contains(r#""near""#) && evidence.contains(words),
            "{evidence}"
        );
    }

    let other = write(
        &folders[1],
        "a.csv",
        "model,gpu,engine,isl,osl,concurrency,tpot_mean_ms\nqwen3-8b,h100,vllm,100,20,1,20",
    );
    json(&format!(
        "calibrate --measured {other} --set hardware.gpu={first} --out {second}"
    ));
    let after_another = evidence(&format!("hardware.gpu={second}"));
    assert!(
        after_another.contains(r#""near""#) && after_another.contains("1 run of qwen3-8b"),
        "{after_another}"
    );
}

#[test]
fn tables_of_one_kernel_leave_the_other_kernel_models_as_they_are() {
    let folder = TempDir::new().unwrap();
    let mut table = "gemm_dtype,m,n,k,latency_ms".to_owned();
    for tokens in 1..=40 {
        table += &format!(
            "\nbfloat16,{},4096,4096,{}",
            8 * tokens,
            0.1 + 0.001 * f64::from(tokens)
        );
    }
    write(&folder, "gemm_vllm-0.24.0.csv", table);
    let out = folder.path().display();
    let report = json(&format!("calibrate --tables {out} --out {out}"));
    let [before, after] = ["h100".into(), out.to_string()]
        .map(|gpu| twinfer::scenario::load_profile(&gpu).unwrap().laws);
    let new: Vec<_> = after
        .iter()
        .filter(|model| !before.contains(model))
        .collect();
    assert_eq!((after.len(), new.len(), new[0].rows), (before.len(), 1, 40));
    assert_eq!(report["laws"].as_array().unwrap().len(), 1);
    assert_eq!(report["kept_laws"], before.len() - 1);
}
