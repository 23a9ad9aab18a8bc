//! The [`Router`] trait and the built-in routers, one to a file.

mod conversation_affinity;
mod interface;
mod least_loaded;
mod llumnix;
mod power_of_two;
mod prefix_aware;
mod rebalance;
mod remote_worker;
mod round_robin;
mod workers;

pub use conversation_affinity::ConversationAffinity;
pub use interface::{Hold, Router};
pub use least_loaded::LeastLoaded;
pub use llumnix::Llumnix;
pub use power_of_two::PowerOfTwo;
pub use prefix_aware::PrefixAware;
pub(crate) use rebalance::Move;
pub use rebalance::Rebalance;
pub use round_robin::RoundRobin;
pub use workers::Workers;
