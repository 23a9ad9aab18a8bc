//! The fewest GPUs, their price, and the worth of faster kernels.

use super::*;

const TRAFFIC: &str =
    "llama8b-h100 --set slo.ttft_ms=500 --set slo.tpot_ms=30 --set workload.num_prompts=100";
/// Short answers make a steady queue with few requests.
const BRIEF: &str =
    "workload.output_len=16 workload.input_len=2048 workload.request_rate=50 report.interval=false";

fn winners_point(sweep: &Value) -> &Value {
    &sweep["points"][sweep["winner"]["index"].as_u64().unwrap() as usize]
}

fn as_options(settings: &Value) -> String {
    let settings = settings.as_object().unwrap().iter();
    settings
        .map(|(key, value)| format!(" --set {key}={value}"))
        .collect()
}

#[test]
fn the_winner_is_the_safe_choice_and_meets_the_slo_on_other_seeds() {
    let traffic =
        format!("{TRAFFIC} --set workload.request_rate=200 --set workload.num_prompts=1000");
    let sweep = json(&format!("sweep {traffic} --fewest-gpus"));
    let [at_best, expected, safe] = ["at_best", "expected", "safe"]
        .map(|end| number(&sweep["winner"]["range"][end]["num_gpus"]));
    assert!(
        at_best < expected && expected < safe,
        "{at_best} {expected} {safe}"
    );
    let winner = winners_point(&sweep);
    assert_eq!(number(&winner["summary"]["num_gpus"]), safe);
    assert_eq!(winner["sizing"]["bound_by"], "TPOT");
    let sized = sweep["points"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|point| point["summary"].is_object());
    let sizes = Vec::from_iter(sized.map(|point| number(&point["summary"]["num_gpus"])));
    assert!(sizes.len() > 1 && sizes.is_sorted(), "{sizes:?}");

    let deployed = format!(
        "{traffic}{} --set workload.num_prompts=10000",
        as_options(&sweep["winner"]["settings"])
    );
    assert_eq!(
        json(&format!("plan {deployed}"))["commands"],
        sweep["winner"]["commands"]
    );
    for seed in [101, 102, 103] {
        let run = json(&format!("simulate {deployed} --set workload.seed={seed}"));
        assert!(number(&run["slo_attainment"]) > 0.99);
        assert!(number(&run["interval"]["mean_tpot_ms"][1]) < 30.0);
    }
}

#[test]
fn without_ranges_the_winner_is_the_smallest_that_any_search_finds() {
    let traffic = format!("{TRAFFIC}{}", set(BRIEF));
    let fewest = |options: &str| {
        winners_point(&json(&format!("sweep {traffic} --fewest-gpus {options}")))["summary"]["num_gpus"].clone()
    };
    let gpus = fewest("");
    assert_eq!(gpus, fewest("--set sweep.exhaustive=true"));
    let most_load = |gpus: f64| {
        number(
            &winners_point(&json(&format!(
                "sweep {traffic} --gpus {gpus} --set sweep.exhaustive=true"
            )))["max_load"],
        )
    };
    assert!(most_load(number(&gpus) - 1.0) < 50.0 && 50.0 <= most_load(number(&gpus)));
}

#[test]
fn with_prices_the_cheapest_wins_and_each_role_may_have_its_own_gpu() {
    // An L40S cannot decode within this TPOT, and is the cheaper for prefill.
    let traffic = format!("{TRAFFIC}{} --set slo.tpot_ms=9", set(BRIEF));
    let sweep = json(&format!(
        "sweep {traffic} --fewest-gpus --gpu-types h100=10,l40s=0.5 --set sweep.engine.tensor_parallel_size=[1]"
    ));
    let settings = &sweep["winner"]["settings"];
    assert_eq!(
        [&settings["prefill.gpu"], &settings["decode.gpu"]],
        ["l40s", "h100"]
    );
    let winner = winners_point(&sweep);
    let price =
        0.5 * number(&settings["prefill.replicas"]) + 10.0 * number(&settings["decode.replicas"]);
    assert_eq!(number(&winner["sizing"]["safe"]["cost"]), price);
    let millions_an_hour = number(&winner["summary"]["output_throughput"]) * 3600.0 / 1e6;
    assert_near(
        &winner["summary"]["cost_per_million_output_tokens"],
        price / millions_an_hour,
        1e-9,
    );
    assert!(
        sweep["points"]
            .to_string()
            .contains("its TPOT is over the SLO")
    );
}

