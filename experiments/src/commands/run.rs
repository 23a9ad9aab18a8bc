use anyhow::Result;
use serde_json::{Value, json};
use twinfer_scheduler::Scheduler;

use super::ScenarioArgs;
use crate::real::{Real, SavedRun, Started};
use crate::registry::Plugins;
use crate::report::{Collector, OutDir, Report, Summary};
use crate::scenario::Deployment;
use crate::workload::Workload;

/// A finished real run.
pub(super) struct Measured {
    pub(super) deployment: Deployment,
    pub(super) workload: Workload,
    pub(super) run: Collector,
    pub(super) summary: Summary,
    pub(super) json: Value,
    /// What ran where, and any note on graphs.
    pub(super) heading: String,
    pub(super) saved: SavedRun,
}

impl Measured {
    /// With `keep`, the scheduler's calls and the timeline are kept too.
    pub(super) fn new(mut real: Real, plugins: &Plugins, keep: bool) -> Result<Self> {
        let (workload, device) = (real.scenario.load_workload()?, real.info.device.clone());
        real.load_tower(workload.has_pictures());
        let Started {
            deployment,
            mut engine,
            loaded,
            random_weights,
        } = real.start(plugins)?;
        let mut run = deployment
            .collector()
            .with_progress(workload.len())
            .with_timeline(keep);
        engine
            .cluster()
            .schedulers()
            .filter(|_| keep)
            .for_each(Scheduler::start_recording);
        engine.play(&mut workload.clients(), &mut run)?;

        let (summary, graphs) = (Summary::of(&deployment, &workload, &run), engine.graphs());
        let (mut json, scenario) = (summary.to_json(), &deployment.scenario);
        json["loaded_bytes"] = json!(loaded);
        (json["kind"], json["device"], json["random_weights"]) =
            ("measured".into(), json!(device), random_weights.into());
        let mut heading = format!(
            "{}{}",
            scenario.title_on(&device),
            if random_weights {
                "; random weights"
            } else {
                ""
            }
        );
        if graphs.count > 0 {
            let (count, replays, reserved) = (graphs.count, graphs.replays, graphs.reserved);
            json["graphs"] = json!({"count": count, "replays": replays, "reserved_bytes": reserved, "used_bytes": graphs.used});
            let used = graphs
                .used
                .map_or("memory that this device cannot measure".into(), |used| {
                    used.to_string()
                });
            heading += &format!(
                "\n{count} graphs took {used}, with {reserved} reserved, and ran {replays} of {} steps.",
                summary.steps
            );
        }
        let saved = SavedRun::new(
            &deployment,
            engine
                .cluster()
                .schedulers()
                .filter_map(Scheduler::take_recording),
        );
        Ok(Self {
            deployment,
            workload,
            run,
            summary,
            json,
            heading,
            saved,
        })
    }

    pub(super) fn write(&mut self, out: &OutDir) -> Result<()> {
        out.write("recording.json", |file| {
            Ok(serde_json::to_writer(file, &self.saved)?)
        })?;
        let report = self.report();
        out.run(&self.deployment, &mut self.run, &self.summary, &report)
    }

    fn report(&self) -> Report {
        Report::new(
            self.json.clone(),
            format!("Measured: {}\n{}", self.heading, self.summary.to_text()),
        )
    }
}

pub(super) fn run(args: &ScenarioArgs, plugins: &Plugins) -> Result<Report> {
    let (real, out) = (args.load_real(plugins)?, args.out_dir()?);
    let mut measured = Measured::new(real, plugins, out.is_some())?;
    out.iter().try_for_each(|out| measured.write(out))?;
    Ok(measured.report())
}
