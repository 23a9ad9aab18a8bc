//! Random settings, policies, routers and requests.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use twinfer_scheduler::policy::{DelayedPrefill, Fcfs, Priority, Sglang, ShortestPrompt, SloAware};
use twinfer_scheduler::router::{LeastLoaded, PowerOfTwo, PrefixAware, RoundRobin};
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
    NewRequest::new(RequestId(number as u64), now, prompt_len, max_tokens)
}

/// Makes moves at random, most of them senseless.
struct Erratic(Pcg64);

impl Policy for Erratic {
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
                70..76 => drop(step.preempt(id, self)),
                76 if limit < 8 => drop(step.reject(id, "unlucky")),
                77..82 => step.idle_until(step.now() + Nanos(limit.into())),
                82..94 => step.advance_running(self),
                _ => step.admit_waiting(),
            }
        }
    }
}

pub(crate) fn random_policy(rng: &mut Pcg64) -> Box<dyn Policy> {
    match rng.random_range(0..10) {
        0 => Box::new(Fcfs::default()),
        1 => Box::new(Priority::default()),
        2 => Box::new(Sglang::default()),
        3 => Box::new(ShortestPrompt::default()),
        4 => Box::new(toml::from_str::<DelayedPrefill>("delay_ms = 1e-5").unwrap()),
        5 => Box::new(toml::from_str::<SloAware>("ttft_ms = 1e-5\ntpot_ms = 1e-6").unwrap()),
        _ => Box::new(Erratic(Pcg64::from_rng(rng))),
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
    config
}

pub(crate) fn random_router(rng: &mut Pcg64) -> Box<dyn Router> {
    match rng.random_range(0..4) {
        0 => Box::new(RoundRobin::default()),
        1 => Box::new(LeastLoaded::default()),
        2 => Box::new(PowerOfTwo::default()),
        _ => Box::new(PrefixAware::default()),
    }
}