#[test]
fn further_candidates_never_make_the_answer_dearer_and_a_role_keeps_its_own_gpu() {
    let traffic = format!(
        "sweep {TRAFFIC}{} --set report.interval=true --set slo.tpot_ms=12 --fewest-gpus --set sweep.engine.tensor_parallel_size=[1]",
        set(BRIEF)
    );
    let costs = |options: &str| {
        let range = json(&format!("{traffic} {options}"))["winner"]["range"].clone();
        ["expected", "safe"].map(|end| number(&range[end]["cost"]))
    };
    let few = costs("--gpu-types h100=3");
    let many = costs("--gpu-types h100=3,h200=3.1,l40s=1");
    assert!(many[0] <= few[0] && many[1] <= few[1], "{many:?} {few:?}");

    let pinned = json(&format!(
        "{traffic} --gpu-types h100,h200 --set prefill.gpu=h200 --set decode.replicas=1"
    ));
    let searched = format!("{} {}", pinned["points"], pinned["pruned"]);
    assert!(
        searched.contains(r#""prefill.gpu":"h200""#)
            && !searched.contains(r#""prefill.gpu":"h100""#),
        "{searched}"
    );
}

#[test]
fn a_search_gives_each_cause_of_infeasibility_one_line() {
    let traffic = format!(
        "{TRAFFIC}{} --set model.name=qwen3.5-122b-a10b-fp8 --set slo.ttft_ms=0.1",
        set(BRIEF)
    );
    let (code, text, _) = process(&format!(
        "sweep {traffic} --fewest-gpus --set workload.request_rate=1 --set sweep.engine.num_speculative_tokens=[0] --set sweep.engine.data_parallel_size=[1]"
    ));
    assert_eq!(code, 0);
    assert!(text.contains("No deployment meets the SLO"), "{text}");
    for cause in [
        "does not fit",
        "does not divide",
        "TTFT is over the SLO",
        "refuses a shard",
    ] {
        assert_eq!(text.matches(cause).count(), 1, "{cause}: {text}");
    }
    assert!(text.contains("to spend. Each of these was tried"), "{text}");
}

#[test]
fn sizing_needs_traffic_an_slo_and_every_price() {
    assert_refused("sweep llama8b-h100 --fewest-gpus", &["slo.ttft_ms"]);
    let line = format!("sweep {TRAFFIC} --fewest-gpus");
    assert_refused(
        &format!("{line} --set workload.request_rate=inf"),
        &["workload.request_rate"],
    );
    assert_refused(
        &format!("{line} --gpu-types h100=2,h200"),
        &["no price for `h200`"],
    );
    assert_refused(
        &format!("{line} --gpu-types h100=-1"),
        &["price_per_gpu_hour must be above 0"],
    );
    assert_refused(
        &format!("{line} --gpu-types h100,h2000"),
        &["`h2000`", "h200"],
    );
    assert_refused(
        "plan qwen35-h100-pd --set decode.price_per_gpu_hour=2",
        &["set prefill.price_per_gpu_hour too"],
    );
}

#[test]
fn each_role_runs_on_its_own_gpu_and_the_resolved_scenario_keeps_that() {
    let folder = TempDir::new().unwrap();
    let split = |prefill: &str, decode: &str| {
        format!(
            "simulate {TRAFFIC} --set prefill.gpu={prefill} --set decode.gpu={decode} --set workload.request_rate=0.1 --set workload.input_len=8000"
        )
    };
    let priced = format!(
        "{} --set hardware.price_per_gpu_hour={{h200=3,l40s=1}} --out {}",
        split("l40s", "h200"),
        folder.path().display()
    );
    let mixed = json(&priced);
    assert_near(
        &mixed["mean_prefill_ms"],
        number(&json(&split("l40s", "l40s"))["mean_prefill_ms"]),
        0.15,
    );
    assert_near(
        &mixed["mean_tpot_ms"],
        number(&json(&split("h200", "h200"))["mean_tpot_ms"]),
        0.02,
    );
    assert_near(
        &mixed["cost_per_million_output_tokens"],
        4.0 / (number(&mixed["output_throughput"]) * 3600e-6),
        1e-9,
    );
    assert_eq!(
        json(&format!(
            "simulate {}/resolved-scenario.toml",
            folder.path().display()
        )),
        mixed
    );
}

#[test]
fn a_speedup_scales_its_own_kind_of_operation_alone() {
    let times = |speedup: &str| {
        let load = set(
            "workload.request_rate=inf workload.num_prompts=16 workload.output_len=20 engine.num_speculative_tokens=0 report.interval=false",
        );
        let run = json(&format!("simulate qwen35-h100{load} {speedup}"));
        let shares = run["roles"]["combined"]["step_time_shares"].clone();
        let small = number(&shares["small_kernels"]);
        move |category: &str| number(&shares[category]) / small
    };
    let plain = times("");
    let kinds = [
        ("gemm", "gemm"),
        ("moe", "experts"),
        ("attention", "attention"),
        ("gdn", "gdn"),
        ("all_reduce", "communication"),
    ];
    for (kind, category) in kinds {
        let faster = times(&format!("--set hardware.speedup.{kind}=2"));
        for (_, other) in kinds {
            let expected = if other == category { 0.5 } else { 1.0 };
            assert!(
                (faster(other) / plain(other) - expected).abs() < 0.1,
                "{kind} {other}: {}",
                faster(other) / plain(other)
            );
        }
    }
    assert_refused(
        "plan --set hardware.speedup.mo=2",
        &["hardware.speedup.mo", "moe"],
    );
    assert_refused(
        "plan --set hardware.speedup={moe=0}",
        &["speedup.moe", "positive"],
    );
}

#[test]
fn kernels_are_ranked_by_the_load_that_doubling_their_speed_gains() {
    let traffic = format!("{TRAFFIC}{}", set(BRIEF));
    let sweep = json(&format!("sweep {traffic} --speedups"));
    let gains = sweep["speedups"].as_array().unwrap();
    assert_eq!(
        [&gains[0]["kind"], &gains[1]["kind"]],
        ["gemm", "attention"]
    );
    let doubled = json(&format!(
        "sweep {traffic} --max-load --set hardware.speedup={{gemm=2}}"
    ));
    assert_eq!(gains[0]["max_load"], doubled["points"][0]["max_load"]);
    assert!(number(&gains[0]["gain"]) > 0.5);
    // Llama on one GPU has none of the others.
    assert!(gains[2..].iter().all(|each| each["gain"] == 0.0));
}
