//! A model of the device's memory, which notices when a step reads what its own tokens would not
//! have written.

use std::collections::{HashMap, HashSet};

use rand::RngExt;
use rand_pcg::Pcg64;
use twinfer_scheduler::*;

const STOP_PROBABILITY: f64 = 0.02;

/// The place of one token's KV, or of one group's state.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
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
    written: HashSet<Cell>,
}

/// A step that has run, and that the scheduler has yet to hear of.
#[derive(Default)]
pub(crate) struct FinishedStep {
    pub(crate) outcome: Outcome,
    rejected_drafts: Vec<(RequestId, u32)>,
}

pub(crate) struct Device {
    config: Config,
    /// For each position or state, a digest of the tokens up to it.
    cells: HashMap<Cell, BlockHash>,
    pub(crate) prefixes: HashMap<RequestId, PromptPrefix>,
    /// Drafts that the steps in flight have rejected, and that the scheduler takes as accepted.
    rejected_in_flight: HashMap<RequestId, u32>,
}

impl Device {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            config,
            cells: HashMap::new(),
            prefixes: HashMap::new(),
            rejected_in_flight: HashMap::new(),
        }
    }

    /// Runs a batch, and panics if it reads anything stale or writes to one place twice.
    pub(crate) fn run(&mut self, batch: &Batch, rng: &mut Pcg64) -> FinishedStep {
        let mut step = FinishedStep::default();
        let mut accesses = StepAccesses::default();
        for sequence in batch.sequences() {
            let sampled = sample(sequence.samples(), rng);
            let rejected = sequence.samples() - u32::from(sampled.tokens);
            step.outcome.sampled.push(sampled);
            step.rejected_drafts.push((sequence.id(), rejected));

            let rejected_before = self.rejected_in_flight.entry(sequence.id()).or_default();
            let start = sequence.chunk().start - *rejected_before;
            *rejected_before += rejected;
            let end = start + sequence.chunk().tokens - rejected;
            self.run_attention(sequence, start, end, &mut accesses);
            self.run_gdn(sequence, start, end, &mut accesses);
        }
        for (cell, digest) in accesses.state_writes {
            self.write(cell, digest, &mut accesses.written);
        }
        for (cell, digest) in accesses.kv_reads {
            assert_eq!(self.cells.get(&cell), Some(&digest), "stale KV");
        }
        step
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
        sequence: Sequence,
        start: u32,
        end: u32,
        accesses: &mut StepAccesses,
    ) {
        // Each table, with the first position that the chunk reads from it.
        let mut tables = Vec::new();
        if !self.config.only_window_groups {
            tables.push((sequence.kv_blocks(), 0));
        }
        let window_start = (start + 1).saturating_sub(self.config.sliding_window);
        tables.extend(sequence.window_blocks().map(|table| (table, window_start)));
        assert_eq!(
            sequence.window_blocks().count() as u32,
            self.config.window_groups
        );

        let block_size = self.config.block_size;
        for (group, (table, first_read)) in (0..).zip(tables) {
            let cell = |position: u32| Cell {
                in_state_pool: false,
                block: table[(position / block_size) as usize],
                offset: position % block_size,
            };
            for position in start..start + sequence.chunk().tokens {
                let digest = self.digest(sequence.id(), position).then(group);
                self.write(cell(position), digest, &mut accesses.written);
            }
            for position in first_read..end {
                let digest = self.digest(sequence.id(), position).then(group);
                accesses.kv_reads.push((cell(position), digest));
            }
        }
    }

    /// Reads the state after `start` tokens, and writes the snapshot and the state after `end`.
    fn run_gdn(&self, sequence: Sequence, start: u32, end: u32, accesses: &mut StepAccesses) {
        let Some(states) = sequence.states() else {
            return;
        };
        let id = sequence.id();
        assert_eq!(states.read.is_none(), start == 0);
        assert_eq!(
            states.drafts.len() as u32,
            self.config.state.groups() * self.config.num_speculative_tokens
        );
        if let Some(blocks) = states.read {
            for (cell, digest) in self.state_cells(id, start, blocks) {
                assert_eq!(self.cells.get(&cell), Some(&digest), "a stale state");
            }
        }
        if let Some((after, blocks)) = states.snapshot {
            accesses
                .state_writes
                .extend(self.state_cells(id, start + after, blocks));
        }
        accesses
            .state_writes
            .extend(self.state_cells(id, end, states.write));
    }

    /// What `blocks` hold if they are a request's state after `num_tokens`.
    fn state_cells(
        &self,
        id: RequestId,
        num_tokens: u32,
        blocks: &[BlockId],
    ) -> impl Iterator<Item = (Cell, BlockHash)> {
        let in_state_pool = matches!(self.config.state, StateLayout::Separate { .. });
        let digest = self.digest(id, num_tokens - 1);
        (0..).zip(blocks).map(move |(group, &block)| {
            let cell = Cell {
                in_state_pool,
                block,
                offset: 0,
            };
            (cell, digest.then(group))
        })
    }

    fn write(&mut self, cell: Cell, digest: BlockHash, written: &mut HashSet<Cell>) {
        assert!(written.insert(cell), "two writes to one place");
        self.cells.insert(cell, digest);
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
fn sample(num_samples: u32, rng: &mut Pcg64) -> Sampled {
    if num_samples == 0 {
        return Sampled::default();
    }
    Sampled {
        tokens: rng.random_range(1..=num_samples) as u8,
        stop: rng.random_bool(STOP_PROBABILITY),
    }
}
