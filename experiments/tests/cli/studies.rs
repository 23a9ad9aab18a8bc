//! Sweeps that compare policies, and the built-in studies.

use super::real::checkpoint;
use super::*;

/// For each point that has a baseline, the mean difference of a figure from that.
fn differences(sweep: &Value, key: &str) -> Vec<f64> {
    let points = sweep["points"].as_array().unwrap().iter();
    points
        .filter_map(|point| point["differences"][key]["mean"].as_f64())
        .collect()
}

fn sweep(study: &str, options: &str) -> Value {
    json(&format!(
        "sweep {study} --set report.interval=false {options}"
    ))
}

#[test]
fn each_study_shows_where_its_policy_wins_and_where_it_loses() {
    for (study, falls_by_much, rises_by_much) in [
        (
            "vtc",
            ("classes.light.p99_ttft_ms", 10_000.0),
            ("classes.flood.mean_ttft_ms", 1000.0),
        ),
        ("sjf", ("mean_e2el_ms", 1000.0), ("p99_ttft_ms", 10_000.0)),
        ("mlfq", ("mean_e2el_ms", 1000.0), ("mean_e2el_ms", 1000.0)),
        (
            "edf",
            ("classes.chat.p99_ttft_ms", 10_000.0),
            ("failed", 50.0),
        ),
        (
            "longest-prefix",
            ("mean_ttft_ms", 1000.0),
            ("classes.others.mean_ttft_ms", 10_000.0),
        ),
        ("affinity", ("mean_ttft_ms", 1000.0), ("p99_ttft_ms", 100.0)),
    ] {
        let result = sweep(&format!("{study}-study"), "--seeds 1");
        let (key, least) = falls_by_much;
        assert!(
            differences(&result, key).iter().any(|&each| each < -least),
            "{study}: {:?}",
            differences(&result, key)
        );
        let (key, least) = rises_by_much;
        assert!(
            differences(&result, key).iter().any(|&each| each > least),
            "{study}: {:?}",
            differences(&result, key)
        );
        assert!(
            differences(&result, "fcfs_takeovers")
                .iter()
                .all(|&each| each == 0.0),
            "{study}"
        );
    }
}

fn total_hit_rate(summary: &Value) -> f64 {
    number(&summary["prefix_hit_rate"]) + number(&summary["host_hit_rate"])
}

#[test]
fn a_host_tier_nears_the_ceiling_and_lowers_ttft_but_loses_behind_a_slow_link() {
    let folder = TempDir::new().unwrap();
    let result = sweep(
        "offload-study",
        &format!("--out {}", folder.path().display()),
    );
    let [none, _, fast, slow] = [0, 1, 2, 3].map(|index| &result["points"][index]["summary"]);
    let ceiling = number(&fast["ceiling_hit_rate"]);
    assert!(total_hit_rate(none) < 0.5 * ceiling);
    assert!((0.97 * ceiling..=ceiling).contains(&total_hit_rate(fast)));
    let ttft = |summary: &Value| number(&summary["mean_ttft_ms"]);
    assert!(ttft(fast) < 0.5 * ttft(none));
    assert!(ttft(slow) > 2.0 * ttft(none));

    let read = |file: &str| std::fs::read_to_string(folder.path().join(file)).unwrap();
    let page = read("report.html");
    assert_eq!(page.matches("loses to recomputing").count(), 1);
    assert!(page.contains("With kv_offloading_size 256, pcie_gb_per_s 2, the link loses"));
    assert!(page.contains(">ceiling</th>"));
    let chart = read("hit-rate.svg");
    for words in ["host memory, GiB", "pcie_gb_per_s 2", "Mean TTFT"] {
        assert!(chart.contains(words), "{words}");
    }
    assert_eq!(chart.matches("ceiling").count(), 1);
}

#[test]
fn the_study_of_host_memory_says_where_to_get_its_trace() {
    assert_refused(
        "sweep host-memory-study",
        &["kvcache-ai/Mooncake", "workload.trace"],
    );
}

#[test]
#[ignore = "needs TWINFER_REFERENCE_DIR"]
fn on_mooncakes_trace_more_host_memory_hits_more_under_every_eviction_policy() {
    let trace = reference("data/traces/mooncake_conversation_trace.jsonl");
    let options = format!("--set workload.trace={}", trace.display());
    let result = sweep("host-memory-study", &options);
    for eviction in ["lru", "lfu", "marconi", "pin"] {
        let points = result["points"].as_array().unwrap().iter();
        let summaries: Vec<&Value> = points
            .filter(|point| point["settings"]["engine.eviction"] == eviction)
            .map(|point| &point["summary"])
            .collect();
        let hit_rates: Vec<f64> = summaries.iter().copied().map(total_hit_rate).collect();
        assert!(hit_rates.is_sorted(), "{eviction}: {hit_rates:?}");

        let least = summaries[0];
        let most = summaries[summaries.len() - 1];
        let ceiling = number(&most["ceiling_hit_rate"]);
        assert!(total_hit_rate(least) < 0.25 * ceiling, "{eviction}");
        assert!(
            (0.8 * ceiling..ceiling).contains(&total_hit_rate(most)),
            "{eviction}"
        );
        assert!(number(&most["mean_ttft_ms"]) < 0.85 * number(&least["mean_ttft_ms"]));
        // The server keeps up even with no host tier.
        assert_near(&least["duration"], number(&most["duration"]), 0.01);
    }
}

