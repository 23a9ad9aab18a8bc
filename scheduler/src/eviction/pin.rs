//! The `pin` eviction policy.

use serde::Deserialize;

use super::interface::{CachedBlock, Eviction};
use crate::options::not_negative;
use crate::request::Request;
use crate::units::Nanos;

/// Pins a conversation's blocks for a time after each use, so that they are there for its next turn.
/// When more conversations are open than fit, those that are pinned go on hitting, where under LRU
/// each would evict the one that is due next.
///
/// A request that names no conversation counts as a later turn of one if most of its prompt was
/// cached.
#[derive(Debug, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PinConversations {
    /// How long a pin lasts. It should cover a user's think time.
    #[serde(deserialize_with = "not_negative")]
    pub ttl_s: f64,
}

impl Default for PinConversations {
    fn default() -> Self {
        Self { ttl_s: 60.0 }
    }
}

impl Eviction for PinConversations {
    fn pinned_until(&mut self, block: &CachedBlock) -> Option<Nanos> {
        is_in_conversation(block.request).then(|| block.now + Nanos::from_secs(self.ttl_s))
    }
}

fn is_in_conversation(request: &Request) -> bool {
    let reused_tokens = request.cached_tokens() + request.loaded_tokens();
    request.turn().is_some() || reused_tokens > request.prompt_len() / 2
}
