//! Fits engines' overheads to measured serving.
//!
//! Each run is simulated once, and boiled down to a [`Response`]: its figures as a function of the constants of
//! [`Host`](twinfer_sim::Host). The solver then works on those alone. [`FreshFit`] starts from round guesses and
//! fits many deployments together; [`calibrate`] moves a profile to a user's own runs.

mod calibration;
mod constants;
mod fresh;
mod response;
mod solver;
mod step_mix;
mod step_time;

pub(super) use calibration::calibrate;
pub(super) use constants::to_three_digits;
pub(super) use fresh::{FreshFit, record_under_guesses};
pub(super) use response::Response;

/// Where a fit of the engines' overheads starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StartFrom {
    /// Each profile's own figures.
    Profile,
    /// Round guesses, so that the result owes nothing to an earlier fit.
    Guesses,
}
