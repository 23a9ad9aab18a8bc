use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::batch::Entry;
use crate::encoder::Encoder;
use crate::memory::Memory;
use crate::{
    BlockHash, Config, Emitted, Ending, Load, Nanos, NewRequest, Policy, Rank, Refusal, Request,
    RequestId, RequestRecord, Role, Sampled,
};

/// Every request and where it stands. Requests live in slots, which the queue, the running list and the batches in
/// flight refer to.
pub(crate) struct Books {
    pub(crate) config: Config,
    pub(crate) memory: Memory,
    pub(crate) requests: Vec<Request>,
    /// In order of admission.
    pub(crate) running: Vec<u32>,
    pub(crate) waiting: BTreeMap<(Rank, u64), u32>,
    /// Added, but held back by `scheduler_recv_interval`.
    pub(crate) inbox: Vec<u32>,
    /// Requests that hold blocks and do not run: before, during or just after a transfer.
    pub(crate) pinned: u32,
    /// Those that have become ready for their transfer.
    pub(crate) ready: Vec<RequestId>,
    /// Those whose cache has arrived, and which wait for a seat.
    pub(crate) arrived: VecDeque<u32>,
    pub(crate) encoder: Encoder,
    pub(crate) ended: Vec<RequestRecord>,
    /// Preempted by the step planned last.
    pub(crate) preempted: Vec<RequestId>,
    /// Counts plans, from 1.
    pub(crate) step: u32,
    vacant: Vec<u32>,
    slots: FxHashMap<RequestId, u32>,
    added: u64,
    enqueued: u64,
}

