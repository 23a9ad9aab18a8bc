//! The result of one check.

use std::collections::BTreeSet;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use twinfer_kernels_reference::conformance::Verdict;

use crate::backend::REFERENCE;
use crate::locks::lock;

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
    /// What ran the kernels, and whose they were if not twinfer's.
    pub device: String,
}

/// What a check finds of a backend, in a form that one process can tell another.
#[derive(Serialize, Deserialize)]
pub(super) struct Finding {
    pub(super) shape: String,
    pub(super) against: String,
    /// `None` if it did not run.
    difference: Option<Difference>,
    worst: String,
}

#[derive(Serialize, Deserialize)]
struct Difference {
    error: f32,
    tolerance: f32,
    reason: String,
}

/// How far a result may lie from the reference's, and why.
#[derive(Clone, Copy)]
pub(super) struct Tolerance {
    pub(super) error: f32,
    pub(super) reason: &'static str,
}

impl Finding {
    /// Against the reference.
    pub(super) fn new(shape: String, error: f32, tolerance: Tolerance, worst: String) -> Self {
        let difference = Difference {
            // JSON has no infinity and no NaN, and `min` turns both into the largest error.
            error: error.min(f32::MAX),
            tolerance: tolerance.error,
            reason: tolerance.reason.into(),
        };
        Self {
            shape,
            against: REFERENCE.into(),
            difference: Some(difference),
            worst,
        }
    }

    pub(super) fn of_verdict(shape: String, against: &str, verdict: Verdict) -> Self {
        let tolerance = Tolerance {
            error: verdict.tolerance,
            reason: verdict.reason,
        };
        Self {
            against: against.into(),
            ..Self::new(shape, verdict.error, tolerance, verdict.worst)
        }
    }

    pub(super) fn did_not_run(shape: String, cause: impl ToString) -> Self {
        Self {
            shape,
            against: REFERENCE.into(),
            difference: None,
            worst: cause.to_string(),
        }
    }

    pub(super) fn has_run(&self) -> bool {
        self.difference.is_some()
    }

    pub(super) fn into_outcome(
        self,
        op: &'static str,
        backend: &str,
        device: &str,
    ) -> CheckOutcome {
        let (error, tolerance, reason) = match self.difference {
            Some(found) => (found.error, found.tolerance, interned(found.reason)),
            None => (f32::MAX, 0.0, CheckOutcome::DID_NOT_RUN),
        };
        CheckOutcome {
            op,
            shape: self.shape,
            backend: backend.into(),
            against: self.against,
            error,
            tolerance,
            passed: error <= tolerance,
            reason,
            worst: self.worst,
            device: device.into(),
        }
    }
}

impl CheckOutcome {
    /// The `reason` of a case that gave no result.
    pub(crate) const DID_NOT_RUN: &str = "it did not run";
}

/// There are only a few reasons, and each is kept once for the life of the process.
fn interned(reason: String) -> &'static str {
    static REASONS: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut reasons = lock(&REASONS);
    if let Some(known) = reasons.get(reason.as_str()) {
        return known;
    }
    let reason = &*reason.leak();
    reasons.insert(reason);
    reason
}
