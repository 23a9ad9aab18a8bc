//! When copies between tiers and workers begin and end, on links and steps with round times.

use std::sync::Arc;

use twinfer_model::{EngineSettings, MemoryPlan, ModelSpec, Preset, Shard};
use twinfer_scheduler::policy::Fcfs;
use twinfer_scheduler::router::RoundRobin;
use twinfer_scheduler::{
    Arrival, Cluster, Config, CopyKind, CopyRecord, Nanos, NewRequest, Observer, PreemptionMode,
    Rebalance, RequestId, RequestRecord, Router, Scheduler, SharedPrefix, StepShape, Workers,
};
use twinfer_sim::{Links, Profile, Simulation, StorageLink, WorkerGroup};

const BLOCK_TOKENS: u32 = 16;
/// Llama-3.1-8B has 32 layers, each with keys and values in 8 heads of 128 numbers of 2 bytes.
const BLOCK_BYTES: u64 = BLOCK_TOKENS as u64 * 32 * 2 * 8 * 128 * 2;
const BLOCK_PER_MS_IN_GB_PER_S: f64 = BLOCK_BYTES as f64 / 1e6;
const STEP_MS: f64 = 10.0;
const MIGRATION_LATENCY_MS: f64 = 3.0;
const STORAGE_LATENCY_MS: f64 = 5.0;
const POOL_BLOCKS: u32 = 8;
const POOL_TOKENS: u32 = POOL_BLOCKS * BLOCK_TOKENS;

#[derive(Default)]
struct Log {
    requests: Vec<RequestRecord>,
    copies: Vec<CopyRecord>,
    stalls: Vec<(usize, f64)>,
}

impl Observer for Log {
    fn copy(&mut self, copy: &CopyRecord) {
        self.copies.push(*copy);
    }

    fn copy_stall(&mut self, worker: usize, time: Nanos) {
        self.stalls.push((worker, time.millis()));
    }

    fn ended(&mut self, record: &RequestRecord) {
        self.requests.push(record.clone());
    }
}

impl Log {
    fn of_kind(&self, kind: CopyKind) -> Vec<CopyRecord> {
        let copies = self.copies.iter().copied();
        copies.filter(|copy| copy.kind == kind).collect()
    }

    /// When each was ready and when it ended.
    fn spans_ms(&self, kind: CopyKind) -> Vec<[f64; 2]> {
        let span = |copy: &CopyRecord| [copy.ready.millis(), copy.end.millis()];
        self.of_kind(kind).iter().map(span).collect()
    }

    fn first_token_ms(&self, request: usize) -> f64 {
        self.requests[request].first_token.unwrap().millis()
    }
}

/// Workers whose steps take [`STEP_MS`], and whose GPUs each move a block in a millisecond over any link.
struct Deployment {
    model: ModelSpec,
    profile: Profile,
    settings: EngineSettings,
    config: Config,
    router: Box<dyn Router>,
    storage: Option<StorageLink>,
    has_round_steps: bool,
}

impl Deployment {
    fn new() -> Self {
        let mut deployment = Self::of("llama-3.1-8b", Preset::Vllm);
        deployment.config = Config::new(BLOCK_TOKENS, POOL_BLOCKS + 1, POOL_TOKENS);
        deployment.config.async_scheduling = false;
        deployment.config.enable_prefix_caching = true;
        deployment.config.offload_blocks = 100;
        deployment
    }

    fn of(model: &str, preset: Preset) -> Self {
        let model = ModelSpec::preset(model, None).unwrap();
        let mut profile = Profile::built_in("h200").unwrap();
        profile.device.bandwidth_share = 0.5;
        profile.device.pcie_gb_per_s = 2.0 * BLOCK_PER_MS_IN_GB_PER_S;
        let mut settings = EngineSettings::defaults(preset, &model, profile.memory.total());
        settings.async_scheduling = false;
        settings.max_model_len = 8192;
        settings.kv_offloading_size = Some(100.0);
        let shard = Shard::new(&model, &settings).unwrap();
        let plan = MemoryPlan::new(&shard, &settings, &profile.memory).unwrap();
        Self {
            model,
            profile,
            settings,
            config: plan.scheduler,
            router: Box::new(RoundRobin::default()),
            storage: None,
            has_round_steps: true,
        }
    }

