//! A planned step as a driver sees it: vLLM's `SchedulerOutput`.

use crate::allocation::NewStates;
use crate::cost::{Chunk, StepShape};
use crate::record::Load;
use crate::request::{Request, RequestIndex};
use crate::request_table::RequestTable;
use crate::steady_drafts::num_admitted_before;
use crate::units::{BlockId, RequestId};

/// One request's share of a step, kept until the step completes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScheduledChunk {
    pub(crate) request: RequestIndex,
    pub(crate) chunk: Chunk,
    /// Trailing positions that need logits: 0 for an unfinished prefill, else 1 plus the drafts.
    pub(crate) num_samples: u8,
    pub(crate) new_states: NewStates,
    /// Whether this step took the request from the queue.
    pub(crate) is_admission: bool,
}

impl ScheduledChunk {
    /// The decode of a request that the step skipped over. Its position is of no account.
    pub(crate) fn skipped(request: RequestIndex, tokens: u32) -> Self {
        Self {
            request,
            chunk: Chunk { start: 0, tokens },
            num_samples: tokens as u8,
            new_states: NewStates::None,
            is_admission: false,
        }
    }

    /// Whether the chunk has tokens besides those that it samples from.
    pub(crate) fn is_prefill(&self) -> bool {
        self.chunk.tokens > self.num_samples.into()
    }
}

/// A planned step. It borrows the scheduler, so a driver takes what it needs before its next call.
#[derive(Clone, Copy)]
#[doc(alias = "SchedulerOutput")]
pub struct Batch<'a> {
    pub(crate) table: &'a RequestTable,
    pub(crate) scheduled: &'a [ScheduledChunk],
}

impl<'a> Batch<'a> {
    /// The requests of the step, in the order in which an [`Outcome`](crate::Outcome) answers them. Those
    /// that it [skips over](crate::Cluster::skip_steps) are not among them.
    pub fn sequences(&self) -> impl ExactSizeIterator<Item = Sequence<'a>> + use<'a> {
        let table = self.table;
        self.scheduled.iter().map(move |scheduled| Sequence {
            scheduled,
            request: &table.requests[scheduled.request],
            table,
        })
    }

    /// The requests with drafts that the step [skips over](crate::Cluster::skip_steps). Each verifies all its
    /// drafts, and needs [an answer](crate::Outcome::skipped).
    pub fn skipped_with_drafts(&self) -> impl ExactSizeIterator<Item = RequestId> + use<'a> {
        let requests = &self.table.requests;
        let skipped = self.table.steady.drafting_in_step().iter();
        skipped.map(|&index| requests[index].id())
    }

    /// How many of those would have come before the sequence at `position`, had they not been skipped.
    pub fn num_skipped_before(&self, position: usize) -> usize {
        let steady = &self.table.steady;
        if position < steady.chunks_before_round {
            return 0;
        }
        let index = self.scheduled[position].request;
        num_admitted_before(steady.drafting_in_step(), index, &self.table.requests)
    }

    /// Writes the step's shape over `shape`, whose allocation it reuses.
    #[inline]
    pub fn shape_into(&self, shape: &mut StepShape) {
        shape.clear();
        self.table.steady.add_to(shape);
        if !self.scheduled.is_empty() {
            self.add_chunks_to(shape);
        }
    }

    fn add_chunks_to(&self, shape: &mut StepShape) {
        // The sums stay in registers while the shape is a local.
        let mut local = std::mem::take(shape);
        for scheduled in self.scheduled {
            local.push(scheduled.chunk, scheduled.num_samples.into());
        }
        local
            .images
            .extend(self.table.encoder_cache.scheduled_tokens());
        *shape = local;
    }

    /// How full the scheduler is with this step planned.
    #[inline]
    pub fn load(&self) -> Load {
        self.table.load()
    }
}

/// One request's part in a [`Batch`].
#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    scheduled: &'a ScheduledChunk,
    request: &'a Request,
    table: &'a RequestTable,
}

