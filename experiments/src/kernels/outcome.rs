//! The result of one check.

use serde::Serialize;

/// One case on one backend, against the reference or against another backend.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckOutcome {
    /// The operation.
    pub op: &'static str,
    /// The case's sizes and formats.
    pub shape: String,
    /// The backend that is checked.
    pub backend: String,
    /// The backend that it is held to.
    pub against: String,
    /// The largest difference; `f32::MAX` if it did not run, or gave what is not a number.
    pub error: f32,
    /// The largest that is allowed.
    pub tolerance: f32,
    /// Whether the error is within it.
    pub passed: bool,
    /// Why that much is allowed.
    pub reason: &'static str,
    /// Where the difference is largest, or why it did not run.
    pub worst: String,
}
