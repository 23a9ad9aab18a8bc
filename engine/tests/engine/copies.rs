//! The host tier, swaps and migrations change no token.

use twinfer_kernels_cuda::{Cuda, Emulator};
use twinfer_scheduler::CopyKind;

use super::*;
use crate::copying_engines::*;

/// Requests, and their answers from an engine that has no cache, drafts or copies.
struct Workload {
    requests: Vec<Submission>,
    expected: Log,
}

impl Workload {
    /// Each prompt is a seed and a length. Every other request samples, and all guess most of their answer.
    fn new(model: &str, prompts: &[(u64, u32)]) -> Self {
        let mut requests = Vec::new();
        for (id, &(seed, len)) in (0..).zip(prompts) {
            let mut request = request(id, made_up_prompt(seed, len));
            if id % 2 == 1 {
                request.sampling.temperature = 1.5;
                // Among few tokens, rounding is unlikely to tip a draw.
                request.sampling.top_k = 6;
                request.sampling.seed = id;
            }
            requests.push(request);
        }
        let tweak = |settings: &mut EngineSettings| settings.enable_prefix_caching = false;
        let (mut engine, _) = start(&committed(model), &cpu, &tweak).unwrap();
        let mut expected = Log::default();
        expected.serve(&mut engine, requests.clone());
        for request in &mut requests {
            let id = request.id.0;
            request.prediction = guess_at(expected.ids(id), 3 + id as u32);
        }
        Self { requests, expected }
    }

    /// Some take several chunks, and the answers of most cross the end of a block.
    fn mixed(model: &str) -> Self {
        Self::new(
            model,
            &[(0, 50), (1, 61), (2, 120), (3, 5), (4, 57), (5, 130)],
        )
    }

    #[track_caller]
    fn check(&self, log: &Log, setup: Setup) {
        for request in &self.requests {
            log.assert_answers_as(&self.expected, request.id.0, setup);
        }
    }
}

impl Log {
    fn copies_of(&self, kind: CopyKind) -> impl Iterator<Item = &CopyRecord> {
        self.copies.iter().filter(move |copy| copy.kind == kind)
    }
}

/// The first two prompts come again once the others have driven them from the GPU.
fn returning_prompts(model: &str) -> Workload {
    let mut prompts = Vec::from_iter((0..10).map(|seed| (seed, 133)));
    prompts.extend([(0, 133), (1, 133)]);
    let mut workload = Workload::new(model, &prompts);
    for request in &mut workload.requests[..10] {
        request.max_tokens = 1;
    }
    workload
}

#[test]
fn tokens_are_the_same_after_a_hit_in_the_host_tier() {
    let workloads = [DENSE, HYBRID].map(returning_prompts);
    for setup in Setup::all() {
        let workload = &workloads[usize::from(setup.model == HYBRID)];
        let mut engine = setup.loading();
        let mut log = Log::default();
        for request in &workload.requests {
            log.serve(&mut engine, [request.clone()]);
        }
        for id in [10, 11] {
            log.assert_answers_as(&workload.expected, id, setup);
            let record = &log.ended[&id];
            // With drafts, vLLM 0.26 gives up the last of its blocks of 32 tokens.
            let expected = if setup.preset == Preset::Vllm026 {
                96
            } else {
                128
            };
            assert_eq!(record.loaded_tokens, expected, "{setup:?}");
        }
    }
}

#[test]
fn tokens_are_the_same_after_swaps() {
    let workloads = [DENSE, HYBRID].map(Workload::mixed);
    for setup in Setup::all_with_and_without_caching() {
        let workload = &workloads[usize::from(setup.model == HYBRID)];
        let mut log = Log::default();
        log.serve(&mut setup.swapping(), workload.requests.clone());
        workload.check(&log, setup);
        let swaps = log.total(|record| record.swaps);
        assert!(swaps >= 4, "{setup:?}: {swaps} swaps");
        assert_eq!(log.total(|record| record.preemptions), swaps, "{setup:?}");
        assert_eq!(log.copies_of(CopyKind::SwapOut).count(), swaps as usize);
    }
}