/// The states that a step reads and writes for one request, each as one block per group of GDN
/// layers. When `read` differs from `write` the state moves, and `read` must be left as it is: the
/// prefix cache may hold it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StateAccess<'a> {
    /// The state before the chunk; `None` stands for zeros.
    pub read: Option<&'a [BlockId]>,
    /// Where the state after the chunk goes.
    pub write: &'a [BlockId],
    /// A further state to save, after this many of the chunk's tokens.
    pub snapshot: Option<(u32, &'a [BlockId])>,
    /// Room for one state per draft token, one after another.
    pub drafts: &'a [BlockId],
}

impl<'a> Sequence<'a> {
    /// The request.
    #[inline]
    pub fn id(&self) -> RequestId {
        self.request.id()
    }

    /// The tokens to compute. With drafts in flight, `start` assumes that all of them are accepted.
    #[inline]
    pub fn chunk(&self) -> Chunk {
        self.scheduled.chunk
    }

    /// Trailing positions that need logits: 0 for an unfinished prefill, else 1 plus the drafts.
    #[inline]
    pub fn samples(&self) -> u32 {
        self.scheduled.num_samples.into()
    }

    /// Whether this step took the request from the queue. Its chunk then starts where its prefix
    /// cache hit ends.
    pub fn is_admitted(&self) -> bool {
        self.scheduled.is_admission
    }

    /// The drafts that the step verifies. A request that has just been admitted or transferred has
    /// none: vLLM pads it with dummies, so that the step keeps its graph.
    #[inline]
    pub fn drafts(&self) -> u32 {
        let is_first_decode =
            self.request.output_len == 0 && self.request.num_output_placeholders == self.samples();
        if is_first_decode || self.is_admitted() {
            0
        } else {
            self.samples().saturating_sub(1)
        }
    }

    /// The blocks of the request's full-attention layers, in token order: its block table.
    pub fn kv_blocks(&self) -> &'a [BlockId] {
        match &self.request.allocation {
            Some(allocation) => &allocation.kv_blocks,
            None => &[],
        }
    }

    /// The request's block table in each [window group](crate::Config::window_groups). An entry
    /// that the window has left has block 0.
    pub fn window_blocks(&self) -> impl Iterator<Item = &'a [BlockId]> + use<'a> {
        let allocation = self.request.allocation.iter();
        allocation.flat_map(|allocation| allocation.windows.tables())
    }

    /// The request's GDN states; `None` for a model that has none.
    pub fn states(&self) -> Option<StateAccess<'a>> {
        let allocation = self.request.allocation.as_ref()?;
        let states = &allocation.states;
        let running = states.running()?;
        let ScheduledChunk {
            chunk, new_states, ..
        } = *self.scheduled;

        let mut access = StateAccess {
            read: None,
            write: states.blocks(running),
            snapshot: None,
            drafts: &allocation.draft_state_blocks,
        };
        // No later step has been planned, so the states that this one added are the table's last.
        if chunk.start > 0 {
            access.read = Some(states.blocks(running - new_states.count() as usize));
        }
        // Among drafts, that state is one of the boundary states.
        if new_states == NewStates::SnapshotAndRunning && self.scheduled.is_prefill() {
            let snapshot = running - 1;
            let boundary = (states.positions[snapshot].block + 1) * self.table.config.block_size;
            access.snapshot = Some((boundary - chunk.start, states.blocks(snapshot)));
        }
        Some(access)
    }

    /// Block boundaries, each with the blocks for the GDN state there. Only the driver knows which
    /// drafts count, so it must see to these: if the tokens that this step keeps of the request begin
    /// before a boundary and reach it, then the state after that many tokens of the request must be
    /// in those blocks when the step has run. There are none without drafts and prefix caching.
    pub fn boundary_states(&self) -> impl Iterator<Item = (u32, &'a [BlockId])> + use<'a> {
        let config = &self.table.config;
        let applies = config.saves_states_under_drafts() && !self.scheduled.is_prefill();
        let allocation = self.request.allocation.as_deref().filter(|_| applies);
        allocation.into_iter().flat_map(|allocation| {
            let states = &allocation.states;
            let positions = states.positions.iter().enumerate();
            positions.map(|(state, at)| ((at.block + 1) * config.block_size, states.blocks(state)))
        })
    }
}
