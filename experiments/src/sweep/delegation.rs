//! Simulations that another process does, so that a sweep of a host's [plugins](crate::scenario::plugins) has all
//! cores. The sweep's threads send each as a job, in TOML, and wait for its result, in JSON.

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use toml::Table;

use super::case::{Case, Purpose};
use super::probe::{StopRule, probe};
use crate::error::{Error, Result};
use crate::input::Inputs;
use crate::metrics::Keep;
use crate::scenario::{Document, Registry, Rivals, Scenario, WorkloadSettings};
use crate::workload::Workload;

/// What is wanted of a case.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Question {
    Summary(Purpose),
    Probe(StopRule),
}

/// A case, as the point's settings and what the sweep has done to them since.
#[derive(Serialize, Deserialize)]
struct Job {
    question: Question,
    sections: Table,
    rivals: Rivals,
    num_groups: usize,
    slowdown: f64,
    workload: WorkloadSettings,
    lengthened_by: u32,
    /// The scenario that all that must come to.
    resolved: String,
}

/// Another process's answer. `None` if the case is to be simulated here, which also gives its error if it has one.
pub(super) fn delegate<T: DeserializeOwned>(case: &Case, question: Question) -> Option<T> {
    let scenario = &case.deployment.scenario;
    let plugins = scenario.registry.plugins()?;
    if !scenario.uses_plugins() {
        return None;
    }
    let can_be_read_only_once = |path: &PathBuf| path.exists() && !path.is_file() && !path.is_dir();
    let files = scenario.document.input_files();
    if files.iter().any(can_be_read_only_once) {
        return None;
    }
    let job = Job {
        question,
        sections: scenario.document.sections().clone(),
        rivals: scenario.document.rivals.clone(),
        num_groups: scenario.groups.len(),
        slowdown: scenario.slowdown,
        workload: scenario.workload.clone(),
        lengthened_by: case.lengthened_by,
        resolved: scenario.to_toml().ok()?,
    };
    let answer = plugins.delegate(&toml::to_string(&job).ok()?)?;
    serde_json::from_str(&answer).ok()
}

/// Does the jobs of one sweep, and reads each of their files once.
pub struct JobRunner {
    registry: Registry,
    inputs: Inputs,
}

impl JobRunner {
    /// `registry` has the same plugins as the sweep's.
    pub fn new(registry: Registry) -> Self {
        let mut inputs = Inputs::default();
        inputs.keep();
        Self { registry, inputs }
    }

    /// The answer to a job.
    pub fn run(&self, job: &str) -> Result<String> {
        let job: Job = toml::from_str(job).map_err(Error::malformed)?;
        let question = job.question;
        let case = self.case(job)?;
        let answer = match question {
            Question::Summary(purpose) => {
                serde_json::to_string(&case.simulate(purpose, Keep::Summary)?.summary)
            }
            Question::Probe(rule) => {
                serde_json::to_string(&probe(&case.deployment, &case.workload, rule)?)
            }
        };
        answer.map_err(Error::malformed)
    }

    fn case(&self, job: Job) -> Result<Case> {
        let document = Document::with_sections(job.sections, job.rivals, self.inputs.clone());
        let scenario = Scenario::resolve(document, &self.registry)?;
        let mut deployment = scenario.deploy()?.slowed_by(job.slowdown);
        if job.num_groups < deployment.groups.len() {
            deployment = deployment.without_decode_workers();
        }
        let workload = Workload::new(&scenario)?.with_settings(job.workload)?;
        let case = Case::new(deployment, &workload, job.lengthened_by);
        if case.deployment.scenario.to_toml()? != job.resolved {
            return Err(Error::malformed("the job gives another scenario here"));
        }
        Ok(case)
    }
}
