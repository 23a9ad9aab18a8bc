//! The workers of one role with their router, under the numbers that a cluster gives them.

use std::sync::Arc;

use crate::batch::Batch;
use crate::config::Config;
use crate::new_request::NewRequest;
use crate::offload::TierPool;
use crate::output::Outcome;
use crate::record::RequestRecord;
use crate::router::{Hold, Move, Rebalance, Router, Workers};
use crate::scheduler::Scheduler;
use crate::units::{BlockHash, Nanos};

/// More requests than any worker will see.
const REQUESTS_PER_WORKER: u64 = 1 << 40;

/// A request with its block hashes, which has yet to be routed.
pub(crate) struct Unrouted {
    /// As the router sees it, with the hashes of its prompt.
    pub(crate) request: NewRequest,
    /// Those and the hashes of its output, which would tell the router where it stops.
    hashes_with_output: Option<Arc<Vec<BlockHash>>>,
}

/// A request that has been routed to a worker, and may not have been added there yet.
pub(crate) struct Assignment {
    pub(crate) worker: usize,
    /// The request, until it is added.
    unsent: Option<NewRequest>,
}

/// Every `worker` here is a number in the whole cluster.
pub(crate) struct RoutedWorkers {
    /// The number of the first of these workers.
    pub(crate) first_worker: usize,
    pub(crate) workers: Workers,
    pub(crate) router: Box<dyn Router>,
    /// When the router may next move requests, and the time between its turns.
    rebalance: Option<(Nanos, Nanos)>,
    /// The storage tier that these workers share, while none of them has it on loan.
    shared_storage: Option<Box<TierPool>>,
}

impl RoutedWorkers {
    pub(crate) fn new(
        first_worker: usize,
        mut schedulers: Vec<Scheduler>,
        router: Box<dyn Router>,
    ) -> Self {
        let interval = router.rebalance_interval();
        Self {
            first_worker,
            rebalance: interval.map(|interval| (Nanos::ZERO, interval)),
            shared_storage: take_shared_storage(&mut schedulers),
            workers: Workers::new(schedulers),
            router,
        }
    }

    /// Workers in other processes. No request migrates between those.
    pub(crate) fn remote(first_worker: usize, count: usize, router: Box<dyn Router>) -> Self {
        Self {
            first_worker,
            rebalance: None,
            shared_storage: None,
            workers: Workers::remote(count),
            router,
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.workers.count()
    }

    #[inline]
    pub(crate) fn scheduler(&self, worker: usize) -> &Scheduler {
        &self.workers.schedulers[worker - self.first_worker]
    }

    #[inline]
    pub(crate) fn scheduler_mut(&mut self, worker: usize) -> &mut Scheduler {
        &mut self.workers.schedulers[worker - self.first_worker]
    }

    pub(crate) fn schedulers_mut(&mut self) -> &mut [Scheduler] {
        &mut self.workers.schedulers
    }

    /// Lets the workers skip over steady requests, if the router allows it.
    pub(crate) fn skip_steps(&mut self) {
        if self.router.can_skip() && self.rebalance.is_none() {
            for scheduler in self.schedulers_mut() {
                scheduler.skip_steps();
            }
        }
    }

    /// A step of steady requests alone. The router's order of load stays as it is, unless a request is
    /// on its way to the worker: then the blocks count.
    #[inline(always)]
    pub(crate) fn plan_if_all_steady(&mut self, worker: usize) -> Option<Batch<'_>> {
        if self.workers.expects_request(worker - self.first_worker) {
            return None;
        }
        self.scheduler_mut(worker).plan_if_all_steady()
    }

    /// Lends a worker the shared storage tier, if there is one, for a call that may use it.
    #[inline]
    pub(crate) fn with_storage<T>(
        &mut self,
        worker: usize,
        call: impl FnOnce(&mut Scheduler) -> T,
    ) -> T {
        let scheduler = &mut self.workers.schedulers[worker - self.first_worker];
        let is_shared = self.shared_storage.is_some();
        if is_shared {
            swap_storage(scheduler, &mut self.shared_storage);
        }
        let result = call(scheduler);
        if is_shared {
            swap_storage(scheduler, &mut self.shared_storage);
        }
        result
    }

    /// Whether it is the router's turn to move requests.
    #[inline]
    pub(crate) fn is_due_to_rebalance(&self, now: Nanos) -> bool {
        self.rebalance.is_some_and(|(due, _)| due <= now)
    }

