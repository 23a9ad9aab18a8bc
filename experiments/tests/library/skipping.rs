//! Skipping over steady requests changes no result, and is done only where all who watch allow it.

use std::fmt::Write;

use proptest::prelude::{ProptestConfig, any, proptest};
use proptest::test_runner::RngSeed;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use twinfer::metrics::SteadyTokens;
use twinfer::{
    Emitted, Hold, NewTokens, Observer, Policy, Registry, Request, Router, Run, RunOptions, Step,
    Workers, simulate_with,
};

use super::*;

/// The text of a scenario, drawn line by line.
struct RandomScenario {
    random: Pcg64,
    text: String,
}

impl RandomScenario {
    fn chance(&mut self, share: f64) -> bool {
        self.random.random_bool(share)
    }

    fn pick<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.random.random_range(0..values.len())]
    }

    fn set<T: Copy + std::fmt::Debug>(&mut self, key: &str, values: &[T]) -> T {
        let value = self.pick(values);
        writeln!(self.text, "{key} = {value:?}").unwrap();
        value
    }

    fn sometimes<T: Copy + std::fmt::Debug>(&mut self, share: f64, key: &str, values: &[T]) {
        if self.chance(share) {
            self.set(key, values);
        }
    }

    fn draw(seed: u64) -> String {
        let mut scenario = Self {
            random: Pcg64::seed_from_u64(seed),
            text: String::new(),
        };
        scenario.draw_deployment();
        scenario.draw_workload(seed);
        scenario.text
    }

    fn draw_deployment(&mut self) {
        const DENSE: &str = "qwen3-0.6b";
        const MOE: &str = "qwen3-30b-a3b";
        const HYBRID: &str = "qwen3.5-0.8b";
        const WINDOWED: &str = "gpt-oss-20b";
        const LATENT: &str = "deepseek-v2-lite";
        const DRAFTING: &str = "deepseek-v3";
        let models = [
            DENSE, DENSE, MOE, HYBRID, HYBRID, WINDOWED, LATENT, DRAFTING,
        ];
        let model = self.set("model.name", &models);
        self.set("report.interval", &[false]);
        let preset = self.set("engine.preset", &["vllm", "vllm", "vllm-0.26", "sglang"]);
        let policies = [
            "fcfs",
            "priority",
            "sglang",
            "shortest-prompt",
            "delayed-prefill",
            "sjf",
            "edf",
            "longest-prefix",
            "admits-first",
            "admits-first",
        ];
        self.sometimes(0.6, "engine.policy", &policies);
        let routers = [
            "round-robin",
            "power-of-two",
            "prefix-aware",
            "conversation-affinity",
            "gate",
        ];
        self.sometimes(0.5, "engine.router", &routers);
        self.sometimes(0.2, "engine.eviction", &["lfu", "marconi", "pin"]);
        self.sometimes(0.3, "engine.replicas", &[2, 3]);
        self.sometimes(0.2, "engine.pipeline_parallel_size", &[2, 3]);
        if model == MOE {
            self.set("engine.data_parallel_size", &[2, 4]);
        }
        if model == DRAFTING {
            self.set("engine.tensor_parallel_size", &[16]);
            self.set("engine.num_speculative_tokens", &[1, 2]);
        }
        if model == HYBRID {
            self.sometimes(0.4, "engine.num_speculative_tokens", &[1, 3]);
            self.sometimes(0.2, "workload.images_per_prompt", &[1]);
        }
        self.set("engine.async_scheduling", &[true, true, false]);
        self.set("engine.enable_prefix_caching", &[true, true, true, false]);
        self.sometimes(0.4, "engine.max_num_seqs", &[3, 8, 20]);
        self.sometimes(0.5, "engine.max_num_batched_tokens", &[24, 64, 600]);
        self.sometimes(0.2, "engine.long_prefill_token_threshold", &[20, 100]);
        self.sometimes(0.2, "engine.scheduler_reserve_full_isl", &[false]);
        self.sometimes(0.1, "engine.watermark", &[0.05]);
        self.sometimes(0.1, "engine.stream_interval", &[2, 7]);
        self.sometimes(0.1, "engine.scheduler_recv_interval", &[5]);
        self.sometimes(0.1, "engine.enforce_eager", &[true]);
        self.draw_memory(model == HYBRID, preset == "sglang");
        if self.chance(0.2) {
            self.set("prefill.replicas", &[1, 2]);
            self.set("decode.replicas", &[1, 2, 3]);
            self.set("hardware.transfer_latency_ms", &[3, 300]);
        }
    }

    /// Most pools hold only a few of the longest requests.
    fn draw_memory(&mut self, is_hybrid: bool, is_sglang: bool) {
        let max_model_len = self.set("engine.max_model_len", &[700, 2000]);
        let contexts = self.pick(&[1, 2, 2, 3, 40]);
        let blocks = if !is_hybrid {
            let block_size = self.set("engine.block_size", &[1, 4, 16, 16, 64, 512]);
            contexts * (max_model_len / block_size + 2)
        } else if is_sglang {
            self.sometimes(0.5, "engine.max_mamba_cache_size", &[20, 60]);
            contexts * (max_model_len / 64 + 2)
        } else {
            4 + contexts * 10
        };
        self.set("engine.num_gpu_blocks_override", &[blocks]);
        if self.chance(0.25) {
            self.set("engine.kv_offloading_size", &[0.1, 2.0]);
            self.set("engine.preemption_mode", &["recompute", "swap"]);
        }
    }

    fn draw_workload(&mut self, seed: u64) {
        self.set("workload.seed", &[seed as u32]);
        let [shortest_prompt, _] = self.set("workload.input_len", &[[1, 40], [64, 64], [100, 500]]);
        self.set("workload.output_len", &[[1, 12], [90, 90], [20, 400]]);
        self.sometimes(0.4, "workload.max_tokens", &[150, 1000]);
        self.sometimes(0.3, "workload.priorities", &[[0, 1, 2]]);
        self.sometimes(0.3, "workload.timeout_s", &[0.1, 0.3, 1.0]);
        self.sometimes(0.15, "workload.warmup_s", &[0.2]);
        self.sometimes(0.5, "slo.ttft_ms", &[100, 3000]);
        if shortest_prompt > 1 && self.chance(0.5) {
            self.set("workload.prefix_len", &[shortest_prompt - 1]);
            self.set("workload.num_prefixes", &[1, 4]);
        }
        if self.chance(0.3) {
            self.set("workload.turns", &[3]);
            self.set("workload.num_conversations", &[12]);
        } else {
            self.set("workload.num_prompts", &[36]);
        }
        self.sometimes(0.7, "workload.request_rate", &[5.0, 30.0, 200.0]);
        self.sometimes(0.3, "workload.max_concurrency", &[2, 10]);
        if self.chance(0.15) {
            self.text += "workload.classes = [{ name = 'a' }, { name = 'b', output_len = 50 }]\n";
        }
    }
}

