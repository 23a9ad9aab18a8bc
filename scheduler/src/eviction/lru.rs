//! The `lru` eviction policy.

use serde::Deserialize;

use super::interface::Eviction;

/// vLLM's order: the block that was used longest ago goes first. A scheduler knows this type, and
/// keeps no scores for it.
#[derive(Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct Lru {}

impl Eviction for Lru {}
