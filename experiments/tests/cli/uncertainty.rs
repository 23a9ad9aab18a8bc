//! Intervals, grades, ties, and the first screen of `simulate`.

use super::*;

const KEYS: [&str; 3] = ["mean_ttft_ms", "mean_tpot_ms", "output_throughput"];

fn llama(settings: &str) -> Value {
    json(&format!(
        "simulate llama8b-h100 --set workload.num_prompts=600{}",
        set(settings)
    ))
}

/// The high end of a figure's range over the low end.
fn width(summary: &Value, key: &str) -> f64 {
    number(&summary["interval"][key][1]) / number(&summary["interval"][key][0])
}

fn assert_ranges_hold_figures(summary: &Value) {
    for key in KEYS {
        let [low, high] = [0, 1].map(|end| number(&summary["interval"][key][end]));
        assert!(
            low < high && (low..=high).contains(&number(&summary[key])),
            "{key}: {summary}"
        );
    }
}

#[test]
fn ranges_hold_their_figures_and_turning_them_off_changes_nothing_else() {
    for load in [
        "workload.request_rate=5",
        "workload.request_rate=inf workload.max_concurrency=16",
    ] {
        let mut with = llama(load);
        assert_ranges_hold_figures(&with);
        with.as_object_mut().unwrap().shift_remove("interval");
        assert_eq!(with, llama(&format!("{load} report.interval=false")));
    }
}

#[test]
fn near_saturation_the_queue_widens_the_ranges() {
    let [idle, busy] = [1, 24].map(|rate| llama(&format!("workload.request_rate={rate}")));
    assert!(width(&busy, "mean_ttft_ms") > 2.0 * width(&idle, "mean_ttft_ms"));
    assert!(width(&busy, "mean_tpot_ms") > 1.5 * width(&idle, "mean_tpot_ms"));
    assert!(width(&idle, "output_throughput") < 1.01 && width(&busy, "output_throughput") > 1.1);
}

#[test]
fn the_grade_follows_the_distance_from_measured_serving() {
    let qwen = |settings: &str| {
        let load = set("workload.request_rate=inf workload.num_prompts=8");
        json(&format!("simulate{load}{}", set(settings)))
    };
    let cases = [
        (
            "engine.preset=sglang",
            "measured",
            "32 runs of qwen3.5-397b-a17b on H100",
        ),
        (
            "engine.preset=sglang model.name=qwen3.5-122b-a10b",
            "near",
            "no SGLang run of qwen3.5-122b-a10b",
        ),
        (
            "engine.preset=sglang engine.version=0.5.9",
            "near",
            "version 0.5.9",
        ),
        (
            "engine.preset=sglang engine.version=0.4.0",
            "extrapolated",
            "begin at version",
        ),
        (
            "engine.preset=sglang engine.pipeline_parallel_size=2",
            "extrapolated",
            "pipeline stages",
        ),
        (
            "engine.preset=sglang workload.input_len=60000",
            "extrapolated",
            "requests of up to",
        ),
        (
            "engine.preset=sglang engine.cudagraph_mode=none",
            "extrapolated",
            "graphs turned off",
        ),
        (
            "engine.preset=sglang hardware.link_gb_per_s=1",
            "extrapolated",
            "links of another speed",
        ),
        (
            "engine.preset=sglang engine.tensor_parallel_size=4 hardware.gpu=h200 engine.version=0.5.9",
            "near",
            "TP4",
        ),
        (
            "engine.preset=vllm",
            "extrapolated",
            "vLLM runs of a hybrid MoE model",
        ),
    ];
    let mut widths = Vec::new();
    for (settings, grade, words) in cases {
        let summary = qwen(settings);
        let evidence = &summary["evidence"];
        assert!(
            evidence["grade"] == grade && evidence["reasons"].to_string().contains(words),
            "{settings}: {evidence}"
        );
        widths.push(width(&summary, "mean_tpot_ms"));
    }
    assert!(widths[0] < widths[1] && widths[1] < widths[3], "{widths:?}");
}

#[test]
fn a_group_that_the_fit_misses_is_not_called_measured() {
    let settings = "model.name=kimi-k2.5 model.quantization=nvfp4 hardware.gpu=b200 engine.preset=sglang engine.version=0.5.9 \
        engine.tensor_parallel_size=4 engine.mem_fraction_static=0.9 engine.max_model_len=4096 workload.num_prompts=4";
    let evidence = llama(settings)["evidence"].take();
    assert!(
        evidence["grade"] == "extrapolated"
            && evidence["reasons"].to_string().contains("does not explain"),
        "{evidence}"
    );
}

#[test]
fn a_profile_without_a_track_record_is_extrapolated_and_still_gives_ranges() {
    let mut profile = twinfer::scenario::load_profile("h100").unwrap();
    profile.track_record = Default::default();
    let folder = TempDir::new().unwrap();
    let summary = llama(&format!(
        "hardware.gpu={}",
        write(&folder, "a.toml", profile.to_toml())
    ));
    assert_eq!(summary["evidence"]["grade"], "extrapolated");
    assert_ranges_hold_figures(&summary);
}

#[test]
fn a_version_is_read_as_people_type_it() {
    let tpot =
        |version: &str| llama(&format!("report.interval=false {version}"))["mean_tpot_ms"].take();
    assert_eq!(tpot("engine.version=0.12"), tpot("engine.version=v0.12.0"));
    assert_ne!(tpot("engine.version=0.12"), tpot(""));
    assert_eq!(tpot("engine.version=0.35.0"), tpot(""));
    assert_refused(
        "simulate --set engine.version=0.20",
        &["engine.version", "0.20.0"],
    );
    assert_refused(
        "simulate --set engine.version=latest",
        &["engine.version", "latest"],
    );
}

