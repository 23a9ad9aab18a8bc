//! The [`Eviction`] trait and the built-in eviction policies, one to a file.

mod evictor;
mod interface;
mod lfu;
mod lru;
mod marconi;
mod pin;
mod queue;

pub(crate) use evictor::{BlockHistory, Evictor};
pub use interface::{CachedBlock, Eviction, StateCandidate, StateReason};
pub use lfu::Lfu;
pub use lru::Lru;
pub use marconi::Marconi;
pub use pin::PinConversations;
pub(crate) use queue::{EvictionQueue, Recency};
