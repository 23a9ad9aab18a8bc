//! What users' methods return, and what a checked move does.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyTuple};
use twinfer::{Nanos, PreemptionMode, RequestId};

use crate::views::SentRequest;

/// The two places in the queue that no number has.
#[pyclass(
    module = "twinfer",
    frozen,
    eq,
    hash,
    rename_all = "SCREAMING_SNAKE_CASE"
)]
#[derive(Clone, Copy, PartialEq, Hash)]
pub(crate) enum Rank {
    /// Ahead of everything that is in the queue now.
    Front,
    /// Behind everything that is in the queue now.
    Back,
}

/// Whether a router keeps a request from the workers for now.
#[pyclass(
    module = "twinfer",
    frozen,
    eq,
    hash,
    rename_all = "SCREAMING_SNAKE_CASE"
)]
#[derive(Clone, Copy, PartialEq, Hash)]
pub(crate) enum Hold {
    /// Route it now.
    No,
    /// Ask again when a request arrives, is admitted or preempted, gets its first token, or ends.
    UntilChange,
    /// The same, and hold all later requests too, without asking about them.
    AllUntilChange,
}

/// Why a move was not made. Nothing has changed for the request. Each reason is false, as in `if not step.preempt(r)`.
#[pyclass(
    module = "twinfer",
    frozen,
    eq,
    hash,
    rename_all = "SCREAMING_SNAKE_CASE"
)]
#[derive(Clone, Copy, PartialEq, Hash)]
pub(crate) enum Blocked {
    /// The request is unknown, or the move does not apply to it now: its output is still in flight, say.
    NotEligible,
    /// The token budget leaves the request no chunk.
    Budget,
    /// No running slot is free.
    Slots,
    /// Too few blocks are free: on the GPU, or for a swap on the host.
    Memory,
    /// The request must wait for a copy to or from a lower tier.
    Copying,
}

#[pymethods]
impl Blocked {
    fn __bool__(&self) -> bool {
        false
    }
}

impl From<twinfer::Blocked> for Blocked {
    fn from(reason: twinfer::Blocked) -> Self {
        match reason {
            twinfer::Blocked::Budget => Self::Budget,
            twinfer::Blocked::Seats => Self::Slots,
            twinfer::Blocked::Memory => Self::Memory,
            twinfer::Blocked::Copying => Self::Copying,
            _ => Self::NotEligible,
        }
    }
}

/// The tokens that a move has given, or why it has not.
#[derive(IntoPyObject)]
pub(crate) enum Tokens {
    Given(u32),
    Blocked(Blocked),
}

impl From<Result<u32, twinfer::Blocked>> for Tokens {
    fn from(result: Result<u32, twinfer::Blocked>) -> Self {
        result.map_or_else(|reason| Self::Blocked(reason.into()), Self::Given)
    }
}

/// `True`, or why a move was not made.
#[derive(IntoPyObject)]
pub(crate) enum Moved {
    Yes(bool),
    Blocked(Blocked),
}

impl From<Result<(), twinfer::Blocked>> for Moved {
    fn from(result: Result<(), twinfer::Blocked>) -> Self {
        result.map_or_else(|reason| Self::Blocked(reason.into()), |()| Self::Yes(true))
    }
}

/// What a method may return.
pub(crate) trait Answer: Sized {
    /// As it follows "must return".
    const EXPECTED: &str;

    fn read(answer: &Bound<PyAny>) -> Option<Self>;
}

/// A value for one of a move's arguments, which are read as answers are.
pub(crate) fn argument<T: Answer>(value: &Bound<PyAny>) -> PyResult<T> {
    SentRequest::check_if_view(value)?;
    T::read(value).ok_or_else(|| PyTypeError::new_err(format!("{value:?} is not {}", T::EXPECTED)))
}

/// A view stands for its request's id.
impl Answer for RequestId {
    const EXPECTED: &str = "a request or its id";