/// A user's policy, unlike any that is built in: prompts go before decodes, and the victim depends on its output.
#[derive(serde::Deserialize)]
struct AdmitsFirst {}

impl Policy for AdmitsFirst {
    fn can_skip(&self) -> bool {
        true
    }

    fn victim(&self, step: &Step) -> Option<RequestId> {
        let by_output = |request: &&Request| (request.output_len() % 7, request.id());
        step.running().max_by_key(by_output).map(Request::id)
    }

    fn plan(&mut self, step: &mut Step) {
        if step.free_tokens() > 600 {
            step.admit_waiting();
        }
        step.advance_running(self);
        if step.num_running() < 2 && step.preempted().is_empty() {
            step.admit_waiting();
        }
    }
}

/// A user's router, which holds requests while the workers are busy, and goes by their blocks.
#[derive(serde::Deserialize)]
struct Gate {}

impl Router for Gate {
    fn can_skip(&self) -> bool {
        true
    }

    fn hold(&mut self, _: &NewRequest, workers: &Workers, _: Nanos) -> Hold {
        match workers.pressure(workers.least_loaded()) {
            0..5 => Hold::No,
            _ => Hold::UntilChange,
        }
    }

    fn route(&mut self, _: &NewRequest, workers: &Workers) -> usize {
        let used_blocks = |&worker: &usize| workers.load(worker).used_blocks;
        (0..workers.count()).min_by_key(used_blocks).unwrap()
    }
}

