//! Checks the indices that kernels read from memory: the tables, and the rows to select.

use std::ops::Range;

use super::allocations::AllocatedSizes;
use super::fault::{Checked, ensure};
use super::operands;
use crate::backend::call::{Call, KvCache, Select, States};
use crate::backend::error::Result;
use crate::backend::tables::{SequenceRange, TableWords, row_word, sequence_word};
use crate::backend::tensor::Buffer;

/// How a call follows the tables into a pool of pages.
#[derive(Clone, Copy, Debug, PartialEq)]
enum PoolAccess {
    /// Each row writes its own slot.
    WriteKv { block_size: usize },
    /// Each sequence reads its whole context.
    ReadKv { block_size: usize },
    /// Each sequence reads a state and saves some.
    States { group: usize },
}

/// A walk through the tables that found no fault. The layers of a step repeat the same few walks.
#[derive(Debug)]
struct Walk {
    part: SequenceRange,
    access: PoolAccess,
    /// One more than the highest page that the walk reached.
    pages_needed: usize,
}

/// Checks the indices that a list of calls reads from memory. [`CallChecker`](super::CallChecker) makes one for each
/// list.
#[derive(Debug)]
pub struct TableChecker<'a> {
    allocations: &'a AllocatedSizes,
    calls: &'a [Call],
    walks: Vec<Walk>,
}

impl<'a> TableChecker<'a> {
    pub(super) fn new(allocations: &'a AllocatedSizes, calls: &'a [Call]) -> Self {
        Self {
            allocations,
            calls,
            walks: Vec::new(),
        }
    }

    /// Checks the call at `index` of the list. Ask for every call in order, each after those before it have run.
    /// `words` gives the whole content of a buffer.
    pub fn check<'m>(&mut self, index: usize, words: impl Fn(Buffer) -> &'m [u32]) -> Result<()> {
        let call = &self.calls[index];
        if call.rows() == 0 {
            return Ok(());
        }
        self.check_call(call, &words)
            .map_err(|fault| fault.in_call(index, call))?;
        self.forget_tables_written_by(call);
        Ok(())
    }

    fn check_call<'m>(&mut self, call: &Call, words: &dyn Fn(Buffer) -> &'m [u32]) -> Checked {
        match call {
            Call::Rotary(call) => {
                let block_size = call.cache.block_size;
                let pages = self.walk(call.part, PoolAccess::WriteKv { block_size }, words)?;
                self.cache_has(&call.cache, pages)
            }
            Call::Attend(call) => {
                let block_size = call.cache.block_size;
                let pages = self.walk(call.part, PoolAccess::ReadKv { block_size }, words)?;
                self.cache_has(&call.cache, pages)
            }
            Call::Conv(call) => self.states(&call.states, call.part, words),
            Call::Delta(call) => self.states(&call.states, call.part, words),
            Call::Select(call) => self.select(call, words(call.indices.buffer)),
            // Any token is valid: one past the table's end gives zeros.
            Call::Embed(_) => Ok(()),
            Call::Norm(_)
            | Call::Gemm(_)
            | Call::GatedNorm(_)
            | Call::Gate(_)
            | Call::Experts(_)
            | Call::Argmax(_)
            | Call::AllReduce(_) => Ok(()),
        }
    }

    fn forget_tables_written_by(&mut self, call: &Call) {
        operands::with_outputs(call, |outputs| {
            let is_written = |buffer| outputs.iter().any(|&(_, output)| output == buffer);
            self.walks.retain(|walk| {
                let tables = operands::tables(&walk.part);
                !tables.iter().any(|&(_, buffer)| is_written(buffer))
            });
        });
    }

    /// The pages that the pool must have, from an earlier walk if there was one.
    fn walk<'m>(
        &mut self,
        part: SequenceRange,
        access: PoolAccess,
        words: &dyn Fn(Buffer) -> &'m [u32],
    ) -> Checked<usize> {
        let is_same = |walk: &&Walk| walk.access == access && walk.part == part;
        if let Some(walk) = self.walks.iter().find(is_same) {
            return Ok(walk.pages_needed);
        }
        let tables = TableWords::new(&part.tables, words);
        let rows_left_over = records_agree(&tables, &part)?;
        // Only KV writes go by row. The other kernels go by sequence, and never reach such rows.
        let goes_by_row = matches!(access, PoolAccess::WriteKv { .. });
        ensure!(
            rows_left_over.is_empty() || !goes_by_row,
            "rows {rows_left_over:?} belong to no sequence"
        );
        let pages_needed = match access {
            PoolAccess::WriteKv { block_size } => kv_writes(&tables, &part, block_size)?,
            PoolAccess::ReadKv { block_size } => kv_reads(&tables, &part, block_size)?,
            PoolAccess::States { group } => state_uses(&tables, &part, group)?,
        };
        self.walks.push(Walk {
            part,
            access,
            pages_needed,
        });
        Ok(pages_needed)
    }

    fn cache_has(&self, cache: &KvCache, pages: usize) -> Checked {
        self.pool_has("cache", cache.buffer, cache.page_bytes, pages)
    }

    fn states<'m>(
        &mut self,
        states: &States,
        part: SequenceRange,
        words: &dyn Fn(Buffer) -> &'m [u32],
    ) -> Checked {
        let group = states.group;
        let pages = self.walk(part, PoolAccess::States { group }, words)?;
        self.pool_has("states", states.buffer, states.page_bytes, pages)
    }

    fn pool_has(
        &self,
        name: &str,
        buffer: Buffer,
        page_bytes: usize,
        pages_needed: usize,
    ) -> Checked {
        let pages = self.allocations.buffer_bytes[buffer.0] / page_bytes;
        ensure!(
            pages_needed <= pages,
            "the tables name block {}, but `{name}` has {pages} pages",
            pages_needed - 1
        );
        Ok(())
    }

    fn select(&self, call: &Select, words: &[u32]) -> Checked {
        let x = call.x;
        let numbers = self.allocations.buffer_bytes[x.buffer.0] / x.dtype.width();
        let last_row = (numbers - x.offset - x.width) / x.stride;
        for row in 0..call.rows {
            let index = words[call.indices.offset + row * call.indices.stride] as usize;
            ensure!(
                index <= last_row,
                "`indices` selects row {index}, but the last row of `x` is {last_row}"
            );
        }
        Ok(())
    }
}

