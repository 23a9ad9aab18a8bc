//! Every request of a scheduler, and its moves between the waiting queue and the running list.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use crate::computed_blocks::{ComputedBlocks, FirstAdmission};
use crate::config::{Config, Role, StateLayout};
use crate::encoder_cache::EncoderCacheManager;
use crate::kv_cache::KvCacheManager;
use crate::migrant::Migrations;
use crate::new_request::{Image, NewRequest};
use crate::offload::Offloading;
use crate::open_copies::OpenCopies;
use crate::rank::{QueueKey, Rank};
use crate::record::{Ending, Load, Refusal, RequestRecord};
use crate::request::{Request, RequestIndex, RequestStatus};
use crate::steady_decodes::SteadyDecodes;
use crate::time_split::Phase;
use crate::units::{BlockHash, Nanos, RequestId};

/// The requests, the lists that they are in, and the caches that hold their memory.
///
/// A method that puts a request in the queue takes its `rank`, or a way to ask the policy for it.
pub(crate) struct RequestTable {
    pub(crate) config: Config,
    pub(crate) kv_cache: KvCacheManager,
    pub(crate) encoder_cache: EncoderCacheManager,
    /// `None` without a host tier.
    pub(crate) offloading: Option<Box<Offloading>>,
    pub(crate) copies: OpenCopies,
    pub(crate) migrations: Migrations,

    pub(crate) requests: Vec<Request>,
    /// The rows of `requests` that a new request may take.
    free_rows: Vec<RequestIndex>,
    /// The requests that have not ended.
    by_id: FxHashMap<RequestId, RequestIndex>,

    /// Added, but kept out of the queue by `scheduler_recv_interval`.
    pub(crate) unreceived: Vec<RequestIndex>,
    pub(crate) waiting: BTreeMap<QueueKey, RequestIndex>,
    /// In order of admission, but for those that are in `steady`.
    pub(crate) running: Vec<RequestIndex>,
    pub(crate) steady: SteadyDecodes,
    /// The requests with the status [`RequestStatus::Loading`].
    pub(crate) loading: BTreeMap<QueueKey, RequestIndex>,
    /// How many requests are in a transfer, or are leaving for another worker or arriving from one.
    pub(crate) num_in_transfer: u32,
    /// Those of them whose cache has arrived, and which wait for a running slot.
    pub(crate) finished_receiving: VecDeque<RequestIndex>,
    /// Requests that have ended, but whose blocks a step or a copy in flight still writes.
    pub(crate) num_ended_with_blocks: u32,

    /// Requests whose transfer can begin, until the cluster takes them.
    pub(crate) ready_for_transfer: Vec<RequestId>,
    /// Requests that have ended, until the driver takes them.
    pub(crate) ended: Vec<RequestRecord>,
    /// Requests that the latest step preempted.
    pub(crate) preempted: Vec<RequestId>,
    /// The waiting request that most needs its prefix watched: the last that lacked the blocks for its
    /// admission, or else the one that was at the head of the queue in the step before.
    pub(crate) blocked: Option<RequestIndex>,
    /// The first admissions of the latest step, of requests that compute blocks with hashes.
    pub(crate) first_admissions: Vec<FirstAdmission>,
    /// What the requests in `ended` have added to the prefix cache by generating.
    pub(crate) generated_blocks: Vec<ComputedBlocks>,

    /// The number of the latest step, from 1.
    pub(crate) current_step: u32,
    pub(crate) num_added: u64,
    num_enqueued: u64,
    num_admitted: u64,
}