/// Counts the tokens that come one by one, and those of requests that were skipped over.
#[derive(Default)]
struct TokenCounts {
    refuses_skipping: bool,
    listed: u64,
    skipped: u64,
}

impl Observer for TokenCounts {
    fn tokens(&mut self, emitted: &[Emitted]) {
        self.listed += emitted
            .iter()
            .map(|each| u64::from(each.tokens))
            .sum::<u64>();
    }

    fn can_skip(&self) -> bool {
        !self.refuses_skipping
    }

    fn steady_tokens(&mut self, _: usize, tokens: SteadyTokens) {
        let each = tokens.to_vec();
        assert_eq!(each.len(), tokens.count() as usize);
        assert_eq!(
            each.iter().map(|each| each.tokens).sum::<u32>(),
            tokens.total()
        );
        self.skipped += u64::from(tokens.total());
    }
}

fn counted(scenario: &ScenarioBuilder) -> twinfer::Result<(Run, TokenCounts)> {
    let mut counts = TokenCounts::default();
    let run = simulate_with(&scenario.build()?, RunOptions::new().observer(&mut counts))?;
    Ok((run, counts))
}

/// Returns the run with skipping, or `None` if the scenario cannot run.
fn compare_with_and_without(seed: u64) -> Option<(Run, TokenCounts)> {
    let text = RandomScenario::draw(seed);
    compare_on(&text)
}

fn compare_on(text: &str) -> Option<(Run, TokenCounts)> {
    let registry = Registry::new()
        .policy::<AdmitsFirst>("admits-first")
        .router::<Gate>("gate");
    let scenario = ScenarioBuilder::from_toml(text)
        .unwrap()
        .registry(&registry);
    let with = counted(&scenario);
    let without = counted(&scenario.set("engine.skip_steps", false).unwrap());
    assert_eq!(with.is_ok(), without.is_ok(), "{text}");
    let (skipping, counts) = with.ok()?;
    let (stepping, all) = without.ok()?;

    for (with, without) in skipping.steps.iter().zip(&stepping.steps) {
        assert_eq!(with, without, "{text}");
    }
    for (with, without) in skipping.requests.iter().zip(&stepping.requests) {
        assert_eq!(with, without, "{text}");
    }
    assert_eq!(skipping.summary, stepping.summary, "{text}");
    assert!(skipping == stepping, "{text}");
    assert_eq!(
        (all.listed, all.skipped),
        (counts.listed + counts.skipped, 0)
    );
    Some((skipping, counts))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(20),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Default::default()
    })]

    #[test]
    fn every_step_request_and_figure_is_the_same_with_and_without_skipping(seed in any::<u64>()) {
        compare_with_and_without(seed);
    }
}

#[test]
fn the_random_scenarios_run_and_skip_under_pressure_and_in_every_layout() {
    let mut runs = Vec::new();
    for seed in 0..200 {
        if let Some((run, counts)) = compare_with_and_without(seed) {
            runs.push((RandomScenario::draw(seed), run.summary, counts));
        }
    }
    assert!(runs.len() >= 170, "{}", runs.len());
    runs.retain(|(_, _, counts)| counts.skipped > counts.listed);
    for setting in [
        "async_scheduling = true",
        "async_scheduling = false",
        "qwen3.5-0.8b",
        "num_speculative_tokens",
        "gpt-oss-20b",
        "data_parallel_size",
        "pipeline_parallel_size",
        "decode.replicas",
        "kv_offloading_size",
        "engine.eviction",
        "\"sglang\"",
        "workload.turns",
        "workload.classes",
    ] {
        let count = runs.iter().filter(|run| run.0.contains(setting)).count();
        assert!(count >= 3, "{count} with {setting}");
    }
    let preempting = runs.iter().filter(|run| run.1.preemptions > 0).count();
    assert!(preempting >= 15, "{preempting}");
}

