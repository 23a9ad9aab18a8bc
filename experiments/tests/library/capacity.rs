//! The most load is one that can be kept up, however short the workload and loose the SLO.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tempfile::TempDir;
use twinfer::sweep::{LoadAxis, Point, PointResult, SweepResult};
use twinfer::{Keep, Sweep};

use super::*;

/// Four running slots, each of which a request holds for five steps of 20 ms.
const REQUESTS_PER_S: f64 = 40.0;
const LENGTHS: &str = "input_len = 16\noutput_len = 5";
const LOOSE_SLO: &str = "ttft_ms = 60000";

fn four_slots(workload: &str, slo: &str) -> ScenarioBuilder {
    let engine = "max_num_seqs = 4\nasync_scheduling = false\nblock_size = 16\nnum_gpu_blocks_override = 2000\nmax_model_len = 4096";
    let text = format!(
        "model.name = 'llama-3.1-8b'\n[engine]\n{engine}\n[slo]\n{slo}\n[workload]\n{workload}"
    );
    let scenario = ScenarioBuilder::from_toml(&text).unwrap();
    scenario.step_cost(|_| every_step_takes(20.0))
}

fn most_load(scenario: ScenarioBuilder, axis: LoadAxis) -> twinfer::Result<PointResult> {
    let sweep = Sweep::new(scenario).keep(Keep::Summary).max_load(axis);
    sweep.run().unwrap().points.remove(0).result
}

/// The ladder has rungs of 2%, and chance moves the rate within a duration by about 1%. A queue within 5% of its
/// capacity takes very long to settle.
#[track_caller]
fn assert_kept_up(result: &PointResult, capacity: f64) {
    let load = result.max_load.unwrap();
    assert!((0.93..=1.02).contains(&(load / capacity)), "{load}");
    let served = result.runs[0].summary.request_throughput;
    assert!(
        (0.85..=1.0).contains(&(served / REQUESTS_PER_S)),
        "{served}"
    );
}

fn trace_of(folder: &TempDir, rows: u32, row: impl Fn(u32) -> String) -> String {
    let path = folder.path().join("trace.csv");
    let rows: String = (0..rows).map(|number| row(number) + "\n").collect();
    std::fs::write(
        &path,
        format!("arrival_s,input_len,output_len,prefix_group,prefix_len\n{rows}"),
    )
    .unwrap();
    format!("trace = '{}'", path.display())
}

#[test]
fn a_short_workload_gets_the_rate_that_is_served() {
    for slo in [LOOSE_SLO, "tpot_ms = 50", "e2el_ms = 1e9"] {
        let scenario = four_slots(&format!("{LENGTHS}\nnum_prompts = 200"), slo);
        let result = most_load(scenario, LoadAxis::Rate).unwrap();
        assert_kept_up(&result, REQUESTS_PER_S);
        let completed = result.runs[0].summary.completed;
        assert_eq!(completed, 200 * u64::from(result.lengthened_by));
    }
}

#[test]
fn so_do_durations_schedules_warm_ups_and_classes() {
    let classes =
        "num_prompts = 50\n[[workload.classes]]\nname = 'a'\nrequest_rate = 1\nmax_concurrency = 1
[[workload.classes]]\nname = 'b'\nrequest_rate = 3\nnum_prompts = 150";
    for pattern in [
        "request_rate = 1\nduration_s = 2",
        "rate_schedule = [[0, 1], [1, 3], [2, 0]]",
        "rate_schedule = [[0, 1], [2, 9]]\nrate_ramp = true\nduration_s = 1",
        "num_prompts = 200\nwarmup_s = 100",
        classes,
    ] {
        let scenario = four_slots(&format!("{LENGTHS}\n{pattern}"), LOOSE_SLO);
        assert_kept_up(
            &most_load(scenario, LoadAxis::Rate).unwrap(),
            REQUESTS_PER_S,
        );
    }
}

