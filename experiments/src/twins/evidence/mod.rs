//! How far a scenario is from the measured serving in its profile's track record.

mod as_group;
mod likeness;
mod wording;

use twinfer_sim::{ErrorRanges, MeasuredGroup, Profile, TrackRecord};

use self::as_group::as_group;
use self::likeness::{reaches_context, unlike_kernels, unlike_sizes};
use self::wording::{describe, describe_misfit, engine_name};
use crate::metrics::{Evidence, Grade, Summary};
use crate::scenario::Deployment;
use crate::workload::Workload;

/// A group of fewer runs than this cannot speak for its family.
const MIN_NEIGHBOUR_RUNS: usize = 10;
/// A result is extrapolated if this share of a role's time is priced beyond the kernel tables.
const MAX_EXTRAPOLATED_SHARE: f64 = 0.3;

/// A scenario, and the profile that it is judged by.
pub(crate) struct Assessment<'a> {
    profile: &'a Profile,
    pub(crate) wanted: MeasuredGroup,
    has_host_tier: bool,
}

impl<'a> Assessment<'a> {
    pub(crate) fn of(deployment: &'a Deployment, workload: &Workload) -> Self {
        let scenario = &deployment.scenario;
        Self {
            profile: scenario.profile(),
            wanted: as_group(scenario, workload),
            has_host_tier: scenario
                .groups()
                .iter()
                .any(|role| role.engine.has_host_tier()),
        }
    }

    /// The grade of the scenario's simulation, and the reasons.
    pub(crate) fn evidence(&self, summary: &Summary) -> Evidence {
        let mut evidence = self.of_steps(summary);
        if self.has_host_tier || summary.migrations > 0 {
            evidence.grade = evidence.grade.max(Grade::Near);
            let reason =
                "The times of the cache's copies are assumed from the links' rates, not measured.";
            evidence.reasons.push(reason.into());
        }
        evidence
    }

    fn of_steps(&self, summary: &Summary) -> Evidence {
        if let Some(own) = self.own_runs() {
            return self.beside(own, "calibrated on", summary);
        }
        let mut evidence = self.by_public_runs(summary);
        // The overheads are no longer those that the other runs were predicted by.
        let calibrated_on = self
            .calibrations()
            .find(|group| group.is_same_group(&self.wanted));
        if let Some(own) = calibrated_on.or(self.calibrations().next()) {
            evidence.grade = evidence.grade.max(Grade::Near);
            evidence
                .reasons
                .extend(self.beside(own, "then calibrated on", summary).reasons);
        }
        evidence
    }

    fn by_public_runs(&self, summary: &Summary) -> Evidence {
        let graded = |grade, reasons| Evidence { grade, reasons };
        let same = self
            .groups()
            .find(|group| group.is_same_group(&self.wanted));
        let mut gaps = self.gaps_in_serving();
        gaps.extend(self.gaps_in_kernels(summary));
        gaps.extend(same.and_then(describe_misfit));
        if !gaps.is_empty() {
            return graded(Grade::Extrapolated, gaps);
        }
        if let Some(same) = same {
            return self.beside(same, "fitted to", summary);
        }
        let MeasuredGroup { model, gpu, .. } = &self.wanted;
        let reason = format!(
            "There is no {} run of {model} on {gpu}{}.",
            self.engine(),
            self.nearest()
        );
        graded(Grade::Near, vec![reason])
    }

    /// The evidence of one group alone, which the profile was `fitted` to or the like.
    fn beside(&self, group: &MeasuredGroup, fitted: &str, summary: &Summary) -> Evidence {
        let mut evidence = Evidence {
            grade: Grade::Near,
            reasons: vec![format!("The profile was {fitted} {}.", describe(group))],
        };
        if !group.is_same_group(&self.wanted) {
            return evidence;
        }
        let mut unlike = self.unlike_kernels(group);
        unlike.extend(unlike_sizes(group, &self.wanted, summary.peak_running));
        if unlike.is_empty() {
            evidence.grade = Grade::Measured;
        } else {
            evidence
                .reasons
                .push(format!("None of those had {}.", unlike.join(", or ")));
        }
        evidence
    }

    /// The errors to expect at a grade. A profile that has too few runs to tell takes those of the built-in ones.
    pub(crate) fn errors(&self, grade: Grade) -> Option<ErrorRanges> {
        let own = self.own_runs().and_then(|group| group.own_errors);
        own.or_else(|| from_track_record(self.profile, |record| errors_at(record, grade)))
    }

    /// Whether the profile was calibrated on the user's own runs.
    pub(crate) fn is_calibrated(&self) -> bool {
        self.calibrations().next().is_some()
    }

    /// The groups of the fit that made the profile.
    fn groups(&self) -> impl Iterator<Item = &MeasuredGroup> {
        let all = self.profile.track_record.groups.iter();
        all.filter(|group| group.own_errors.is_none())
    }

