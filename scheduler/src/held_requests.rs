//! The requests that routers hold back, and the guard against a router that holds them for ever.

use std::collections::VecDeque;

use crate::record::{Ending, RequestRecord};
use crate::routed_workers::{RoutedWorkers, Unrouted};
use crate::router::Hold;
use crate::stall::MAX_IDLE;
use crate::units::{Nanos, RequestId};

/// A request as each role's router sees it.
pub(crate) struct UnroutedParts {
    /// `None` if no prefill worker has a part in it.
    pub(crate) prefill: Option<Unrouted>,
    pub(crate) decode: Unrouted,
}

#[derive(Default)]
pub(crate) struct HeldRequests {
    /// In order of arrival.
    pub(crate) queue: VecDeque<UnroutedParts>,
    /// When the routers are next asked, if nothing changes before.
    pub(crate) wake_at: Option<Nanos>,
    /// Since when requests have been held with every worker idle.
    idle_since: Option<Nanos>,
    /// Requests that were routed against a router's will.
    pub(crate) num_forced: u64,
}

impl HeldRequests {
    pub(crate) fn keep(&mut self, parts: UnroutedParts, hold: Hold, now: Nanos) {
        self.queue.push_back(parts);
        if let Hold::Until(time) = hold
            && time > now
        {
            self.wake_at = Some(self.wake_at.map_or(time, |earlier| earlier.min(time)));
        }
    }

    pub(crate) fn remove(&mut self, id: RequestId) -> Option<UnroutedParts> {
        let is_it = |parts: &UnroutedParts| parts.decode.request.id == id;
        self.queue.remove(self.queue.iter().position(is_it)?)
    }

    /// The oldest request, if the workers are idle and would stay so for ever or for too long.
    pub(crate) fn take_overdue(
        &mut self,
        now: Nanos,
        are_workers_idle: bool,
    ) -> Option<UnroutedParts> {
        if self.queue.is_empty() || !are_workers_idle {
            self.idle_since = None;
            return None;
        }
        let idle_limit = *self.idle_since.get_or_insert(now) + MAX_IDLE;
        if let Some(time) = self.wake_at
            && now < idle_limit
        {
            self.wake_at = Some(time.min(idle_limit));
            return None;
        }
        self.num_forced += 1;
        self.queue.pop_front()
    }
}

/// A cluster's way of asking its routers, whether its workers are in this process or in others.
pub(crate) trait Routing {
    fn held(&mut self) -> &mut HeldRequests;

    /// The prefill workers, if there are any, and those that generate output.
    fn groups(&mut self) -> (Option<&mut RoutedWorkers>, &mut RoutedWorkers);

    /// Whether every request that has been routed has ended.
    fn are_workers_idle(&self) -> bool;

    fn route(&mut self, now: Nanos, parts: UnroutedParts);

    /// Routes the requests that no router holds any longer, and the oldest if nothing else can happen.
    fn release_held(&mut self, now: Nanos) {
        loop {
            self.held().wake_at = None;
            let mut num_kept = 0;
            for _ in 0..self.held().queue.len() {
                let parts = self.held().queue.pop_front();
                let parts = parts.expect("the queue was counted");
                let hold = self.ask_routers(&parts, now);
                if hold == Hold::No {
                    self.route(now, parts);
                    continue;
                }
                self.held().keep(parts, hold, now);
                num_kept += 1;
                if hold == Hold::AllUntilChange {
                    break;
                }
            }
            // Those that were kept go back in front of those that were not asked about.
            self.held().queue.rotate_right(num_kept);
            let are_workers_idle = self.are_workers_idle();
            let Some(parts) = self.held().take_overdue(now, are_workers_idle) else {
                return;
            };
            self.route(now, parts);
        }
    }

    fn ask_routers(&mut self, parts: &UnroutedParts, now: Nanos) -> Hold {
        let (prefill_workers, decode_workers) = self.groups();
        if let (Some(workers), Some(prefill)) = (prefill_workers, &parts.prefill) {
            let hold = workers.hold(prefill, now);
            if hold != Hold::No {
                return hold;
            }
        }
        decode_workers.hold(&parts.decode, now)
    }

    /// Tells the routers that a request has ended before any worker had it.
    fn end_unrouted(&mut self, now: Nanos, parts: &UnroutedParts, ending: Ending) -> RequestRecord {
        let record = RequestRecord::new(&parts.decode.request, now, ending);
        let (prefill_workers, decode_workers) = self.groups();
        if let (Some(workers), Some(_)) = (prefill_workers, &parts.prefill) {
            workers.report_finish(None, &record);
        }
        decode_workers.report_finish(None, &record);
        record
    }
}
