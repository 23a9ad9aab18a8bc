//! Finds the highest rung of a ladder of loads that a deployment takes.

use super::load_axis::{LoadAxis, rung_of};
use crate::error::Result;

// The longest strides. A run far above capacity is the harder one to judge, so the way up is the more careful.
const MAX_CLIMB_FACTOR: f64 = 2.0;
pub(super) const MAX_FALL_FACTOR: f64 = 8.0;

/// Where a search of the ladder ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reach {
    /// This rung is taken, and the next load is not.
    Rung(i32),
    /// Not even the lowest rung is taken.
    Nothing,
    /// Even the highest is, which says nothing of the deployment's capacity.
    Everything,
}

/// Strides from `start` until the answer of `takes` changes, each stride twice the one before, and then bisects.
pub(super) fn highest_rung_taken(
    axis: LoadAxis,
    start: i32,
    first_stride: i32,
    mut takes: impl FnMut(i32) -> Result<bool>,
) -> Result<Reach> {
    let mut taken = None;
    let mut missed = None;
    let mut stride = first_stride;
    let mut rung = start.clamp(axis.lowest_rung(), axis.highest_rung());
    loop {
        if takes(rung)? {
            taken = Some(rung);
        } else {
            missed = Some(rung);
        }
        rung = match (taken, missed) {
            (Some(low), Some(high)) => match axis.rung_between(low, high) {
                Some(middle) => middle,
                None => return Ok(Reach::Rung(low)),
            },
            (Some(_), None) if rung == axis.highest_rung() => return Ok(Reach::Everything),
            (Some(_), None) => {
                (rung + stride.min(rung_of(MAX_CLIMB_FACTOR))).min(axis.highest_rung())
            }
            _ if rung == axis.lowest_rung() => return Ok(Reach::Nothing),
            _ => (rung - stride).max(axis.lowest_rung()),
        };
        stride = (2 * stride).min(rung_of(MAX_FALL_FACTOR));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reach(axis: LoadAxis, start: i32, capacity: f64) -> Reach {
        highest_rung_taken(axis, start, 1, |rung| Ok(axis.load_at(rung) <= capacity)).unwrap()
    }

    #[test]
    fn any_start_finds_the_same_load() {
        for start in [-1000, 0, 99, 100, 101, 1000] {
            assert_eq!(reach(LoadAxis::Rate, start, 7.3), Reach::Rung(100));
            let Reach::Rung(rung) = reach(LoadAxis::Users, start, 7.3) else {
                panic!("no rung from {start}");
            };
            assert_eq!(LoadAxis::Users.load_at(rung), 7.0);
        }
    }

    #[test]
    fn neither_end_of_the_ladder_is_a_rung() {
        for axis in [LoadAxis::Rate, LoadAxis::Users] {
            assert_eq!(reach(axis, 50, 0.0), Reach::Nothing);
            assert_eq!(reach(axis, 50, f64::MAX), Reach::Everything);
        }
    }
}
