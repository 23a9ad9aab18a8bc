//! Random settings, requests and moves, against a model of the device's memory.

use std::collections::{BTreeMap, HashMap, VecDeque};

use proptest::prelude::{ProptestConfig, any, prop_assert_eq, proptest};
use proptest::test_runner::RngSeed;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use twinfer_scheduler::policy::{DelayedPrefill, Fcfs, Priority, Sglang, ShortestPrompt, SloAware};
use twinfer_scheduler::router::{LeastLoaded, PowerOfTwo, PrefixAware, RoundRobin};
use twinfer_scheduler::*;

/// Makes moves at random, most of them senseless.
struct Erratic(Pcg64);

impl Policy for Erratic {
    fn rank(&self, request: &Request) -> Rank {
        BlockHash(request.id().0)
            .then(request.preemptions().into())
            .0
            .into()
    }

    fn victim(&self, step: &Step) -> Option<RequestId> {
        Some(RequestId(
            step.free_tokens().wrapping_add(step.now().0) % 24,
        ))
    }

    fn plan(&mut self, step: &mut Step) {
        for _ in 0..self.0.random_range(0..12) {
            let (id, limit) = (
                RequestId(self.0.random_range(0..24)),
                self.0.random_range(0..80),
            );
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

fn random_policy(rng: &mut Pcg64) -> Box<dyn Policy> {
    let table = |text: &str| toml::from_str::<toml::Table>(text).unwrap();
    match rng.random_range(0..10) {
        0 => Box::new(Fcfs::default()),
        1 => Box::new(Priority::default()),
        2 => Box::new(Sglang::default()),
        3 => Box::new(ShortestPrompt::default()),
        4 => Box::new(
            table("delay_ms = 1e-5")
                .try_into::<DelayedPrefill>()
                .unwrap(),
        ),
        5 => Box::new(
            table("ttft_ms = 1e-5\ntpot_ms = 1e-6")
                .try_into::<SloAware>()
                .unwrap(),
        ),
        _ => Box::new(Erratic(Pcg64::from_rng(rng))),
    }
}

fn random_config(rng: &mut Pcg64) -> Config {
    let mut config = Config::new(
        [1, 4, 16][rng.random_range(0..3)],
        0,
        rng.random_range(20..140),
    );
    config.num_blocks = rng.random_range(40..400) / config.block_size + rng.random_range(2..12);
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
    config.long_prefill_token_threshold = [0, 0, 7, 32][rng.random_range(0..4)];
    config.enable_chunked_prefill = rng.random_bool(0.9);
    config.enable_prefix_caching = rng.random_bool(0.7);
    config.scheduler_reserve_full_isl = rng.random_bool(0.7);
    config.watermark = [0.0, 0.0, 0.3][rng.random_range(0..3)];
    config.async_scheduling = rng.random();
    config.state_checkpoint_in_pass = rng.random();
    config.scheduler_recv_interval = [1, 1, 7][rng.random_range(0..3)];
    (config.encoder_batch_size, config.encoder_cache_size) =
        (rng.random_range(1..4), rng.random_range(0..40));
    config.num_speculative_tokens = [0, 0, 3][rng.random_range(0..3)];
    config
}

/// What the blocks hold: for each position or state, a digest of the tokens up to it.
#[derive(Default)]
struct Device {
    cells: HashMap<(bool, BlockId, u32), BlockHash>,
    /// Each request's shared group and how long it is.
    prefixes: HashMap<RequestId, (u64, u32)>,
    /// Drafts that the steps in flight will turn out to reject.
    rejected: HashMap<RequestId, u32>,
}

impl Device {
    fn digest(&self, id: RequestId, position: u32) -> BlockHash {
        let (group, shared) = self.prefixes[&id];
        BlockHash(if position < shared { group } else { 100 + id.0 }).then(position.into())
    }

    /// Runs a batch, and panics if it reads anything but what its own tokens would have written. Returns the
    /// outcome and the drafts rejected.
    fn run(
        &mut self,
        batch: &Batch,
        config: &Config,
        rng: &mut Pcg64,
    ) -> (Outcome, Vec<(RequestId, u32)>) {
        let separate = matches!(config.state, StateLayout::Separate { .. });
        let (size, mut outcome, mut rejected) = (config.block_size, Outcome::default(), vec![]);
        let (mut reads, mut state_writes, mut written) = (vec![], vec![], HashMap::new());
        for sequence in batch.sequences() {
            let (id, samples) = (sequence.id(), sequence.samples());
            let start = sequence.chunk().start - self.rejected.get(&id).unwrap_or(&0);
            let tokens = if samples > 0 {
                rng.random_range(1..=samples)
            } else {
                0
            };
            let end = start + sequence.chunk().tokens - (samples - tokens);
            outcome.sampled.push(Sampled {
                tokens: tokens as u8,
                stop: tokens > 0 && rng.random_bool(0.02),
            });
            rejected.push((id, samples - tokens));
            let cell = |position: u32| {
                (
                    false,
                    sequence.kv_blocks()[(position / size) as usize],
                    position % size,
                )
            };
            for position in start..start + sequence.chunk().tokens {
                assert!(
                    written.insert(cell(position), id).is_none(),
                    "two writes to one place"
                );
                self.cells.insert(cell(position), self.digest(id, position));
            }
            reads.extend((0..end).map(|position| (cell(position), self.digest(id, position))));
            let Some(states) = sequence.states() else {
                continue;
            };
            assert_eq!(states.read.is_none(), start == 0);
            assert_eq!(
                states.drafts.len() as u32,
                config.state.groups() * config.num_speculative_tokens
            );
            let state = |group: usize, tokens: u32| self.digest(id, tokens - 1).then(group as u64);
            for (group, &block) in states.read.unwrap_or_default().iter().enumerate() {
                assert_eq!(
                    self.cells.get(&(separate, block, 0)),
                    Some(&state(group, start)),
                    "a stale state"
                );
            }
            let snapshot = states
                .snapshot
                .map(|(after, blocks)| (start + after, blocks));
            for (position, blocks) in snapshot.into_iter().chain([(end, states.write)]) {
                let cells = blocks.iter().enumerate();
                state_writes.extend(
                    cells.map(|(group, &block)| ((separate, block, 0), state(group, position), id)),
                );
            }
        }
        for (cell, digest, id) in state_writes {
            assert!(
                written.insert(cell, id).is_none(),
                "two writes to one place"
            );
            self.cells.insert(cell, digest);
        }
        for (cell, digest) in reads {
            assert_eq!(self.cells.get(&cell), Some(&digest), "stale KV");
        }
        rejected
            .iter()
            .for_each(|&(id, count)| *self.rejected.entry(id).or_default() += count);
        (outcome, rejected)
    }
}

fn run(seed: u64) -> BTreeMap<RequestId, RequestRecord> {
    let rng = &mut Pcg64::seed_from_u64(seed);
    let config = random_config(rng);
    let policy = random_policy(rng);
    let mut scheduler = Scheduler::new(config.clone(), policy).unwrap();
    let (mut device, mut in_flight, mut ended) =
        (Device::default(), VecDeque::new(), BTreeMap::new());
    let (depth, mut now, mut limits) = (rng.random_range(1..4), Nanos::ZERO, vec![]);
    for turn in 0.. {
        assert!(turn < 200_000, "the run does not end");
        now += Nanos(1);
        while limits.len() < 24 && rng.random_bool(0.2) {
            let id = RequestId(limits.len() as u64);
            let mut request =
                NewRequest::new(id, now, rng.random_range(0..100), rng.random_range(0..40));
            let (group, shared) = (
                rng.random_range(0..2),
                rng.random_range(0..150).min(request.prompt_len),
            );
            request.hashes = Some(
                SharedPrefix::new([group].into(), 999, shared)
                    .block_hashes(config.block_size)
                    .into(),
            );
            request.priority = rng.random_range(0..3);
            device.prefixes.insert(id, (group, shared));
            limits.push(request.max_tokens);
            scheduler.add(request);
        }
        if rng.random_bool(0.01) {
            scheduler.cancel(now, RequestId(rng.random_range(0..24)));
        }
        let planned = match scheduler.plan(now, &mut |_: &StepShape| Nanos(1)) {
            Plan::Run(batch) => {
                assert!(
                    batch.sequences().map(|s| s.chunk().tokens).sum::<u32>()
                        <= config.max_num_batched_tokens
                );
                assert!(batch.load().running <= config.max_num_seqs);
                in_flight.push_back(device.run(&batch, &config, rng));
                true
            }
            Plan::Idle(until) => {
                now = until.unwrap_or(now);
                false
            }
        };
        if (!planned || in_flight.len() == depth)
            && let Some((outcome, rejected)) = in_flight.pop_front()
        {
            scheduler.complete(now, &outcome);
            rejected
                .into_iter()
                .for_each(|(id, count)| *device.rejected.get_mut(&id).unwrap() -= count);
        }
        scheduler.audit().unwrap();
        for record in scheduler.take_ended() {
            let limit = limits[record.id.0 as usize];
            assert!(
                record.output_len <= limit
                    && (record.ending != Ending::Length || record.output_len == limit)
            );
            assert!(
                record.output_len == 0
                    || record.prompt_len + record.output_len <= config.max_model_len
            );
            assert!(
                ended.insert(record.id, record).is_none(),
                "a request ended twice"
            );
        }
        if ended.len() == 24 {
            break;
        }
    }
    assert_eq!(
        (scheduler.has_work(), scheduler.load().used_blocks),
        (false, 0)
    );
    ended
}

fn random_side(rng: &mut Pcg64, role: Role) -> (Vec<Scheduler>, Box<dyn Router>) {
    let mut config = random_config(rng);
    config.role = role;
    let workers = (0..rng.random_range(1..4))
        .map(|_| Scheduler::new(config.clone(), random_policy(rng)).unwrap())
        .collect();
    let router: Box<dyn Router> = match rng.random_range(0..4) {
        0 => Box::new(RoundRobin::default()),
        1 => Box::new(LeastLoaded::default()),
        2 => Box::new(PowerOfTwo::default()),
        _ => Box::new(PrefixAware::default()),
    };
    (workers, router)
}

/// A worker plans only when it has been told to, as in a driver, so a lost wake-up shows as a run that does not end.
fn run_cluster(seed: u64) -> BTreeMap<RequestId, RequestRecord> {
    let rng = &mut Pcg64::seed_from_u64(seed);
    let mut cluster = match [
        None,
        Some(Handoff::PrefillFirst),
        Some(Handoff::DecodeFirst),
    ][rng.random_range(0..3)]
    {
        Some(handoff) => Cluster::split(
            [Role::Prefill, Role::Decode].map(|role| random_side(rng, role)),
            handoff,
        ),
        None => Some(random_side(rng, Role::Combined))
            .map(|(workers, router)| Cluster::new(workers, router))
            .unwrap(),
    };
    let (mut in_flight, mut awake) = (
        vec![VecDeque::new(); cluster.workers()],
        vec![false; cluster.workers()],
    );
    let (mut transfers, mut ended, mut lengths, mut now) =
        (VecDeque::new(), BTreeMap::new(), vec![], Nanos::ZERO);
    while ended.len() < 24 {
        now += Nanos(1);
        assert!(now < Nanos(500_000), "the run does not end");
        let worker = rng.random_range(0..cluster.workers());
        match rng.random_range(0..200) {
            0..20 if lengths.len() < 24 => {
                let mut request = NewRequest::new(
                    RequestId(lengths.len() as u64),
                    now,
                    rng.random_range(0..100),
                    rng.random_range(0..40),
                );
                let prefix =
                    SharedPrefix::new([rng.random_range(0..2)].into(), 999, request.prompt_len / 2);
                let image = |nth: u32| Image::new(BlockHash(rng.random_range(0..5)), 12 * nth, 9);
                request.images =
                    Some(Vec::from_iter((0..request.prompt_len / 25).map(image)).into());
                lengths.push(request.prompt_len);
                cluster.add(now, request, |size| prefix.block_hashes(size));
            }
            20 => cluster.abort(now, RequestId(rng.random_range(0..24)), None),
            21..40 => transfers
                .pop_front()
                .into_iter()
                .for_each(|id| cluster.transferred(now, id)),
            40..120 if awake[worker] && in_flight[worker].len() < 2 => {
                match cluster.plan(now, worker, &mut |_: &StepShape| Nanos(1), |batch| {
                    Outcome::plain(&batch)
                }) {
                    Ok(outcome) => in_flight[worker].push_back(outcome),
                    Err(until) => awake[worker] = until.is_some(),
                }
            }
            _ => {
                if let Some(outcome) = in_flight[worker].pop_front() {
                    cluster.complete(now, worker, &outcome, |_| ());
                    awake[worker] = true;
                }
            }
        }
        while let Some(event) = cluster.next_event() {
            match event {
                Event::Added(worker, _) | Event::Freed(worker) => awake[worker] = true,
                Event::Transfer { id, .. } => transfers.push_back(id),
                Event::Left(..) => {}
                Event::Ended(record) => {
                    assert_eq!(record.prompt_len, lengths[record.id.0 as usize]);
                    assert!(
                        ended.insert(record.id, record).is_none(),
                        "a request ended twice"
                    );
                }
            }
        }
        cluster.scheduler(worker).audit().unwrap();
    }
    assert!(
        cluster
            .schedulers()
            .all(|scheduler| !scheduler.has_work() && scheduler.load().used_blocks == 0)
    );
    ended
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_request_ends_and_reads_only_its_own_tokens_and_a_seed_repeats(seed in any::<u64>()) {
        prop_assert_eq!(run(seed), run(seed));
    }

    #[test]
    fn in_a_cluster_every_request_ends_once_and_frees_both_sides(seed in any::<u64>()) {
        prop_assert_eq!(run_cluster(seed), run_cluster(seed));
    }
}
