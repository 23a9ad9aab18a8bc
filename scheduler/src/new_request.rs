//! A request as a driver hands it to the scheduler.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::cost::Chunk;
use crate::slo::RequestSlo;
use crate::units::{BlockHash, Nanos, RequestId};

/// What the scheduler is told about a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NewRequest {
    /// The id by which the driver knows the request.
    pub id: RequestId,
    /// When the client sent it.
    pub arrival: Nanos,
    /// Prompt tokens.
    pub prompt_len: u32,
    /// The most tokens that it may generate.
    pub max_tokens: u32,
    /// Smaller is more urgent.
    pub priority: i32,
    /// One hash for each leading full block. A block with no hash is taken to be unique to this
    /// request.
    pub hashes: Option<Arc<Vec<BlockHash>>>,
    /// The images and video frames in its prompt, in order.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub images: Option<Arc<Vec<Image>>>,
    /// Its tenant, or its kind of traffic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<Arc<str>>,
    /// Its place in a conversation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<Turn>,
    /// The latencies that it should stay within. Without any, a cluster gives it
    /// [those of its class](crate::Cluster::set_slos).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slo: Option<Arc<RequestSlo>>,
    /// A guess at how many tokens it will generate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub predicted_output_len: Option<u32>,
    /// Its client gives up this long after sending it, and a cluster then cancels it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Nanos>,
    /// A prefill or a decode worker serves it from its prompt to its end, with no transfer.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_whole: bool,
    /// The output after which a simulation will stop it. That only bounds what is skipped over, and has
    /// no part in any decision.
    #[serde(skip, default = "no_hidden_stop")]
    pub(crate) hidden_stop: u32,
}

fn no_hidden_stop() -> u32 {
    u32::MAX
}

impl NewRequest {
    /// A request of priority 0 that shares nothing with others.
    pub fn new(id: RequestId, arrival: Nanos, prompt_len: u32, max_tokens: u32) -> Self {
        Self {
            id,
            arrival,
            prompt_len,
            max_tokens,
            priority: 0,
            hashes: None,
            images: None,
            class: None,
            turn: None,
            slo: None,
            predicted_output_len: None,
            timeout: None,
            is_whole: false,
            hidden_stop: no_hidden_stop(),
        }
    }

    /// What a prefill worker does of it, if anything. The decode worker computes the last token of the prompt.
    pub(crate) fn prefill_part(&self) -> Option<Self> {
        let has_prefill_work = self.prompt_len > 1 && self.max_tokens > 0 && !self.is_whole;
        has_prefill_work.then(|| Self {
            prompt_len: self.prompt_len - 1,
            max_tokens: 1,
            ..self.clone()
        })
    }

    /// The hashes of the prompt's leading full blocks.
    pub(crate) fn block_hashes(&self) -> &[BlockHash] {
        self.hashes.as_deref().map_or(&[], Vec::as_slice)
    }
}

/// One request of a conversation, or of an agent's run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Turn {
    /// The same for all the turns of a conversation.
    pub conversation: u64,
    /// How many turns came before it.
    pub number: u32,
}

impl Turn {
    /// The turn of a conversation that follows `number` others.
    pub fn new(conversation: u64, number: u32) -> Self {
        Self {
            conversation,
            number,
        }
    }
}

/// Prompt tokens that the vision encoder gives in one piece: an image, or the frames of a video
/// that share patches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Image {
    /// The identity of its pixels.
    pub hash: BlockHash,
    /// The position of its first token.
    pub start: u32,
    /// Its tokens.
    pub tokens: u32,
    /// The video frames in it; 0 for a still image.
    pub frames: u32,
}

impl Image {
    /// A still image.
    pub fn new(hash: BlockHash, start: u32, tokens: u32) -> Self {
        Self {
            hash,
            start,
            tokens,
            frames: 0,
        }
    }

    /// Whether `chunk` computes any of its tokens.
    pub fn overlaps(&self, chunk: Chunk) -> bool {
        let end = self.start.saturating_add(self.tokens);
        self.start < chunk.end() && chunk.start < end
    }
}
