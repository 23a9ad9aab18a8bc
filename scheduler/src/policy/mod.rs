//! The [`Policy`] trait and the built-in policies, one to a file.

mod delayed_prefill;
mod fcfs;
mod interface;
mod options;
mod priority;
mod sglang;
mod shortest_prompt;
mod slo_aware;

pub use delayed_prefill::DelayedPrefill;
pub use fcfs::Fcfs;
pub use interface::Policy;
pub use priority::Priority;
pub use sglang::Sglang;
pub use shortest_prompt::ShortestPrompt;
pub use slo_aware::SloAware;

pub use crate::rank::Rank;