#[test]
fn vtc_shields_a_light_tenant_from_a_flood_and_jains_index_shows_it() {
    let [fcfs, vtc] = ["fcfs", "vtc"]
        .map(|policy| json(&format!("simulate vtc-study --set engine.policy={policy}")));
    let light_ttft = |summary: &Value| number(&summary["classes"]["light"]["mean_ttft_ms"]);
    assert!(light_ttft(&vtc) < light_ttft(&fcfs) / 100.0);
    assert!(number(&fcfs["jain_fairness"]) < 0.9 && number(&vtc["jain_fairness"]) > 0.99);
}

/// Both tenants send at once, the flood first, so only the order of service decides and not the machine's speed.
#[test]
fn vtc_shields_a_light_tenant_on_the_real_engine_too() {
    let settings = set(&format!(
        "model.name={} hardware.gpu=h100 workload.classes.light.request_rate=inf workload.classes.light.num_prompts=2",
        checkpoint("qwen3-next")
    ));
    for (policy, is_shielded) in [("fcfs", false), ("vtc", true)] {
        let (code, stdout, stderr) = process(&format!(
            "compare vtc-cpu {settings} --set engine.policy={policy} --json"
        ));
        assert_eq!(
            (code, stderr.contains("not optimised")),
            (0, cfg!(debug_assertions)),
            "{stderr}"
        );
        let report: Value = serde_json::from_str(&stdout).unwrap();
        for twin in ["simulated", "measured"] {
            let classes = &report[twin]["classes"];
            let is_ahead = number(&classes["light"]["p99_ttft_ms"])
                < number(&classes["flood"]["median_ttft_ms"]);
            assert_eq!(is_ahead, is_shielded, "{policy}, {twin}");
        }
    }
}

#[test]
fn differences_are_paired_by_seed_and_points_csv_has_every_figure() {
    let folder = TempDir::new().unwrap();
    let point = set("workload.classes.flood.request_rate=30 workload.duration_s=10");
    let result = sweep(
        "vtc-study",
        &format!("{point} --seeds 2 --out {}", folder.path().display()),
    );
    let by_seed = [0, 1].map(|seed| {
        let [fcfs, vtc] = ["fcfs", "vtc"].map(|policy| {
            json(&format!(
                "simulate vtc-study {point} --set workload.seed={seed} --set engine.policy={policy}"
            ))
        });
        let ttft = |summary: &Value| number(&summary["classes"]["light"]["mean_ttft_ms"]);
        [ttft(&vtc), ttft(&vtc) - ttft(&fcfs)]
    });
    let vtc = &result["points"][1];
    let difference = &vtc["differences"]["classes.light.mean_ttft_ms"];
    assert_eq!(vtc["baseline"], 0);
    assert_near(
        &vtc["summary"]["classes"]["light"]["mean_ttft_ms"],
        f64::midpoint(by_seed[0][0], by_seed[1][0]),
        1e-9,
    );
    assert_near(
        &difference["mean"],
        f64::midpoint(by_seed[0][1], by_seed[1][1]),
        1e-9,
    );
    assert_near(
        &difference["ci95"],
        12.706 * (by_seed[0][1] - by_seed[1][1]).abs() / 2.0,
        1e-9,
    );

    let row = &csv_rows(folder.path().join("points.csv"))[1];
    for (key, figure) in vtc["summary"].as_object().unwrap() {
        if figure.is_number() && key != "format" {
            assert_eq!(row[key], figure.to_string(), "{key}");
        }
    }
    assert_eq!(
        row["differences.classes.light.mean_ttft_ms.ci95"],
        difference["ci95"].to_string()
    );
}

#[test]
fn a_sweep_draws_attainment_and_p99_against_its_load() {
    let folder = TempDir::new().unwrap();
    sweep(
        "edf-study",
        &format!(
            "--seeds 2 --set workload.duration_s=5 --out {}",
            folder.path().display()
        ),
    );
    for (file, words) in [
        ("attainment.svg", "target"),
        ("p99-ttft.svg", "SLO of chat"),
        ("report.html", "edf against fcfs"),
    ] {
        let text = std::fs::read_to_string(folder.path().join(file)).unwrap();
        assert!(
            text.contains(words) && text.contains("rate_multiplier"),
            "{file}"
        );
    }
}

