//! A model of the device's memory, which notices when a step reads what its own tokens would not
//! have written.

use std::collections::{BTreeMap, HashMap, HashSet};

use rand::RngExt;
use rand_pcg::Pcg64;
use twinfer_scheduler::*;

const STOP_PROBABILITY: f64 = 0.02;

/// What a rejected draft leaves behind.
const REJECTED: BlockHash = BlockHash(0);

/// For each offset in a block, a digest of the tokens up to it.
pub(crate) type Content = BTreeMap<u32, BlockHash>;

/// The place of one token's KV, or of one group's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Cell {
    in_state_pool: bool,
    block: BlockId,
    offset: u32,
}

/// A request's first `len` tokens are those of every other request in `group`.
#[derive(Clone, Copy)]
pub(crate) struct PromptPrefix {
    pub(crate) group: u64,
    pub(crate) len: u32,
}

/// The cells that one step touches. Its sequences run together, so KV is read and states are
/// written only once every sequence has had its turn.
#[derive(Default)]
struct StepAccesses {
    kv_reads: Vec<(Cell, BlockHash)>,
    state_writes: Vec<(Cell, BlockHash)>,
    /// What the driver copies once it knows which drafts count.
    boundary_writes: Vec<(Cell, BlockHash)>,
    written: HashSet<Cell>,
}

/// A step that has run, and that the scheduler has yet to hear of.
#[derive(Default)]
pub(crate) struct FinishedStep {
    pub(crate) outcome: Outcome,
    rejected_drafts: Vec<(RequestId, u32)>,
}

impl FinishedStep {
    pub(crate) fn of(outcome: Outcome) -> Self {
        Self {
            outcome,
            rejected_drafts: Vec::new(),
        }
    }
}

/// A sequence of a batch, copied so that the plan's flushes can come before it runs.
pub(crate) struct PlannedChunk {
    id: RequestId,
    chunk: Chunk,
    samples: u32,
    drafts: u32,
    is_admitted: bool,
    kv_blocks: Vec<BlockId>,
    window_blocks: Vec<Vec<BlockId>>,
    states: Option<PlannedStates>,
}

struct PlannedStates {
    read: Option<Vec<BlockId>>,
    write: Vec<BlockId>,
    snapshot: Option<(u32, Vec<BlockId>)>,
    drafts: Vec<BlockId>,
    boundaries: Vec<(u32, Vec<BlockId>)>,
}

pub(crate) fn copy_batch(batch: &Batch) -> Vec<PlannedChunk> {
    let owned = |(position, blocks): (u32, &[BlockId])| (position, blocks.to_vec());
    let copy = |sequence: Sequence| PlannedChunk {
        id: sequence.id(),
        chunk: sequence.chunk(),
        samples: sequence.samples(),
        drafts: sequence.drafts(),
        is_admitted: sequence.is_admitted(),
        kv_blocks: sequence.kv_blocks().to_vec(),
        window_blocks: sequence.window_blocks().map(<[_]>::to_vec).collect(),
        states: sequence.states().map(|states| PlannedStates {
            read: states.read.map(<[_]>::to_vec),
            write: states.write.to_vec(),
            snapshot: states.snapshot.map(owned),
            drafts: states.drafts.to_vec(),
            boundaries: sequence.boundary_states().map(owned).collect(),
        }),
    };
    batch.sequences().map(copy).collect()
}

pub(crate) struct Device {
    config: Config,
    /// By whether a block is in the states' own pool, and its number.
    blocks: HashMap<(bool, BlockId), Content>,
    /// Where a request's state is, if its last step accepted drafts.
    state_after_drafts: HashMap<RequestId, Vec<BlockId>>,
    pub(crate) prefixes: HashMap<RequestId, PromptPrefix>,
    /// Drafts that the steps in flight have rejected, and that the scheduler takes as accepted.
    rejected_in_flight: HashMap<RequestId, u32>,
}

