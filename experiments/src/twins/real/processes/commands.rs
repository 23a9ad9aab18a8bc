//! `run`, `compare` and `calibrate`, with each worker in a process of its own.

use super::fleet::{Fleet, Needs, check_scenario, time_backend_there};
use super::launch::Launch;
use super::link::{MeasuredLink, connect_all, measure_link};
use crate::error::Result;
use crate::metrics::Keep;
use crate::scenario::{Profile, Scenario};
use crate::twins::options::{Playback, RunOptions};
use crate::twins::playing::TwinTotals;
use crate::twins::real::cancellable::Cancellable;
use crate::twins::real::compare::{
    TwinComparison, begin_comparison, finish_comparison, is_to_be_timed,
};
use crate::twins::real::route::new_front;
use crate::twins::real::run::MeasuredRun;
use crate::twins::real::timing::warn_if_unoptimised;
use crate::twins::replay::RunRecording;
use crate::workload::Workload;

pub(crate) fn run_in_processes(
    scenario: &Scenario,
    launch: &Launch,
    keep: Keep,
) -> Result<MeasuredRun> {
    scenario.warn_of_unused_keys();
    warn_if_unoptimised();
    check_scenario(scenario, launch)?;
    let playback = RunOptions::new().keep(keep).load(scenario)?;
    let needs = Needs {
        profile: None,
        has_images: playback.has_images() == Some(true),
        is_recorded: keep >= Keep::Steps,
    };
    measure(Fleet::start(scenario, launch, &needs)?, playback)
}

/// Unless the scenario names a GPU, the backend and the link are timed first.
pub(crate) fn compare_in_processes(
    scenario: &Scenario,
    launch: &Launch,
    replay_policy: Option<&str>,
) -> Result<TwinComparison> {
    let scenario = &begin_comparison(scenario, replay_policy)?;
    check_scenario(scenario, launch)?;
    let playback = RunOptions::new().load(scenario)?;
    let mut timed = None;
    if is_to_be_timed(scenario) {
        timed = Some(time_backend_there(scenario, launch)?);
    }
    let needs = Needs {
        profile: timed.as_ref(),
        has_images: playback.has_images() == Some(true),
        is_recorded: true,
    };
    let mut fleet = Fleet::start(scenario, launch, &needs)?;
    if timed.is_some() && scenario.groups().len() > 1 {
        let link = measure_link(&fleet, typical_prompt_len(scenario)?)?;
        fleet
            .deployment
            .change_profiles(|profile| link.apply_to(profile));
    }
    finish_comparison(scenario, measure(fleet, playback)?, replay_policy)
}

/// The backend's profile. For a scenario with `[prefill]` and `[decode]`, it has their link.
pub(crate) fn calibrate_in_processes(
    scenario: &Scenario,
    launch: &Launch,
) -> Result<(Profile, Option<MeasuredLink>)> {
    scenario.warn_of_unused_keys();
    warn_if_unoptimised();
    check_scenario(scenario, launch)?;
    let prompt_len = typical_prompt_len(scenario)?;
    let mut profile = time_backend_there(scenario, launch)?;
    if scenario.groups().len() == 1 {
        return Ok((profile, None));
    }
    let needs = Needs {
        profile: None,
        has_images: false,
        is_recorded: false,
    };
    let mut fleet = Fleet::start(scenario, launch, &needs)?;
    let link = measure_link(&fleet, prompt_len)?;
    fleet.stop()?;
    link.apply_to(&mut profile);
    Ok((profile, Some(link)))
}

fn typical_prompt_len(scenario: &Scenario) -> Result<u32> {
    Ok(Workload::new(scenario)?.mean_lengths().input)
}

fn measure(mut fleet: Fleet, playback: Playback) -> Result<MeasuredRun> {
    connect_all(&fleet)?;
    let deployment = fleet.deployment.clone();
    let mut front = new_front(&deployment.scenario, fleet.urls())?;
    let mut results = Vec::new();
    let run = playback.play(&deployment, |arrivals, observer| {
        front.play(
            &mut Cancellable::new(arrivals),
            observer,
            fleet.prompt_limits(),
        )?;
        let num_forced = front.cluster().num_forced();
        drop(front);
        results = fleet.stop()?;
        let on_workers: u64 = results.iter().map(|worker| worker.fcfs_takeovers).sum();
        Ok(TwinTotals {
            fcfs_takeovers: on_workers + num_forced,
            breakdowns: Vec::new(),
        })
    })?;

    let mut graphs = results[results.len() - 1].graphs;
    graphs.replays = results.iter().map(|worker| worker.graphs.replays).sum();
    let recordings: Option<Vec<_>> = results.into_iter().map(|worker| worker.recording).collect();
    let last = &fleet.ready[fleet.ready.len() - 1];
    Ok(MeasuredRun {
        run,
        device: format!("{}, in {} processes", last.device, fleet.ready.len()),
        random_weights: last.random_weights,
        loaded_bytes: fleet
            .ready
            .iter()
            .map(|worker| worker.loaded_bytes.clone())
            .collect(),
        graphs,
        recording: recordings.map(|each| RunRecording::new(&deployment, each.into_iter())),
        deployment,
    })
}