#[test]
fn the_headline_differs_little_between_the_presets() {
    let tpot = |preset: &str| {
        let load = set(
            "workload.request_rate=inf workload.max_concurrency=64 workload.num_prompts=320 workload.output_len=1024",
        );
        number(&json(&format!("simulate{load} --set engine.preset={preset}"))["mean_tpot_ms"])
    };
    assert!((tpot("vllm") / tpot("sglang")).ln().abs() < 1.35f64.ln());
}

#[test]
fn the_first_screen_answers_and_the_built_in_scenario_meets_its_slo() {
    let folder = TempDir::new().unwrap();
    let (_, text, _) = process(&format!("simulate --out {}", folder.path().display()));
    let expected = [
        ("Throughput", "80% range"),
        ("Mean TTFT", "80% range"),
        ("Mean TPOT", "80% range"),
        ("SLO", " met:"),
        ("Bound by", "requests/s that are sent"),
        ("Evidence", "extrapolated"),
    ];
    for (line, (label, words)) in text.lines().skip(1).zip(expected) {
        assert!(line.starts_with(label) && line.contains(words), "{line}");
    }
    assert!(
        std::fs::read_to_string(folder.path().join("latency.svg"))
            .unwrap()
            .contains("80% range")
    );
}

#[test]
fn the_first_screen_names_what_binds() {
    let split = "prefill.replicas=1 decode.replicas=1";
    for (settings, words) in [
        ("engine.max_num_seqs=4", "max_num_seqs"),
        (
            "engine.max_num_seqs=4 workload.request_rate=1",
            "1.00 requests/s that are sent",
        ),
        (
            "workload.request_rate=1000 workload.num_prompts=20",
            "the time of a step",
        ),
        (
            "engine.num_gpu_blocks_override=200 engine.max_model_len=2000",
            "the memory for attention KV",
        ),
        ("workload.max_concurrency=8", "a concurrency of 8"),
        (
            "engine.replicas=4 workload.num_prompts=8 workload.output_len=[1,1000]",
            "the time of a step",
        ),
        (
            "model.name=qwen3-0.6b workload.input_len=8 workload.max_concurrency=300",
            "cannot stream",
        ),
        (
            &format!("{split} workload.output_len=4"),
            "the prefill workers",
        ),
        (
            &format!("{split} workload.max_concurrency=1 workload.num_prompts=4"),
            "a concurrency of 1",
        ),
    ] {
        let load = set("workload.request_rate=inf workload.num_prompts=600");
        let (_, text, errors) = process(&format!("simulate llama8b-h100{load}{}", set(settings)));
        let line = text
            .lines()
            .find(|line| line.starts_with("Bound by"))
            .expect(&errors);
        assert!(line.contains(words), "{settings}: {line}");
    }
}

#[test]
fn a_search_gives_its_capacity_as_a_range_and_marks_ties() {
    let folder = TempDir::new().unwrap();
    let scenario = "[model]\nname = 'llama-3.1-8b'\n[workload]\nnum_prompts = 200\noutput_len = 64\n[slo]\nttft_ms = 200\ntpot_ms = 15
[sweep]\ngpus = 2\n'engine.max_num_seqs' = [1, 200, 256]";
    let search = format!("sweep {}", write(&folder, "a.toml", scenario));
    let report = json(&search);
    let points = report["points"].as_array().unwrap();
    let winner = &points[number(&report["winner"]["index"]) as usize];
    let load = number(&winner["max_load"]);
    let [low, high] = [0, 1].map(|end| number(&winner["max_load_interval"][end]));
    assert!(low < 0.95 * load && high > 1.05 * load, "{winner}");
    assert_ranges_hold_figures(&winner["summary"]);

    // The limits of 200 and 256 requests are never reached, and that of 1 always.
    let tied: Vec<&Value> = points
        .iter()
        .filter(|point| point["tied"] == true)
        .collect();
    assert!(
        tied.iter()
            .any(|point| point["max_load"] == winner["max_load"])
    );
    assert!(
        tied.iter()
            .all(|point| point["settings"]["engine.max_num_seqs"] != 1)
    );
    assert_eq!(
        report["winner"]["tied"].as_array().unwrap().len(),
        tied.len()
    );
    assert!(process(&search).1.contains("tied with it"));
}

#[test]
fn a_sweeps_points_have_ranges_and_its_front_a_band() {
    let folder = TempDir::new().unwrap();
    let out = folder.path().display();
    let axis = set("workload.num_prompts=100 sweep.workload.request_rate=[5,20,40]");
    let report = json(&format!("sweep llama8b-h100 --seeds 2 --out {out}{axis}"));
    for point in report["points"].as_array().unwrap() {
        assert_ranges_hold_figures(&point["summary"]);
    }
    assert!(
        std::fs::read_to_string(folder.path().join("pareto.svg"))
            .unwrap()
            .contains("80% range")
    );
}

#[test]
fn an_image_adds_to_ttft_beyond_its_tokens() {
    let ttft = |settings: &str| {
        let load = set(
            "workload.request_rate=inf workload.max_concurrency=1 workload.num_prompts=4 workload.output_len=2",
        );
        number(&json(&format!("simulate{load}{}", set(settings)))["mean_ttft_ms"])
    };
    let as_text = ttft("workload.input_len=1222");
    assert!(ttft("workload.images_per_prompt=1") > as_text + 15.0);
}

#[test]
fn the_first_screen_counts_failed_requests() {
    let load =
        set("workload.num_prompts=20 engine.max_model_len=2048 workload.input_len=[100,4000]");
    let (_, text, _) = process(&format!("simulate llama8b-h100{load}"));
    assert!(
        text.lines()
            .take(8)
            .any(|line| line.starts_with("Failed ") && line.contains("of 20 requests")),
        "{text}"
    );
}