impl Device {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            config,
            blocks: HashMap::new(),
            state_after_drafts: HashMap::new(),
            prefixes: HashMap::new(),
            rejected_in_flight: HashMap::new(),
        }
    }

    /// Runs a batch, and panics if it reads anything stale or writes to one place twice.
    pub(crate) fn run(&mut self, batch: &[PlannedChunk], rng: &mut Pcg64) -> FinishedStep {
        let mut step = FinishedStep::default();
        let mut accesses = StepAccesses::default();
        for sequence in batch {
            let sampled = sample(sequence, rng);
            let rejected = sequence.samples - u32::from(sampled.tokens);
            step.outcome.sampled.push(sampled);
            step.rejected_drafts.push((sequence.id, rejected));

            let rejected_before = self.rejected_in_flight.entry(sequence.id).or_default();
            let start = sequence.chunk.start - *rejected_before;
            *rejected_before += rejected;
            let end = start + sequence.chunk.tokens - rejected;
            self.run_attention(sequence, start, end, &mut accesses);
            self.run_gdn(sequence, start, end, &mut accesses);
        }
        for (cell, digest) in accesses.state_writes {
            self.write(cell, digest, &mut accesses.written);
        }
        for (cell, digest) in accesses.boundary_writes {
            self.write(cell, digest, &mut HashSet::new());
        }
        for (cell, digest) in accesses.kv_reads {
            assert_eq!(self.read(cell), Some(digest), "stale KV in {cell:?}");
        }
        step
    }

    pub(crate) fn block(&mut self, kind: BlockKind, id: BlockId) -> &mut Content {
        let in_state_pool = kind == BlockKind::State && self.has_state_pool();
        self.blocks.entry((in_state_pool, id)).or_default()
    }

    /// A copy to the device puts a request's state where the scheduler says that it is.
    pub(crate) fn forget_drafts(&mut self, id: RequestId) {
        self.state_after_drafts.remove(&id);
    }

    /// The scheduler has been told of a step, and has rolled back its rejected drafts.
    pub(crate) fn forget(&mut self, step: FinishedStep) {
        for (id, count) in step.rejected_drafts {
            *self.rejected_in_flight.get_mut(&id).unwrap() -= count;
        }
    }

    /// Writes the KV of the whole chunk from `start`, and reads all that is kept, up to `end`.
    fn run_attention(
        &mut self,
        sequence: &PlannedChunk,
        start: u32,
        end: u32,
        accesses: &mut StepAccesses,
    ) {
        // Each table, with the first position that the chunk reads from it.
        let mut tables = Vec::new();
        if !self.config.only_window_groups {
            tables.push((&sequence.kv_blocks, 0));
        }
        let window_start = (start + 1).saturating_sub(self.config.sliding_window);
        tables.extend(
            sequence
                .window_blocks
                .iter()
                .map(|table| (table, window_start)),
        );
        assert_eq!(
            sequence.window_blocks.len() as u32,
            self.config.window_groups
        );

        let block_size = self.config.block_size;
        for (group, (table, first_read)) in (0..).zip(tables) {
            let cell = |position: u32| Cell {
                in_state_pool: false,
                block: table[(position / block_size) as usize],
                offset: position % block_size,
            };
            for position in start..start + sequence.chunk.tokens {
                let mut digest = self.kv_digest(sequence.id, position, group);
                if position >= end {
                    digest = REJECTED;
                }
                self.write(cell(position), digest, &mut accesses.written);
            }
            for position in first_read..end {
                let digest = self.kv_digest(sequence.id, position, group);
                accesses.kv_reads.push((cell(position), digest));
            }
        }
    }

    /// Reads the state after `start` tokens. Writes the snapshot, the state before the drafts and after
    /// each, and those at the boundaries up to `end`.
    fn run_gdn(
        &mut self,
        sequence: &PlannedChunk,
        start: u32,
        end: u32,
        accesses: &mut StepAccesses,
    ) {
        let Some(states) = &sequence.states else {
            return;
        };
        let id = sequence.id;
        assert_eq!(states.read.is_none(), start == 0);
        assert_eq!(
            states.drafts.len() as u32,
            self.config.state.groups() * self.config.num_speculative_tokens
        );
        if sequence.is_admitted {
            self.forget_drafts(id);
        }
        let after_drafts = self.state_after_drafts.remove(&id);
        if let Some(blocks) = after_drafts.as_ref().or(states.read.as_ref()) {
            for (cell, digest) in self.state_cells(id, start, blocks) {
                assert_eq!(self.read(cell), Some(digest), "a stale state");
            }
        }

        let before_drafts = start + sequence.chunk.tokens - sequence.samples.saturating_sub(1);
        let mut saves = vec![(before_drafts, &states.write[..])];
        saves.extend(
            states
                .snapshot
                .iter()
                .map(|(after, blocks)| (start + after, &blocks[..])),
        );
        let draft_positions = before_drafts + 1..=start + sequence.chunk.tokens;
        saves.extend(draft_positions.zip(states.drafts.chunks(states.write.len())));
        for (position, blocks) in saves {
            for (cell, digest) in self.state_cells(id, position, blocks) {
                let digest = if position > end { REJECTED } else { digest };
                accesses.state_writes.push((cell, digest));
            }
            if position == end && end > before_drafts {
                self.state_after_drafts.insert(id, blocks.to_vec());
            }
        }
        for &(boundary, ref blocks) in &states.boundaries {
            if start < boundary && boundary <= end {
                let cells = self.state_cells(id, boundary, blocks);
                accesses.boundary_writes.extend(cells);
            }
        }
    }

    /// What `blocks` hold if they are a request's state after `num_tokens`.
    fn state_cells(
        &self,
        id: RequestId,
        num_tokens: u32,
        blocks: &[BlockId],
    ) -> Vec<(Cell, BlockHash)> {
        let in_state_pool = self.has_state_pool();
        let digest = self.digest(id, num_tokens - 1);
        let cells = (0..).zip(blocks).map(|(group, &block)| {
            let cell = Cell {
                in_state_pool,
                block,
                offset: 0,
            };
            (cell, digest.then(group))
        });
        cells.collect()
    }

    fn write(&mut self, cell: Cell, digest: BlockHash, written: &mut HashSet<Cell>) {
        assert!(written.insert(cell), "two writes to one place");
        let block = self.blocks.entry((cell.in_state_pool, cell.block));
        block.or_default().insert(cell.offset, digest);
    }

    fn read(&self, cell: Cell) -> Option<BlockHash> {
        let block = self.blocks.get(&(cell.in_state_pool, cell.block))?;
        block.get(&cell.offset).copied()
    }

    fn has_state_pool(&self) -> bool {
        matches!(self.config.state, StateLayout::Separate { .. })
    }

    /// The drafter's KV lies in the full-attention blocks, and depends on the next token. Only vLLM
    /// 0.35's rules keep every hit right in that.
    fn kv_digest(&self, id: RequestId, position: u32, group: u64) -> BlockHash {
        let config = &self.config;
        let is_exact = config.cache_rules == CacheRules::Vllm035;
        let has_drafter = config.num_speculative_tokens > 0 && !config.only_window_groups;
        let sees_next_token = is_exact && has_drafter && group == 0;
        self.digest(id, position + u32::from(sees_next_token))
            .then(group)
    }

    fn digest(&self, id: RequestId, position: u32) -> BlockHash {
        /// Above the number of any shared group.
        const FIRST_PRIVATE_GROUP: u64 = 100;
        let prefix = self.prefixes[&id];
        let group = if position < prefix.len {
            prefix.group
        } else {
            FIRST_PRIVATE_GROUP + id.0
        };
        BlockHash(group).then(position.into())
    }
}

/// Accepts any number of a sequence's drafts.
fn sample(sequence: &PlannedChunk, rng: &mut Pcg64) -> Sampled {
    if sequence.samples == 0 {
        return Sampled::default();
    }
    Sampled {
        tokens: rng.random_range(1..=1 + sequence.drafts) as u8,
        stop: rng.random_bool(STOP_PROBABILITY),
    }
}