    /// With a host tier of only four blocks.
    fn with_storage(ms_per_block: f64) -> Self {
        let mut deployment = Self::new();
        deployment.config.offload_blocks = 4;
        deployment.config.storage_blocks = 100;
        deployment.storage = Some(StorageLink::new(
            BLOCK_PER_MS_IN_GB_PER_S / ms_per_block,
            Nanos::from_millis(STORAGE_LATENCY_MS),
        ));
        deployment
    }

    fn simulation(self) -> Simulation {
        let shard = Shard::new(&self.model, &self.settings).unwrap();
        let mut group = WorkerGroup::new(&shard, &self.settings, Arc::new(self.profile), 0);
        if self.has_round_steps {
            group = group.with_step_cost(Box::new(|_: &StepShape| Nanos::from_millis(STEP_MS)));
        }
        let scheduler = |_| Scheduler::new(self.config.clone(), Box::new(Fcfs::default())).unwrap();
        let schedulers = (0..self.settings.replicas).map(scheduler).collect();
        let latency = Nanos::from_millis(MIGRATION_LATENCY_MS);
        let links = Links::new(BLOCK_PER_MS_IN_GB_PER_S, latency);
        let simulation = Simulation::new(Cluster::new(schedulers, self.router), vec![group], links);
        match self.storage {
            Some(link) => simulation.with_storage_link(link),
            None => simulation,
        }
    }

    fn serve(self, requests: &[Sent]) -> Log {
        serve_on(&mut self.simulation(), requests)
    }
}

/// The log's requests are in the order of `requests`.
fn serve_on(simulation: &mut Simulation, requests: &[Sent]) -> Log {
    for (id, sent) in (0..).zip(requests) {
        let at = Nanos::from_millis(sent.at_ms);
        let request = NewRequest::new(RequestId(id), at, sent.prompt_len, sent.output_len);
        let mut arrival = Arrival::new(request);
        arrival.prefix = sent.text.map(|text| {
            [(text, sent.prompt_len)]
                .into_iter()
                .collect::<SharedPrefix>()
        });
        simulation.submit(arrival);
    }
    let mut log = Log::default();
    simulation.advance(Nanos(u64::MAX), &mut log);
    assert_eq!(log.requests.len(), requests.len());
    log.requests.sort_by_key(|record| record.id);
    log
}

#[derive(Clone, Copy)]
struct Sent {
    at_ms: f64,
    /// Prompts of the same text share their blocks. One without any shares none.
    text: Option<u64>,
    prompt_len: u32,
    output_len: u32,
}

/// So many full blocks, and a token more.
fn prompt(at_ms: f64, text: u64, blocks: u32) -> Sent {
    Sent {
        at_ms,
        text: Some(text),
        prompt_len: blocks * BLOCK_TOKENS + 1,
        output_len: 1,
    }
}

/// A prompt that takes every block of the GPU's pool.
fn pool_filler(at_ms: f64) -> Sent {
    Sent {
        at_ms,
        text: None,
        prompt_len: POOL_TOKENS - 1,
        output_len: 1,
    }
}

impl Sent {
    fn generating(self, output_len: u32) -> Self {
        Self { output_len, ..self }
    }
}

fn host_hit() -> [Sent; 3] {
    [prompt(0.0, 1, 4), pool_filler(100.0), prompt(200.0, 1, 4)]
}

#[test]
fn a_store_follows_its_step_and_overlaps_with_the_next() {
    let log = Deployment::new().serve(&[prompt(0.0, 1, 4).generating(3)]);
    assert_eq!(log.spans_ms(CopyKind::Store), [[10.0, 14.0]]);
    assert_eq!(log.requests[0].end.millis(), 3.0 * STEP_MS);
    assert_eq!((log.copies[0].recompute, log.stalls), (None, vec![]));
}

