//! `twinfer._native`: the library's types and traits in Python's terms. What users call is in `python/twinfer`.
//!
//! A doc comment on a class or on its members is also its docstring, and goes into the stub.

mod answers;
mod call;
mod errors;
mod eviction;
mod finished;
mod lending;
mod overrides;
mod plugins;
mod policy;
mod repr;
mod router;
mod scenario;
mod shape;
mod values;
mod views;

use pyo3::pymodule;

/// The native part of twinfer. What is public of it is in `twinfer` too.
#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::answers::{Blocked, Hold, Rank};
    #[pymodule_export]
    use crate::call::{Call, JobRunner, PreparedSimulation, embed};
    #[pymodule_export]
    use crate::finished::Finished;
    #[pymodule_export]
    use crate::plugins::is_built_in;
    #[pymodule_export]
    use crate::policy::Step;
    #[pymodule_export]
    use crate::scenario::{Measurements, Scenario, built_in_scenarios};
    #[pymodule_export]
    use crate::shape::{Chunk, StepShape};
    #[pymodule_export]
    use crate::values::{
        CacheMisses, Config, Emitted, Image, Load, RequestRecord, Slo, TimeSplit, Turn,
    };
    #[pymodule_export]
    use crate::views::{
        CachedBlock, NewRequest, Rebalance, Request, SentRequest, StateCandidate, StepCost, Workers,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
