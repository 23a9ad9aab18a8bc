//! All the workers of a run, from their start to their results.

use twinfer_scheduler::{Handoff, Role};
use twinfer_server::{PromptLimits, check_nixl, random_id};

use super::child::WorkerProcess;
use super::launch::Launch;
use super::messages::{Ready, Results, Service};
use crate::error::{Error, Result};
use crate::progress;
use crate::scenario::{Deployment, Profile, Scenario};
use crate::twins::real::route::{WorkerUrls, refuse_migration};
use crate::twins::real::setup::vision_tower;

/// What the workers are started for.
pub(super) struct Needs<'a> {
    /// In place of the scenario's.
    pub(super) profile: Option<&'a Profile>,
    pub(super) has_images: bool,
    pub(super) is_recorded: bool,
}

pub(super) struct Fleet {
    /// The scenario as the first worker of each role has fitted it to its device.
    pub(super) deployment: Deployment,
    /// In the order in which a cluster numbers its workers.
    pub(super) ready: Vec<Ready>,
    processes: Vec<WorkerProcess>,
    api_key: String,
}

/// Finds what would make the workers useless, before any of them has been waited for.
pub(super) fn check_scenario(scenario: &Scenario, launch: &Launch) -> Result<()> {
    refuse_migration(scenario)?;
    launch.plan(scenario)?;
    if scenario.groups().len() > 1 && launch.is_on_loopback() {
        check_nixl().map_err(Error::unsupported)?;
    }
    Ok(())
}

/// Has the host of the last worker time its backend.
pub(super) fn time_backend_there(scenario: &Scenario, launch: &Launch) -> Result<Profile> {
    let last = launch
        .plan(scenario)?
        .pop()
        .expect("a scenario has a worker");
    let mut process = WorkerProcess::start(last, as_given(scenario)?, None)?;
    Ok(Profile::from_toml(&process.wait_for::<String>()?)?)
}

impl Fleet {
    pub(super) fn start(scenario: &Scenario, launch: &Launch, needs: &Needs) -> Result<Self> {
        let service = Service {
            profile: needs.profile.map(Profile::to_toml),
            api_key: random_id(),
            transfer_key: random_id(),
            is_on_loopback: launch.is_on_loopback(),
            has_images: needs.has_images,
            is_recorded: needs.is_recorded,
        };
        let text = as_given(scenario)?;
        let mut processes = Vec::new();
        for planned in launch.plan(scenario)? {
            processes.push(WorkerProcess::start(
                planned,
                text.clone(),
                Some(service.clone()),
            )?);
        }
        progress::notice(format_args!("Waiting for {} workers.", processes.len()));
        let ready = wait_for_all(&mut processes)?;
        Ok(Self {
            deployment: deploy_as(scenario, needs.profile, &ready)?,
            ready,
            processes,
            api_key: service.api_key,
        })
    }

    pub(super) fn urls(&self) -> WorkerUrls {
        let mut urls = WorkerUrls {
            prefill: Vec::new(),
            decode: Vec::new(),
            key: Some(self.api_key.clone()),
        };
        for (group, ready) in self.deployment.workers().zip(&self.ready) {
            match group.settings.role {
                Role::Prefill => urls.prefill.push(ready.url.clone()),
                _ => urls.decode.push(ready.url.clone()),
            }
        }
        urls
    }

    pub(super) fn prompt_limits(&self) -> PromptLimits {
        let scenario = &self.deployment.scenario;
        PromptLimits {
            vocab_size: scenario.model().vocab,
            tower: vision_tower(scenario),
            max_model_len: scenario.engine().max_model_len,
        }
    }

    pub(super) fn stop(&mut self) -> Result<Vec<Results>> {
        for process in &mut self.processes {
            process.ask_to_stop();
        }
        self.processes
            .iter_mut()
            .map(WorkerProcess::wait_for)
            .collect()
    }
}

/// The failure of any is noticed while the others are still loading.
fn wait_for_all(processes: &mut [WorkerProcess]) -> Result<Vec<Ready>> {
    let mut answers = Vec::from_iter(processes.iter().map(|_| None));
    while answers.iter().any(Option::is_none) {
        for (process, answer) in processes.iter_mut().zip(&mut answers) {
            if answer.is_none() {
                *answer = process.poll()?;
            }
        }
    }
    Ok(answers.into_iter().flatten().collect())
}

/// With no defaults filled in, since those depend on the worker's device.
fn as_given(scenario: &Scenario) -> Result<String> {
    let mut document = scenario.document.clone();
    document.insert_dotted("model.name", scenario.model_name())?;
    Ok(document.sections().to_string())
}

fn deploy_as(given: &Scenario, profile: Option<&Profile>, ready: &[Ready]) -> Result<Deployment> {
    let mut scenario = given.clone();
    // A front has vLLM's handoff under every preset.
    scenario.handoff = Some(Handoff::PrefillFirst);
    // A worker starts only if its context lies within any window.
    scenario.spec.sliding_window = None;
    if let Some(profile) = profile {
        scenario.change_profiles(|own| own.clone_from(profile));
    }
    let mut first_worker = 0;
    for group in &mut scenario.groups {
        let first = &ready[first_worker];
        first_worker += group.num_workers();
        let fitted = toml::from_str(&first.engine).map_err(Error::external)?;
        let given = std::mem::replace(&mut group.engine, fitted);
        group.engine.replicas = given.replicas;
        group.engine.data_parallel_size = given.data_parallel_size;
        std::sync::Arc::make_mut(&mut group.hardware.profile).memory = first.memory.clone();
    }
    scenario.deploy_without_advice()
}