#[test]
fn a_request_waits_for_its_load_which_takes_its_bytes_at_the_links_rate() {
    let mut deployment = Deployment::new();
    deployment.config.max_num_batched_tokens = 3 * BLOCK_TOKENS;
    let log = deployment.serve(&host_hit());
    assert_eq!(log.spans_ms(CopyKind::Load), [[200.0, 204.0]]);
    assert_eq!(log.first_token_ms(2), 204.0 + STEP_MS);
    assert_eq!(log.requests[2].loaded_tokens, 4 * BLOCK_TOKENS);

    let load = log.of_kind(CopyKind::Load)[0];
    assert_eq!((load.bytes, load.storage_bytes), (4 * BLOCK_BYTES, 0));
    assert_eq!(
        [load.link_busy, load.storage_busy].map(Nanos::millis),
        [4.0, 0.0]
    );
    assert_eq!(load.recompute.unwrap().millis(), 2.0 * STEP_MS);
}

#[test]
fn two_loads_queue() {
    let both = |at_ms| [prompt(at_ms, 1, 3), prompt(at_ms, 2, 3)];
    let requests = [&both(0.0)[..], &[pool_filler(100.0)], &both(200.0)].concat();
    let log = Deployment::new().serve(&requests);
    assert_eq!(
        log.spans_ms(CopyKind::Load),
        [[200.0, 203.0], [200.0, 206.0]]
    );
}

#[test]
fn a_load_does_not_queue_behind_a_store() {
    let log = Deployment::new().serve(&[
        prompt(0.0, 1, 3),
        pool_filler(100.0),
        prompt(200.0, 2, 3).generating(2),
        prompt(210.0, 1, 3),
    ]);
    assert_eq!(log.spans_ms(CopyKind::Store)[2], [210.0, 213.0]);
    assert_eq!(log.spans_ms(CopyKind::Load), [[210.0, 213.0]]);
}

#[test]
fn a_load_begins_once_the_step_in_flight_has_run() {
    let mut deployment = Deployment::new();
    deployment.settings.async_scheduling = true;
    deployment.config.async_scheduling = true;
    let log = deployment.serve(&[
        prompt(0.0, 1, 3),
        pool_filler(100.0),
        prompt(200.0, 2, 0),
        prompt(201.0, 1, 3),
    ]);
    assert_eq!(log.spans_ms(CopyKind::Load), [[210.0, 213.0]]);
}

#[test]
fn a_step_that_overwrites_blocks_stalls_until_their_store_has_ended() {
    let log = Deployment::new().serve(&[prompt(0.0, 1, 4), pool_filler(11.0)]);
    assert_eq!(log.stalls, [(0, 3.0)]);
    assert_eq!(log.first_token_ms(1), 14.0 + STEP_MS);
}

#[test]
fn a_load_into_such_blocks_waits_for_that_store_too() {
    let [first, filler, _] = host_hit();
    let log = Deployment::new().serve(&[first, filler, prompt(200.0, 2, 7), prompt(211.0, 1, 4)]);
    assert_eq!(log.spans_ms(CopyKind::Store)[2], [210.0, 217.0]);
    assert_eq!(log.spans_ms(CopyKind::Load), [[211.0, 221.0]]);
}

#[test]
fn the_time_breakdown_counts_a_stall_as_communication() {
    let mut deployment = Deployment::new();
    deployment.has_round_steps = false;
    deployment.profile.device.pcie_gb_per_s /= 1000.0;
    let mut simulation = deployment.simulation();
    let log = serve_on(&mut simulation, &[prompt(0.0, 1, 4), pool_filler(0.0)]);
    let breakdown = simulation.worker_groups()[0].time_breakdown();
    let (_, share) = breakdown
        .shares()
        .find(|&(name, _)| name == "communication")
        .unwrap();
    assert_eq!(log.stalls, [(0, 4000.0)]);
    assert!(share > 0.98, "{share}");
}

