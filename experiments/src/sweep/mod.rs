//! Many simulations of one scenario: a grid of settings, the most load within the SLO, or a search for the best
//! deployment. Start from [`Sweep`].

mod backlog;
mod bound;
mod builder;
mod candidates;
mod capacity;
mod case;
pub(crate) mod delegation;
mod evaluation;
mod evaluator;
mod grid;
mod ladder;
mod load_axis;
mod max_load;
mod misses;
mod point;
mod probe;
mod result;
mod run_length;
mod search;
mod shards;
mod sieve;
mod store;
mod trial;

pub use builder::Sweep;
pub use grid::Settings;
pub use load_axis::LoadAxis;
pub use point::{Estimate, Point, PointResult};
pub use result::SweepResult;
pub(crate) use result::is_scheduling_key;
pub use shards::{ShardResult, SweepShard};