    /// Lets the router move requests, and returns its moves under the cluster's numbers.
    pub(crate) fn rebalance(&mut self, now: Nanos) -> Vec<Move> {
        if let Some((due, interval)) = &mut self.rebalance {
            *due = now + *interval;
        }
        let mut rebalance = Rebalance {
            workers: &mut self.workers,
            now,
            moves: Vec::new(),
        };
        self.router.rebalance(&mut rebalance);
        let mut moves = rebalance.moves;
        for each in &mut moves {
            each.from += self.first_worker;
            each.to += self.first_worker;
        }
        moves
    }

    /// Gives `request` its block hashes, and shows it to the router.
    pub(crate) fn receive(
        &mut self,
        mut request: NewRequest,
        hashes: &impl Fn(&Config) -> Vec<BlockHash>,
    ) -> Unrouted {
        let config = self.workers.common_config();
        let mut hashes_with_output = None;
        request.hashes = None;
        // A prompt that is sure to be refused may be of any length.
        if config.enable_prefix_caching && request.prompt_len < config.max_model_len {
            let mut hashes = hashes(config);
            let hashed_tokens = request.prompt_len.saturating_sub(config.hash_lookahead());
            let prompt_blocks = (hashed_tokens / config.block_size) as usize;
            if hashes.len() > prompt_blocks {
                hashes_with_output = Some(Arc::new(hashes.clone()));
                hashes.truncate(prompt_blocks);
            }
            if !hashes.is_empty() {
                request.hashes = Some(hashes.into());
            }
        }
        self.router.on_arrival(&request);
        Unrouted {
            request,
            hashes_with_output,
        }
    }

    pub(crate) fn hold(&mut self, unrouted: &Unrouted, now: Nanos) -> Hold {
        self.router.hold(&unrouted.request, &self.workers, now)
    }

    /// Asks the router where a request goes. From then on it counts towards that worker's load.
    pub(crate) fn route(&mut self, unrouted: Unrouted) -> Assignment {
        let mut request = unrouted.request;
        let chosen = self.router.route(&request, &self.workers) % self.count();
        self.workers.expect_request(chosen);
        request.hashes = unrouted.hashes_with_output.or(request.hashes);
        Assignment {
            worker: self.first_worker + chosen,
            unsent: Some(request),
        }
    }

    /// Takes the request out of an assignment, unless it has been taken before. Its worker then no
    /// longer expects it.
    pub(crate) fn take_unsent(&mut self, assignment: &mut Assignment) -> Option<NewRequest> {
        let request = assignment.unsent.take()?;
        self.workers
            .stop_expecting_request(assignment.worker - self.first_worker);
        Some(request)
    }

    /// Applies the outcome of a worker's oldest batch, and shows the router its tokens.
    #[inline]
    pub(crate) fn complete(&mut self, now: Nanos, worker: usize, outcome: &Outcome) -> &Scheduler {
        let own_number = worker - self.first_worker;
        let scheduler = &mut self.workers.schedulers[own_number];
        let emitted = scheduler.complete(now, outcome);
        self.router.on_tokens(own_number, emitted);
        scheduler
    }

    /// Tells the router that a request which it was shown has ended here.
    pub(crate) fn report_finish(&mut self, worker: Option<usize>, record: &RequestRecord) {
        let own_number = worker.map(|worker| worker - self.first_worker);
        self.router.on_finish(own_number, record);
    }

    /// To be called when a worker's load may have changed.
    #[inline]
    pub(crate) fn refresh_load(&mut self, worker: usize) {
        self.workers.refresh_load(worker - self.first_worker);
    }
}

/// Takes the storage tier from each scheduler that shares its own, and returns one for them all.
fn take_shared_storage(schedulers: &mut [Scheduler]) -> Option<Box<TierPool>> {
    if !schedulers
        .iter()
        .all(|each| each.config().storage_is_shared)
    {
        return None;
    }
    let mut shared = None;
    for (number, scheduler) in (0..).zip(schedulers) {
        shared = None;
        swap_storage(scheduler, &mut shared);
        // The hashes of a request's private blocks follow from its number, and now meet in one tier.
        scheduler.table.num_added += number * REQUESTS_PER_WORKER;
    }
    shared
}

fn swap_storage(scheduler: &mut Scheduler, storage: &mut Option<Box<TierPool>>) {
    if let Some(offloading) = &mut scheduler.table.offloading {
        std::mem::swap(&mut offloading.tiers.storage, storage);
    }
}
