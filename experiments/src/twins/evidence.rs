//! How far a scenario is from the measured serving in its profile's track record.

use twinfer_model::EngineSettings;
use twinfer_sim::{ErrorRanges, MeasuredGroup, Profile, TrackRecord};

use crate::metrics::{Evidence, Grade, Summary};
use crate::scenario::{Deployment, Scenario};
use crate::workload::Workload;

/// A group of fewer runs than this cannot speak for its family.
const MIN_NEIGHBOUR_RUNS: usize = 10;
/// A context counts as measured up to this many times the longest that was.
const CONTEXT_REACH: f64 = 1.5;
/// A result is extrapolated if this share of a role's time is priced beyond the kernel tables.
const MAX_EXTRAPOLATED_SHARE: f64 = 0.3;

/// A scenario in the terms of a track record.
fn as_group(scenario: &Scenario, workload: &Workload) -> MeasuredGroup {
    let lengths = workload.mean_lengths();
    let engine = scenario.engine();
    let name = scenario.model.plain_name();
    let device = &scenario.profile().device;
    let mut group = MeasuredGroup::of_run(&name, scenario.model(), device, engine.preset.engine());
    group.versions.extend(engine.version);
    group.longest_context = lengths.input.saturating_add(lengths.output);

    let in_any_role = |is_used: fn(&EngineSettings) -> bool| {
        scenario.groups().iter().any(|role| is_used(&role.engine))
    };
    for (feature, is_used) in [
        (
            "data-parallel attention",
            in_any_role(|engine| engine.data_parallel_size > 1),
        ),
        (
            "drafts",
            in_any_role(|engine| engine.num_speculative_tokens > 0),
        ),
        ("graphs turned off", engine.enforce_eager),
        ("images", workload.has_images()),
        (
            "offloaded weights",
            in_any_role(|engine| engine.cpu_offload_gb > 0.0),
        ),
        (
            "pipeline stages",
            in_any_role(|engine| engine.pipeline_parallel_size > 1),
        ),
        ("separate prefill workers", scenario.groups().len() > 1),
    ] {
        if is_used {
            group.features.push(feature.into());
        }
    }
    group
}

/// A scenario, and the profile that it is judged by.
pub(crate) struct Assessment<'a> {
    pub(crate) profile: &'a Profile,
    pub(crate) wanted: MeasuredGroup,
}

impl<'a> Assessment<'a> {
    pub(crate) fn of(deployment: &'a Deployment, workload: &Workload) -> Self {
        let scenario = &deployment.scenario;
        Self {
            profile: scenario.profile(),
            wanted: as_group(scenario, workload),
        }
    }

    /// The grade of the scenario's simulation, and the reasons.
    pub(crate) fn evidence(&self, summary: &Summary) -> Evidence {
        let graded = |grade, reasons| Evidence { grade, reasons };
        if let Some(own) = self.own_runs() {
            let reason = format!("The profile was calibrated on {}.", describe(own));
            return graded(Grade::Measured, vec![reason]);
        }
        let mut gaps = self.gaps_in_serving();
        gaps.extend(self.gaps_in_kernels(summary));
        if !gaps.is_empty() {
            return graded(Grade::Extrapolated, gaps);
        }
        let Some(same) = self
            .groups()
            .find(|group| group.is_same_group(&self.wanted))
        else {
            let MeasuredGroup { model, gpu, .. } = &self.wanted;
            let reason = format!(
                "There is no {} run of {model} on {gpu}{}.",
                self.engine(),
                self.nearest()
            );
            return graded(Grade::Near, vec![reason]);
        };
        let mut reasons = vec![format!("The profile was fitted to {}.", describe(same))];
        let differences = self.differences_from(same);
        let grade = if differences.is_empty() {
            Grade::Measured
        } else {
            Grade::Near
        };
        reasons.extend(differences);
        graded(grade, reasons)
    }

    /// The errors to expect at a grade. A profile that has too few runs to tell takes those of the built-in ones.
    pub(crate) fn errors(&self, grade: Grade) -> Option<ErrorRanges> {
        let own = self.own_runs().and_then(|group| group.own_errors);
        own.or_else(|| from_track_record(self.profile, |record| errors_at(record, grade)))
    }

    fn groups(&self) -> impl Iterator<Item = &MeasuredGroup> {
        self.profile.track_record.groups.iter()
    }

    fn engine(&self) -> &str {
        engine_name(&self.wanted)
    }

    /// The user's own runs of this very deployment, to which the profile was calibrated.
    fn own_runs(&self) -> Option<&MeasuredGroup> {
        let mut own = self.groups().filter(|group| group.own_errors.is_some());
        own.find(|group| {
            group.is_same_group(&self.wanted) && self.differences_from(group).is_empty()
        })
    }

    /// What the scenario has that none of the runs of its own model, GPU and engine had.
    fn differences_from(&self, same: &MeasuredGroup) -> Vec<String> {
        let wanted = &self.wanted;
        let mut lacking = wanted.features.clone();
        lacking.retain(|feature| !same.features.contains(feature));
        for format in &wanted.formats {
            if !same.formats.contains(format) {
                lacking.push(format!("{format} weights"));
            }
        }
        if !reaches_context(same, wanted) {
            lacking.push(format!("requests of {} tokens", wanted.longest_context));
        }
        let mut differences: Vec<String> = lacking
            .iter()
            .map(|what| format!("None of those had {what}."))
            .collect();

        let measured_versions = self.profile.versions.get(&wanted.engine);
        let newest = measured_versions.and_then(|versions| versions.keys().next_back());
        let version = wanted.versions.first().or(newest);
        // A later version than the newest that was measured has that one's speed.
        if let Some(version) = version.min(newest).or(version)
            && let Some((first, last)) = same.versions.first().zip(same.versions.last())
            && !(first..=last).contains(&version)
            && !same
                .versions
                .iter()
                .any(|own| wanted.versions.contains(own))
        {
            differences.push(format!("None of those was of version {version}."));
        }
        differences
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

fn reaches_context(measured: &MeasuredGroup, wanted: &MeasuredGroup) -> bool {
    f64::from(wanted.longest_context) <= CONTEXT_REACH * f64::from(measured.longest_context)
}

fn engine_name(group: &MeasuredGroup) -> &str {
    match group.engine.as_str() {
        "vllm" => "vLLM",
        "sglang" => "SGLang",
        other => other,
    }
}

/// As in `32 runs of qwen3-32b on H100 SXM under SGLang 0.5.1 to 0.5.8`.
fn describe(group: &MeasuredGroup) -> String {
    let MeasuredGroup {
        runs, model, gpu, ..
    } = group;
    let noun = if *runs == 1 { "run" } else { "runs" };
    let versions = match &group.versions[..] {
        [] => String::new(),
        [only] => format!(" {only}"),
        [first, .., last] => format!(" {first} to {last}"),
    };
    format!(
        "{runs} {noun} of {model} on {gpu} under {}{versions}",
        engine_name(group)
    )
}
