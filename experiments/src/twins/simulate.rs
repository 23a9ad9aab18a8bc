//! A scenario on the simulator.

use twinfer_scheduler::{Arrivals, Observer};
use twinfer_sim::{Simulation, TimeBreakdown, WorkerGroup};

use super::interval::add_uncertainty;
use super::options::RunOptions;
use crate::error::Result;
use crate::metrics::{Collector, Keep, Run};
use crate::scenario::{Deployment, Scenario};
use crate::workload::Workload;

/// Simulates a scenario's workload.
///
/// ```
/// let scenario = twinfer::ScenarioBuilder::load("llama8b-h100")?.set("workload.num_prompts", 50)?.build()?;
/// let run = twinfer::simulate(&scenario)?;
/// assert_eq!(run.summary.completed, 50);
/// assert!(run.requests.iter().all(|request| request.ttft_ms() < Some(500.0)));
/// # Ok::<(), twinfer::Error>(())
/// ```
pub fn simulate(scenario: &Scenario) -> Result<Run> {
    simulate_with(scenario, RunOptions::new())
}

/// Simulates a scenario with a program's own arrivals or observer. Arrivals cannot be played twice, so with them the
/// summary has no `interval` or `evidence`.
pub fn simulate_with(scenario: &Scenario, options: RunOptions) -> Result<Run> {
    scenario.warn_of_unused_keys();
    let deployment = scenario.deploy()?;
    let playback = options.load(scenario)?;
    deployment.log_warnings();
    tracing::info!("simulating {}", scenario.title());

    let workload = playback.workload().cloned();
    let mut breakdowns = Vec::new();
    let mut run = playback.play(&deployment, |arrivals, observer| {
        breakdowns = play(&deployment, arrivals, observer)?;
        Ok(())
    })?;
    run.set_time_breakdowns(&breakdowns);
    tracing::info!("simulated {} steps", run.summary.steps);
    if let Some(workload) = &workload {
        let again = |other: &Deployment| simulate_quietly(other, workload, Keep::Summary);
        add_uncertainty(&mut run.summary, &deployment, workload, again)?;
    }
    Ok(run)
}

/// One simulation among many, with no progress bar and no warnings.
pub(crate) fn simulate_quietly(
    deployment: &Deployment,
    workload: &Workload,
    keep: Keep,
) -> Result<Run> {
    collect(
        deployment,
        workload,
        Collector::new(deployment.scenario.engine().stream_interval, keep),
    )
}

/// The same with an observer, and no records kept.
pub(crate) fn simulate_observed(
    deployment: &Deployment,
    workload: &Workload,
    observer: &mut dyn Observer,
) -> Result<Run> {
    let mut collector = Collector::new(deployment.scenario.engine().stream_interval, Keep::Summary);
    collector.forward_to(observer);
    collect(deployment, workload, collector)
}

fn collect(deployment: &Deployment, workload: &Workload, mut collector: Collector) -> Result<Run> {
    let breakdowns = play(deployment, &mut workload.arrivals(), &mut collector)?;
    let mut run = collector.finish(deployment, Some(workload.mean_lengths()));
    run.set_time_breakdowns(&breakdowns);
    Ok(run)
}

/// Returns where each worker group's time went. A step cost of the user's does not say.
fn play(
    deployment: &Deployment,
    arrivals: &mut dyn Arrivals,
    observer: &mut dyn Observer,
) -> Result<Vec<TimeBreakdown>> {
    let mut simulation = new_simulation(deployment)?;
    simulation.play(arrivals, observer);
    if deployment.scenario.has_own_step_cost() {
        return Ok(Vec::new());
    }
    let groups = simulation.worker_groups().iter();
    Ok(groups.map(WorkerGroup::time_breakdown).collect())
}

/// The deployment at time zero, with no requests.
pub(super) fn new_simulation(deployment: &Deployment) -> Result<Simulation> {
    let scenario = &deployment.scenario;
    let mut groups = Vec::new();
    for plan in &deployment.groups {
        let profile = scenario.profile.clone();
        let seed = scenario.workload().seed;
        let group = WorkerGroup::new(&plan.shard, &plan.settings.engine, profile, seed);
        groups.push(match deployment.own_step_cost(plan) {
            Some(cost) => group.with_step_cost(cost),
            None => group.slowed_by(scenario.slowdown),
        });
    }
    let links = scenario.transfer_links();
    Ok(Simulation::new(deployment.cluster()?, groups, links))
}