    /// The user's own groups, on which this engine's overheads were calibrated after that.
    fn calibrations(&self) -> impl Iterator<Item = &MeasuredGroup> {
        let all = self.profile.track_record.groups.iter();
        all.filter(|group| group.own_errors.is_some() && group.engine == self.wanted.engine)
    }

    fn engine(&self) -> &str {
        engine_name(&self.wanted)
    }

    /// The one of those that ran the scenario's own kernels.
    fn own_runs(&self) -> Option<&MeasuredGroup> {
        self.calibrations().find(|group| {
            group.is_same_group(&self.wanted) && self.unlike_kernels(group).is_empty()
        })
    }

    fn unlike_kernels(&self, group: &MeasuredGroup) -> Vec<String> {
        let versions = self.profile.versions.get(&self.wanted.engine);
        let newest = versions.and_then(|versions| versions.keys().next_back());
        unlike_kernels(group, &self.wanted, newest.copied())
    }

    /// What no run of the same family, generation and engine covers.
    fn gaps_in_serving(&self) -> Vec<String> {
        let wanted = &self.wanted;
        let engine = self.engine();
        if self.groups().next().is_none() {
            return vec!["The profile names no measured serving that it was fitted to.".into()];
        }
        let mut gaps = Vec::new();
        let kind = format!(
            "a {} model on a GPU of the {} generation",
            wanted.family, wanted.generation
        );
        if let Some(all) = self.neighbours() {
            if let Some((version, oldest)) = wanted.versions.first().zip(all.versions.first())
                && version < oldest
            {
                gaps.push(format!(
                    "The {engine} runs of {kind} begin at version {oldest}."
                ));
            }
            if !reaches_context(&all, wanted) {
                let longest = all.longest_context;
                gaps.push(format!(
                    "The {engine} runs of {kind} have requests of up to {longest} tokens."
                ));
            }
        } else {
            let amount = if self.groups().any(|group| self.is_kin(group)) {
                "are too few"
            } else {
                "are no"
            };
            gaps.push(format!(
                "There {amount} {engine} runs of {kind}{}.",
                self.nearest()
            ));
        }
        for feature in &wanted.features {
            let had_it = |group: &MeasuredGroup| {
                group.engine == wanted.engine && group.features.contains(feature)
            };
            if !self.groups().any(had_it) {
                gaps.push(format!("No {engine} run had {feature}."));
            }
        }
        gaps
    }

    fn gaps_in_kernels(&self, summary: &Summary) -> Option<String> {
        if self.profile.borrowed_laws {
            return Some("The kernels were timed on another GPU.".into());
        }
        let shares = summary
            .roles()
            .filter_map(|(_, role)| role.extrapolated_share);
        let share = shares.fold(0.0, f64::max);
        if share < MAX_EXTRAPOLATED_SHARE {
            return None;
        }
        let percent = 100.0 * share;
        Some(format!(
            "{percent:.0}% of the step time is priced beyond the kernel tables."
        ))
    }

    /// Whether a group has the scenario's family, generation and engine.
    fn is_kin(&self, group: &MeasuredGroup) -> bool {
        let wanted = &self.wanted;
        (&group.family, &group.generation, &group.engine)
            == (&wanted.family, &wanted.generation, &wanted.engine)
    }

    /// Those of such groups that are large enough, as one.
    fn neighbours(&self) -> Option<MeasuredGroup> {
        let mut neighbours = self
            .groups()
            .filter(|group| self.is_kin(group) && group.runs >= MIN_NEIGHBOUR_RUNS);
        let mut all = neighbours.next()?.clone();
        for group in neighbours {
            all.absorb(group);
        }
        Some(all)
    }

    /// The end of a sentence, which names the group that has most in common with the scenario.
    fn nearest(&self) -> String {
        let wanted = &self.wanted;
        let likeness = |group: &&MeasuredGroup| {
            let in_common = [
                group.shape == wanted.shape,
                group.family == wanted.family,
                group.gpu == wanted.gpu,
                group.generation == wanted.generation,
                group.engine == wanted.engine,
            ];
            let count = in_common.into_iter().filter(|&is_same| is_same).count();
            (group.runs >= MIN_NEIGHBOUR_RUNS, count, group.runs)
        };
        match self.groups().max_by_key(likeness) {
            Some(group) => format!("; the nearest is {}", describe(group)),
            None => String::new(),
        }
    }
}

/// A figure of the profile's track record or, if that lacks it, of the built-in one.
pub(crate) fn from_track_record<T>(
    profile: &Profile,
    figure: impl Fn(&TrackRecord) -> Option<T>,
) -> Option<T> {
    figure(&profile.track_record).or_else(|| {
        let built_in = Profile::built_in(Profile::built_in_names().next()?)?;
        figure(&built_in.track_record)
    })
}

fn errors_at(record: &TrackRecord, grade: Grade) -> Option<ErrorRanges> {
    match grade {
        Grade::Measured => record.measured,
        Grade::Near => record.near,
        Grade::Extrapolated => record.extrapolated,
    }
}
