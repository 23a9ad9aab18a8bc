//! One worker's scheduler, as a driver calls it: add, plan, complete.

use std::borrow::Cow;
use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use crate::batch::{Batch, ScheduledChunk};
use crate::config::{CacheRules, Config};
use crate::config_check::ConfigError;
use crate::cost::{StepCost, StepShape};
use crate::eviction::Eviction;
use crate::kv_transfer::Held;
use crate::new_request::NewRequest;
use crate::output::{NewTokens, Outcome};
use crate::policy::Policy;
use crate::record::{Emitted, Ending, Load, RequestRecord};
use crate::recording::{Decision, RecordedCall, Recording};
use crate::request::{RequestIndex, RequestStatus};
use crate::request_table::RequestTable;
use crate::stall::{StallDetector, force_progress};
use crate::steady_decodes::Selection;
use crate::steady_tokens::SteadyTokens;
use crate::step::Step;
use crate::units::{BlockHash, BlockId, Nanos, RequestId};

// What a step counts towards `scheduler_recv_interval` (SGLang 0.5.12).
const PREFILL_RECV_WEIGHT: u32 = 1000;
const DECODE_RECV_WEIGHT: u32 = 1;

/// The scheduler's answer to [`Scheduler::plan`].
pub enum Plan<'a> {
    /// Run this, and report its outcome.
    Run(Batch<'a>),
    /// Nothing to run. Plan again when a request arrives, a batch completes, or the time comes, if
    /// one is named.
    Idle(Option<Nanos>),
}

/// A step that is planned and has not completed.
struct BatchInFlight {
    scheduled: Vec<ScheduledChunk>,
    /// The steady requests that it skips over, if it is one of their rounds.
    num_skipped: Option<u32>,
    /// The chunks that the policy put in it before those.
    chunks_before_round: u32,
}

/// Decides what each step computes, and keeps track of every request and block.
///
/// ```
/// use twinfer_scheduler::policy::Fcfs;
/// use twinfer_scheduler::{Config, Nanos, NewRequest, Outcome, Plan, RequestId, Scheduler, StepShape};
///
/// let mut scheduler = Scheduler::new(Config::new(16, 100, 512), Box::new(Fcfs::default()))?;
/// scheduler.add(NewRequest::new(RequestId(0), Nanos::ZERO, 40, 3));
/// let mut now = Nanos::ZERO;
/// while let Plan::Run(batch) = scheduler.plan(now, &mut |_: &StepShape| Nanos::ZERO) {
///     let outcome = Outcome::plain(&batch);
///     now += Nanos::from_millis(10.0);
///     scheduler.complete(now, &outcome);
/// }
/// assert_eq!(scheduler.take_ended().next().unwrap().end, Nanos::from_millis(30.0));
/// # Ok::<(), twinfer_scheduler::ConfigError>(())
/// ```
pub struct Scheduler {
    pub(crate) table: RequestTable,
    pub(crate) policy: Box<dyn Policy>,
    /// Oldest first.
    in_flight: VecDeque<BatchInFlight>,
    /// Empty batches whose allocations later plans reuse.
    spare_batches: Vec<Vec<ScheduledChunk>>,
    /// The tokens of the batch that completed last.
    emitted: Vec<Emitted>,
    stall: StallDetector,
    fcfs_takeovers: u64,
    /// The weights of the steps since new requests were last received.
    weight_since_receive: u32,
    /// The calls so far, while recording.
    recorded_calls: Option<Vec<RecordedCall>>,
}

impl Scheduler {
    /// An empty scheduler.
    pub fn new(config: Config, policy: Box<dyn Policy>) -> Result<Self, ConfigError> {
        config.validate()?;
        Ok(Self {
            table: RequestTable::new(config),
            policy,
            in_flight: VecDeque::new(),
            spare_batches: Vec::new(),
            emitted: Vec::new(),
            stall: StallDetector::default(),
            fcfs_takeovers: 0,
            weight_since_receive: 0,
            recorded_calls: None,
        })
    }

