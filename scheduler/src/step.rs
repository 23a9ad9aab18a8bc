use std::cell::RefCell;

use crate::batch::{Entry, shape_of};
use crate::books::Books;
use crate::{
    Chunk, Config, Ending, Nanos, Policy, Refusal, Request, RequestId, StepCost, StepShape, chunk,
};

/// Why a move was not made. Nothing has changed for the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Blocked {
    /// The request is unknown, or the move does not apply to it now: it is in this step already, say, or its
    /// output is still in flight.
    NotEligible,
    /// The token budget leaves it no chunk.
    Budget,
    /// `max_num_seqs` requests are running.
    Seats,
    /// Too few blocks are free.
    Memory,
}

/// A step under construction. A policy builds it from checked moves, none of which can leak a block or overspend.
pub struct Step<'a> {
    books: &'a mut Books,
    entries: &'a mut Vec<Entry>,
    cost: RefCell<&'a mut dyn StepCost>,
    now: Nanos,
    budget: u32,
    /// `long_prefill_token_threshold`, where it applies.
    cap: u32,
    pub(crate) wake_at: Option<Nanos>,
}

impl<'a> Step<'a> {
    pub(crate) fn new(
        books: &'a mut Books,
        entries: &'a mut Vec<Entry>,
        cost: &'a mut dyn StepCost,
        now: Nanos,
    ) -> Self {
        books.memory.begin_step();
        books.encoder.planned.clear();
        books.seat_arrived();
        let crowded = books.running.len() + books.waiting.len() > 1;
        let cap = if crowded && books.config.enable_chunked_prefill {
            threshold(&books.config)
        } else {
            u32::MAX
        };
        let budget = books.config.max_num_batched_tokens;
        Self {
            books,
            entries,
            cost: RefCell::new(cost),
            now,
            budget,
            cap,
            wake_at: None,
        }
    }

    /// The time at which the step is planned.
    pub fn now(&self) -> Nanos {
        self.now
    }

    /// The scheduler's limits.
    pub fn config(&self) -> &Config {
        &self.books.config
    }

    /// Tokens that the step can still take.
    pub fn budget(&self) -> u32 {
        self.budget
    }

    /// Tokens that the free blocks, cached ones included, could hold.
    pub fn free_tokens(&self) -> u64 {
        u64::from(self.books.memory.free_blocks()) * u64::from(self.books.config.block_size)
    }

    /// The running requests, in order of admission.
    pub fn running(&self) -> impl DoubleEndedIterator<Item = &Request> + ExactSizeIterator {
        self.books
            .running
            .iter()
            .map(|&slot| self.books.request(slot))
    }

    /// The queue, in order of rank.
    pub fn waiting(&self) -> impl DoubleEndedIterator<Item = &Request> + ExactSizeIterator {
        self.books
            .waiting
            .values()
            .map(|&slot| self.books.request(slot))
    }

    /// The first request of the queue that has no output in flight.
    pub fn head(&self) -> Option<&Request> {
        self.waiting().find(|request| request.in_flight == 0)
    }

    /// The tokens that a waiting request would find in the prefix cache.
    pub fn cached_tokens(&self, request: &Request) -> u32 {
        self.books.memory.find_hit(request).tokens
    }

    /// The requests that this step has preempted.
    pub fn preempted(&self) -> &[RequestId] {
        &self.books.preempted
    }

    /// Whether no request is in the step yet.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// What the step holds so far. Add to it and pass it to [`Step::estimate`] to weigh a move.
    pub fn shape(&self) -> StepShape {
        let mut shape = StepShape::default();
        shape_of(self.books, self.entries, &mut shape);
        shape
    }

    /// What the calibrated cost model expects a step of this shape to take.
    pub fn estimate(&self, shape: &StepShape) -> Nanos {
        self.cost.borrow_mut().step_time(shape)
    }

    /// Gives a running request its next tokens, at most `limit` of them, and returns how many.
    pub fn advance(&mut self, id: RequestId, limit: u32) -> Result<u32, Blocked> {
        let slot = self.books.movable(id).ok_or(Blocked::NotEligible)?;
        let chunk = self.next_chunk(slot, limit)?;
        self.grow(slot, chunk)
            .then_some(chunk.tokens)
            .ok_or(Blocked::Memory)
    }

