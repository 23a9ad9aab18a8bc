//! The real engine through the library, and the promise that a policy decides on it as in simulation.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;

use twinfer::metrics::{Emitted, StepRecord};
use twinfer::workload::ArrivalList;
use twinfer::{Load, Observer, Policy, Rank, Registry, Request, RunOptions};

use super::*;

/// A small hybrid under pressure, whose prompts differ in length and priority and all arrive at once.
const BUSY: &str = "
[engine]
max_num_seqs = 3
max_num_batched_tokens = 96
num_gpu_blocks_override = 24
[workload]
num_prompts = 16
input_len = [5, 200]
output_len = [1, 40]
priorities = [0, 1, 2]
prefix_len = 130
max_tokens = 100";

const TINY_HYBRID: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../engine/tests/checkpoints/qwen3-next"
);

fn tiny_hybrid(settings: &str) -> ScenarioBuilder {
    ScenarioBuilder::from_toml(settings)
        .unwrap()
        .model(TINY_HYBRID)
}

/// What each step computed, the blocks that it left free, and whose tokens it gave, in order.
#[derive(Default)]
struct Decisions {
    steps: Vec<(StepShape, Load)>,
    served: Vec<Vec<RequestId>>,
}

impl Observer for Decisions {
    fn step(&mut self, step: &StepRecord) {
        self.steps.push((step.shape.clone(), step.load));
    }

    fn tokens(&mut self, emitted: &[Emitted]) {
        self.served
            .push(emitted.iter().map(|each| each.id).collect());
    }
}

#[test]
fn every_policy_makes_the_same_decisions_on_both_twins() {
    struct LongestFirst;
    impl Policy for LongestFirst {
        fn rank(&self, request: &Request) -> Rank {
            Rank::from(u32::MAX - request.prompt_len())
        }
    }
    let registry = Registry::new().policy_fn("longest-first", || LongestFirst);
    // The twins' clocks differ, so policies that read the time get limits that neither clock comes near.
    let policies = [
        ("fcfs", ""),
        ("priority", ""),
        ("sglang", ""),
        ("shortest-prompt", ""),
        ("delayed-prefill", "delay_ms = 1e9"),
        ("slo-aware", "ttft_ms = 1e9\ntpot_ms = 0.0"),
        ("longest-first", ""),
    ];
    let mut seen: Vec<Vec<Vec<RequestId>>> = Vec::new();
    for (policy, parameters) in policies {
        let builder = tiny_hybrid(&format!("{BUSY}\n[policy]\n{parameters}")).registry(&registry);
        let by_tokens = |_: &_| |shape: &StepShape| Nanos::from_millis(shape.tokens().into());
        let scenario = builder.policy(policy).step_cost(by_tokens).build().unwrap();

        let mut real = Decisions::default();
        let measured = twinfer::run_with(&scenario, RunOptions::new().observer(&mut real)).unwrap();
        let mut simulated = Decisions::default();
        let as_it_ran = &measured.deployment.scenario;
        twinfer::simulate_with(as_it_ran, RunOptions::new().observer(&mut simulated)).unwrap();

        assert_eq!(simulated.served, real.served, "{policy}");
        assert_eq!(simulated.steps, real.steps, "{policy}");
        assert_eq!(measured.run.summary.completed, 16, "{policy}");
        assert!(
            !seen.contains(&real.served),
            "{policy} decides as an earlier policy does"
        );
        seen.push(real.served);
    }
}

/// On each of two workers, and in the second deployment from a prefill to a decode worker.
#[test]
fn conversations_of_classes_hit_and_miss_alike_on_both_twins() {
    let workload = "
[workload]
turns = 3
input_len = [20, 90]
output_len = [20, 90]
prediction_error = 0.5
num_conversations = 3
max_concurrency = 1
[[workload.classes]]
name = 'chat'";
    for engine in [
        "engine.replicas = 1",
        "engine.replicas = 2",
        "[prefill]\n[decode]",
    ] {
        let scenario = tiny_hybrid(&format!("{engine}\n{workload}"))
            .build()
            .unwrap();
        let measured = twinfer::run(&scenario).unwrap();
        let simulated = twinfer::simulate(&measured.deployment.scenario).unwrap();
        let account = |run: &twinfer::Run| {
            let of_request = |each: &twinfer::RequestRecord| {
                (
                    each.turn,
                    each.class.clone(),
                    each.worker,
                    each.prompt_len,
                    each.cached_tokens,
                    each.cache_misses,
                )
            };
            Vec::from_iter(run.requests.iter().map(of_request))
        };
        assert_eq!(account(&measured.run), account(&simulated), "{engine}");
        assert!(
            simulated.summary.class("chat").unwrap().prefix_hit_rate > 0.0,
            "{engine}"
        );
    }
}

