use serde::{Deserialize, Serialize};

use crate::books::Books;
use crate::{BlockHash, BlockId, Chunk, Load, Request, RequestId, StepShape};

/// One request's share of a step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) slot: u32,
    pub(crate) chunk: Chunk,
    /// Trailing positions that need logits: 0 for an unfinished prefill, else 1 plus the drafts.
    pub(crate) samples: u8,
    /// States that this step added to the request's table.
    pub(crate) new_states: u8,
    pub(crate) admitted: bool,
}

pub(crate) fn shape_of(books: &Books, entries: &[Entry], shape: &mut StepShape) {
    let mut fresh = StepShape {
        prefills: std::mem::take(&mut shape.prefills),
        ..StepShape::default()
    };
    fresh.prefills.clear();
    for entry in entries {
        fresh.push(entry.chunk, entry.samples.into());
    }
    fresh
        .images
        .extend(books.encoder.planned.iter().map(|(_, image)| image.tokens));
    *shape = fresh;
}

/// A planned step. It borrows the scheduler, so a driver takes what it needs before its next call.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub(crate) books: &'a Books,
    pub(crate) entries: &'a [Entry],
}

impl<'a> Batch<'a> {
    /// The requests of the step, in the order in which an [`Outcome`] answers them.
    pub fn sequences(&self) -> impl ExactSizeIterator<Item = Sequence<'a>> + use<'a> {
        let books = self.books;
        self.entries.iter().map(move |entry| Sequence {
            entry,
            request: books.request(entry.slot),
            books,
        })
    }

    /// Writes the step's shape over `shape`, whose allocation it reuses.
    pub fn shape_into(&self, shape: &mut StepShape) {
        shape_of(self.books, self.entries, shape);
    }

    /// How full the scheduler is with this step planned.
    pub fn load(&self) -> Load {
        self.books.load()
    }
}

/// One request's part in a [`Batch`].
#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    entry: &'a Entry,
    request: &'a Request,
    books: &'a Books,
}

/// The states that a step reads and writes for one request, each as one block per group of GDN layers. When `read`
/// differs from `write` the state moves, and `read` must be left as it is: the prefix cache may hold it.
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
        self.entry.chunk
    }

    /// Trailing positions that need logits: 0 for an unfinished prefill, else 1 plus the drafts.
    #[inline]
    pub fn samples(&self) -> u32 {
        self.entry.samples.into()
    }

    /// Whether this step took it from the queue; its chunk then starts where its prefix hit ends.
    pub fn is_admitted(&self) -> bool {
        self.entry.admitted
    }

    /// The drafts that it verifies. A request that has just been transferred has none: vLLM pads it with placeholders,
    /// so that the step keeps its graph.
    #[inline]
    pub fn drafts(&self) -> u32 {
        let is_first = self.samples() > 1
            && self.request.output_len == 0
            && self.request.pending == self.samples();
        if is_first {
            0
        } else {
            self.samples().saturating_sub(1)
        }
    }

    /// Its attention blocks, in token order.
    pub fn kv_blocks(&self) -> &'a [BlockId] {
        self.request
            .holding
            .as_ref()
            .map_or(&[], |holding| holding.kv_blocks())
    }

    /// Its GDN states; `None` for a model that has none.
    pub fn states(&self) -> Option<StateAccess<'a>> {
        self.request
            .holding
            .as_ref()?
            .state_access(&self.books.config, self.entry)
    }
}

/// What a step gave one of its requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sampled {
    /// Tokens: 0 for an unfinished prefill, else 1 plus the accepted drafts.
    pub tokens: u8,
    /// The last of them is a stop token.
    pub stop: bool,
}

/// The result of running a [`Batch`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// One answer per sequence, in the batch's order.
    pub sampled: Vec<Sampled>,
    /// The hash of each block that these tokens filled, for drivers that let others reuse generated text.
    pub hashes: Vec<(RequestId, BlockHash)>,
}

impl Outcome {
    /// One token for each sequence that samples, and no stop.
    pub fn plain(batch: &Batch) -> Self {
        let answer = |sequence: Sequence| Sampled {
            tokens: u8::from(sequence.samples() > 0),
            stop: false,
        };
        Self {
            sampled: batch.sequences().map(answer).collect(),
            hashes: Vec::new(),
        }
    }
}
