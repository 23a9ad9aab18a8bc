//! What kernels must know about the requests of a step, as arrays of `u32` on the device.
//!
//! | Table | A record for each | Words |
//! |---|---|---|
//! | `rows` | token | token id, sequence, position, the n-th row that needs logits, then for each group of GDN layers the block that gets the state after this token |
//! | `sequences` | request | first row, rows, tokens already cached, where its attention blocks begin in `blocks`, the prefill chunks before its own, then for each group the block that holds its state |
//! | `blocks` | attention block | its page in the pool |
//!
//! State block 0 means none: a state of zeros, or nothing to save. Decodes come before prefills.

use std::ops::Range;

use twinfer_scheduler::Chunk;

use super::{Backend, Buffer, Column, Result};
use crate::Ragged;

/// Tokens in a chunk of GDN prefill. A prefill saves states only at the ends of chunks, counted from its first row.
pub const GDN_CHUNK: usize = 64;

const ROW_WORDS: usize = 4;
const SEQUENCE_WORDS: usize = 5;

/// The tables on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the module describes each table")]
pub struct Tables {
    pub rows: Buffer,
    pub sequences: Buffer,
    pub blocks: Buffer,
    /// Groups of GDN layers.
    pub groups: usize,
}

impl Tables {
    /// Room for this many records.
    pub fn new(
        backend: &mut (impl Backend + ?Sized),
        groups: usize,
        [rows, sequences, blocks]: [usize; 3],
    ) -> Result<Self> {
        Ok(Self {
            rows: backend.alloc(4 * rows * (ROW_WORDS + groups))?,
            sequences: backend.alloc(4 * sequences * (SEQUENCE_WORDS + groups))?,
            blocks: backend.alloc(4 * blocks)?,
            groups,
        })
    }

    /// Each row's token.
    pub fn tokens(&self) -> Column {
        Column {
            buffer: self.rows,
            offset: 0,
            stride: ROW_WORDS + self.groups,
        }
    }

    /// The rows that need logits.
    pub fn selected(&self) -> Column {
        Column {
            offset: 3,
            ..self.tokens()
        }
    }
}

/// Some consecutive sequences of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SequenceRange {
    /// The step.
    pub tables: Tables,
    /// The first of them.
    pub first_sequence: usize,
    /// Its first row.
    pub first_row: usize,
    /// Their sizes.
    pub batch: Ragged,
}

impl SequenceRange {
    /// Their records in `sequences`.
    pub fn sequences(&self) -> Range<usize> {
        self.first_sequence..self.first_sequence + self.batch.sequences as usize
    }

    /// Their records in `rows`.
    pub fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.batch.tokens as usize
    }
}

/// One request's part in a step.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// Tokens already cached.
    pub start: u32,
    /// The tokens to compute.
    pub tokens: Vec<u32>,
    /// How many of the last of them need logits.
    pub samples: u32,
    /// Its attention blocks.
    pub blocks: Vec<u32>,
    /// Its state before the step, as a block per group; empty for zeros.
    pub read: Vec<u32>,
    /// States to save: after how many of the tokens, and where.
    pub saves: Vec<(u32, Vec<u32>)>,
}

impl Segment {
    /// Whether it has one token, or a token and its drafts.
    pub fn is_decode(&self) -> bool {
        self.tokens.len() as u32 <= self.samples.max(1)
    }

    fn chunk(&self) -> Chunk {
        Chunk {
            start: self.start,
            tokens: self.tokens.len() as u32,
        }
    }
}

/// A step whose tables have been written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepParts {
    /// Every sequence.
    pub all: SequenceRange,
    /// The decodes.
    pub decodes: SequenceRange,
    /// The prefills.
    pub prefills: SequenceRange,
    /// Rows that need logits.
    pub samples: usize,
}