#[test]
fn conversations_outlast_their_think_times() {
    for length in ["num_conversations = 20", "request_rate = 1\nduration_s = 1"] {
        let workload = format!("{LENGTHS}\nturns = 2\nthink_time_s = 20\n{length}");
        let result = most_load(four_slots(&workload, "ttft_ms = 5000"), LoadAxis::Rate).unwrap();
        assert_kept_up(&result, REQUESTS_PER_S / 2.0);
    }
}

#[test]
fn a_short_trace_is_played_again_without_hitting_its_earlier_laps() {
    let folder = TempDir::new().unwrap();
    // Each of the last ten rows finds 32 of its 40 tokens.
    let trace = trace_of(&folder, 20, |row| format!("{row},40,5,{},32", row % 10));
    let result = most_load(four_slots(&trace, LOOSE_SLO), LoadAxis::Rate).unwrap();
    assert_kept_up(&result, REQUESTS_PER_S);
    let summary = &result.runs[0].summary;
    assert_eq!(summary.completed, 20 * u64::from(result.lengthened_by));
    assert_eq!(summary.prefix_hit_rate, 0.4);
}

#[test]
fn a_trace_that_is_cut_plays_further_rows_at_the_same_rate() {
    let folder = TempDir::new().unwrap();
    let time = |row: u32| if row < 10 { 10 * row } else { 90 + row };
    let trace = trace_of(&folder, 3000, |row| format!("{},16,5,,", time(row)));
    let scenario = four_slots(&format!("{trace}\nnum_prompts = 10"), LOOSE_SLO);
    let load = most_load(scenario, LoadAxis::Rate)
        .unwrap()
        .max_load
        .unwrap();
    assert!((34.0..=REQUESTS_PER_S).contains(&load), "{load}");
}

#[test]
fn users_are_counted_in_a_loop_that_has_settled() {
    // A user beyond the first four waits 100 ms for each four before it, and then 20 ms for its token.
    let scenario = four_slots(&format!("{LENGTHS}\nnum_prompts = 10"), "ttft_ms = 2430");
    let result = most_load(scenario, LoadAxis::Users).unwrap();
    assert!(
        (98.0..=100.0).contains(&result.max_load.unwrap()),
        "{:?}",
        result.max_load
    );
    assert!(result.runs[0].summary.completed >= 20 * 98);
}

#[test]
fn users_who_only_lengthen_the_queue_have_no_most_load() {
    let scenario = four_slots(&format!("{LENGTHS}\nnum_prompts = 200"), "tpot_ms = 50");
    let reason = most_load(scenario, LoadAxis::Users)
        .unwrap_err()
        .to_string();
    assert!(
        reason.contains("no most load") && reason.contains("set slo.ttft_ms"),
        "{reason}"
    );
}

#[test]
fn the_top_of_the_ladder_is_no_answer() {
    let scenario = four_slots("input_len = 1\noutput_len = 1\nnum_prompts = 10", LOOSE_SLO);
    let instant = scenario.step_cost(|_| every_step_takes(1e-6));
    let reason = most_load(instant, LoadAxis::Rate).unwrap_err().to_string();
    assert!(reason.contains("where the search ends"), "{reason}");
}

#[test]
fn the_most_load_holds_within_a_tenth_on_a_run_ten_times_as_long() {
    let split = "[prefill]\nreplicas = 1\n[decode]\nreplicas = 1";
    for (deployment, preset) in [("", "vllm"), (split, "vllm"), (split, "sglang")] {
        let text = format!(
            "model.name = 'llama-3.1-8b'\nengine.preset = '{preset}'\nreport.interval = false
slo.ttft_ms = 1000\nslo.tpot_ms = 100
workload.input_len = [500, 3000]\nworkload.output_len = 8\nworkload.num_prompts = 200\n{deployment}"
        );
        let scenario = ScenarioBuilder::from_toml(&text).unwrap();
        let load = most_load(scenario.clone(), LoadAxis::Rate)
            .unwrap()
            .max_load
            .unwrap();
        let attainment = |share: f64| {
            let longer = scenario.clone().set("workload.num_prompts", 2000).unwrap();
            let loaded = longer.set("workload.request_rate", share * load).unwrap();
            let run = twinfer::simulate(&loaded.build().unwrap()).unwrap();
            run.summary.slo_attainment.unwrap()
        };
        let shares = [0.9, 1.0, 1.1].map(attainment);
        assert_eq!(
            shares.map(|share| share >= 0.9),
            [true, true, false],
            "{text}: {shares:?}"
        );
    }
}