    /// An empty scheduler whose tiers evict as `eviction` says.
    pub fn with_eviction(
        config: Config,
        policy: Box<dyn Policy>,
        eviction: Box<dyn Eviction>,
    ) -> Result<Self, ConfigError> {
        let mut scheduler = Self::new(config, policy)?;
        scheduler.table.kv_cache.set_eviction(eviction);
        Ok(scheduler)
    }

    /// The scheduler's limits.
    #[inline]
    pub fn config(&self) -> &Config {
        &self.table.config
    }

    /// How full the scheduler is.
    #[inline]
    pub fn load(&self) -> Load {
        self.table.load()
    }

    /// Whether any request is waiting or running.
    pub fn has_work(&self) -> bool {
        self.table.has_work()
    }

    /// How many steps were planned first come, first served, because the policy had stalled or had
    /// left the device with nothing to do.
    pub fn fcfs_takeovers(&self) -> u64 {
        self.fcfs_takeovers
    }

    /// Queues a request. One that can never run is refused at once, and shows up in
    /// [`Scheduler::take_ended`].
    #[doc(alias = "add_request")]
    pub fn add(&mut self, request: NewRequest) {
        self.record(|| RecordedCall::Add(request.clone()));
        let Some(index) = self.table.add(request) else {
            return;
        };
        self.policy.on_arrival(&self.table.requests[index]);
        if self.config().delays_new_requests() {
            self.table.unreceived.push(index);
        } else {
            self.enqueue(index);
        }
    }

    pub(crate) fn enqueue(&mut self, index: RequestIndex) {
        let rank = self.policy.rank(&self.table.requests[index]);
        self.table.enqueue(index, rank);
    }

    /// Does `work` at the time `now`, and tells the policy of the requests that it ends.
    #[inline]
    pub(crate) fn reporting_finishes<T>(
        &mut self,
        now: Nanos,
        work: impl FnOnce(&mut Self) -> T,
    ) -> T {
        self.table.kv_cache.set_time(now);
        self.table.steady.are_alone = false;
        let ended_before = self.table.ended.len();
        let result = work(self);
        for record in &self.table.ended[ended_before..] {
            self.policy.on_finish(record);
        }
        result
    }

    /// Ends a request whose client gave up, and frees its memory. An unknown id is ignored.
    pub fn cancel(&mut self, now: Nanos, id: RequestId) {
        self.end(now, id, Ending::Cancelled);
    }

    /// Plans a step. Earlier batches may still be in flight, and must run in the order in which
    /// they were planned. Even a plan with nothing to run may [begin copies](Scheduler::take_copies).
    #[doc(alias = "schedule")]
    pub fn plan(&mut self, now: Nanos, cost: &mut dyn StepCost) -> Plan<'_> {
        let mut scheduled = self.spare_batches.pop().unwrap_or_default();
        let mut estimates = Vec::new();
        let mut logged_cost = |shape: &StepShape| {
            let estimate = cost.step_time(shape);
            estimates.push(estimate);
            estimate
        };
        let wake_at = self.reporting_finishes(now, |this| {
            let table = &mut this.table;
            let evictor = &mut table.kv_cache.evictor;
            evictor.prepare_once(&table.config, &mut logged_cost);
            if !table.migrations.offered.is_empty() {
                table.answer_offers();
            }
            let wake_at = this.schedule(now, &mut scheduled, &mut logged_cost);
            this.table.plan_stores(&scheduled);
            this.table.find_steady_requests();
            this.table.note_if_steady_alone();
            wake_at
        });

