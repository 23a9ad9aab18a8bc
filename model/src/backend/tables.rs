//! The layout of a step's attention metadata: what kernels must know about its requests, as arrays of `u32`.
//!
//! | Table | A record for each | Words |
//! |---|---|---|
//! | `rows` | token | token id, sequence, position, the n-th row that needs logits, then for each group of GDN layers the block that gets the state after this token |
//! | `sequences` | request | first row, rows, tokens already cached, where its attention blocks begin in `blocks`, the prefill chunks before its own, then for each group the block that holds its state |
//! | `blocks` | attention block | its page in the pool |
//!
//! `blocks` is vLLM's block tables, end to end. Decodes come before prefills.

use std::ops::Range;

use super::tensor::{Buffer, Column};
use crate::Ragged;

/// Tokens in a chunk of GDN prefill. A prefill saves states only at the ends of chunks, counted from its first row.
pub const GDN_CHUNK: usize = 64;

/// The state block that means none: a state of zeros to read, or nothing to save.
pub(super) const NO_STATE: u32 = 0;

/// Where each word lies in a record of `rows`.
pub(super) mod row_word {
    pub(in crate::backend) const TOKEN: usize = 0;
    pub(in crate::backend) const SEQUENCE: usize = 1;
    pub(in crate::backend) const POSITION: usize = 2;
    pub(in crate::backend) const SELECTED: usize = 3;
    /// The first of the words that come once for each group.
    pub(in crate::backend) const SAVES: usize = 4;
}

/// Where each word lies in a record of `sequences`.
pub(super) mod sequence_word {
    pub(in crate::backend) const FIRST_ROW: usize = 0;
    pub(in crate::backend) const ROWS: usize = 1;
    pub(in crate::backend) const CACHED: usize = 2;
    pub(in crate::backend) const BLOCK_TABLE: usize = 3;
    pub(in crate::backend) const CHUNKS_BEFORE: usize = 4;
    /// The first of the words that come once for each group.
    pub(in crate::backend) const READS: usize = 5;
}

/// The tables on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tables {
    /// A record for each token of the step.
    pub rows: Buffer,
    /// A record for each request of the step.
    pub sequences: Buffer,
    /// The block tables of all requests, end to end.
    pub blocks: Buffer,
    /// Groups of GDN layers.
    pub groups: usize,
}

/// The words in a record of `rows`.
pub(super) fn row_words(groups: usize) -> usize {
    row_word::SAVES.saturating_add(groups)
}

/// The words in a record of `sequences`.
pub(super) fn sequence_words(groups: usize) -> usize {
    sequence_word::READS.saturating_add(groups)
}

impl Tables {
    /// Each row's token.
    pub fn tokens(&self) -> Column {
        self.row_column(row_word::TOKEN)
    }

    /// The rows that need logits.
    pub fn selected(&self) -> Column {
        self.row_column(row_word::SELECTED)
    }

    fn row_column(&self, word: usize) -> Column {
        Column {
            buffer: self.rows,
            offset: word,
            stride: row_words(self.groups),
        }
    }
}

/// Some consecutive sequences of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SequenceRange {
    /// The step's tables.
    pub tables: Tables,
    /// The index of the first sequence.
    pub first_sequence: usize,
    /// The first row of that sequence.
    pub first_row: usize,
    /// The sizes of the sequences.
    pub batch: Ragged,
}

impl SequenceRange {
    /// The range's records in `sequences`.
    pub fn sequences(&self) -> Range<usize> {
        let count = self.batch.sequences as usize;
        self.first_sequence..self.first_sequence.saturating_add(count)
    }

    /// The range's records in `rows`.
    pub fn rows(&self) -> Range<usize> {
        let count = self.batch.tokens as usize;
        self.first_row..self.first_row.saturating_add(count)
    }
}

/// The tables as a CPU backend reads them. The methods panic on tables that
/// [`TableChecker`](super::check::TableChecker) would refuse.
#[derive(Clone, Copy)]
pub struct TableWords<'a> {
    rows: &'a [u32],
    sequences: &'a [u32],
    pub(super) blocks: &'a [u32],
    groups: usize,
}

/// A record of `sequences`.
#[derive(Clone)]
pub struct SequenceEntry<'a> {
    /// The sequence's rows.
    pub rows: Range<usize>,
    /// Tokens already cached.
    pub start: usize,
    /// The sequence's block table, and whatever follows it.
    pub blocks: &'a [u32],
    reads: &'a [u32],
}

fn state_block(word: u32) -> Option<usize> {
    (word != NO_STATE).then_some(word as usize)
}

impl SequenceEntry<'_> {
    /// The block that holds the sequence's state in `group`.
    pub fn read(&self, group: usize) -> Option<usize> {
        state_block(self.reads[group])
    }

    /// The position of one of the sequence's rows.
    pub fn position(&self, row: usize) -> usize {
        self.start + row - self.rows.start
    }
}

impl<'a> TableWords<'a> {
    /// `words` gives the content of a buffer.
    pub fn new(tables: &Tables, words: impl Fn(Buffer) -> &'a [u32]) -> Self {
        Self {
            rows: words(tables.rows),
            sequences: words(tables.sequences),
            blocks: words(tables.blocks),
            groups: tables.groups,
        }
    }

    /// The sequence at an index.
    pub fn sequence(&self, index: usize) -> SequenceEntry<'a> {
        let record = self.sequence_record(index);
        let first_row = record[sequence_word::FIRST_ROW] as usize;
        let row_count = record[sequence_word::ROWS] as usize;
        let block_table = record[sequence_word::BLOCK_TABLE] as usize;
        SequenceEntry {
            rows: first_row..first_row + row_count,
            start: record[sequence_word::CACHED] as usize,
            blocks: &self.blocks[block_table..],
            reads: &record[sequence_word::READS..],
        }
    }

    /// The sequence of a row.
    pub fn sequence_of(&self, row: usize) -> SequenceEntry<'a> {
        self.sequence(self.row_record(row)[row_word::SEQUENCE] as usize)
    }

    /// The block that gets the state of `group` after `row`.
    pub fn save(&self, row: usize, group: usize) -> Option<usize> {
        state_block(self.row_record(row)[row_word::SAVES + group])
    }

    /// A record of `rows`, and whatever follows it.
    pub(super) fn row_record(&self, row: usize) -> &'a [u32] {
        &self.rows[row * row_words(self.groups)..]
    }

    /// A record of `sequences`, and whatever follows it.
    pub(super) fn sequence_record(&self, index: usize) -> &'a [u32] {
        &self.sequences[index * sequence_words(self.groups)..]
    }
}
