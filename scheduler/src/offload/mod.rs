//! The tiers below the GPU, as vLLM's offloading connector keeps its host tier.
//!
//! Each file uses only those above it.
//!
//! | File | Job |
//! |---|---|
//! | `tier_pool` | The blocks of one tier, and which of them it evicts |
//! | `tiers` | Both tiers, and what they remember of a request |
//! | `lookup` | What a request finds in the lower tiers |
//! | `stores` | What a request leaves there |
//! | `offloading` | [`Offloading`]: the tiers, and all that a worker keeps with them for its requests |

mod lookup;
mod offloading;
mod stores;
mod tier_pool;
mod tiers;

pub(crate) use lookup::Lookup;
pub(crate) use offloading::{Offloading, SwappedCache};
pub(crate) use tier_pool::TierPool;