/// The sequences share out the range's rows in order, and each row's record names its own sequence and position.
/// Kernels go from sequences to rows and from rows to sequences, so only then does each row belong to one task.
/// Returns the range's rows after the last sequence.
fn records_agree(tables: &TableWords, part: &SequenceRange) -> Checked<Range<usize>> {
    let rows = part.rows();
    let mut next_row = rows.start;
    for index in part.sequences() {
        let block_table = tables.sequence_record(index)[sequence_word::BLOCK_TABLE] as usize;
        ensure!(
            block_table <= tables.blocks.len(),
            "sequence {index} has its block table at {block_table}, past the end of `tables.blocks`"
        );
        let sequence = tables.sequence(index);
        ensure!(
            sequence.rows.start == next_row && sequence.rows.end <= rows.end,
            "sequence {index} has rows {:?}, but must begin at {next_row} and end by {}",
            sequence.rows,
            rows.end
        );
        for row in sequence.rows.clone() {
            let record = tables.row_record(row);
            let named = record[row_word::SEQUENCE] as usize;
            ensure!(
                named == index,
                "row {row} names sequence {named}, but belongs to sequence {index}"
            );
            let position = record[row_word::POSITION] as usize;
            ensure!(
                position == sequence.position(row),
                "row {row} has position {position}, but its sequence puts it at {}",
                sequence.position(row)
            );
        }
        next_row = sequence.rows.end;
    }
    Ok(next_row..rows.end)
}

/// The blocks of a sequence's context, new tokens included.
fn block_table<'m>(tables: &TableWords<'m>, index: usize, block_size: usize) -> Checked<&'m [u32]> {
    let sequence = tables.sequence(index);
    let context = sequence.start + sequence.rows.len();
    let count = context.div_ceil(block_size);
    ensure!(
        count <= sequence.blocks.len(),
        "sequence {index} needs {count} blocks for {context} tokens, which run past the end of `tables.blocks`"
    );
    Ok(&sequence.blocks[..count])
}

/// Returns the pages that the cache must have.
fn kv_reads(tables: &TableWords, part: &SequenceRange, block_size: usize) -> Checked<usize> {
    let mut pages_needed = 0;
    for index in part.sequences() {
        if let Some(&highest) = block_table(tables, index, block_size)?.iter().max() {
            pages_needed = pages_needed.max(highest as usize + 1);
        }
    }
    Ok(pages_needed)
}

/// Consecutive slots of one block, which one sequence writes.
struct SlotRun {
    block: usize,
    slots: Range<usize>,
    sequence: usize,
}

/// No slot is written twice, since each row is a task of its own. Returns the pages that the cache must have.
fn kv_writes(tables: &TableWords, part: &SequenceRange, block_size: usize) -> Checked<usize> {
    let mut runs = Vec::with_capacity(part.sequences().len());
    for index in part.sequences() {
        let blocks = block_table(tables, index, block_size)?;
        let sequence = tables.sequence(index);
        let end = sequence.start + sequence.rows.len();
        let mut position = sequence.start;
        while position < end {
            let first_slot = position % block_size;
            let count = (block_size - first_slot).min(end - position);
            runs.push(SlotRun {
                block: blocks[position / block_size] as usize,
                slots: first_slot..first_slot + count,
                sequence: index,
            });
            position += count;
        }
    }
    runs.sort_unstable_by_key(|run| (run.block, run.slots.start, run.sequence));
    for [earlier, later] in runs.array_windows() {
        ensure!(
            earlier.block != later.block || earlier.slots.end <= later.slots.start,
            "sequences {} and {} both write slot {} of block {}",
            earlier.sequence,
            later.sequence,
            later.slots.start,
            later.block
        );
    }
    Ok(runs.last().map_or(0, |run| run.block + 1))
}

/// A sequence reads a state block, or saves to it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StateUse {
    block: usize,
    sequence: usize,
    is_save: bool,
}

/// Sequences run in parallel, so they may share a block only to read it. Returns the pages that the pool must have.
fn state_uses(tables: &TableWords, part: &SequenceRange, group: usize) -> Checked<usize> {
    let mut uses = Vec::with_capacity(2 * part.sequences().len());
    for sequence in part.sequences() {
        let entry = tables.sequence(sequence);
        if let Some(block) = entry.read(group) {
            uses.push(StateUse {
                block,
                sequence,
                is_save: false,
            });
        }
        for block in entry.rows.filter_map(|row| tables.save(row, group)) {
            uses.push(StateUse {
                block,
                sequence,
                is_save: true,
            });
        }
    }
    uses.sort_unstable();
    for of_block in uses.chunk_by(|a, b| a.block == b.block) {
        let Some(save) = of_block.iter().find(|used| used.is_save) else {
            continue;
        };
        for other in of_block {
            ensure!(
                other.sequence == save.sequence,
                "sequence {} saves a state to block {}, which sequence {} also uses",
                save.sequence,
                save.block,
                other.sequence
            );
        }
    }
    Ok(uses.last().map_or(0, |used| used.block + 1))
}