        if let Some(calls) = &mut self.recorded_calls {
            let batch = Batch {
                table: &self.table,
                scheduled: &scheduled,
            };
            let decision = Decision::new(batch, wake_at);
            calls.push(RecordedCall::Plan {
                now,
                estimates,
                decision,
            });
        }
        let steady = &self.table.steady;
        if scheduled.is_empty() && !steady.is_in_step {
            self.recycle(scheduled);
            return Plan::Idle(wake_at);
        }
        let batch = self.in_flight.push_back_mut(BatchInFlight {
            scheduled,
            num_skipped: steady.is_in_step.then(|| steady.num_in_step()),
            chunks_before_round: steady.chunks_before_round as u32,
        });
        Plan::Run(Batch {
            table: &self.table,
            scheduled: &batch.scheduled,
        })
    }

    /// Fills `scheduled`, or returns the time until which to idle.
    fn schedule(
        &mut self,
        now: Nanos,
        scheduled: &mut Vec<ScheduledChunk>,
        cost: &mut dyn StepCost,
    ) -> Option<Nanos> {
        self.table.begin_step();
        if !self.has_work() {
            self.stall.reset();
            return None;
        }
        self.receive_if_due();
        if let Some(wake_at) = self.run_policy(now, scheduled, cost) {
            return Some(wake_at);
        }
        if self.config().delays_new_requests() {
            self.count_towards_receive(scheduled);
            // With nothing left to run, no later step would come to receive the new requests.
            let is_drained = scheduled.is_empty() && self.table.num_running() == 0;
            if is_drained && !self.table.unreceived.is_empty() {
                return self.schedule(now, scheduled, cost);
            }
        }
        None
    }

    /// Lets the policy fill the step, and takes over if it has stalled or leaves the device with
    /// nothing to do. Returns the time until which to idle, if the policy named one.
    fn run_policy(
        &mut self,
        now: Nanos,
        scheduled: &mut Vec<ScheduledChunk>,
        cost: &mut dyn StepCost,
    ) -> Option<Nanos> {
        let mut step = Step::new(&mut self.table, scheduled, cost, now);
        let is_stalled = self.stall.is_stalled(now);
        if !is_stalled {
            self.policy.plan(&mut step);
            step.table.steady.num_without_policy = 0;
            step.start_overlooked_loads();
            // The policy has yet to see those requests among the running ones.
            if step.has_started_loaded && step.is_empty() {
                self.policy.plan(&mut step);
            }
        }
        if !step.preempted().is_empty() {
            self.stall.count_stalled_step();
        }
        if !step.is_empty() {
            return None;
        }
        if let Some(until) = step.wake_at
            && until > now
        {
            return Some(self.stall.grant_idle(now, until));
        }
        // The end of a step or of a copy brings another plan.
        if self.in_flight.is_empty() && step.table.copies.is_empty() {
            // vLLM leaves a step empty when it has had to preempt all that ran.
            let has_preempted_all = step.ran_out_of_blocks && !step.preempted().is_empty();
            if has_preempted_all && !is_stalled && step.config().cache_rules != CacheRules::Basic {
                return Some(now);
            }
            let is_policys_doing = is_stalled || !step.ran_out_of_blocks;
            if force_progress(&mut step) && is_policys_doing {
                self.fcfs_takeovers += 1;
            }
        }
        None
    }

    /// Queues the new requests once `scheduler_recv_interval` has passed, or if nothing runs.
    fn receive_if_due(&mut self) {
        let has_interval_passed =
            self.weight_since_receive >= self.config().scheduler_recv_interval;
        if has_interval_passed || self.table.num_running() == 0 {
            self.weight_since_receive = 0;
            for index in std::mem::take(&mut self.table.unreceived) {
                self.enqueue(index);
            }
        }
    }

    fn count_towards_receive(&mut self, scheduled: &[ScheduledChunk]) {
        let weight = if scheduled.iter().any(ScheduledChunk::is_prefill) {
            PREFILL_RECV_WEIGHT
        } else {
            DECODE_RECV_WEIGHT
        };
        self.weight_since_receive = self.weight_since_receive.saturating_add(weight);
    }

    /// Applies the outcome of the oldest batch in flight, whose tokens reach their clients at
    /// `now`.
    ///
    /// # Panics
    /// If no batch is in flight, or the outcome does not answer each of its sequences.
    #[doc(alias = "update_from_output")]
    pub fn complete(&mut self, now: Nanos, outcome: &Outcome) -> &[Emitted] {
        self.record(|| RecordedCall::Complete {
            now,
            outcome: outcome.clone(),
        });
        let BatchInFlight {
            scheduled: mut batch,
            num_skipped,
            chunks_before_round,
        } = self.in_flight.pop_front().expect("a batch is in flight");
        assert_eq!(
            batch.len(),
            outcome.sampled.len(),
            "an outcome answers each sequence of its batch"
        );
        self.emitted.clear();
        self.reporting_finishes(now, |this| {
            let table = &mut this.table;
            let ended = table.apply_steady_output(num_skipped, outcome, now, &mut this.emitted);
            let mut outcome = Cow::Borrowed(outcome);
            for index in ended {
                table.put_in_its_place(index, &mut batch, outcome.to_mut(), chunks_before_round);
            }
            let num_returned = this.emitted.len();
            table.apply_output(&batch, &outcome, now, &mut this.emitted);
            let of_batch = &this.emitted[num_returned..];
            this.policy
                .on_tokens(NewTokens::new(table, &batch, of_batch));
            table.note_if_steady_alone();
        });
        let has_tokens = !self.emitted.is_empty() || self.steady_tokens().is_some();
        // A prefill worker emits no tokens, so a finished prompt is its progress.
        if has_tokens || !self.table.ready_for_transfer.is_empty() {
            self.stall.reset();
        }
        self.recycle(batch);
        &self.emitted
    }

    #[inline]
    fn recycle(&mut self, mut batch: Vec<ScheduledChunk>) {
        if batch.capacity() > 0 {
            batch.clear();
            self.spare_batches.push(batch);
        }
    }

    /// The requests that have ended since this was last called. Any other call may end some.
    pub fn take_ended(&mut self) -> impl Iterator<Item = RequestRecord> {
        self.table.generated_blocks.clear();
        self.table.ended.drain(..)
    }

    /// The requests that the latest plan preempted.
    pub fn preempted(&self) -> &[RequestId] {
        &self.table.preempted
    }

    /// The blocks of a request that is ready for its transfer.
    pub fn held(&self, id: RequestId) -> Option<Held<'_>> {
        self.table.held(id)
    }

    /// Whether the encoder's cache holds an image.
    pub fn is_encoded(&self, image: BlockHash) -> bool {
        self.table.encoder_cache.contains(image)
    }

    /// Checks that no block is leaked or owned twice. The check takes time in proportion to the
    /// pool, so it is for tests.
    pub fn audit(&self) -> Result<(), String> {
        let table = &self.table;
        table.kv_cache.audit(&table.requests)?;
        match &table.offloading {
            Some(offloading) => offloading.audit(&table.copies, &table.config),
            None => Ok(()),
        }
    }
}

