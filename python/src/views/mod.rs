//! What users' methods are shown of a scheduler, for the length of one call.

mod cache;
mod request;
mod workers;

pub(crate) use cache::{CachedBlock, StateCandidate, StepCost, tier_name};
pub(crate) use request::{NewRequest, Request, SentRequest};
pub(crate) use workers::{Rebalance, Workers};
