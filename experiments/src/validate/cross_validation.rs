//! Predicts each group of runs, of one model, GPU and engine, from a fit that has never seen it.

use twinfer_sim::{MeasuredGroup, Profile, TrackRecord};

use super::case::{Case, groups_of, members_of_each_group};
use super::fit::{FreshFit, Response, calibrate, record_under_guesses};
use super::track_record::{Miss, between_layouts, error_ranges, misfit};
use super::validation::{Comparison, Prediction};
use crate::error::{Error, Result};
use crate::metrics::{Grade, Keep, Run};
use crate::twins::Assessment;
use crate::{parallel, progress};

pub(super) struct CrossValidation<'a> {
    cases: &'a [Case],
    /// One for each case. The constants that they were recorded under are guesses, so they carry no measurement over.
    responses: Vec<Response>,
    /// Each case under a profile that is fitted, from the start, to the other groups.
    left_out: Vec<Case>,
}

impl<'a> CrossValidation<'a> {
    pub(super) fn new(cases: &'a [Case]) -> Result<Self> {
        let responses = record_under_guesses(cases)?;
        let groups = members_of_each_group(cases);
        let bar = progress::bar(groups.len() as u64, "groups left out");
        let refitted = parallel::map(&groups, |members| {
            let mut others: Vec<(&Case, &Response)> = cases.iter().zip(&responses).collect();
            others.retain(|(case, _)| !case.group.is_same_group(&cases[members[0]].group));
            let fit = FreshFit::new(&others);
            let other_groups = groups_of(others.iter().map(|&(case, _)| case));
            bar.inc(1);
            let refit = |&index: &usize| (index, under_fit(&cases[index], &fit, &other_groups));
            Vec::from_iter(members.iter().map(refit))
        });
        let mut left_out: Vec<(usize, Case)> = refitted.into_iter().flatten().collect();
        left_out.sort_by_key(|&(index, _)| index);
        Ok(Self {
            cases,
            responses,
            left_out: left_out.into_iter().map(|(_, case)| case).collect(),
        })
    }

    /// One for each case. Its interval too comes from the errors on the other groups alone.
    pub(super) fn predictions(&self, keep: Keep) -> Vec<Result<Prediction>> {
        let runs = self.simulate_left_out(keep);
        let misses = self.misses(&runs);
        let judge = |(case, run): (&Case, Result<Run>)| {
            let mut others = misses.clone();
            others.retain(|miss| !miss.case.group.is_same_group(&case.group));
            let with_errors = case
                .with_profile(|profile| set_left_out_errors(&mut profile.track_record, &others));
            with_errors.judge(run?)
        };
        self.left_out.iter().zip(runs).map(judge).collect()
    }

    /// The same after a calibration on `own_runs` of each group's runs, which are spread over its loads. Those runs
    /// are not predicted, and nor is a group with fewer than twice as many.
    pub(super) fn predictions_after_calibrating(
        &self,
        own_runs: usize,
        keep: Keep,
    ) -> Vec<Result<Prediction>> {
        let mut calibrated: Vec<Result<Case, String>> = Vec::new();
        calibrated.resize(
            self.cases.len(),
            Err(format!(
                "its group has fewer than {} runs",
                own_runs.saturating_mul(2)
            )),
        );
        for members in members_of_each_group(self.cases) {
            if members.len() / 2 < own_runs {
                continue;
            }
            let chosen = self.spread_over_loads(&members, own_runs);
            let chosen_cases: Vec<&Case> =
                chosen.iter().map(|&index| &self.left_out[index]).collect();
            let profile = calibrate(&chosen_cases).map_err(|error| error.to_string());
            for index in members {
                calibrated[index] = if chosen.contains(&index) {
                    Err("its group was calibrated on it".into())
                } else {
                    profile.clone().map(|profile| {
                        self.left_out[index].with_profile(|own| own.clone_from(&profile))
                    })
                };
            }
        }
        parallel::map(&calibrated, |case| {
            case.as_ref().map_err(Error::no_result)?.predict(keep)
        })
    }

    /// The fit to all the runs, and the track record that goes with it.
    pub(super) fn fit_to_all(&self) -> (FreshFit, TrackRecord) {
        let runs: Vec<(&Case, &Response)> = self.cases.iter().zip(&self.responses).collect();
        let fit = FreshFit::new(&runs);
        let mut fitted = Vec::new();
        for &(case, response) in &runs {
            fitted.extend(fit.residuals(case, response).iter().map(|residual| Miss {
                case,
                grade: Grade::Measured,
                metric: residual.metric,
                ratio: (-residual.error).exp(),
            }));
        }
        let mut record = TrackRecord::default();
        record.groups = groups_of(self.cases.iter());
        for group in &mut record.groups {
            group.misfit = misfit(group, &fitted);
            // Such a group is not graded as measured.
            if group.misfit.is_some() {
                fitted.retain(|miss| !miss.case.group.is_same_group(group));
            }
        }
        record.measured = error_ranges(&fitted, Grade::Measured);
        let left_out = self.misses(&self.simulate_left_out(Keep::Summary));
        set_left_out_errors(&mut record, &left_out);
        record.between_layouts = between_layouts(&left_out);
        (fit, record)
    }

    fn simulate_left_out(&self, keep: Keep) -> Vec<Result<Run>> {
        let bar = progress::bar(self.left_out.len() as u64, "rows");
        parallel::map(&self.left_out, |case| {
            let run = case.simulate(keep);
            bar.inc(1);
            run
        })
    }

    /// The errors of the trusted figures, given a run of each left-out case.
    fn misses(&self, runs: &[Result<Run>]) -> Vec<Miss<'_>> {
        let mut misses = Vec::new();
        for (case, run) in self.left_out.iter().zip(runs) {
            let Ok(Run { summary, .. }) = run else {
                continue;
            };
            let grade = Assessment::of(&case.deployment, &case.workload)
                .evidence(summary)
                .grade;
            for figure in &case.figures {
                let comparison = Comparison::new(figure, summary);
                if comparison.is_trusted && comparison.predicted > 0.0 {
                    let ratio = comparison.ratio().recip();
                    misses.push(Miss {
                        case,
                        grade,
                        metric: comparison.metric,
                        ratio,
                    });
                }
            }
        }
        misses
    }

    /// The middle one of each of `count` equal parts, in order of clients and then of prompt length.
    fn spread_over_loads(&self, members: &[usize], count: usize) -> Vec<usize> {
        let mut by_load = members.to_vec();
        by_load.sort_by_key(|&index| {
            let workload = &self.cases[index].workload;
            (workload.num_clients(), workload.mean_lengths().input)
        });
        (0..count)
            .map(|part| by_load[(2 * part + 1) * by_load.len() / (2 * count)])
            .collect()
    }
}

fn under_fit(case: &Case, fit: &FreshFit, fitted_groups: &[MeasuredGroup]) -> Case {
    case.with_profile(|profile: &mut Profile| {
        fit.apply(profile, case.engine());
        profile.track_record = TrackRecord::default();
        profile.track_record.groups = fitted_groups.to_vec();
    })
}

fn set_left_out_errors(record: &mut TrackRecord, misses: &[Miss]) {
    record.near = error_ranges(misses, Grade::Near);
    record.extrapolated = error_ranges(misses, Grade::Extrapolated);
}
