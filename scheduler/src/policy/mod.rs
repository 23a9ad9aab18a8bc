//! The [`Policy`] trait and the built-in policies, one to a file.

mod delayed_prefill;
mod edf;
mod fcfs;
mod interface;
mod longest_prefix;
mod mlfq;
mod priority;
mod sglang;
mod shortest_prompt;
mod sjf;
mod slo_aware;
mod vtc;

pub use delayed_prefill::DelayedPrefill;
pub use edf::Edf;
pub use fcfs::Fcfs;
pub use interface::Policy;
pub use longest_prefix::LongestPrefix;
pub use mlfq::Mlfq;
pub use priority::Priority;
pub use sglang::Sglang;
pub use shortest_prompt::ShortestPrompt;
pub use sjf::Sjf;
pub use slo_aware::SloAware;
pub use vtc::Vtc;

pub use crate::rank::Rank;
