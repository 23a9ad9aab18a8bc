//! The workers of one role with their router, under the numbers that a cluster gives them.

use crate::new_request::NewRequest;
use crate::router::{Router, Workers};
use crate::scheduler::Scheduler;
use crate::units::BlockHash;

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
    workers: Workers,
    router: Box<dyn Router>,
}

impl RoutedWorkers {
    pub(crate) fn new(
        first_worker: usize,
        schedulers: Vec<Scheduler>,
        router: Box<dyn Router>,
    ) -> Self {
        Self {
            first_worker,
            workers: Workers::new(schedulers),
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

    /// Gives `request` its block hashes, and asks the router where it goes. From then on the
    /// request counts towards that worker's load.
    pub(crate) fn route(
        &mut self,
        mut request: NewRequest,
        hashes: &impl Fn(u32) -> Vec<BlockHash>,
    ) -> Assignment {
        let config = self.workers.schedulers[0].config();
        request.hashes = None;
        if config.enable_prefix_caching {
            let hashes = hashes(config.block_size);
            if !hashes.is_empty() {
                request.hashes = Some(hashes.into());
            }
        }
        let chosen = self.router.route(&request, &self.workers) % self.count();
        self.workers.expect_request(chosen);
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

    /// To be called when a worker's load may have changed.
    #[inline]
    pub(crate) fn refresh_load(&mut self, worker: usize) {
        self.workers.refresh_load(worker - self.first_worker);
    }
}
