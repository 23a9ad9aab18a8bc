//! Many simulations of one scenario: a grid of settings, the most load within the SLO, a search for the best or the
//! cheapest deployment, or the worth of faster kernels. Start from [`Sweep`].

mod backlog;
mod bound;
mod builder;
mod candidates;
mod capacity;
mod case;
mod causes;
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
mod sizing;
mod speedups;
mod store;
mod trial;

pub use builder::Sweep;
pub use grid::Settings;
pub use load_axis::LoadAxis;
pub use point::{Estimate, Point, PointResult, Size, Sizing};
pub use result::SweepResult;
pub(crate) use result::{Aim, is_scheduling_key};
pub use shards::{ShardResult, SweepShard};
pub(crate) use speedups::FACTOR as SPEEDUP_FACTOR;
pub use speedups::SpeedupGain;