#[test]
fn a_swapped_request_pays_for_both_ways() {
    let mut deployment = Deployment::new();
    deployment.config.enable_prefix_caching = false;
    deployment.config.preemption_mode = PreemptionMode::Swap;
    // The pool is full until their 17th token, which needs a fifth block each.
    let log = deployment.serve(&[prompt(0.0, 1, 3).generating(20); 2]);
    assert_eq!(log.spans_ms(CopyKind::SwapOut), [[160.0, 164.0]]);
    assert_eq!(log.stalls, [(0, 4.0)]);
    assert_eq!(log.spans_ms(CopyKind::SwapIn), [[204.0, 208.0]]);
    assert_eq!(log.requests[1].end.millis(), 208.0 + 4.0 * STEP_MS);
    assert_eq!(log.requests[1].swaps, 1);
}

#[test]
fn a_load_from_storage_takes_the_slower_link_and_the_latency() {
    for (ms_per_block, slower_ms) in [(2.0, 8.0), (0.5, 4.0)] {
        let requests = [prompt(0.0, 1, 4), prompt(100.0, 2, 7), prompt(200.0, 1, 4)];
        let log = Deployment::with_storage(ms_per_block).serve(&requests);
        let storage_ms = 4.0 * ms_per_block;
        let spilled_ms = 14.0 + storage_ms + STORAGE_LATENCY_MS;
        assert_eq!(log.spans_ms(CopyKind::Spill)[0], [14.0, spilled_ms]);
        assert_eq!(log.of_kind(CopyKind::Spill)[0].link_busy, Nanos::ZERO);

        let load = log.of_kind(CopyKind::Load)[0];
        assert_eq!(load.end.millis(), 200.0 + slower_ms + STORAGE_LATENCY_MS);
        assert_eq!([load.bytes, load.storage_bytes], [4 * BLOCK_BYTES; 2]);
        assert_eq!(
            [load.link_busy, load.storage_busy].map(Nanos::millis),
            [4.0, storage_ms]
        );
    }
}

#[test]
fn shared_storage_gives_one_workers_blocks_to_another_over_one_link() {
    let serve = |is_shared| {
        let mut deployment = Deployment::with_storage(2.0);
        deployment.settings.replicas = 2;
        deployment.config.storage_is_shared = is_shared;
        // Each text goes to the other worker the second time.
        deployment.serve(&[
            prompt(0.0, 1, 4),
            prompt(0.0, 2, 4),
            prompt(100.0, 2, 4),
            prompt(100.0, 1, 4),
        ])
    };
    let private = serve(false);
    assert_eq!(private.spans_ms(CopyKind::Spill)[..2], [[14.0, 27.0]; 2]);
    assert!(private.of_kind(CopyKind::Load).is_empty());

    let shared = serve(true);
    assert_eq!(
        shared.spans_ms(CopyKind::Spill),
        [[14.0, 27.0], [14.0, 35.0]]
    );
    assert_eq!(
        shared.spans_ms(CopyKind::Load),
        [[100.0, 113.0], [100.0, 121.0]]
    );
    assert_eq!(shared.requests[2].storage_tokens, 4 * BLOCK_TOKENS);
}

/// Routes to worker 0, and then moves all that it can from there to worker 1.
struct MoveAll;

impl Router for MoveAll {
    fn route(&mut self, _: &NewRequest, _: &Workers) -> usize {
        0
    }

    fn rebalance_interval(&self) -> Option<Nanos> {
        Some(Nanos::ZERO)
    }

    fn rebalance(&mut self, moves: &mut Rebalance) {
        let requests = moves.running(0).chain(moves.waiting(0));
        for id in Vec::from_iter(requests.map(|request| request.id())) {
            moves.migrate(id, 0, 1).unwrap();
        }
    }
}

