//! A cluster's part in a request's way from a prefill worker to a decode worker.

use crate::cluster::{Cluster, Event};
use crate::disaggregated::{DisaggregatedRequest, WorkerKind};
use crate::held_requests::Routing;
use crate::record::RequestRecord;
use crate::units::{Nanos, RequestId};

const LONE_WORKER: usize = 0;

impl Cluster {
    /// A transfer has ended. If its request has ended first, nothing happens.
    pub fn transferred(&mut self, now: Nanos, id: RequestId) {
        let workers = match self.disaggregated.get(&id) {
            Some(request) => &request.workers()[..],
            None if self.lone_role().is_some() => &[LONE_WORKER],
            None => return,
        };
        for &worker in workers {
            self.scheduler_mut(worker).finish_transfer(now, id);
            self.events.push_back(Event::Freed(worker));
            self.process_updates(now, worker);
        }
        self.release_held(now);
    }

    /// The requests of [a lone worker](Cluster::lone_role) that have become ready for their transfer since this was
    /// last called. [`Scheduler::held`](crate::Scheduler::held) names their blocks.
    #[doc(hidden)]
    pub fn take_ready_for_peer(&mut self) -> Vec<RequestId> {
        std::mem::take(&mut self.ready_for_peer)
    }

    /// A lone decode worker will not get a request's cache, and so computes the prompt.
    #[doc(hidden)]
    pub fn give_up_transfer(&mut self, now: Nanos, id: RequestId) {
        self.scheduler_mut(LONE_WORKER).give_up_transfer(now, id);
        self.events.push_back(Event::Freed(LONE_WORKER));
        self.process_updates(now, LONE_WORKER);
    }

    /// Sends one part of a disaggregated request to its worker, and keeps track of the request.
    pub(crate) fn start_part(
        &mut self,
        now: Nanos,
        id: RequestId,
        mut request: DisaggregatedRequest,
        kind: WorkerKind,
    ) {
        let assignment = &mut request.part_on(kind).assignment;
        let worker = assignment.worker;
        self.send(assignment);
        self.disaggregated.insert(id, request);
        self.process_updates(now, worker);
    }

    /// The first worker to be ready starts the other, and the second starts the transfer.
    pub(crate) fn on_ready_for_transfer(&mut self, now: Nanos, worker: usize, id: RequestId) {
        if self.lone_role().is_some() {
            self.ready_for_peer.push(id);
        }
        let Some(mut request) = self.disaggregated.remove(&id) else {
            return;
        };
        let kind = self.kind_of(worker);
        request.part_on(kind).is_ready_for_transfer = true;
        if request.part_on(kind.other()).is_ready_for_transfer {
            request.transfer_start = Some(now);
            self.events.push_back(Event::Transfer {
                id,
                between: request.workers(),
                tokens: request.transferred_tokens,
            });
        }
        self.start_part(now, id, request, kind.other());
    }

    /// A disaggregated request ends when neither worker has it any more.
    pub(crate) fn on_part_ended(
        &mut self,
        now: Nanos,
        mut request: DisaggregatedRequest,
        kind: WorkerKind,
        mut record: RequestRecord,
    ) {
        // A worker dates a refusal to the request's arrival, though the other may have had it since.
        record.time_split.queue += now - record.end;
        record.end = record.end.max(now);
        request.part_on(kind).has_ended = true;
        let other = request.part_on(kind.other());
        let other_worker = other.assignment.worker;
        let other_group = self.group_of(other_worker);
        let other_never_began = other_group.take_unsent(&mut other.assignment).is_some();
        if other_never_began {
            other_group.report_finish(Some(other_worker), &record);
        }
        if other_never_began || other.has_ended {
            other_group.refresh_load(other_worker);
            self.report_ended(request.into_record(record));
            return;
        }

        let id = record.id;
        let ending = record.ending.clone();
        if kind == WorkerKind::Prefill {
            request.prefill_record = Some(record);
        }
        self.disaggregated.insert(id, request);
        // If this part has failed, the other ends likewise, and its record stands for both.
        if !ending.is_success() {
            self.end_on(now, other_worker, id, ending);
        }
    }
}
