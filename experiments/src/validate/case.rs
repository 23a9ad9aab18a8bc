//! A measured run that the simulator can play.

use twinfer_model::EngineVersion;
use twinfer_sim::{Host, MeasuredGroup, Profile};

use super::measurement::{Figure, Measurement};
use super::validation::{Comparison, Prediction};
use crate::error::{Error, Result};
use crate::metrics::{Keep, Run};
use crate::scenario::{Deployment, Registry, Scenario};
use crate::twins::{Assessment, annotate, simulate_quietly};
use crate::workload::Workload;

#[derive(Clone)]
pub(super) struct Case {
    pub(super) deployment: Deployment,
    pub(super) workload: Workload,
    pub(super) figures: Vec<Figure>,
    /// The run alone, as a track record has it. A cross-validation leaves out all runs of one group together.
    pub(super) group: MeasuredGroup,
    /// Its group, version, format and features. Runs that agree in these share their quirks.
    pub(super) recipe: String,
}

impl Case {
    pub(super) fn new(measurement: &Measurement, registry: &Registry) -> Result<Self> {
        let settings = measurement.settings.clone().map_err(Error::unsupported)?;
        let scenario = Scenario::resolve(settings, registry)?;
        let deployment = scenario.deploy()?;
        let workload = Workload::new(&scenario)?;
        let group = Assessment::of(&deployment, &workload).wanted;
        let recipe = (
            group.shape,
            &group.gpu,
            &group.engine,
            &group.versions,
            &group.formats,
            &group.features,
        );
        Ok(Self {
            recipe: format!("{recipe:?}"),
            deployment,
            workload,
            figures: measurement.figures.clone(),
            group,
        })
    }

    /// `vllm` or `sglang`.
    pub(super) fn engine(&self) -> &'static str {
        self.deployment.scenario.engine().preset.engine()
    }

    pub(super) fn version(&self) -> Option<EngineVersion> {
        self.deployment.scenario.engine().version
    }

    /// `hardware.gpu`, as the measurement has it.
    pub(super) fn gpu(&self) -> &str {
        self.deployment.scenario.gpu_name()
    }

    pub(super) fn has_trusted_figure(&self) -> bool {
        self.figures.iter().any(|figure| figure.is_trusted)
    }

    /// The overheads that its profile gives it.
    pub(super) fn host(&self) -> Host {
        self.deployment.output_group().settings.host()
    }

    /// This case under a changed profile.
    pub(super) fn with_profile(&self, change: impl Fn(&mut Profile)) -> Self {
        let mut case = self.clone();
        case.deployment.change_profiles(change);
        case
    }

    pub(super) fn predict(&self, keep: Keep) -> Result<Prediction> {
        self.judge(self.simulate(keep)?)
    }

    pub(super) fn simulate(&self, keep: Keep) -> Result<Run> {
        let run = simulate_quietly(&self.deployment, &self.workload, keep)?;
        if run.summary.completed == 0 {
            let reasons = serde_json::json!(run.summary.failure_reasons);
            return Err(Error::no_result(format!("no request completes: {reasons}")));
        }
        Ok(run)
    }

    /// Gives its simulated `run` an interval, and holds that run to the measurement.
    pub(super) fn judge(&self, mut run: Run) -> Result<Prediction> {
        annotate(&mut run.summary, &self.deployment, &self.workload)?;
        let MeasuredGroup {
            model, gpu, engine, ..
        } = self.group.clone();
        let tensor_parallel_size = self.deployment.scenario.engine().tensor_parallel_size;
        Ok(Prediction {
            deployment: format!("{model} on {gpu}, {engine}, TP{tensor_parallel_size}"),
            family: self.group.family.clone(),
            model,
            gpu,
            engine,
            comparisons: self
                .figures
                .iter()
                .map(|figure| Comparison::new(figure, &run.summary))
                .collect(),
            run,
        })
    }
}

/// The indices of the cases, by model, GPU and engine, in the order in which those first come.
pub(super) fn members_of_each_group<'a>(
    cases: impl IntoIterator<Item = &'a Case>,
) -> Vec<Vec<usize>> {
    let mut groups: Vec<(&MeasuredGroup, Vec<usize>)> = Vec::new();
    for (index, case) in cases.into_iter().enumerate() {
        match groups
            .iter_mut()
            .find(|(first, _)| first.is_same_group(&case.group))
        {
            Some((_, members)) => members.push(index),
            None => groups.push((&case.group, vec![index])),
        }
    }
    groups.into_iter().map(|(_, members)| members).collect()
}

/// The runs that have a figure to fit, as a track record lists them.
pub(super) fn groups_of<'a>(cases: impl Iterator<Item = &'a Case>) -> Vec<MeasuredGroup> {
    let cases: Vec<&Case> = cases.filter(|case| case.has_trusted_figure()).collect();
    let merged = |members: Vec<usize>| {
        let mut group = cases[members[0]].group.clone();
        for &other in &members[1..] {
            group.absorb(&cases[other].group);
        }
        group
    };
    members_of_each_group(cases.iter().copied())
        .into_iter()
        .map(merged)
        .collect()
}