impl Tables {
    /// Writes a step, whose decodes come first.
    pub fn write(
        self,
        backend: &mut (impl Backend + ?Sized),
        segments: &[Segment],
    ) -> Result<StepParts> {
        let (mut rows, mut sequences, mut blocks) = (Vec::new(), Vec::new(), Vec::new());
        let (mut selected, mut first_row, mut chunks) = (Vec::new(), 0, 0);
        for (sequence, segment) in (0..).zip(segments) {
            let count = segment.tokens.len() as u32;
            sequences.extend([first_row, count, segment.start, blocks.len() as u32, chunks]);
            sequences.extend((0..self.groups).map(|group| segment.read.get(group).unwrap_or(&0)));
            blocks.extend(&segment.blocks);
            for (index, &token) in (0..).zip(&segment.tokens) {
                let save = segment.saves.iter().find(|(after, _)| *after == index + 1);
                rows.extend([token, sequence, segment.start + index, 0]);
                rows.extend(
                    (0..self.groups).map(|group| save.map_or(0, |(_, blocks)| blocks[group])),
                );
            }
            first_row += count;
            selected.extend(first_row - segment.samples..first_row);
            chunks += if segment.is_decode() {
                0
            } else {
                count.div_ceil(GDN_CHUNK as u32)
            };
        }
        rows.chunks_mut(ROW_WORDS + self.groups)
            .zip(&selected)
            .for_each(|(record, &row)| record[3] = row);
        for (buffer, words) in [
            (self.rows, rows),
            (self.sequences, sequences),
            (self.blocks, blocks),
        ] {
            backend.write(buffer, bytemuck::cast_slice::<u32, u8>(&words))?;
        }

        let part = |first_sequence: usize, first_row: u32, segments: &[Segment]| {
            let batch = Ragged::of(segments.iter().map(Segment::chunk));
            SequenceRange {
                tables: self,
                first_sequence,
                first_row: first_row as usize,
                batch,
            }
        };
        let (decodes, prefills) = segments.split_at(segments.partition_point(Segment::is_decode));
        let (count, decodes) = (decodes.len(), part(0, 0, decodes));
        let prefills = part(count, decodes.batch.tokens, prefills);
        Ok(StepParts {
            all: part(0, 0, segments),
            decodes,
            prefills,
            samples: selected.len(),
        })
    }
}

/// The tables as a CPU backend reads them.
#[derive(Clone, Copy)]
pub struct TableWords<'a> {
    rows: &'a [u32],
    sequences: &'a [u32],
    blocks: &'a [u32],
    groups: usize,
}

/// A record of `sequences`.
#[derive(Clone)]
pub struct SequenceEntry<'a> {
    /// Its rows.
    pub rows: Range<usize>,
    /// Tokens already cached.
    pub start: usize,
    /// Its attention blocks, and whatever follows them.
    pub blocks: &'a [u32],
    reads: &'a [u32],
}

impl SequenceEntry<'_> {
    /// The block that holds its state in `group`.
    pub fn read(&self, group: usize) -> Option<usize> {
        Some(self.reads[group] as usize).filter(|&block| block != 0)
    }

    /// The position of one of its rows.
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

    /// A sequence.
    pub fn sequence(&self, index: usize) -> SequenceEntry<'a> {
        let record = &self.sequences[index * (SEQUENCE_WORDS + self.groups)..];
        let [first, rows, start, table] = [0, 1, 2, 3].map(|word| record[word] as usize);
        SequenceEntry {
            rows: first..first + rows,
            start,
            blocks: &self.blocks[table..],
            reads: &record[SEQUENCE_WORDS..],
        }
    }

    /// The sequence of a row.
    pub fn sequence_of(&self, row: usize) -> SequenceEntry<'a> {
        self.sequence(self.rows[row * (ROW_WORDS + self.groups) + 1] as usize)
    }

    /// The block that gets the state of `group` after `row`.
    pub fn save(&self, row: usize, group: usize) -> Option<usize> {
        Some(self.rows[row * (ROW_WORDS + self.groups) + ROW_WORDS + group] as usize)
            .filter(|&block| block != 0)
    }
}