    /// Starts a waiting request with a chunk of at most `limit` tokens, and returns how many it got. On a decode
    /// worker it makes room for the request's transfer instead, and returns 0.
    pub fn admit(&mut self, id: RequestId, limit: u32) -> Result<u32, Blocked> {
        let slot = self.books.movable(id).ok_or(Blocked::NotEligible)?;
        let (config, request) = (&self.books.config, self.books.request(slot));
        if request.holding.is_some() || request.in_flight > 0 {
            return Err(Blocked::NotEligible);
        }
        if self.books.running.len() >= config.max_num_seqs as usize {
            return Err(Blocked::Seats);
        }
        let watermark = (config.watermark * f64::from(config.num_blocks)) as u32;
        let spare = if self.books.running.is_empty() {
            0
        } else {
            watermark
        };
        if self.books.receives(request) {
            let request = &mut self.books.requests[slot as usize];
            request.cached_tokens = self
                .books
                .memory
                .reserve(request, spare)
                .ok_or(Blocked::Memory)?;
            self.books.waiting.remove(&request.place);
            self.books.hold_for_transfer(slot);
            return Ok(0);
        }
        let hit = self.books.memory.find_hit(request);
        let wanted = request.known() - hit.tokens;
        if !config.enable_chunked_prefill && wanted > self.budget.min(limit) {
            return Err(Blocked::Budget);
        }
        let chunk = self.cut(request, hit.tokens, wanted, limit, hit.junction)?;

        let request = &mut self.books.requests[slot as usize];
        let new_states = self
            .books
            .memory
            .admit(request, hit, chunk, spare)
            .ok_or(Blocked::Memory)?;
        if request.preemptions == 0 {
            request.cached_tokens = chunk.start;
        }
        self.books.waiting.remove(&request.place);
        self.books.running.push(slot);
        self.enter(Entry {
            slot,
            chunk,
            samples: 0,
            new_states,
            admitted: true,
        });
        Ok(chunk.tokens)
    }

    /// Frees a running request's memory and returns it to the queue, where `policy` ranks it. It keeps its output,
    /// and computes everything again. Tokens that it had in this step go back to the budget.
    pub fn preempt(
        &mut self,
        id: RequestId,
        policy: &(impl Policy + ?Sized),
    ) -> Result<(), Blocked> {
        let running = |&slot: &u32| self.books.request(slot).holding.is_some();
        let slot = self
            .books
            .movable(id)
            .filter(running)
            .ok_or(Blocked::NotEligible)?;
        self.withdraw(slot)?;
        self.books.preempt(slot, policy);
        Ok(())
    }

    /// Ends a request, waiting or running, as failed. Reports show `reason`.
    pub fn reject(&mut self, id: RequestId, reason: impl Into<String>) -> Result<(), Blocked> {
        let slot = self.books.movable(id).ok_or(Blocked::NotEligible)?;
        self.withdraw(slot)?;
        self.books.end(
            slot,
            self.now,
            Ending::Refused(Refusal::Other(reason.into())),
        );
        Ok(())
    }

    /// If the step stays empty, asks to plan again at `time`, or sooner if a request arrives.
    pub fn idle_until(&mut self, time: Nanos) {
        self.wake_at = Some(time);
    }

    /// vLLM's first pass: advances the running requests in order of admission, and when blocks run short preempts
    /// whom `policy` names.
    pub fn advance_running(&mut self, policy: &(impl Policy + ?Sized)) {
        let mut index = 0;
        while index < self.books.running.len() && self.budget > 0 {
            let slot = self.books.running[index];
            index += 1;
            if let Ok(chunk) = self.next_chunk(slot, u32::MAX)
                && !self.grow(slot, chunk)
            {
                self.evict_for(slot, chunk, &mut index, policy);
            }
        }
    }

    /// vLLM's second pass: admits from the head of the queue until a request does not fit. Nobody overtakes it.
    pub fn admit_waiting(&mut self) {
        while self.budget > 0
            && let Some(id) = self.head().map(Request::id)
            && self.admit(id, u32::MAX).is_ok()
        {}
    }

    /// Schedules something, or refuses what can never run. Nothing is in flight. While blocks are held for a transfer,
    /// their release is worth waiting for.
    pub(crate) fn force_progress(&mut self, policy: &(impl Policy + ?Sized)) {
        while self.is_empty()
            && self.books.running.len() + self.books.waiting.len() + self.books.arrived.len() > 0
        {
            self.books.memory.begin_step();
            self.books.seat_arrived();
            self.advance_running(policy);
            let is_drained = self.books.running.is_empty() && self.books.arrived.is_empty();
            if let Some(id) = self.head().map(Request::id).filter(|_| is_drained) {
                let refusal = match self.admit(id, u32::MAX) {
                    Ok(_) => continue,
                    Err(_) if self.books.pinned > 0 => return,
                    Err(Blocked::Budget) => Refusal::OverBudget,
                    Err(_) => Refusal::OutgrewPool,
                };
                self.books
                    .slot(id)
                    .into_iter()
                    .for_each(|slot| self.refuse(slot, refusal.clone()));
            }
        }
    }

