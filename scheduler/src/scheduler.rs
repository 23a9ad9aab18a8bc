use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use crate::batch::Entry;
use crate::books::Books;
use crate::policy::Fcfs;
use crate::recording::{Call, Decision};
use crate::{
    Batch, BlockHash, BlockId, Config, ConfigError, Emitted, Ending, Held, Load, Nanos, NewRequest,
    Outcome, Policy, Recording, RequestId, RequestRecord, Step, StepCost, StepShape,
};

/// After this many steps that preempt or idle with no token coming out, the scheduler takes over until one does.
const MOST_SETBACKS: u32 = 1024;
/// The longest that a policy may leave the device idle with work waiting and no token coming out.
const LONGEST_IDLE: Nanos = Nanos(60_000_000_000);
/// What a step with a prefill counts towards `scheduler_recv_interval`, where a decode step counts 1 (SGLang 0.5.12).
const PREFILL_WEIGHT: u32 = 1000;

/// The scheduler's answer to [`Scheduler::plan`].
pub enum Plan<'a> {
    /// Run this, and report its outcome.
    Run(Batch<'a>),
    /// Nothing to run. Plan again when a request arrives, a batch completes, or the time comes, if one is named.
    Idle(Option<Nanos>),
}

/// Decides what each step computes, and keeps track of every request and block.
///
/// ```
/// use twinfer_scheduler::{Config, Nanos, NewRequest, Outcome, Plan, RequestId, Scheduler, StepShape, policy::Fcfs};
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
    books: Books,
    policy: Box<dyn Policy>,
    in_flight: VecDeque<Vec<Entry>>,
    spare: Vec<Entry>,
    emitted: Vec<Emitted>,
    stall: Stall,
    /// Steps since new requests were last received, by their weight.
    unreceived: u32,
    calls: Option<Vec<Call>>,
}

/// What has happened since a token last came out.
#[derive(Default)]
struct Stall {
    setbacks: u32,
    idle_since: Option<Nanos>,
    wake_at: Nanos,
}

impl Stall {
    fn is_too_long(&self, now: Nanos) -> bool {
        self.setbacks >= MOST_SETBACKS
            || self
                .idle_since
                .is_some_and(|since| now >= since + LONGEST_IDLE)
    }

    /// Notes a wish to idle, and returns the time that is granted. Being woken early by an arrival costs nothing.
    fn idle(&mut self, now: Nanos, until: Nanos) -> Nanos {
        self.setbacks += u32::from(now >= self.wake_at);
        self.wake_at = until.min(*self.idle_since.get_or_insert(now) + LONGEST_IDLE);
        self.wake_at
    }
}

impl Scheduler {
    /// An empty scheduler.
    pub fn new(config: Config, policy: Box<dyn Policy>) -> Result<Self, ConfigError> {
        config.validate()?;
        Ok(Self {
            books: Books::new(config),
            policy,
            in_flight: VecDeque::new(),
            spare: Vec::new(),
            emitted: Vec::new(),
            stall: Stall::default(),
            unreceived: 0,
            calls: None,
        })
    }

    /// Its limits.
    pub fn config(&self) -> &Config {
        &self.books.config
    }

    /// How full it is.
    pub fn load(&self) -> Load {
        self.books.load()
    }

    /// Whether any request is waiting or running.
    pub fn has_work(&self) -> bool {
        self.books.has_work()
    }

    /// Queues a request. One that can never run is refused at once, and shows up in [`Scheduler::take_ended`].
    pub fn add(&mut self, request: NewRequest) {
        self.note(|| Call::Add(request.clone()));
        self.books.add(request, &*self.policy);
    }

    /// Ends a request whose client gave up, and frees its memory. An unknown id is ignored.
    pub fn cancel(&mut self, now: Nanos, id: RequestId) {
        self.end(now, id, Ending::Cancelled);
    }

    pub(crate) fn end(&mut self, now: Nanos, id: RequestId, ending: Ending) {
        self.note(|| Call::Cancel { now, id });
        if let Some(slot) = self.books.slot(id) {
            self.books.end(slot, now, ending);
        }
    }

    pub(crate) fn knows(&self, id: RequestId) -> bool {
        self.books.slot(id).is_some()
    }

    pub(crate) fn has_news(&self) -> bool {
        !(self.books.ended.is_empty() && self.books.ready.is_empty())
    }

    /// The requests that have become ready for their transfer since this was last called: prefilled, on a prefill
    /// worker, or given room, on a decode worker.
    pub(crate) fn take_ready(&mut self) -> impl Iterator<Item = RequestId> {
        self.books.ready.drain(..)
    }

