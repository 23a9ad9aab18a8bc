//! The shape of a step, and the trait through which a policy asks what a shape costs.

use serde::{Deserialize, Serialize};

use crate::units::Nanos;

/// Tokens of one request that a step computes together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    /// Tokens already in the request's cache.
    pub start: u32,
    /// Tokens computed now.
    pub tokens: u32,
}

impl Chunk {
    /// The position just after the chunk's last token.
    #[inline]
    pub(crate) fn end(self) -> u32 {
        self.start + self.tokens
    }
}

/// All that the cost of a step depends on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepShape {
    /// Requests that decode: each computes one token, and its drafts if it has any.
    pub decodes: u32,
    /// Their tokens.
    pub decode_tokens: u32,
    /// The sum of their contexts, the new tokens included.
    pub decode_context: u64,
    /// The longest of those contexts.
    pub longest_context: u32,
    /// The chunk of each request that does not decode.
    pub prefills: Vec<Chunk>,
    /// The number of positions whose logits are needed.
    pub samples: u32,
    /// The number of requests that have such positions.
    pub sampling: u32,
    /// The tokens of each image that is encoded first.
    pub images: Vec<u32>,
}

impl StepShape {
    /// A step that computes the rest of one prompt, and nothing else.
    pub fn of_prefill(chunk: Chunk) -> Self {
        let mut shape = Self::default();
        shape.push(chunk, 1);
        shape
    }

    /// Adds a request whose last `samples` positions need logits.
    #[inline]
    pub fn push(&mut self, chunk: Chunk, samples: u32) {
        self.samples += samples;
        self.sampling += u32::from(samples > 0);
        let is_decode = chunk.tokens <= samples.max(1);
        if is_decode {
            let context = chunk.end();
            self.decodes += 1;
            self.decode_tokens += chunk.tokens;
            self.decode_context += u64::from(context);
            self.longest_context = self.longest_context.max(context);
        } else {
            self.prefills.push(chunk);
        }
    }

    /// Empties the shape, and keeps its allocations.
    #[inline]
    pub(crate) fn clear(&mut self) {
        self.decodes = 0;
        self.decode_tokens = 0;
        self.decode_context = 0;
        self.longest_context = 0;
        self.prefills.clear();
        self.samples = 0;
        self.sampling = 0;
        self.images.clear();
    }

    /// Tokens in the step.
    #[inline]
    pub fn tokens(&self) -> u32 {
        self.decode_tokens + self.prefills.iter().map(|chunk| chunk.tokens).sum::<u32>()
    }

    /// Requests in the step.
    #[inline]
    pub fn sequences(&self) -> u32 {
        self.decodes + self.prefills.len() as u32
    }
}

/// A calibrated estimate of how long a step takes, which a policy may consult on either twin.
pub trait StepCost {
    /// The time between two such steps when they run back to back.
    fn step_time(&mut self, shape: &StepShape) -> Nanos;
}

impl<F: FnMut(&StepShape) -> Nanos> StepCost for F {
    fn step_time(&mut self, shape: &StepShape) -> Nanos {
        self(shape)
    }
}
