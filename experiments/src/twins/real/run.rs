//! A scenario on the real engine.

use twinfer_engine::GraphReport;
use twinfer_model::Bytes;
use twinfer_scheduler::Scheduler;

use super::cancellable::Cancellable;
use super::setup::{EngineSetup, StartedEngine};
use super::timing::warn_if_unoptimised;
use crate::error::Result;
use crate::metrics::{Keep, Run};
use crate::scenario::{Deployment, Scenario};
use crate::twins::options::RunOptions;
use crate::twins::playing::TwinTotals;
use crate::twins::replay::RunRecording;

/// A finished run on the real engine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MeasuredRun {
    /// What was measured, in the same form as a simulation's results.
    pub run: Run,
    /// The scenario as it ran: fitted to the device, with its pool's size. Simulate this one to compare.
    pub deployment: Deployment,
    /// What ran the kernels.
    pub device: String,
    /// Whether the model was only a config, and so got random weights.
    pub random_weights: bool,
    /// The weights that each rank of each worker loaded.
    pub loaded_bytes: Vec<Vec<Bytes>>,
    /// The graphs that were captured and replayed.
    pub graphs: GraphReport,
    /// The schedulers' calls and decisions, with [`Keep::Steps`].
    pub recording: Option<RunRecording>,
}

/// Runs a scenario's workload on the real engine, in real time, on the backend that the scenario names.
pub fn run(scenario: &Scenario) -> Result<MeasuredRun> {
    run_with(scenario, RunOptions::new())
}

/// Runs a scenario on the real engine with a program's own arrivals or observer.
pub fn run_with(scenario: &Scenario, options: RunOptions) -> Result<MeasuredRun> {
    scenario.warn_of_unused_keys();
    warn_if_unoptimised();
    measure(EngineSetup::new(scenario)?, options)
}

/// Makes each call that [`run`] would, for a backend that only takes notes.
pub(crate) fn rehearse_run(scenario: &Scenario) -> Result<()> {
    measure(EngineSetup::new(scenario)?, RunOptions::new()).map(drop)
}

pub(super) fn measure(mut setup: EngineSetup, options: RunOptions) -> Result<MeasuredRun> {
    let is_recorded = options.keep >= Keep::Steps;
    let playback = options.load(&setup.scenario)?;
    // A program's own arrivals cannot be asked beforehand, so they get a tower if there is one.
    let has_images = playback.has_images();
    if has_images == Some(false) {
        setup.leave_out_vision_tower();
    }
    let files = setup.find_weights()?;
    if has_images.is_none() && !files.may_have_vision_tower()? {
        setup.leave_out_vision_tower();
    }

    let StartedEngine {
        device,
        deployment,
        mut engine,
        loaded_bytes,
        random_weights,
    } = setup.start(&files)?;
    if is_recorded {
        for scheduler in engine.cluster().schedulers() {
            scheduler.start_recording();
        }
    }
    tracing::info!("running {}", deployment.scenario.title_on(&device));
    let run = playback.play(&deployment, |arrivals, observer| {
        engine.play(&mut Cancellable::new(arrivals), observer)?;
        Ok(TwinTotals {
            fcfs_takeovers: engine.cluster().fcfs_takeovers(),
            breakdowns: Vec::new(),
        })
    })?;

    let graphs = engine.graphs();
    let recordings = engine
        .cluster()
        .schedulers()
        .filter_map(Scheduler::take_recording);
    let recording = is_recorded.then(|| RunRecording::new(&deployment, recordings));
    Ok(MeasuredRun {
        run,
        deployment,
        device,
        random_weights,
        loaded_bytes,
        graphs,
        recording,
    })
}