#[test]
fn tokens_are_the_same_after_migrations() {
    let workloads = [DENSE, HYBRID].map(Workload::mixed);
    for setup in Setup::all_with_and_without_caching() {
        let workload = &workloads[usize::from(setup.model == HYBRID)];
        let mut log = Log::default();
        log.serve(
            &mut setup.migrating(Mover::RESTLESS, 16),
            workload.requests.clone(),
        );
        workload.check(&log, setup);
        assert!(
            log.ended.values().all(|record| record.migrations >= 2),
            "{setup:?}"
        );
        let migrations = log.total(|record| record.migrations);
        assert_eq!(log.copies.len(), migrations as usize, "{setup:?}");
        let num_waiting = log.copies.iter().filter(|copy| copy.bytes == 0).count();
        assert!((1..log.copies.len()).contains(&num_waiting), "{setup:?}");
    }
}

/// Two requests make for the other worker's one free slot, in the same step.
#[test]
fn a_request_that_is_declined_goes_on_from_its_accepted_drafts() {
    let workload = Workload::new(HYBRID, &[(0, 20), (1, 20)]);
    for is_async in [false, true] {
        let setup = Setup {
            is_async,
            ..WITH_DRAFTS
        };
        let mover =
            Mover(|id, output_len| usize::from(output_len >= 3 || id == ON_SECOND_WORKER.0));
        let mut engine = setup.migrating(mover, 2);
        for scheduler in engine.cluster().schedulers() {
            scheduler.start_recording();
        }
        let mut occupant = request(ON_SECOND_WORKER.0, vec![1]);
        occupant.max_tokens = 250;
        engine.submit(occupant);
        for request in &workload.requests {
            engine.submit(request.clone());
        }
        let mut log = Log::default();
        while log.copies.is_empty() {
            log.advance(&mut engine);
        }
        engine.abort(ON_SECOND_WORKER, None);
        log.serve(&mut engine, []);
        workload.check(&log, setup);
        let source = engine.cluster().schedulers().next().unwrap();
        let calls = serde_json::to_string(&source.take_recording()).unwrap();
        assert!(calls.contains(r#"{"resume":1}"#), "nobody was declined");
    }
}

const ON_TWO_RANKS: Setup = Setup {
    model: DENSE,
    preset: Preset::Vllm,
    drafts: 0,
    ranks: 2,
    is_async: true,
    is_caching: true,
    overlooks_loads: false,
};
const WITH_DRAFTS: Setup = Setup {
    model: HYBRID,
    drafts: 2,
    ..ON_TWO_RANKS
};

#[test]
fn a_copy_is_recorded_with_the_bytes_of_all_ranks_and_the_time_that_it_spares() {
    let (_, _, whole) = load(&committed(DENSE), &cpu, &|_| ()).unwrap();
    let bytes_per_token = whole.kv_bytes_per_token().0 * whole.model.layers.len() as u64;
    let mut engine = ON_TWO_RANKS.loading();
    let mut log = Log::default();
    for (id, seed) in (0..).zip([0, 1, 2, 0]) {
        log.serve(&mut engine, [request(id, made_up_prompt(seed, 133))]);
    }
    let loads = Vec::from_iter(log.copies_of(CopyKind::Load));
    assert_eq!(loads.len(), 1);
    assert_eq!(log.ended[&3].loaded_tokens, 128);
    assert_eq!(loads[0].bytes, 128 * bytes_per_token);
    // These tests' steps cost a nanosecond a token.
    for copy in &log.copies {
        assert!(
            copy.link_busy > Nanos::ZERO && copy.ready + copy.link_busy <= copy.end,
            "{copy:?}"
        );
    }
    let stored: u64 = log.copies_of(CopyKind::Store).map(|copy| copy.bytes).sum();
    let host_blocks = engine.cluster().scheduler(0).load().host_blocks;
    assert_eq!(stored, u64::from(host_blocks) * 16 * bytes_per_token);
}

/// Cancels a request after each number of calls in turn, and at once gives its id to another. Each rank reports its
/// part of a copy by itself, so with two some of the cancellations fall between them.
#[test]
fn a_request_may_be_cancelled_in_the_middle_of_any_copy() {
    const MAX_CALLS: usize = 12;
    const ID: u64 = 1;
    for (setup, kind, prompt_len) in [
        (ON_TWO_RANKS, CopyKind::Load, 133),
        (WITH_DRAFTS, CopyKind::SwapIn, 9),
        (WITH_DRAFTS, CopyKind::Migration { from: 0 }, 9),
    ] {
        let workload = Workload::new(setup.model, &[(0, prompt_len), (1, prompt_len)]);
        let mut num_in_mid_copy = 0;
        for num_calls in 1..=MAX_CALLS {
            let mut engine = match kind {
                CopyKind::Load => setup.loading(),
                CopyKind::SwapIn => setup.swapping(),
                _ => setup.migrating(Mover::RESTLESS, 16),
            };
            if kind == CopyKind::Load {
                Log::default().serve(&mut engine, workload.requests.clone());
            }
            let mut log = Log::default();
            engine.submit(request(ID, workload.requests[0].prompt.clone()));
            for _ in 0..num_calls {
                log.advance(&mut engine);
            }
            let copies_before = log.copies_of(kind).count();
            engine.abort(RequestId(ID), None);
            while log.ended.is_empty() {
                log.advance(&mut engine);
            }
            assert_eq!(log.ended[&ID].ending, Ending::Cancelled);
            let cancelled_at = log.ended[&ID].end;

            log.tokens.clear();
            log.serve(&mut engine, [workload.requests[ID as usize].clone()]);
            log.assert_answers_as(&workload.expected, ID, (kind, num_calls));
            let next_copy = log.copies_of(kind).nth(copies_before);
            if next_copy.is_some_and(|copy| copy.ready < cancelled_at) {
                num_in_mid_copy += 1;
            }
        }
        assert!(num_in_mid_copy > 0, "{kind:?}");
    }
}

/// A short prompt comes back from the host, and is swapped and moved while it decodes.
fn check_every_copy_on(open: Open) {
    let folder = committed("qwen3-next");
    let tweak = |settings: &mut EngineSettings| {
        settings.preset = Preset::Sglang;
        settings.block_size = 16;
        settings.max_model_len = 48;
        settings.max_num_seqs = 2;
        settings.enforce_eager = true;
        settings.kv_cache_memory_bytes = Some(SMALL_POOL);
        settings.num_gpu_blocks_override = Some(4);
        settings.kv_offloading_size = Some(HOST_GIB);
    };
    let mut workers = Vec::new();
    let mut schedulers = Vec::new();
    for _ in 0..2 {
        let (worker, config, _) = load(&folder, open, &tweak).unwrap();
        workers.push(worker);
        schedulers.push(Scheduler::new(config, ON_TWO_RANKS.policy(SWAP_INTERVAL)).unwrap());
    }
    let mover = Mover(|_, output_len| usize::from(output_len >= 2));
    let mut engine = Engine::new(Cluster::new(schedulers, Box::new(mover)), workers).unwrap();
    let (mut plain, _) = start(&folder, &cpu, &|_| ()).unwrap();
    let mut expected = Log::default();
    let mut log = Log::default();
    for (id, (seed, len, max_tokens)) in (0..).zip([(0, 18, 1), (1, 34, 1), (0, 18, 8)]) {
        let mut request = request(id, made_up_prompt(seed, len));
        request.max_tokens = max_tokens;
        expected.serve(&mut plain, [request.clone()]);
        log.serve(&mut engine, [request]);
    }
    log.assert_answers_as(&expected, 2, ());
    let record = &log.ended[&2];
    assert_eq!((record.loaded_tokens, record.migrations), (16, 1));
    assert!(record.swaps > 0);
}

#[test]
fn the_reference_backend_makes_every_copy() {
    check_every_copy_on(&|| Box::new(Reference::default()));
}

#[test]
#[ignore = "needs g++"]
fn the_emulated_cuda_backend_makes_every_copy() {
    check_every_copy_on(&|| Box::new(Cuda::emulated(Dtype::F32, Emulator::default()).unwrap()));
}

#[test]
fn a_migration_between_workers_with_different_ranks_is_refused() {
    let mut workers = Vec::new();
    let mut schedulers = Vec::new();
    for ranks in [1, 2] {
        let tweak = |settings: &mut EngineSettings| {
            settings.tensor_parallel_size = ranks;
            settings.num_gpu_blocks_override = Some(32);
        };
        let (worker, config, _) = load(&committed(DENSE), &cpu, &tweak).unwrap();
        workers.push(worker);
        schedulers.push(Scheduler::new(config, Box::new(Fcfs::default())).unwrap());
    }
    let cluster = Cluster::new(schedulers, Box::new(Mover::RESTLESS));
    let mut engine = Engine::new(cluster, workers).unwrap();
    engine.submit(request(0, vec![1, 2]));
    let error = loop {
        assert!(!engine.is_idle());
        if let Err(error) = engine.advance(None, &mut Log::default()) {
            break error.to_string();
        }
    };
    assert!(error.contains("differ in their ranks"), "{error}");
}
