//! Moves a profile's overheads to a user's own runs.
//!
//! Each constant has one offset. One that has no effect on the runs stays where it is.

use twinfer_sim::{ErrorRanges, MeasuredGroup, Profile};

use super::constants::{constants_of, names, rounded_host, to_three_digits};
use super::response::{Residual, Response};
use super::solver::{Observation, Offset, Scope, Setup, constants_at, solve};
use crate::error::Result;
use crate::metrics::Stats;
use crate::parallel;
use crate::twins::from_track_record;
use crate::validate::case::{Case, groups_of};
use crate::validate::measurement::Metric;

/// Each round simulates the runs under the constants of the round before.
const ROUNDS: usize = 3;
/// The error in TPOT that a run may be expected to keep.
const NOISE: f64 = 0.04;
// How far the logarithm of a constant may be from the profile's.
const FACTOR_SPREAD: f64 = 0.25;
const TIME_SPREAD: f64 = 0.7;

/// To see the errors that are left, each of this many parts of the runs is predicted from the others.
const FOLDS: usize = 5;
/// Four in five normal errors are within this many times their median size.
const RANGE_PER_MEDIAN_ERROR: f64 = 1.9;
/// A few runs can agree by luck, so the usual errors on measured deployments count as this many more.
const WEIGHT_OF_USUAL_ERRORS: f64 = 2.0;
/// Runs that contradict each other further than this, as a logarithm, say nothing more.
const MAX_REACH: f64 = 3.0;

/// The profile that all of `cases` have, fitted to them, and with them in its track record.
pub(in crate::validate) fn calibrate(cases: &[&Case]) -> Result<Profile> {
    let mut profile = cases[0].deployment.scenario.profile().clone();
    let mut engines: Vec<&str> = cases.iter().map(|case| case.engine()).collect();
    engines.sort_unstable();
    engines.dedup();
    for engine in engines {
        let mut own = cases.to_vec();
        own.retain(|case| case.engine() == engine);
        calibrate_engine(&mut profile, &own)?;
    }
    Ok(profile)
}

fn calibrate_engine(profile: &mut Profile, cases: &[&Case]) -> Result<()> {
    let engine = cases[0].engine();
    let newest = Setup {
        start: constants_of(&profile.host(engine)),
        ..setup(cases[0])
    };
    let mut responses = Vec::new();
    for _ in 0..ROUNDS {
        let recorded = parallel::map(cases, |case| {
            Response::record(&case.with_profile(|own| own.host = profile.host.clone()))
        });
        responses = recorded.into_iter().collect::<Result<_>>()?;
        let offsets = fit(cases.iter().copied().zip(&responses));
        profile.host.insert(
            engine.into(),
            rounded_host(&constants_at(&newest, &offsets)),
        );
    }

    let left_out = left_out_residuals(cases, &responses);
    let usual = from_track_record(profile, |record| record.measured);
    let groups = &mut profile.track_record.groups;
    // The constants have moved, so an earlier calibration no longer says how the profile does.
    groups.retain(|earlier| earlier.own_errors.is_none() || earlier.engine != engine);
    for mut group in groups_of(left_out.iter().map(|&(case, _)| case)) {
        group.own_errors = usual.map(|usual| own_errors(&group, &left_out, usual));
        groups.push(group);
    }
    Ok(())
}

fn setup(case: &Case) -> Setup {
    Setup {
        engine: case.engine(),
        generation: case.group.generation.clone(),
        version: case.version(),
        start: constants_of(&case.host()),
    }
}

fn fit<'a>(runs: impl Iterator<Item = (&'a Case, &'a Response)>) -> Vec<Offset> {
    let offset = |(index, name): (usize, &&str)| {
        let spread = if name.ends_with("micros") {
            TIME_SPREAD
        } else {
            FACTOR_SPREAD
        };
        Offset::new(Scope::All, vec![index], spread)
    };
    let observation = |(case, response)| Observation {
        setup: setup(case),
        response,
        noise: NOISE,
        // The profile may be far off for all of them, so none is odd.
        odd_error: f64::INFINITY,
    };
    let mut offsets: Vec<Offset> = names().iter().enumerate().map(offset).collect();
    solve(&mut offsets, &Vec::from_iter(runs.map(observation)));
    offsets
}

/// The errors of each run that has any, under a fit without it.
fn left_out_residuals<'a>(
    cases: &[&'a Case],
    responses: &[Response],
) -> Vec<(&'a Case, Vec<Residual>)> {
    let mut residuals = Vec::new();
    for fold in 0..FOLDS.min(cases.len()) {
        let (left_out, kept): (Vec<usize>, Vec<usize>) =
            (0..cases.len()).partition(|index| index % FOLDS == fold);
        let offsets = fit(kept.iter().map(|&index| (cases[index], &responses[index])));
        for index in left_out {
            let case = cases[index];
            let own = responses[index].residuals(&constants_at(&setup(case), &offsets));
            if !own.is_empty() {
                residuals.push((case, own));
            }
        }
    }
    residuals
}

fn own_errors(
    group: &MeasuredGroup,
    left_out: &[(&Case, Vec<Residual>)],
    usual: ErrorRanges,
) -> ErrorRanges {
    let own_runs = left_out
        .iter()
        .filter(|(case, _)| case.group.is_same_group(group));
    let residuals: Vec<&Residual> = own_runs.flat_map(|(_, residuals)| residuals).collect();
    let range = |metrics: &[Metric], [usual_low, usual_high]: [f64; 2]| {
        let counted = residuals
            .iter()
            .filter(|residual| metrics.contains(&residual.metric));
        let sizes: Vec<f64> = counted.map(|residual| residual.error.abs()).collect();
        // A lone run has no other to be predicted from.
        let weight = sizes.len().saturating_sub(1) as f64;
        let own_reach = RANGE_PER_MEDIAN_ERROR * Stats::of(sizes).median;
        let usual_reach = (usual_high / usual_low).ln() / 2.0;
        let squares = weight * own_reach.powi(2) + WEIGHT_OF_USUAL_ERRORS * usual_reach.powi(2);
        let reach = (squares / (weight + WEIGHT_OF_USUAL_ERRORS))
            .sqrt()
            .min(MAX_REACH);
        [-reach, reach].map(|end| to_three_digits(end.exp()))
    };
    ErrorRanges::new(
        range(&[Metric::Ttft], usual.ttft),
        range(&[Metric::Tpot, Metric::Itl], usual.tpot),
    )
}