#[test]
fn a_migration_pays_for_its_bytes_and_a_waiting_request_only_the_latency() {
    let mut deployment = Deployment::new();
    deployment.settings.replicas = 2;
    deployment.config.offload_blocks = 0;
    deployment.router = Box::new(MoveAll);
    let log = deployment.serve(&[prompt(0.0, 1, 4).generating(2), prompt(0.0, 2, 4)]);

    let [waiting, running] = log.of_kind(CopyKind::Migration { from: 0 })[..] else {
        panic!("{:?}", log.copies);
    };
    assert_eq!((waiting.bytes, waiting.recompute), (0, None));
    assert_eq!(waiting.end.millis(), STEP_MS + MIGRATION_LATENCY_MS);
    assert_eq!((running.worker, running.bytes), (1, 5 * BLOCK_BYTES));
    assert_eq!(running.link_busy.millis(), 5.0);
    assert_eq!(running.end.millis(), STEP_MS + 5.0 + MIGRATION_LATENCY_MS);
    assert_eq!(
        log.requests[0].end,
        running.end + Nanos::from_millis(STEP_MS)
    );
    assert_eq!(log.requests[0].migrations, 1);
}

#[test]
fn every_gpu_of_a_worker_carries_its_part_and_copied_heads_count() {
    // The model has 8 KV heads, so 16 ranks hold each twice.
    for (ranks, stages, copies_of_heads, ms) in [(2, 1, 1, 2.0), (2, 2, 1, 1.0), (16, 1, 2, 0.5)] {
        let mut deployment = Deployment::new();
        deployment.settings.tensor_parallel_size = ranks;
        deployment.settings.pipeline_parallel_size = stages;
        let log = deployment.serve(&[prompt(0.0, 1, 4)]);
        assert_eq!(log.copies[0].bytes, 4 * BLOCK_BYTES * copies_of_heads);
        assert_eq!(log.spans_ms(CopyKind::Store), [[STEP_MS, STEP_MS + ms]]);
    }
}

/// The bytes that are stored for a prompt of two blocks and a token, and the tokens in those blocks.
fn stored_bytes(model: &str, preset: Preset) -> (u64, u64) {
    let deployment = Deployment::of(model, preset);
    let tokens = 2 * deployment.config.block_size;
    let request = Sent {
        prompt_len: tokens + 1,
        ..prompt(0.0, 1, 0)
    };
    let log = deployment.serve(&[request.generating(2)]);
    (
        log.copies.iter().map(|copy| copy.bytes).sum(),
        tokens.into(),
    )
}

#[test]
fn a_state_has_its_own_size_in_either_layout() {
    // 16 layers of attention have 4 KV heads of 256. 48 of GDN have 48 matrices of 128 x 128 in float32, and the last
    // 3 inputs of a convolution that is 10,240 wide.
    let kv_per_token = 16 * 2 * 4 * 256 * 2;
    let state = 48 * (48 * 128 * 128 * 4 + 3 * 10_240 * 2);
    for preset in [Preset::Vllm, Preset::Sglang] {
        let (bytes, tokens) = stored_bytes("qwen3.5-27b", preset);
        assert_eq!(bytes, tokens * kv_per_token + state, "{preset}");
    }
}

#[test]
fn windowed_layers_count_once_whether_or_not_they_have_blocks_of_their_own() {
    // 24 layers, every other one with a window of 128 tokens, have 8 KV heads of 64.
    let kv_per_token = 24 * 2 * 8 * 64 * 2;
    for preset in [Preset::Vllm, Preset::Sglang] {
        let (bytes, tokens) = stored_bytes("gpt-oss-20b", preset);
        assert_eq!(bytes, tokens * kv_per_token, "{preset}");
    }
}

#[test]
fn the_cost_model_counts_only_the_extra_time_of_recomputing() {
    let recompute_ms = |blocks: u32| {
        let mut deployment = Deployment::of("llama-3.1-8b", Preset::Vllm);
        deployment.has_round_steps = false;
        deployment.config.num_blocks = 129;
        let filler = Sent {
            prompt_len: 8191,
            ..pool_filler(10e3)
        };
        let log = deployment.serve(&[prompt(0.0, 1, blocks), filler, prompt(20e3, 1, blocks)]);
        log.of_kind(CopyKind::Load)[0].recompute.unwrap().millis()
    };
    // Reading 16 GB of weights at 4.8 TB/s takes over 3 ms, and multiplying 4,096 tokens by them at 989 TFLOPS over 55.
    let (short, long) = (recompute_ms(4), recompute_ms(256));
    assert!(
        short < 2.0 && (55.0..200.0).contains(&long),
        "{short} {long}"
    );
}