#[test]
fn a_slow_transfer_keeps_the_routers_score_of_a_skipping_worker_up_to_date() {
    let scenario = "
        model.name = 'qwen3-0.6b'
        report.interval = false
        hardware.transfer_latency_ms = 300
        engine = { max_model_len = 2000, num_gpu_blocks_override = 130 }
        prefill.replicas = 1
        decode.replicas = 3
        workload = { input_len = [50, 200], output_len = [300, 1200], request_rate = 25, num_prompts = 2000 }";
    let (_, counts) = compare_on(scenario).unwrap();
    assert!(counts.skipped > counts.listed);
}

#[test]
fn cancelled_requests_free_their_blocks_in_the_same_order_under_a_host_tier() {
    let scenario = "
        model = { name = 'qwen3-0.6b', quantization = 'fp8' }
        report.interval = false
        [engine]
        preset = 'vllm-0.26'
        policy = 'priority'
        tensor_parallel_size = 8
        kv_cache_dtype = 'fp8'
        num_gpu_blocks_override = 58
        kv_offloading_size = 2.0
        preemption_mode = 'swap'
        max_model_len = 400
        max_num_seqs = 256
        max_num_batched_tokens = 16384
        scheduler_reserve_full_isl = false
        async_scheduling = false
        [workload]
        input_len = [16, 33]
        output_len = [20, 200]
        num_prompts = 300
        request_rate = 1000
        prefix_len = 16
        num_prefixes = 20
        priorities = [0, 1, 2]
        timeout_s = 0.2
        seed = 194";
    let (run, _) = compare_on(scenario).unwrap();
    assert!(run.summary.failed > 0);
}

#[test]
fn the_work_for_a_request_does_not_grow_with_its_output() {
    let listed_tokens = |output_len: u32| {
        let scenario = llama(40).set("workload.output_len", output_len).unwrap();
        let (run, counts) = counted(&scenario).unwrap();
        assert_eq!(
            counts.listed + counts.skipped,
            run.summary.total_output_tokens
        );
        counts.listed
    };
    // The first token, the last, and the one that is in flight when the last is planned.
    assert_eq!(listed_tokens(100), 3 * 40);
    assert_eq!(listed_tokens(4000), 3 * 40);
}

#[test]
fn nothing_is_skipped_unless_the_policy_the_router_and_the_observer_all_allow_it() {
    #[derive(Default, serde::Deserialize)]
    struct Released {}
    impl Policy for Released {
        fn on_tokens(&mut self, tokens: NewTokens) {
            assert!(tokens.count() > 0);
        }
    }
    impl Router for Released {
        fn route(&mut self, _: &NewRequest, _: &Workers) -> usize {
            0
        }
    }
    let registry = Registry::new()
        .policy::<Released>("released")
        .router::<Released>("released");
    let scenario = || llama(10).registry(&registry);
    let skipped = |scenario: ScenarioBuilder| counted(&scenario).unwrap().1.skipped;
    assert_eq!(skipped(scenario()), 10 * (256 - 3));
    assert_eq!(skipped(scenario().policy("released")), 0);
    assert_eq!(skipped(scenario().router("released")), 0);

    let mut counts = TokenCounts {
        refuses_skipping: true,
        ..TokenCounts::default()
    };
    let options = RunOptions::new().observer(&mut counts);
    simulate_with(&scenario().build().unwrap(), options).unwrap();
    assert_eq!((counts.listed, counts.skipped), (10 * 256, 0));
}