    /// Preempts until `slot` gets its chunk or is preempted itself. `next` indexes the running list.
    #[cold]
    fn evict_for(
        &mut self,
        slot: u32,
        chunk: Chunk,
        next: &mut usize,
        policy: &(impl Policy + ?Sized),
    ) {
        loop {
            if self.books.running.len() == 1
                && self.books.pinned == 0
                && self.books.request(slot).in_flight == 0
            {
                *next = 0;
                return self.refuse(slot, Refusal::OutgrewPool);
            }
            let named = policy.victim(self).and_then(|id| self.books.slot(id));
            let place = |victim: u32| self.books.running.iter().position(|&other| other == victim);
            let (victim, place) = match named.and_then(|victim| Some((victim, place(victim)?))) {
                Some((victim, place)) if self.withdraw(victim).is_ok() => (victim, place),
                _ => (slot, *next - 1),
            };
            self.books.preempt(victim, policy);
            *next -= usize::from(place < *next);
            if victim == slot || self.grow(slot, chunk) {
                return;
            }
        }
    }

    fn refuse(&mut self, slot: u32, refusal: Refusal) {
        self.books.end(slot, self.now, Ending::Refused(refusal));
    }

    #[inline(always)]
    fn next_chunk(&self, slot: u32, limit: u32) -> Result<Chunk, Blocked> {
        let (config, request) = (&self.books.config, self.books.request(slot));
        let holding = request.holding.as_deref().ok_or(Blocked::NotEligible)?;
        let must_land_first = request.pending_steps > 0
            && (!config.async_scheduling
                || request.output_len + request.pending_steps >= request.max_tokens());
        let drafts = if request.decoding {
            config.num_speculative_tokens
        } else {
            0
        };
        let end = (request.known() + request.pending + drafts).min(config.max_model_len - 1);
        if must_land_first || end <= request.computed || self.is_scheduled(request) {
            return Err(Blocked::NotEligible);
        }
        self.cut(
            request,
            request.computed,
            end - request.computed,
            limit,
            holding.junction,
        )
    }

    #[inline(always)]
    fn cut(
        &self,
        request: &Request,
        start: u32,
        wanted: u32,
        limit: u32,
        junction: u32,
    ) -> Result<Chunk, Blocked> {
        let config = &self.books.config;
        let mut tokens = wanted.min(self.cap).min(self.budget).min(limit);
        if !request.decoding && tokens > 0 && config.saves_states() {
            let most = config
                .max_num_batched_tokens
                .min(threshold(config))
                .min(limit);
            tokens = chunk::align(config, request, start, tokens, most, junction);
        }
        if !request.decoding && config.enable_chunked_prefill && request.new.images.is_some() {
            tokens = self
                .books
                .encoder
                .reach(config, request.images(), Chunk { start, tokens });
        }
        if tokens == 0 {
            Err(Blocked::Budget)
        } else {
            Ok(Chunk { start, tokens })
        }
    }

    #[inline(always)]
    fn grow(&mut self, slot: u32, chunk: Chunk) -> bool {
        let Some(new_states) = self
            .books
            .memory
            .grow(&mut self.books.requests[slot as usize], chunk)
        else {
            return false;
        };
        self.enter(Entry {
            slot,
            chunk,
            samples: 0,
            new_states,
            admitted: false,
        });
        true
    }

    /// Books a chunk whose blocks are allocated, as if every draft will be accepted.
    #[inline(always)]
    fn enter(&mut self, mut entry: Entry) {
        let request = &mut self.books.requests[entry.slot as usize];
        request.computed = entry.chunk.start + entry.chunk.tokens;
        request.in_flight += entry.chunk.tokens;
        request.planned_in = self.books.step;
        if !request.decoding && request.new.images.is_some() {
            self.books.encoder.enter(
                &self.books.config,
                entry.slot,
                request.images(),
                entry.chunk,
            );
        }
        let samples = (request.computed + 1).saturating_sub(request.known() + request.pending);
        if samples > 0 {
            request.pending += samples;
            request.pending_steps += 1;
            request.decoding = true;
        }
        entry.samples = samples as u8;
        self.budget -= entry.chunk.tokens;
        self.entries.push(entry);
    }

    fn is_scheduled(&self, request: &Request) -> bool {
        request.planned_in == self.books.step
    }

    /// Takes a request that is about to lose its memory out of this step. That is refused once a later admission
    /// may rely on blocks that it was to write.
    fn withdraw(&mut self, slot: u32) -> Result<(), Blocked> {
        let Some(index) = self.entries.iter().rposition(|entry| entry.slot == slot) else {
            return Ok(());
        };
        if self.entries[index + 1..]
            .iter()
            .any(|later| later.admitted && later.chunk.start > 0)
        {
            return Err(Blocked::NotEligible);
        }
        let Entry { chunk, .. } = self.entries.remove(index);
        self.books.encoder.withdraw(slot);
        let request = &mut self.books.requests[slot as usize];
        self.books.memory.unpublish_from(request, chunk.start);
        (request.computed, request.planned_in) = (chunk.start, 0);
        request.in_flight -= chunk.tokens;
        self.budget += chunk.tokens;
        Ok(())
    }
}

fn threshold(config: &Config) -> u32 {
    if config.long_prefill_token_threshold == 0 {
        u32::MAX
    } else {
        config.long_prefill_token_threshold
    }
}