/// Recording.
impl Scheduler {
    /// Keeps every call from now on. To be replayed, a recording must start before the first
    /// request.
    pub fn start_recording(&mut self) {
        self.table.catch_up(Selection::All);
        self.table.steady.is_allowed = false;
        self.recorded_calls = Some(Vec::new());
    }

    /// Ends the recording, if there is one, and returns it.
    pub fn take_recording(&mut self) -> Option<Recording> {
        let calls = self.recorded_calls.take()?;
        Some(Recording {
            config: self.config().clone(),
            calls,
        })
    }

    /// Takes the calls recorded so far, and goes on recording.
    pub(crate) fn take_recorded_calls(&mut self) -> Vec<RecordedCall> {
        self.recorded_calls
            .as_mut()
            .map(std::mem::take)
            .unwrap_or_default()
    }

    pub(crate) fn oldest_batch_len(&self) -> Option<usize> {
        self.in_flight.front().map(|batch| batch.scheduled.len())
    }

    pub(crate) fn record(&mut self, call: impl FnOnce() -> RecordedCall) {
        if let Some(calls) = &mut self.recorded_calls {
            calls.push(call());
        }
    }
}

// What a cluster and its routers need.
impl Scheduler {
    pub(crate) fn contains(&self, id: RequestId) -> bool {
        self.table.index_of(id).is_some()
    }

    pub(crate) fn end(&mut self, now: Nanos, id: RequestId, ending: Ending) {
        self.record(|| RecordedCall::Cancel { now, id });
        let Some(index) = self.table.index_of(id) else {
            return;
        };
        if self.table.requests[index].status == RequestStatus::Steady {
            self.table.catch_up(Selection::All);
        }
        self.reporting_finishes(now, |this| this.table.end(index, now, ending));
    }

    /// Whether a request has ended, is ready for its transfer, or has got on with its migration.
    #[inline]
    pub(crate) fn has_news(&self) -> bool {
        !self.table.ended.is_empty()
            || !self.table.ready_for_transfer.is_empty()
            || !self.table.migrations.updates.is_empty()
    }