impl Books {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            memory: Memory::new(&config),
            config,
            requests: Vec::new(),
            running: Vec::new(),
            waiting: BTreeMap::new(),
            inbox: Vec::new(),
            pinned: 0,
            ready: Vec::new(),
            arrived: VecDeque::new(),
            encoder: Encoder::default(),
            ended: Vec::new(),
            preempted: Vec::new(),
            step: 0,
            vacant: Vec::new(),
            slots: FxHashMap::default(),
            added: 0,
            enqueued: 0,
        }
    }

    #[inline]
    pub(crate) fn request(&self, slot: u32) -> &Request {
        &self.requests[slot as usize]
    }

    pub(crate) fn slot(&self, id: RequestId) -> Option<u32> {
        self.slots.get(&id).copied()
    }

    /// The slot of a request that a policy may move.
    pub(crate) fn movable(&self, id: RequestId) -> Option<u32> {
        self.slot(id).filter(|&slot| !self.request(slot).parked)
    }

    pub(crate) fn has_work(&self) -> bool {
        !self.slots.is_empty()
    }

    pub(crate) fn load(&self) -> Load {
        let free_blocks = self.memory.free_blocks();
        let used_blocks = self.config.num_blocks - 1 - free_blocks;
        let waiting = (self.waiting.len() + self.inbox.len()) as u32 + self.pinned;
        Load {
            running: self.running.len() as u32,
            waiting,
            used_blocks,
            free_blocks,
        }
    }

    pub(crate) fn add(&mut self, new: NewRequest, policy: &(impl Policy + ?Sized)) {
        self.added += 1;
        let request = Request::new(new, self.added);
        if let Some(refusal) = self.refusal(&request) {
            return self.ended.push(record(
                &request,
                request.arrival(),
                Ending::Refused(refusal),
            ));
        }
        let slot = self.vacant.pop().unwrap_or(self.requests.len() as u32);
        self.slots.insert(request.id(), slot);
        match self.requests.get_mut(slot as usize) {
            Some(vacant) => *vacant = request,
            None => self.requests.push(request),
        }
        if self.config.scheduler_recv_interval > 1 {
            self.requests[slot as usize].parked = true;
            self.inbox.push(slot);
        } else {
            self.enqueue(slot, policy);
        }
    }

    pub(crate) fn open_inbox(&mut self, policy: &(impl Policy + ?Sized)) {
        for slot in std::mem::take(&mut self.inbox) {
            self.requests[slot as usize].parked = false;
            self.enqueue(slot, policy);
        }
    }

    fn refusal(&self, request: &Request) -> Option<Refusal> {
        let (config, prompt_len) = (&self.config, request.prompt_len());
        let stills = request
            .images()
            .iter()
            .filter(|image| image.frames == 0)
            .count() as u64;
        let frames: u64 = request
            .images()
            .iter()
            .map(|image| u64::from(image.frames))
            .sum();
        if prompt_len == 0 || request.max_tokens() == 0 {
            Some(Refusal::Empty)
        } else if self.slots.contains_key(&request.id()) {
            Some(Refusal::DuplicateId)
        } else if prompt_len >= config.max_model_len {
            Some(Refusal::TooLong)
        } else if stills > config.limit_images_per_prompt.into()
            || frames > config.limit_frames_per_prompt.into()
        {
            Some(Refusal::TooManyImages)
        } else if !self.memory.could_hold(prompt_len) {
            Some(Refusal::LargerThanPool)
        } else if !config.enable_chunked_prefill
            && config.role != Role::Decode
            && prompt_len > config.max_num_batched_tokens
        {
            Some(Refusal::OverBudget)
        } else {
            None
        }
    }

    fn enqueue(&mut self, slot: u32, policy: &(impl Policy + ?Sized)) {
        self.enqueued += 1;
        let request = &mut self.requests[slot as usize];
        let rank = policy.rank(request);
        let tie = match rank {
            Rank::FRONT => !self.enqueued,
            Rank::BACK => self.enqueued,
            _ => request.serial,
        };
        request.place = (rank, tie);
        self.waiting.insert(request.place, slot);
    }

    /// Sends a running request back to the queue. It keeps its output, also what is still in flight.
    pub(crate) fn preempt(&mut self, slot: u32, policy: &(impl Policy + ?Sized)) {
        self.stop_running(slot, false);
        let request = &mut self.requests[slot as usize];
        (
            request.computed,
            request.pending,
            request.pending_steps,
            request.decoding,
        ) = (0, 0, 0, false);
        request.preemptions += 1;
        self.preempted.push(request.id());
        self.enqueue(slot, policy);
    }

    pub(crate) fn end(&mut self, slot: u32, now: Nanos, ending: Ending) {
        if self.request(slot).parked {
            self.pinned -= u32::from(self.request(slot).holding.is_some());
            self.arrived.retain(|&other| other != slot);
            self.inbox.retain(|&other| other != slot);
        }
        if self.request(slot).holding.is_some() {
            self.stop_running(slot, ending.is_success());
        } else {
            self.waiting.remove(&self.requests[slot as usize].place);
        }
        let request = &mut self.requests[slot as usize];
        (request.ended, request.new.hashes) = (true, None);
        self.slots.remove(&request.id());
        self.ended.push(record(request, now, ending));
        if request.in_flight == 0 {
            self.vacant.push(slot);
        }
    }

    fn stop_running(&mut self, slot: u32, finished: bool) {
        self.memory
            .release(&mut self.requests[slot as usize], finished);
        self.running.retain(|&other| other != slot);
    }

    /// Names the next block of a request. The driver has named every block before it.
    pub(crate) fn push_hash(&mut self, id: RequestId, hash: BlockHash) {
        if let Some(slot) = self.slot(id) {
            Arc::make_mut(
                self.requests[slot as usize]
                    .new
                    .hashes
                    .get_or_insert_default(),
            )
            .push(hash);
        }
    }

    /// Applies a completed step to one of its requests.
    #[inline]
    pub(crate) fn land(
        &mut self,
        entry: &Entry,
        sampled: Sampled,
        now: Nanos,
        emitted: &mut Vec<Emitted>,
    ) {
        let request = &mut self.requests[entry.slot as usize];
        request.in_flight -= entry.chunk.tokens;
        if request.ended {
            if request.in_flight == 0 {
                self.vacant.push(entry.slot);
            }
            return;
        }
        if entry.samples == 0 {
            return;
        }
        if self.config.role == Role::Prefill {
            return self.hold_for_transfer(entry.slot);
        }
        let (planned, got) = (
            u32::from(entry.samples),
            u32::from(sampled.tokens.min(entry.samples)),
        );
        let (to_max_tokens, to_max_len) = (
            request.max_tokens() - request.output_len,
            self.config.max_model_len - request.known(),
        );
        let tokens = got.min(to_max_tokens).min(to_max_len);
        if request.holding.is_some() {
            request.pending -= planned;
            request.pending_steps -= 1;
            request.computed -= planned - tokens;
        }
        if tokens == 0 {
            return;
        }
        let gap = (request.output_len > 0).then(|| now - request.last_token);
        emitted.push(Emitted {
            id: request.id(),
            tokens,
            gap,
        });
        if gap.is_none() {
            request.first_token = now;
        }
        request.last_token = now;
        request.output_len += tokens;
        if request.holding.is_some() {
            self.memory.publish_processed(request);
        }
        if sampled.stop && tokens == got {
            self.end(entry.slot, now, Ending::Stop);
        } else if tokens == to_max_tokens {
            self.end(entry.slot, now, Ending::Length);
        } else if tokens == to_max_len {
            self.end(entry.slot, now, Ending::ContextFull);
        }
    }
}

fn record(request: &Request, now: Nanos, ending: Ending) -> RequestRecord {
    RequestRecord {
        id: request.id(),
        arrival: request.arrival(),
        first_token: request.first_token(),
        end: now,
        prompt_len: request.prompt_len(),
        output_len: request.output_len,
        cached_tokens: request.cached_tokens,
        preemptions: request.preemptions,
        priority: request.priority(),
        ending,
    }
}