#[test]
fn seeds_that_change_nothing_give_no_intervals() {
    let folder = TempDir::new().unwrap();
    let trace = write(
        &folder,
        "t.csv",
        "arrival_s,input_len,output_len\n0,374,44\n0.5,1396,109\n",
    );
    let (code, stdout, _) = process(&format!(
        "sweep llama8b-h100 --seeds 3 --set workload.trace={trace}"
    ));
    assert_eq!(code, 0);
    assert!(
        !stdout.contains('±') && stdout.contains("all seeds give the same run"),
        "{stdout}"
    );
}

#[test]
fn a_misspelt_name_in_a_sweep_is_bad_input() {
    for (axis, advice) in [
        ("engine.policy=[\"fcfs\",\"vct\"]", "`vtc`"),
        (
            "engine.router=[\"least-loaded\",\"roundrobin\"]",
            "`round-robin`",
        ),
        ("hardware.gpu=[\"h100\",\"h2000\"]", "`h200`"),
    ] {
        assert_refused(&format!("sweep llama8b-h100 --set sweep.{axis}"), &[advice]);
    }
}

#[test]
fn a_point_that_misses_the_slo_is_not_on_the_front() {
    let front = |slo: &str| {
        let result = sweep(
            "llama8b-h100",
            &format!(
                "--set sweep.workload.request_rate=[2,60] --set workload.num_prompts=200 {slo}"
            ),
        );
        [0, 1].map(|index| result["points"][index]["pareto"] == true)
    };
    assert_eq!(
        [front(""), front("--set slo.tpot_ms=10")],
        [[true, true], [true, false]]
    );
}

#[test]
fn the_most_load_of_classes_keeps_their_mix() {
    let options = "--max-load --seeds 1 --set engine.policy=fcfs --set workload.classes.flood.request_rate=12 --set workload.duration_s=30";
    let point = &sweep("vtc-study", options)["points"][0];
    let [flood, light] =
        ["flood", "light"].map(|name| number(&point["summary"]["classes"][name]["completed"]));
    let duration_s = 30.0 * number(&point["lengthened_by"]);
    assert_near(&point["max_load"], (flood + light) / duration_s, 0.15);
    assert_near(&(flood / light).into(), 3.0, 0.25);
    assert_refused("sweep vtc-study --max-load users", &["classes", "rate"]);
}

#[test]
fn no_table_is_wider_than_a_terminal() {
    for line in [
        "qwen38-gb300 --set workload.prompts_per_client=1",
        "longest-prefix-study --seeds 2 --set workload.duration_s=9",
    ] {
        let (_, stdout, _) = process(&format!("sweep {line} --set report.interval=false"));
        let widths = stdout
            .lines()
            .filter(|line| line.starts_with('│'))
            .map(|line| line.chars().count());
        assert!((80..=120).contains(&widths.max().unwrap()), "{stdout}");
    }
}

#[test]
fn migration_spares_most_preemptions_and_cuts_the_tail_of_ttft() {
    let under = |router: &str| {
        json(&format!(
            "simulate migration-study --set report.interval=false --set engine.router={router}"
        ))
    };
    let (fixed, moving) = (under("least-loaded"), under("llumnix"));
    assert!(number(&moving["migrations"]) > 0.0 && moving["completed"] == fixed["completed"]);
    for key in ["preemptions", "p99_ttft_ms"] {
        let (before, after) = (number(&fixed[key]), number(&moving[key]));
        assert!(after < 0.7 * before, "{key}: {before} to {after}");
    }
}

#[test]
fn swapping_beats_recomputing_unless_the_link_is_slow() {
    let result = sweep("swap-study", "--seeds 1");
    let points = result["points"].as_array().unwrap().iter();
    let gaps: Vec<f64> = points
        .map(|point| number(&point["summary"]["p99_itl_ms"]))
        .collect();
    let [recomputed, swapped, _, swapped_slowly] = gaps[..] else {
        panic!("{gaps:?}");
    };
    assert!(swapped < 0.7 * recomputed, "{gaps:?}");
    assert!(swapped_slowly > 1.3 * recomputed, "{gaps:?}");
}

#[test]
fn a_policy_that_admits_by_itself_neither_thrashes_nor_stalls_on_its_swaps() {
    for (study, policy) in [("mlfq", "mlfq"), ("swap", "vtc")] {
        let under = |mode: &str| {
            json(&format!(
                "simulate {study}-study --set report.interval=false --set engine.policy={policy} \
                 --set engine.kv_offloading_size=64 --set engine.preemption_mode={mode}"
            ))
        };
        let (recomputed, swapped) = (under("recompute"), under("swap"));
        let swaps = number(&swapped["swaps"]);
        let limit = 1.5 * number(&recomputed["preemptions"]);
        assert!(0.0 < swaps && swaps < limit, "{policy}: {swaps} swaps");
        assert_eq!(swapped["fcfs_takeovers"], 0, "{policy}");
    }
}