impl RequestTable {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            kv_cache: KvCacheManager::new(&config),
            encoder_cache: EncoderCacheManager::default(),
            offloading: Offloading::new(&config),
            copies: OpenCopies::new(matches!(config.state, StateLayout::Separate { .. })),
            migrations: Migrations::default(),
            config,
            requests: Vec::new(),
            free_rows: Vec::new(),
            by_id: FxHashMap::default(),
            unreceived: Vec::new(),
            waiting: BTreeMap::new(),
            running: Vec::new(),
            steady: SteadyDecodes::default(),
            loading: BTreeMap::new(),
            num_in_transfer: 0,
            num_ended_with_blocks: 0,
            finished_receiving: VecDeque::new(),
            ready_for_transfer: Vec::new(),
            ended: Vec::new(),
            preempted: Vec::new(),
            blocked: None,
            first_admissions: Vec::new(),
            generated_blocks: Vec::new(),
            current_step: 0,
            num_added: 0,
            num_enqueued: 0,
            num_admitted: 0,
        }
    }

    /// The row of a request that has not ended.
    pub(crate) fn index_of(&self, id: RequestId) -> Option<RequestIndex> {
        self.by_id.get(&id).copied()
    }

    pub(crate) fn has_work(&self) -> bool {
        !self.by_id.is_empty()
    }

    /// The requests that have a running slot.
    #[inline]
    pub(crate) fn num_running(&self) -> usize {
        self.running.len() + self.steady.len()
    }

    pub(crate) fn has_free_running_slot(&self) -> bool {
        self.num_running() < self.config.max_num_seqs as usize
    }

    #[inline]
    pub(crate) fn load(&self) -> Load {
        let num_queued = self.waiting.len() + self.unreceived.len() + self.loading.len();
        let (cached_blocks, cached_state_blocks) = self.kv_cache.num_evictable_blocks();
        let mut load = Load {
            running: self.num_running() as u32,
            waiting: num_queued as u32 + self.num_in_transfer,
            used_blocks: self.kv_cache.num_used_blocks(),
            free_blocks: self.kv_cache.num_free_blocks(),
            cached_blocks,
            cached_state_blocks,
            ..Load::default()
        };
        if let Some(offloading) = &self.offloading {
            let tiers = &offloading.tiers;
            load.host_blocks = tiers.host.num_used();
            load.swapped_blocks = tiers.host.num_swapped();
            load.storage_blocks = tiers.storage.as_ref().map_or(0, |pool| pool.num_used());
        }
        load
    }

    /// Whether a tier of this worker's own has a block of the full-attention layers.
    pub(crate) fn has_attention_block(&self, hash: BlockHash) -> bool {
        let offloading = self.offloading.as_ref();
        self.kv_cache.has_attention_block(hash)
            || offloading.is_some_and(|offloading| offloading.tiers.readable(hash).is_some())
    }

    /// The blocks that an admission must leave free.
    pub(crate) fn watermark_blocks(&self) -> u32 {
        if self.num_running() == 0 {
            return 0;
        }
        (self.config.watermark * f64::from(self.config.num_blocks)) as u32
    }

    #[inline]
    pub(crate) fn count_step(&mut self) {
        // The count wraps to 1, since a request's `last_scheduled_step` is 0 for none.
        self.current_step = self.current_step.checked_add(1).unwrap_or(1);
    }

    #[inline]
    pub(crate) fn begin_step(&mut self) {
        self.count_step();
        self.preempted.clear();
        self.first_admissions.clear();
        self.steady.is_in_step = false;
        if !self.waiting.is_empty() && self.config.enable_prefix_caching {
            self.watch_blocked_request();
        }
    }

    /// A request that is admitted at its first try is never watched.
    fn watch_blocked_request(&mut self) {
        match self.blocked {
            Some(index) if self.has_free_running_slot() => {
                self.kv_cache.watch_prefix_of(&self.requests[index]);
            }
            Some(_) => {}
            None => self.blocked = self.waiting.values().next().copied(),
        }
    }

    /// Takes a new request in, not yet into the queue, or ends it at once if it can never run.
    pub(crate) fn add(&mut self, new: NewRequest) -> Option<RequestIndex> {
        self.steady.are_alone = false;
        self.num_added += 1;
        let request = Request::new(new, self.num_added);
        if let Some(refusal) = self.reason_to_refuse(&request) {
            let record = request.record(request.arrival(), Ending::Refused(refusal));
            self.ended.push(record);
            return None;
        }
        let index = self.insert(request);
        self.register(index);
        Some(index)
    }

    fn reason_to_refuse(&self, request: &Request) -> Option<Refusal> {
        let config = &self.config;
        let prompt_len = request.prompt_len();
        let prefills_in_one_step = !config.enable_chunked_prefill && config.role != Role::Decode;
        if prompt_len == 0 || request.max_tokens() == 0 {
            Some(Refusal::Empty)
        } else if self.by_id.contains_key(&request.id()) {
            Some(Refusal::DuplicateId)
        } else if prompt_len >= config.max_model_len {
            Some(Refusal::TooLong)
        } else if has_too_many_images(config, request.images()) {
            Some(Refusal::TooManyImages)
        } else if !self.kv_cache.could_ever_fit(prompt_len) {
            Some(Refusal::LargerThanPool)
        } else if prefills_in_one_step && prompt_len > config.max_num_batched_tokens {
            Some(Refusal::OverBudget)
        } else {
            None
        }
    }

    /// Gives a request a row.
    pub(crate) fn insert(&mut self, request: Request) -> RequestIndex {
        match self.free_rows.pop() {
            Some(index) => {
                self.requests[index] = request;
                index
            }
            None => {
                self.requests.push(request);
                RequestIndex(self.requests.len() as u32 - 1)
            }
        }
    }

    /// Makes a request that has a row one of this worker's.
    pub(crate) fn register(&mut self, index: RequestIndex) {
        self.by_id.insert(self.requests[index].id(), index);
    }

    pub(crate) fn enqueue(&mut self, index: RequestIndex, rank: Rank) {
        self.num_enqueued += 1;
        let request = &mut self.requests[index];
        request.status = RequestStatus::Waiting;
        request.queue_key = QueueKey::new(rank, request.arrival_order, self.num_enqueued);
        self.waiting.insert(request.queue_key, index);
    }

    /// Puts a request that has blocks for a load in the second queue.
    pub(crate) fn enqueue_loading(&mut self, index: RequestIndex) {
        self.num_enqueued += 1;
        let request = &mut self.requests[index];
        request.status = RequestStatus::Loading;
        request.queue_key = request.queue_key.for_load(self.num_enqueued);
        self.loading.insert(request.queue_key, index);
    }

    /// Moves a waiting request. With the rank that it has, it stays where it is.
    pub(crate) fn rerank(&mut self, index: RequestIndex, rank: Rank) {
        if self.requests[index].queue_key.rank != rank {
            self.remove_from_waiting(index);
            self.enqueue(index, rank);
        }
    }

    pub(crate) fn remove_from_waiting(&mut self, index: RequestIndex) {
        self.waiting.remove(&self.requests[index].queue_key);
        self.blocked.take_if(|blocked| *blocked == index);
    }

    /// Gives a running slot to a request that has its blocks.
    pub(crate) fn start_running(&mut self, index: RequestIndex, now: Nanos) {
        let request = &mut self.requests[index];
        self.num_admitted += 1;
        request.admission_order = self.num_admitted;
        request.status = RequestStatus::Running;
        if request.output_len == 0 {
            request.clock.enter(Phase::Prefill, now);
        }
        self.running.push(index);
    }

    pub(crate) fn remove_from_running(&mut self, index: RequestIndex) {
        self.running.retain(|&other| other != index);
    }

    /// Frees a running request's blocks and sends it back to the queue, to be computed again unless it
    /// has just been swapped out. The request keeps its output, also what is still in flight.
    pub(crate) fn preempt(
        &mut self,
        index: RequestIndex,
        now: Nanos,
        rank: impl Fn(&Request) -> Rank,
    ) {
        self.remove_from_running(index);
        let request = &mut self.requests[index];
        self.kv_cache.cache_unfinished(request);
        self.kv_cache.free(request);
        if !request.is_swapped {
            request.num_computed_tokens = 0;
            request.num_output_placeholders = 0;
            request.num_sampling_steps = 0;
            request.num_accepted_drafts = 0;
        }
        if let Some(offloading) = &self.offloading {
            offloading.flush_stores_of(index, &mut self.copies);
        }
        request.is_decoding = false;
        request.num_preemptions += 1;
        request.clock.enter(Phase::Preempted, now);
        self.preempted.push(request.id());
        let rank = rank(request);
        self.enqueue(index, rank);
    }

    /// Ends a request, whatever its status, and frees its blocks.
    pub(crate) fn end(&mut self, index: RequestIndex, now: Nanos, ending: Ending) {
        self.remove_from_its_list(index);
        let request = &mut self.requests[index];
        self.generated_blocks
            .extend(ComputedBlocks::generated(request, self.config.block_size));
        if let Some(offloading) = &mut self.offloading {
            offloading.note_end(index, request, &ending, &self.kv_cache);
        }
        if ending.is_success() {
            self.kv_cache.cache_finished(request);
        } else if !request.has_open_load {
            self.kv_cache.cache_unfinished(request);
        }
        self.by_id.remove(&request.id());
        self.ended.push(request.record(now, ending));
        self.finish(index);
    }

    /// Marks a request that is in no list as finished, and frees what it can of it. With a host tier,
    /// vLLM keeps the blocks that a step in flight writes, since a load would not wait for that step.
    pub(crate) fn finish(&mut self, index: RequestIndex) {
        let request = &mut self.requests[index];
        request.status = RequestStatus::Finished;
        if self.offloading.is_none() && !request.has_open_load {
            self.kv_cache.free(request);
        } else if request.allocation.is_some() {
            self.num_ended_with_blocks += 1;
        }
        self.retire(index);
    }

    pub(crate) fn remove_from_its_list(&mut self, index: RequestIndex) {
        match self.requests[index].status {
            RequestStatus::Unreceived => self.unreceived.retain(|&other| other != index),
            RequestStatus::Waiting => self.remove_from_waiting(index),
            RequestStatus::Running => self.remove_from_running(index),
            RequestStatus::Steady => unreachable!("a request is caught up before it is moved"),
            RequestStatus::Loading => _ = self.loading.remove(&self.requests[index].queue_key),
            RequestStatus::InTransfer | RequestStatus::Leaving | RequestStatus::Arriving => {
                self.num_in_transfer -= 1;
                self.finished_receiving.retain(|&other| other != index);
                self.migrations.forget(index);
            }
            RequestStatus::Finished => {}
        }
    }

    /// To be called whenever something lets go of a finished request. Frees its blocks once no step or
    /// copy writes them, and its row once nothing refers to that.
    pub(crate) fn retire(&mut self, index: RequestIndex) {
        let request = &mut self.requests[index];
        if request.num_in_flight_tokens > 0 || request.has_open_load {
            return;
        }
        if request.allocation.is_some() {
            self.kv_cache.free(request);
            self.num_ended_with_blocks -= 1;
        }
        if !request.awaits_last_stores {
            request.new.hashes = None;
            self.free_rows.push(index);
        }
    }
}

fn has_too_many_images(config: &Config, images: &[Image]) -> bool {
    let stills = images.iter().filter(|image| image.frames == 0).count() as u64;
    let frames: u64 = images.iter().map(|image| u64::from(image.frames)).sum();
    stills > config.limit_images_per_prompt.into() || frames > config.limit_frames_per_prompt.into()
}