    fn read(answer: &Bound<PyAny>) -> Option<Self> {
        match answer.cast::<SentRequest>() {
            Ok(request) => request.get().id().ok().map(Self),
            Err(_) => answer.extract().ok().map(Self),
        }
    }
}

impl Answer for twinfer::Rank {
    const EXPECTED: &str = "a number other than NaN, a pair of such, Rank.FRONT or Rank.BACK";

    fn read(answer: &Bound<PyAny>) -> Option<Self> {
        if let Ok(place) = answer.cast::<Rank>() {
            return Some(match place.get() {
                Rank::Front => Self::FRONT,
                Rank::Back => Self::BACK,
            });
        }
        if !answer.is_instance_of::<PyTuple>() {
            return rank_of_number(answer);
        }
        let (first, second) = answer.extract::<(Bound<PyAny>, Bound<PyAny>)>().ok()?;
        Some(rank_of_number(&first)?.then(f64::read(&second)?))
    }
}

/// A whole number of 64 bits keeps them all.
fn rank_of_number(number: &Bound<PyAny>) -> Option<twinfer::Rank> {
    if !number.is_instance_of::<PyFloat>()
        && let Ok(whole) = number.extract::<i64>()
    {
        return Some(whole.into());
    }
    f64::read(number).map(twinfer::Rank::from)
}

impl Answer for f64 {
    const EXPECTED: &str = "a number other than NaN";

    fn read(answer: &Bound<PyAny>) -> Option<Self> {
        answer
            .extract()
            .ok()
            .filter(|number: &f64| !number.is_nan())
    }
}

/// A float is rounded, and a time before the start is the start.
impl Answer for Nanos {
    const EXPECTED: &str = "a time in nanoseconds";

    fn read(answer: &Bound<PyAny>) -> Option<Self> {
        match answer.extract() {
            Ok(nanos) => Some(Self(nanos)),
            Err(_) => Some(Self(f64::read(answer)?.round() as u64)),
        }
    }
}

impl Answer for Option<Nanos> {
    const EXPECTED: &str = "a time in nanoseconds, or None";

    fn read(answer: &Bound<PyAny>) -> Option<Self> {
        none_or(answer)
    }
}

impl Answer for Option<RequestId> {
    const EXPECTED: &str = "a request, its id, or None";

    fn read(answer: &Bound<PyAny>) -> Option<Self> {
        none_or(answer)
    }
}

fn none_or<T: Answer>(answer: &Bound<PyAny>) -> Option<Option<T>> {
    if answer.is_none() {
        return Some(None);
    }
    T::read(answer).map(Some)
}

impl Answer for usize {
    const EXPECTED: &str = "a worker's number, from 0";

    fn read(answer: &Bound<PyAny>) -> Option<Self> {
        answer.extract().ok()
    }
}

/// A method that forgets to return does not mean `False`.
impl Answer for bool {
    const EXPECTED: &str = "True or False";

    fn read(answer: &Bound<PyAny>) -> Option<Self> {
        if answer.is_none() {
            return None;
        }
        answer.is_truthy().ok()
    }
}

impl Answer for PreemptionMode {
    const EXPECTED: &str = "\"recompute\" or \"swap\"";

    fn read(answer: &Bound<PyAny>) -> Option<Self> {
        match answer.extract::<&str>().ok()? {
            "recompute" => Some(Self::Recompute),
            "swap" => Some(Self::Swap),
            _ => None,
        }
    }
}

impl Answer for twinfer::Hold {
    const EXPECTED: &str = "a Hold, or the time in nanoseconds until which to hold";

    fn read(answer: &Bound<PyAny>) -> Option<Self> {
        match answer.cast::<Hold>().map(|hold| *hold.get()) {
            Ok(Hold::No) => Some(Self::No),
            Ok(Hold::UntilChange) => Some(Self::UntilChange),
            Ok(Hold::AllUntilChange) => Some(Self::AllUntilChange),
            // As a time, `True` would be one that has passed.
            Err(_) if answer.is_instance_of::<PyBool>() => None,
            Err(_) => Nanos::read(answer).map(Self::Until),
        }
    }
}
