//! A scenario on both twins.

use super::run::{MeasuredRun, measure};
use super::setup::EngineSetup;
use super::timing::{time_backend, warn_if_unoptimised};
use crate::error::Result;
use crate::input::absolute_class_name;
use crate::metrics::{Keep, Run};
use crate::scenario::Scenario;
use crate::twins::options::RunOptions;
use crate::twins::replay::Mismatch;
use crate::twins::simulate_quietly;
use crate::workload::Workload;

/// The two twins' results for one scenario.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TwinComparison {
    /// The simulator's, with the same number of blocks as the real engine had.
    pub simulated: Run,
    /// The real engine's.
    pub measured: MeasuredRun,
    /// The first decision of the real run that a fresh scheduler, given the same calls, does not make again.
    pub mismatch: Option<Mismatch>,
}

/// Runs a scenario on the real engine, replays its decisions, and simulates it. Unless the scenario names a GPU or has
/// a step cost of its own, the backend is timed first, and the simulation uses that profile.
///
/// A trace or dataset is read once. The scenarios in the result keep what was read, even if the file changes.
pub fn compare(scenario: &Scenario) -> Result<TwinComparison> {
    compare_and_replay(scenario, None)
}

/// As [`compare`], but the real run's calls are replayed under another policy, with its default parameters.
pub fn compare_with_replay_under(scenario: &Scenario, policy: &str) -> Result<TwinComparison> {
    compare_and_replay(scenario, Some(policy))
}

fn compare_and_replay(scenario: &Scenario, replay_policy: Option<&str>) -> Result<TwinComparison> {
    let scenario = &begin_comparison(scenario, replay_policy)?;
    let mut setup = EngineSetup::new(scenario)?;
    if is_to_be_timed(scenario) {
        let timed = time_backend(scenario)?;
        setup
            .scenario
            .change_profiles(|profile| profile.clone_from(&timed));
    }
    finish_comparison(scenario, measure(setup, RunOptions::new())?, replay_policy)
}

/// Returns the scenario to run.
pub(super) fn begin_comparison(
    scenario: &Scenario,
    replay_policy: Option<&str>,
) -> Result<Scenario> {
    // A mistake in the name is found before the run.
    if let Some(policy) = replay_policy
        && absolute_class_name(policy) != scenario.engine().policy
    {
        let policies = &scenario.registry.policies;
        policies.make(policy, &toml::Table::new())?;
    }
    scenario.warn_of_unused_keys();
    warn_if_unoptimised();
    let mut scenario = scenario.clone();
    // Both twins get the same requests, even from a pipe or a file that changes.
    scenario.document.inputs.keep();
    Ok(scenario)
}

/// Whether the scenario does not say how long its steps take.
pub(super) fn is_to_be_timed(scenario: &Scenario) -> bool {
    let names_a_gpu = ["hardware", "prefill", "decode"]
        .iter()
        .any(|section| scenario.document.get(section, "gpu").is_some());
    !names_a_gpu && !scenario.has_own_step_cost()
}

pub(super) fn finish_comparison(
    scenario: &Scenario,
    measured: MeasuredRun,
    replay_policy: Option<&str>,
) -> Result<TwinComparison> {
    let recording = measured.recording.as_ref().expect("the run kept its steps");
    Ok(TwinComparison {
        mismatch: recording.replay(replay_policy, &scenario.registry)?,
        simulated: simulate_like(&measured)?,
        measured,
    })
}

/// How often drafts are right is a property of the weights, which only the real run can tell.
fn simulate_like(measured: &MeasuredRun) -> Result<Run> {
    let mut deployment = measured.deployment.clone();
    for group in &mut deployment.groups {
        let engine = &mut group.settings.engine;
        let is_stated = engine.synthetic_acceptance_rates.is_some()
            || engine.synthetic_acceptance_length.is_some();
        if engine.num_speculative_tokens > 0 && !is_stated {
            engine.synthetic_acceptance_length = measured.run.summary.spec_decode_acceptance_length;
        }
    }
    simulate_quietly(
        &deployment,
        &Workload::new(&deployment.scenario)?,
        Keep::Steps,
    )
}