    /// The blocks of a request that is ready for its transfer.
    pub fn held(&self, id: RequestId) -> Option<Held<'_>> {
        self.books.held(id)
    }

    /// A transfer has ended: a prefill worker frees the blocks, and a decode worker goes on with the request.
    pub(crate) fn transferred(&mut self, now: Nanos, id: RequestId) {
        self.note(|| Call::Transferred { now, id });
        self.books.transferred(now, id);
    }

    /// Whether the encoder's cache holds an image.
    pub fn is_encoded(&self, image: BlockHash) -> bool {
        self.books.encoder.holds(image)
    }

    /// The prompt tokens that `request` would find in the prefix cache, from steps that have ended.
    pub(crate) fn cached_tokens(&self, request: &NewRequest) -> u32 {
        let size = self.books.config.block_size;
        let writing = |entry: &Entry| {
            let blocks = self.books.request(entry.slot).holding.as_ref()?.kv_blocks();
            blocks
                .get((entry.chunk.start / size) as usize..)
                .filter(|_| entry.chunk.tokens > entry.samples.into())
        };
        let unwritten: FxHashSet<BlockId> = self
            .in_flight
            .iter()
            .flatten()
            .filter_map(writing)
            .flatten()
            .copied()
            .collect();
        self.books
            .memory
            .peek(request, |block| unwritten.contains(&block))
    }

    /// Plans a step. Earlier batches may still be in flight, and must run in the order in which they were planned.
    pub fn plan(&mut self, now: Nanos, cost: &mut dyn StepCost) -> Plan<'_> {
        let mut entries = std::mem::take(&mut self.spare);
        let mut estimates = Vec::new();
        let mut noted_cost = |shape: &StepShape| *estimates.push_mut(cost.step_time(shape));
        let wake_at = self.build(now, &mut entries, &mut noted_cost);
        if let Some(calls) = &mut self.calls {
            calls.push(Call::Plan {
                now,
                estimates,
                decision: Decision::new(&self.books, &entries, wake_at),
            });
        }
        if entries.is_empty() {
            self.spare = entries;
            return Plan::Idle(wake_at);
        }
        Plan::Run(Batch {
            books: &self.books,
            entries: self.in_flight.push_back_mut(entries),
        })
    }

    /// Fills `entries`, or returns the time until which to idle.
    fn build(
        &mut self,
        now: Nanos,
        entries: &mut Vec<Entry>,
        cost: &mut dyn StepCost,
    ) -> Option<Nanos> {
        self.books.step = self.books.step.checked_add(1).unwrap_or(1);
        self.books.preempted.clear();
        if !self.books.has_work() {
            self.stall = Stall::default();
            return None;
        }
        if self.unreceived >= self.books.config.scheduler_recv_interval
            || self.books.running.is_empty()
        {
            self.unreceived = 0;
            self.books.open_inbox(&*self.policy);
        }
        let mut step = Step::new(&mut self.books, entries, cost, now);
        if !self.stall.is_too_long(now) {
            self.policy.plan(&mut step);
        }
        self.stall.setbacks = self
            .stall
            .setbacks
            .saturating_add(u32::from(!step.preempted().is_empty()));
        if step.is_empty() {
            if let Some(until) = step.wake_at.filter(|&until| until > now) {
                return Some(self.stall.idle(now, until));
            }
            if self.in_flight.is_empty() {
                step.force_progress(&Fcfs::default());
            }
        }
        if self.books.config.scheduler_recv_interval > 1 {
            let prefills = entries
                .iter()
                .any(|entry| entry.chunk.tokens > entry.samples.into());
            self.unreceived =
                self.unreceived
                    .saturating_add(if prefills { PREFILL_WEIGHT } else { 1 });
            if entries.is_empty() && self.books.running.is_empty() && !self.books.inbox.is_empty() {
                return self.build(now, entries, cost);
            }
        }
        None
    }

    /// Applies the outcome of the oldest batch in flight, whose tokens reach their clients at `now`.
    ///
    /// # Panics
    /// If no batch is in flight, or the outcome does not answer each of its sequences.
    pub fn complete(&mut self, now: Nanos, outcome: &Outcome) -> &[Emitted] {
        self.note(|| Call::Complete {
            now,
            outcome: outcome.clone(),
        });
        let mut entries = self.in_flight.pop_front().expect("a batch is in flight");
        assert_eq!(
            entries.len(),
            outcome.sampled.len(),
            "an outcome answers each sequence of its batch"
        );
        outcome
            .hashes
            .iter()
            .for_each(|&(id, hash)| self.books.push_hash(id, hash));
        self.emitted.clear();
        for (entry, &sampled) in entries.iter().zip(&outcome.sampled) {
            self.books.land(entry, sampled, now, &mut self.emitted);
        }
        if !self.emitted.is_empty() || !self.books.ready.is_empty() {
            self.stall = Stall::default();
        }
        entries.clear();
        self.spare = entries;
        &self.emitted
    }

    /// The requests that have ended since this was last called. Any other call may end some.
    pub fn take_ended(&mut self) -> impl Iterator<Item = RequestRecord> {
        self.books.ended.drain(..)
    }

    /// The requests that the latest plan preempted.
    pub fn preempted(&self) -> &[RequestId] {
        &self.books.preempted
    }

    /// Keeps every call from now on. To be replayed, a recording must start before the first request.
    pub fn start_recording(&mut self) {
        self.calls = Some(Vec::new());
    }

    /// Ends the recording, if there is one, and returns it.
    pub fn take_recording(&mut self) -> Option<Recording> {
        self.calls.take().map(|calls| Recording {
            config: self.books.config.clone(),
            calls,
        })
    }

    /// Checks that no block is leaked or owned twice. It takes time in proportion to the pool, so it is for tests.
    pub fn audit(&self) -> Result<(), String> {
        self.books.memory.audit(self.books.requests.iter())
    }

    pub(crate) fn oldest_batch_len(&self) -> Option<usize> {
        self.in_flight.front().map(Vec::len)
    }

    pub(crate) fn take_last_call(&mut self) -> Option<Call> {
        self.calls
            .as_mut()
            .and_then(|calls| calls.drain(..).next_back())
    }

    fn note(&mut self, call: impl FnOnce() -> Call) {
        if let Some(calls) = &mut self.calls {
            calls.push(call());
        }
    }
}