    /// The requests that have become ready for their transfer since this was last called:
    /// prefilled, on a prefill worker, or given room, on a decode worker.
    pub(crate) fn take_ready_for_transfer(&mut self) -> Vec<RequestId> {
        std::mem::take(&mut self.table.ready_for_transfer)
    }

    /// A prefill worker frees the request's blocks, and a decode worker goes on with the request.
    pub(crate) fn finish_transfer(&mut self, now: Nanos, id: RequestId) {
        self.record(|| RecordedCall::Transferred { now, id });
        self.reporting_finishes(now, |this| this.table.finish_transfer(now, id));
    }

    /// A decode worker frees the room that it has made for the request's cache, and queues it to compute its prompt.
    pub(crate) fn give_up_transfer(&mut self, now: Nanos, id: RequestId) {
        self.record(|| RecordedCall::TransferFailed { now, id });
        let returned = self.reporting_finishes(now, |this| this.table.give_up_transfer(now, id));
        if let Some(index) = returned {
            self.enqueue(index);
        }
    }

    /// The prompt tokens that `request` would find in the prefix cache, from steps that have ended, and
    /// after those in the worker's own lower tiers.
    #[doc(hidden)]
    pub fn cached_tokens(&self, request: &NewRequest) -> u32 {
        let being_written = self.blocks_being_prefilled();
        let kv_cache = &self.table.kv_cache;
        let on_gpu = kv_cache.count_cached_tokens(request, |id| being_written.contains(&id));
        self.table.tokens_in_all_tiers(request, on_gpu)
    }

    /// The attention blocks that the prefills in flight have yet to fill.
    fn blocks_being_prefilled(&self) -> FxHashSet<BlockId> {
        let mut blocks = FxHashSet::default();
        for scheduled in self.in_flight.iter().flat_map(|batch| &batch.scheduled) {
            if scheduled.is_prefill()
                && let Some(allocation) = &self.table.requests[scheduled.request].allocation
            {
                let first_block = scheduled.chunk.start / self.config().block_size;
                blocks.extend(allocation.kv_blocks.iter().skip(first_block as usize));
            }
        }
        blocks
    }
}

// Skipping.
impl Scheduler {
    /// Lets steps skip over steady requests, if the policy allows it and nothing is being recorded.
    pub(crate) fn skip_steps(&mut self) {
        if self.policy.can_skip() && self.recorded_calls.is_none() {
            self.table.allow_skipping();
        }
    }

    /// As [`Scheduler::plan`], if the step holds steady requests and nothing else. It has no other effect.
    #[inline(always)]
    pub(crate) fn plan_if_all_steady(&mut self) -> Option<Batch<'_>> {
        if !self.table.plan_round_alone() {
            return None;
        }
        self.in_flight.push_back(BatchInFlight {
            scheduled: Vec::new(),
            num_skipped: Some(self.table.steady.num_in_step()),
            chunks_before_round: 0,
        });
        Some(Batch {
            table: &self.table,
            scheduled: &[],
        })
    }

    /// As [`Scheduler::complete`], if the oldest batch has requests that are still steady and no others.
    #[inline]
    pub(crate) fn complete_if_all_steady(&mut self, now: Nanos) -> Option<SteadyTokens<'_>> {
        let oldest = self.in_flight.front()?;
        let num_skipped = oldest.num_skipped?;
        if !oldest.scheduled.is_empty() || !self.table.steady.completes_by_counting() {
            return None;
        }
        let batch = self.in_flight.pop_front()?;
        self.recycle(batch.scheduled);
        self.table.steady.complete_round(now, num_skipped);
        self.stall.reset();
        self.steady_tokens()
    }

    /// The tokens of the batch that completed last: of the requests that it did not skip over.
    #[inline]
    pub(crate) fn emitted(&self) -> &[Emitted] {
        &self.emitted
    }

    /// Those of the others.
    #[inline]
    pub(crate) fn steady_tokens(&self) -> Option<SteadyTokens<'_>> {
        SteadyTokens::of(&self.table.steady, &self.table.requests)
    }
}
