//! A `twinfer.Policy` as the scheduler's `Policy`.

mod adapter;
mod step;

pub(crate) use adapter::PythonPolicy;
pub(crate) use step::Step;
