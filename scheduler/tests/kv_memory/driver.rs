//! A driver of a cluster. In each round every worker runs a step, and then all copies end.

use std::collections::BTreeMap;

use twinfer_scheduler::eviction::Lru;
use twinfer_scheduler::policy::Fcfs;
use twinfer_scheduler::router::RoundRobin;
use twinfer_scheduler::*;

pub(crate) const BLOCK: u32 = 16;
const ROUND: Nanos = Nanos(1_000_000);
const MAX_ROUNDS: u32 = 10_000;

/// With prefix caching, and `blocks` for requests.
pub(crate) fn config(blocks: u32, host_blocks: u32) -> Config {
    let mut config = Config::new(BLOCK, blocks + 1, 4096);
    config.enable_prefix_caching = true;
    config.offload_blocks = host_blocks;
    config
}

pub(crate) struct Driver {
    pub(crate) cluster: Cluster,
    pub(crate) now: Nanos,
    pub(crate) ended: BTreeMap<u64, RequestRecord>,
    pub(crate) copies: Vec<CacheCopy>,
    pub(crate) num_flushes: usize,
    /// The tokens that steps have computed.
    pub(crate) num_computed: u32,
    num_added: u64,
}

impl Driver {
    pub(crate) fn of(workers: Vec<Scheduler>, router: impl Router + 'static) -> Self {
        Self {
            cluster: Cluster::new(workers, Box::new(router)),
            now: Nanos::ZERO,
            ended: BTreeMap::new(),
            copies: Vec::new(),
            num_flushes: 0,
            num_computed: 0,
            num_added: 0,
        }
    }

    pub(crate) fn with_workers(
        config: Config,
        count: usize,
        router: impl Router + 'static,
    ) -> Self {
        let worker = |_| Scheduler::new(config.clone(), Box::new(Fcfs::default())).unwrap();
        Self::of((0..count).map(worker).collect(), router)
    }

    pub(crate) fn with(
        config: Config,
        policy: impl Policy + 'static,
        eviction: impl Eviction,
    ) -> Self {
        let worker = Scheduler::with_eviction(config, Box::new(policy), Box::new(eviction));
        Self::of(vec![worker.unwrap()], RoundRobin::default())
    }

    pub(crate) fn new(config: Config) -> Self {
        Self::with(config, Fcfs::default(), Lru::default())
    }

    /// Adds a request whose prompt is the start of the document `text`, and returns its id.
    pub(crate) fn add_with(
        &mut self,
        text: u64,
        [prompt_len, max_tokens]: [u32; 2],
        turn: Option<Turn>,
    ) -> u64 {
        let id = self.num_added;
        self.num_added += 1;
        let mut request = NewRequest::new(RequestId(id), self.now, prompt_len, max_tokens);
        request.turn = turn;
        let prefix = SharedPrefix::new([text].into(), prompt_len, prompt_len);
        self.cluster
            .add_with_hashes_for(self.now, request, |config| prefix.block_hashes_for(config));
        id
    }

    pub(crate) fn add(&mut self, text: u64, prompt_len: u32, max_tokens: u32) -> u64 {
        self.add_with(text, [prompt_len, max_tokens], None)
    }

    /// Serves a prompt of `blocks` and one token, and returns how many of its blocks were cached on
    /// the GPU and how many were loaded.
    pub(crate) fn serve_as(&mut self, text: u64, blocks: u32, turn: Option<Turn>) -> [u32; 2] {
        let id = self.add_with(text, [blocks * BLOCK + 1, 1], turn);
        self.finish();
        let record = &self.ended[&id];
        [record.cached_tokens / BLOCK, record.loaded_tokens / BLOCK]
    }

    pub(crate) fn serve(&mut self, text: u64, blocks: u32) -> [u32; 2] {
        self.serve_as(text, blocks, None)
    }

    /// Returns whether anything was run or copied.
    pub(crate) fn round(&mut self) -> bool {
        let mut open = Vec::new();
        let mut has_run = false;
        for worker in 0..self.cluster.workers() {
            // Attention makes a prefill's time grow faster than its length.
            let mut cost = |shape: &StepShape| Nanos(u64::from(shape.tokens()).pow(2));
            let planned = self.cluster.plan(self.now, worker, &mut cost, |batch| {
                self.num_computed += batch
                    .sequences()
                    .map(|each| each.chunk().tokens)
                    .sum::<u32>();
                Outcome::plain(&batch)
            });
            let plan = self.cluster.take_copies(worker).unwrap_or_default();
            open.extend(plan.copies().map(|copy| (worker, copy.id)));
            self.copies.extend(plan.copies().cloned());
            self.num_flushes += plan.flushed.len();
            if let Ok(outcome) = planned {
                has_run = true;
                self.cluster
                    .complete(self.now + ROUND, worker, &outcome, |_| ());
            }
            self.cluster.scheduler(worker).audit().unwrap();
        }
        self.now += ROUND;
        for &(worker, id) in &open {
            self.cluster.copied(self.now, worker, id);
        }
        while let Some(event) = self.cluster.next_event() {
            if let Event::Ended(record) = event {
                self.ended.insert(record.id.0, record);
            }
        }
        has_run || !open.is_empty()
    }

    pub(crate) fn finish(&mut self) {
        for _ in 0..MAX_ROUNDS {
            if !self.round() && self.ended.len() as u64 == self.num_added {
                return;
            }
        }
        panic!("the run does not end");
    }

    /// The number of blocks of each copy of this kind so far.
    pub(crate) fn sizes(&self, kind: CopyKind) -> Vec<usize> {
        let of_kind = self.copies.iter().filter(|copy| copy.kind == kind);
        of_kind.map(|copy| copy.blocks.len()).collect()
    }
}
