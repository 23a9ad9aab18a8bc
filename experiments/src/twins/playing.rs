//! Plays a workload on a deployment's simulation, followed as closely as the caller needs.

use twinfer_scheduler::{Arrivals, Observer};
use twinfer_sim::{Simulation, TimeBreakdown, WorkerGroup};

use crate::error::Result;
use crate::metrics::{Collector, Keep, Run, Summary, Tallies};
use crate::scenario::Deployment;
use crate::supervision::cancellation_point;
use crate::workload::Workload;

/// One simulation among many, with no progress bar and no warnings.
pub(crate) fn simulate_quietly(
    deployment: &Deployment,
    workload: &Workload,
    keep: Keep,
) -> Result<Run> {
    collect(
        deployment,
        workload,
        Collector::new(&deployment.scenario, keep),
    )
}

/// The same with an observer, and no records kept.
pub(crate) fn simulate_observed(
    deployment: &Deployment,
    workload: &Workload,
    observer: &mut dyn Observer,
) -> Result<Run> {
    let mut collector = Collector::new(&deployment.scenario, Keep::Summary);
    collector.forward_to(observer);
    collect(deployment, workload, collector)
}

/// A simulation for `observer` alone, which may [end it early](Observer::is_done).
pub(crate) fn simulate_for(
    deployment: &Deployment,
    workload: &Workload,
    observer: &mut dyn Observer,
) -> Result<()> {
    play(deployment, &mut workload.arrivals(), observer).map(drop)
}

/// The figures that follow from the requests alone, which is cheaper than following every step and token.
pub(super) fn simulate_requests(deployment: &Deployment, workload: &Workload) -> Result<Summary> {
    let mut tallies = Tallies::new(&deployment.scenario, 1);
    play(deployment, &mut workload.arrivals(), &mut tallies)?;
    Ok(tallies.into_summary())
}

fn collect(deployment: &Deployment, workload: &Workload, mut collector: Collector) -> Result<Run> {
    let totals = play(deployment, &mut workload.arrivals(), &mut collector)?;
    let mut run = collector.finish(
        deployment,
        Some(workload.mean_lengths()),
        totals.fcfs_takeovers,
    );
    run.set_time_breakdowns(&totals.breakdowns);
    Ok(run)
}

/// What a twin knows of a run that is in no record.
pub(super) struct TwinTotals {
    pub(super) fcfs_takeovers: u64,
    /// Where each worker group's time went. Neither the real engine nor a step cost of the user's says.
    pub(super) breakdowns: Vec<TimeBreakdown>,
}

pub(super) fn play(
    deployment: &Deployment,
    arrivals: &mut dyn Arrivals,
    observer: &mut dyn Observer,
) -> Result<TwinTotals> {
    let mut simulation = new_simulation(deployment)?.with_cancellation_point(cancellation_point);
    if deployment.output_group().settings.engine.skip_steps && observer.can_skip() {
        simulation = simulation.skipping_steps();
    }
    simulation.play(arrivals, observer);
    let mut breakdowns = Vec::new();
    if !deployment.scenario.has_own_step_cost() {
        breakdowns.extend(
            simulation
                .worker_groups()
                .iter()
                .map(WorkerGroup::time_breakdown),
        );
    }
    Ok(TwinTotals {
        fcfs_takeovers: simulation.cluster().fcfs_takeovers(),
        breakdowns,
    })
}

/// The deployment at time zero, with no requests.
pub(super) fn new_simulation(deployment: &Deployment) -> Result<Simulation> {
    let scenario = &deployment.scenario;
    let mut groups = Vec::new();
    for plan in &deployment.groups {
        let profile = plan.settings.hardware.profile.clone();
        let seed = scenario.workload().seed;
        let group = WorkerGroup::new(&plan.shard, &plan.settings.engine, profile, seed);
        groups.push(match deployment.own_step_cost(plan) {
            Some(cost) => group.with_step_cost(cost),
            None => group.slowed_by(scenario.slowdown),
        });
    }
    let links = scenario.transfer_links();
    let simulation = Simulation::new(deployment.cluster()?, groups, links);
    Ok(match scenario.storage_link() {
        Some(link) => simulation.with_storage_link(link),
        None => simulation,
    })
}
