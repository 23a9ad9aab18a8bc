//! A measured run that the simulator can play.

use std::sync::Arc;

use twinfer_sim::Host;

use super::measurement::{Figure, Measurement};
use super::validation::{Comparison, Prediction};
use crate::error::{Error, Result};
use crate::metrics::Keep;
use crate::scenario::{Deployment, Registry, Scenario};
use crate::twins::simulate_quietly;
use crate::workload::Workload;

/// The parts of a published name that do not make it another model.
const NAME_VARIANTS: [&str; 4] = ["-fp8", "-nvfp4", "-instruct", "meta-"];

#[derive(Clone)]
pub(super) struct Case {
    pub(super) deployment: Deployment,
    pub(super) workload: Workload,
    pub(super) figures: Vec<Figure>,
    /// `hardware.gpu`, as the measurement has it.
    pub(super) gpu: String,
}

impl Case {
    pub(super) fn new(measurement: &Measurement, registry: &Registry) -> Result<Self> {
        let settings = measurement.settings.clone().map_err(Error::unsupported)?;
        let scenario = Scenario::resolve(settings, registry)?;
        Ok(Self {
            deployment: scenario.deploy()?,
            workload: Workload::new(&scenario)?,
            figures: measurement.figures.clone(),
            gpu: scenario.gpu_name().into(),
        })
    }

    /// `vllm` or `sglang`.
    pub(super) fn engine(&self) -> &'static str {
        self.deployment.scenario.engine().preset.engine()
    }

    /// What a cross-validation leaves out together.
    pub(super) fn deployment_name(&self) -> String {
        let scenario = &self.deployment.scenario;
        format!(
            "{} on {}, {}, TP{}",
            self.model(),
            scenario.profile().device.name,
            self.engine(),
            scenario.engine().tensor_parallel_size
        )
    }

    /// Simulates it under its profile's overheads, or else under `host`.
    pub(super) fn predict(&self, host: Option<Host>, keep: Keep) -> Result<Prediction> {
        let mut deployment = self.deployment.clone();
        if let Some(host) = host {
            let profile = Arc::make_mut(&mut deployment.scenario.profile);
            profile.host.insert(self.engine().into(), host);
        }
        let run = simulate_quietly(&deployment, &self.workload, keep)?;
        let compare = |&Figure {
                           statistic,
                           value,
                           is_trusted,
                       }: &Figure| Comparison {
            metric: statistic.metric,
            key: statistic.key,
            measured: value,
            is_trusted,
            predicted: (statistic.of)(&run.summary),
        };
        Ok(Prediction {
            model: self.model(),
            gpu: deployment.scenario.profile().device.name.clone(),
            engine: self.engine().into(),
            deployment: self.deployment_name(),
            comparisons: self.figures.iter().map(compare).collect(),
            run,
        })
    }

    fn model(&self) -> String {
        let path = self.deployment.scenario.model_name();
        let mut name = path.rsplit('/').next().unwrap_or_default().to_lowercase();
        for variant in NAME_VARIANTS {
            name = name.replace(variant, "");
        }
        name
    }
}