#[test]
fn the_real_engine_wakes_for_a_held_request_and_for_a_client_that_gives_up() {
    struct Until(Nanos);
    impl twinfer::Router for Until {
        fn route(&mut self, _: &NewRequest, _: &twinfer::Workers) -> usize {
            0
        }

        fn hold(&mut self, _: &NewRequest, _: &twinfer::Workers, now: Nanos) -> twinfer::Hold {
            if now < self.0 {
                twinfer::Hold::Until(self.0)
            } else {
                twinfer::Hold::No
            }
        }
    }
    let release = Nanos::from_secs(1.0);
    let registry = Registry::new().router_fn("until", move || Until(release));
    let scenario = tiny_hybrid("")
        .registry(&registry)
        .router("until")
        .build()
        .unwrap();
    for is_real in [false, true] {
        let mut impatient = arrival(1, 0.0, 9, 2);
        impatient.request.timeout = Some(Nanos::from_millis(5.0));
        let mut arrivals = ArrivalList::from_iter([arrival(0, 0.0, 9, 2), impatient]);
        let options = RunOptions::new().arrivals(&mut arrivals);
        let run = match is_real {
            true => twinfer::run_with(&scenario, options).unwrap().run,
            false => twinfer::simulate_with(&scenario, options).unwrap(),
        };
        assert!(run.requests[0].time_split.queue >= release);
        assert_eq!(
            (&run.requests[1].ending, run.requests[1].worker),
            (&twinfer::metrics::Ending::Cancelled, None)
        );
        assert_eq!((run.summary.completed, run.summary.fcfs_takeovers), (1, 0));
    }
}

#[test]
fn the_real_engine_takes_a_programs_own_arrivals() {
    let scenario = tiny_hybrid("").build().unwrap();
    let mut arrivals = ArrivalList::from_iter([arrival(4, 0.0, 30, 5), arrival(9, 20.0, 7, 2)]);
    let measured = twinfer::run_with(&scenario, RunOptions::new().arrivals(&mut arrivals)).unwrap();
    let lengths = measured
        .run
        .requests
        .iter()
        .map(|each| (each.id.0, each.prompt_len, each.output_len));
    assert_eq!(Vec::from_iter(lengths), [(4, 30, 5), (9, 7, 2)]);
    assert!(measured.run.requests[1].first_token > Some(Nanos::from_millis(20.0)));
    assert_eq!(measured.run.steps.len() as u64, measured.run.summary.steps);
}

#[test]
fn both_twins_fail_alike_on_an_id_that_is_used_twice() {
    for settings in ["", "engine.replicas = 2", "[prefill]\n[decode]"] {
        let scenario = tiny_hybrid(settings).build().unwrap();
        let twice = || ArrivalList::from_iter([arrival(4, 0.0, 30, 5), arrival(4, 0.0, 7, 2)]);
        let simulated = twinfer::simulate_with(&scenario, RunOptions::new().arrivals(&mut twice()));
        let measured = twinfer::run_with(&scenario, RunOptions::new().arrivals(&mut twice()));
        for error in [simulated.err(), measured.err()] {
            let message = error.expect("the run fails").to_string();
            assert!(message.contains("two requests have the id 4"), "{message}");
        }
    }
}

#[test]
fn an_activation_other_than_silu_is_simulated_but_not_run() {
    let with_activation = |name: &str| {
        let folder = tempfile::TempDir::new().unwrap();
        let checkpoint = Path::new(TINY_HYBRID);
        let text = std::fs::read_to_string(checkpoint.join("config.json")).unwrap();
        let mut config: serde_json::Value = serde_json::from_str(&text).unwrap();
        config["hidden_act"] = name.into();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let weights = "model.safetensors";
        std::fs::copy(checkpoint.join(weights), folder.path().join(weights)).unwrap();

        let two_requests = "[workload]\nnum_prompts = 2\ninput_len = 10\noutput_len = 2";
        let builder = tiny_hybrid(two_requests).model(folder.path().to_str().unwrap());
        let scenario = builder.build().unwrap();
        assert_eq!(twinfer::simulate(&scenario).unwrap().summary.completed, 2);
        twinfer::run(&scenario).map(|measured| measured.run.summary.completed)
    };
    assert_eq!(with_activation("swish").unwrap(), 2);
    let message = with_activation("gelu").unwrap_err().to_string();
    assert!(message.contains("hidden_act `gelu`"), "{message}");
}

/// A pipe can be read only once.
#[test]
fn a_comparison_reads_its_trace_once_for_both_twins() {
    let (trace, mut writer) = std::io::pipe().unwrap();
    write!(writer, "arrival_s,input_len,output_len\n0,10,2\n0,20,3\n").unwrap();
    drop(writer);
    let settings = format!("workload.trace = '/dev/fd/{}'", trace.as_raw_fd());
    let scenario = tiny_hybrid(&settings).gpu("h100").build().unwrap();
    let comparison = twinfer::compare(&scenario).unwrap();
    assert_eq!(comparison.measured.run.summary.completed, 2);
    assert_eq!(comparison.simulated.summary.completed, 2);
}
