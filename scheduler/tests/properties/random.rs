//! Random settings, policies, routers and requests.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use twinfer_scheduler::eviction::{Lfu, Lru, Marconi, PinConversations};
use twinfer_scheduler::policy::{
    DelayedPrefill, Edf, Fcfs, LongestPrefix, Mlfq, Priority, Sglang, ShortestPrompt, Sjf,
    SloAware, Vtc,
};
use twinfer_scheduler::router::{
    ConversationAffinity, LeastLoaded, Llumnix, PowerOfTwo, PrefixAware, RoundRobin,
};
use twinfer_scheduler::*;

/// Requests in a run. Their ids count from 0.
pub(crate) const NUM_REQUESTS: usize = 24;
/// Longer than any prompt, so that one piece covers a whole shared prefix.
pub(crate) const PIECE_LEN: u32 = 999;

pub(crate) fn one_of<T: Copy>(rng: &mut Pcg64, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

/// The id of a request that may not have been added yet, or may have ended.
pub(crate) fn random_id(rng: &mut Pcg64) -> RequestId {
    RequestId(rng.random_range(0..NUM_REQUESTS as u64))
}

pub(crate) fn random_request(rng: &mut Pcg64, number: usize, now: Nanos) -> NewRequest {
    let prompt_len = rng.random_range(0..100);
    let max_tokens = rng.random_range(0..40);
    let mut request = NewRequest::new(RequestId(number as u64), now, prompt_len, max_tokens);
    request.class = one_of(rng, &[None, Some("a"), Some("b")]).map(Into::into);
    request.turn = Some(Turn::new(rng.random_range(0..5), 0));
    let mut slo = RequestSlo::default();
    slo.ttft = one_of(rng, &[None, Some(Nanos(30)), Some(Nanos(900))]);
    request.slo = Some(slo.into());
    request
}

/// Makes moves at random, most of them senseless.
struct Erratic(Pcg64, OpenRequests);

/// Holds a policy's or a router's hooks to their promise: each request that arrives also finishes, once.
#[derive(Default)]
struct OpenRequests(BTreeMap<RequestId, u32>);

impl OpenRequests {
    fn arrive(&mut self, id: RequestId, output_len: u32) {
        assert_eq!(self.0.insert(id, output_len), None);
    }

    fn add_tokens(&mut self, id: RequestId, tokens: u32) {
        *self.0.get_mut(&id).expect("the request is open") += tokens;
    }

    fn finish(&mut self, record: &RequestRecord) {
        assert_eq!(self.0.remove(&record.id), Some(record.output_len));
    }
}

impl Drop for OpenRequests {
    fn drop(&mut self) {
        assert!(
            self.0.is_empty() || std::thread::panicking(),
            "{:?} never finished",
            self.0
        );
    }
}

/// Holds requests back and moves them at random.
struct Hesitant(Pcg64, OpenRequests);

impl Router for Hesitant {
    fn route(&mut self, _: &NewRequest, _: &Workers) -> usize {
        self.0.random_range(0..99)
    }

    fn hold(&mut self, _: &NewRequest, _: &Workers, now: Nanos) -> Hold {
        let soon = Hold::Until(now + Nanos(self.0.random_range(0..30)));
        one_of(
            &mut self.0,
            &[Hold::No, Hold::UntilChange, Hold::AllUntilChange, soon],
        )
    }

    fn rebalance_interval(&self) -> Option<Nanos> {
        Some(Nanos(5))
    }

    fn rebalance(&mut self, moves: &mut Rebalance) {
        let count = moves.workers().count();
        for _ in 0..self.0.random_range(0..12) {
            let [from, to] = [(); 2].map(|()| self.0.random_range(0..=count));
            let _ = moves.migrate(random_id(&mut self.0), from, to);
        }
    }

    fn on_arrival(&mut self, request: &NewRequest) {
        self.1.arrive(request.id, 0);
    }

    fn on_tokens(&mut self, _: usize, tokens: &[Emitted]) {
        for each in tokens {
            self.1.add_tokens(each.id, each.tokens);
        }
    }

    fn on_finish(&mut self, _: Option<usize>, record: &RequestRecord) {
        self.1.finish(record);
    }
}

impl Policy for Erratic {
    fn on_arrival(&mut self, request: &Request) {
        self.1.arrive(request.id(), request.output_len());
    }

    fn on_tokens(&mut self, tokens: NewTokens) {
        for (request, count) in tokens {
            self.1.add_tokens(request.id(), count);
        }
    }

    fn on_finish(&mut self, record: &RequestRecord) {
        self.1.finish(record);
    }

    fn rank(&self, request: &Request) -> Rank {
        let BlockHash(scrambled) = BlockHash(request.id().0).then(request.preemptions().into());
        scrambled.into()
    }

    fn victim(&self, step: &Step) -> Option<RequestId> {
        let scrambled = step.free_tokens().wrapping_add(step.now().0);
        Some(RequestId(scrambled % NUM_REQUESTS as u64))
    }

    fn plan(&mut self, step: &mut Step) {
        for _ in 0..self.0.random_range(0..12) {
            let id = random_id(&mut self.0);
            let limit = self.0.random_range(0..80);
            match self.0.random_range(0..100) {
                0..35 => drop(step.advance(id, limit)),
                35..70 => drop(step.admit(id, limit)),
                70..73 => drop(step.preempt(id, self)),
                73..76 => drop(step.swap_out(id, self)),
                76 if limit < 8 => drop(step.reject(id, "unlucky")),
                77..82 => step.idle_until(step.now() + Nanos(limit.into())),
                82 => step.rerank_waiting(self),
                83..86 => drop(step.rerank(id, limit.into())),
                86 => drop(step.admit_loaded()),
                87..94 => step.advance_running(self),
                _ => step.admit_waiting(),
            }
        }
    }
}

/// Scores, pins and keeps at random.
struct Capricious(Pcg64);

impl Eviction for Capricious {
    fn score(&mut self, _: &CachedBlock) -> f64 {
        one_of(&mut self.0, &[0.0, -1.0, 7.5, f64::INFINITY, f64::NAN])
    }

    fn pinned_until(&mut self, block: &CachedBlock) -> Option<Nanos> {
        let soon = block.now + Nanos(self.0.random_range(0..99));
        one_of(
            &mut self.0,
            &[None, None, Some(soon), Some(Nanos(u64::MAX))],
        )
    }

    fn keeps_state(&mut self, _: &StateCandidate) -> bool {
        self.0.random_bool(0.7)
    }
}

/// One seed always gives the same two.
pub(crate) fn random_policies(seed: u64) -> (Box<dyn Policy>, Box<dyn Eviction>) {
    let rng = &mut Pcg64::seed_from_u64(seed);
    let eviction: Box<dyn Eviction> = match rng.random_range(0..7) {
        0 => Box::new(Lfu::default()),
        1 => Box::new(Marconi::default()),
        2 => Box::new(toml::from_str::<PinConversations>("ttl_s = 2e-7").unwrap()),
        3 | 4 => Box::new(Capricious(Pcg64::from_rng(rng))),
        _ => Box::new(Lru::default()),
    };
    (random_policy(rng), eviction)
}

pub(crate) fn random_scheduler(config: &Config, seed: u64) -> Scheduler {
    let (policy, eviction) = random_policies(seed);
    Scheduler::with_eviction(config.clone(), policy, eviction).unwrap()
}

fn random_policy(rng: &mut Pcg64) -> Box<dyn Policy> {
    match rng.random_range(0..17) {
        0 => Box::new(Fcfs::default()),
        1 => Box::new(Priority::default()),
        2 => Box::new(Sglang::default()),
        3 => Box::new(ShortestPrompt::default()),
        4 => Box::new(toml::from_str::<DelayedPrefill>("delay_ms = 1e-5").unwrap()),
        5 => Box::new(toml::from_str::<SloAware>("ttft_ms = 1e-5\ntpot_ms = 1e-6").unwrap()),
        6 => Box::new(Vtc::default()),
        7 => Box::new(Sjf::default()),
        8 => Box::new(toml::from_str::<Mlfq>("quantum_ms = 1e-6\nstarvation_ms = 2e-4").unwrap()),
        9 => Box::new(Edf::default()),
        10 => Box::new(LongestPrefix::default()),
        _ => Box::new(Erratic(Pcg64::from_rng(rng), OpenRequests::default())),
    }
}

pub(crate) fn random_config(rng: &mut Pcg64) -> Config {
    let block_size = one_of(rng, &[1, 4, 16]);
    let max_model_len = rng.random_range(20..140);
    let num_blocks = rng.random_range(40..400) / block_size + rng.random_range(2..12);
    let mut config = Config::new(block_size, num_blocks, max_model_len);
    config.state = match rng.random_range(0..3) {
        0 => StateLayout::None,
        1 => StateLayout::Shared {
            groups: rng.random_range(1..4),
        },
        _ => StateLayout::Separate {
            slots: rng.random_range(2..16),
        },
    };
    config.max_num_seqs = rng.random_range(1..10);
    config.max_num_batched_tokens = rng.random_range(1..120);
    config.long_prefill_token_threshold = one_of(rng, &[0, 0, 7, 32]);
    config.enable_chunked_prefill = rng.random_bool(0.9);
    config.enable_prefix_caching = rng.random_bool(0.7);
    config.scheduler_reserve_full_isl = rng.random_bool(0.7);
    config.watermark = one_of(rng, &[0.0, 0.0, 0.3]);
    config.async_scheduling = rng.random();
    config.state_checkpoint_in_pass = rng.random();
    config.scheduler_recv_interval = one_of(rng, &[1, 1, 7]);
    config.encoder_batch_size = rng.random_range(1..4);
    config.encoder_cache_size = rng.random_range(0..40);
    config.num_speculative_tokens = one_of(rng, &[0, 0, 3]);
    if config.state == StateLayout::None && rng.random() {
        config.window_groups = rng.random_range(1..4);
        config.sliding_window = rng.random_range(1..50);
        config.only_window_groups = rng.random_bool(0.3);
    }
    let rules = [
        CacheRules::Basic,
        CacheRules::Vllm026,
        CacheRules::Vllm035,
        CacheRules::Sglang,
    ];
    config.cache_rules = one_of(rng, &rules);
    config
}

/// Most have a host tier, which may be far smaller or larger than the pool.
pub(crate) fn random_config_with_tiers(rng: &mut Pcg64) -> Config {
    let mut config = random_config(rng);
    if rng.random_bool(0.8) {
        config.offload_blocks = 1 + config.num_blocks * one_of(rng, &[1, 4, 30]) / 4;
        config.storage_blocks = config.offload_blocks * one_of(rng, &[0, 0, 1, 5]);
        config.storage_is_shared = rng.random();
        config.preemption_mode = one_of(rng, &[PreemptionMode::Recompute, PreemptionMode::Swap]);
    }
    if matches!(config.state, StateLayout::Separate { .. }) {
        config.blocks_per_state_slot = rng.random_range(1..4);
    }
    config
}

pub(crate) fn random_router(rng: &mut Pcg64) -> Box<dyn Router> {
    match rng.random_range(0..11) {
        4 => Box::new(ConversationAffinity::default()),
        5 => Box::new(
            toml::from_str::<Llumnix>("interval_ms = 0\ndestination_freeness = 2").unwrap(),
        ),
        6.. => Box::new(Hesitant(Pcg64::from_rng(rng), OpenRequests::default())),
        0 => Box::new(RoundRobin::default()),
        1 => Box::new(LeastLoaded::default()),
        2 => Box::new(PowerOfTwo::default()),
        _ => Box::new(PrefixAware::default()),
    }
}