#[test]
fn a_run_that_has_clearly_missed_is_stopped() {
    // No first token comes in time, and no request ends for 1000 steps.
    let workload = "input_len = 16\noutput_len = 1000\nnum_prompts = 1000";
    let sequences = Arc::new(AtomicU64::new(0));
    let counter = sequences.clone();
    let scenario = four_slots(workload, "ttft_ms = 10").step_cost(move |_| {
        let counter = counter.clone();
        move |shape: &StepShape| {
            counter.fetch_add(shape.sequences().into(), Ordering::Relaxed);
            Nanos::from_millis(20.0)
        }
    });
    let reason = most_load(scenario, LoadAxis::Rate).unwrap_err().to_string();
    assert!(reason.contains("misses the SLO at any load"), "{reason}");
    // Eight loads are tried, and the workload is played whole for the message alone.
    let whole_runs = sequences.load(Ordering::Relaxed) as f64 / 1e6;
    assert!(whole_runs < 1.5, "{whole_runs}");
}

#[test]
fn a_search_has_the_winner_load_and_ties_of_measuring_every_candidate() {
    // In the first, decodes that wait for no prefill win, and in the second, replicas that do both.
    for (tpot_ms, is_split, has_ranges) in [(8.0, true, false), (100.0, false, true)] {
        let text = format!(
            "model.name = 'llama-3.1-8b'\nslo.ttft_ms = 400\nslo.tpot_ms = {tpot_ms}\nsweep.gpus = 4
workload.input_len = 3000\nworkload.output_len = 8\nworkload.num_prompts = 100\nreport.interval = {has_ranges}"
        );
        let sweep = |exhaustive: bool| {
            let scenario = ScenarioBuilder::from_toml(&text).unwrap();
            let scenario = scenario.set("sweep.exhaustive", exhaustive).unwrap();
            Sweep::new(scenario).keep(Keep::Summary).run().unwrap()
        };
        let leaders = |sweep: &SweepResult| {
            let tied = sweep.points.iter().filter(|point| point.tied);
            let describe = |point: &Point| {
                let result = point.result.as_ref().unwrap();
                (
                    point.settings.clone(),
                    result.max_load,
                    result.max_load_interval,
                )
            };
            Vec::from_iter(sweep.winner().into_iter().chain(tied).map(describe))
        };
        let searched = sweep(false);
        let all = sweep(true);
        assert_eq!(leaders(&searched), leaders(&all));
        assert_eq!(
            leaders(&all)[0].0.contains_key("prefill.replicas"),
            is_split
        );
        assert!(searched.pruned.len() >= 3 && all.pruned.is_empty());
    }
}

/// The few long requests that fill the pool take thousands of others to build up.
#[test]
fn a_load_with_heavy_tailed_outputs_is_kept_up_ten_times_as_long() {
    let text = "
        model.name = 'llama-3.1-8b'
        report.interval = false
        engine = { num_gpu_blocks_override = 700, max_model_len = 8192 }
        slo = { ttft_ms = 1000, tpot_ms = 30 }
        [workload]
        input_len = 100
        output_len = { distribution = 'lognormal', mean = 60, std = 240, max = 4000 }
        num_prompts = 200";
    let scenario = || ScenarioBuilder::from_toml(text).unwrap();
    let result = most_load(scenario(), LoadAxis::Rate).unwrap();
    let longer = scenario()
        .set("workload.request_rate", 0.9 * result.max_load.unwrap())
        .unwrap()
        .set("workload.num_prompts", 10 * 200 * result.lengthened_by)
        .unwrap();
    let options = twinfer::RunOptions::new().keep(Keep::Summary);
    let run = twinfer::simulate_with(&longer.build().unwrap(), options).unwrap();
    let attainment = run.summary.slo_attainment.unwrap();
    assert!(attainment >= 0.9, "{attainment}");
}
