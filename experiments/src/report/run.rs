//! The report and the files of one run.

use super::blocks::{Block, to_text};
use super::charts::Plot;
use super::headline::headline;
use super::output::Report;
use super::page::Page;
use super::records::{write_requests, write_steps};
use super::summary::describe_run;
use super::{run_plots, timeline};
use crate::error::Result;
use crate::metrics::Run;
use crate::out_dir::{OutDir, RESOLVED_SCENARIO_FILE, ResultKind, StagedResult};
use crate::scenario::Scenario;
use crate::terminal::printable_line;

/// A simulation of `scenario`. Its files are the summary, the resolved scenario, the requests, the steps, a timeline,
/// plots and a page, from whichever records the run has kept.
pub fn simulation(scenario: &Scenario, run: &Run, out: Option<&OutDir>) -> Result<Report> {
    let mut json = run.summary.to_json();
    json["kind"] = "simulated".into();
    let account = Account::of_simulation(scenario, run);
    if let Some(out) = out {
        let plots = run_plots::all(&scenario.deploy()?, run)?;
        account.stage(plots, out)?.commit(&json)?;
    }
    Ok(Report::new(json, account.to_text()))
}

pub(crate) fn simulation_page(scenario: &Scenario, run: &Run) -> Result<Page> {
    Account::of_simulation(scenario, run).page(run_plots::all(&scenario.deploy()?, run)?)
}

/// What there is to say of one run.
pub(super) struct Account<'a> {
    pub(super) title: String,
    pub(super) answer: Vec<Block>,
    details: Vec<Block>,
    scenario: &'a Scenario,
    run: &'a Run,
}

impl<'a> Account<'a> {
    pub(super) fn new(title: String, scenario: &'a Scenario, run: &'a Run) -> Self {
        Self {
            title: printable_line(title),
            answer: vec![headline(scenario, &run.summary)],
            details: describe_run(scenario, run),
            scenario,
            run,
        }
    }

    fn of_simulation(scenario: &'a Scenario, run: &'a Run) -> Self {
        Self::new(format!("Simulated: {}", scenario.title()), scenario, run)
    }

    pub(super) fn page(&self, plots: Vec<Plot>) -> Result<Page> {
        Ok(Page {
            title: self.title.clone(),
            blocks: [&self.answer[..], &self.details].concat(),
            plots,
            scenario: Some(self.scenario.to_toml()?),
        })
    }

    pub(super) fn to_text(&self) -> String {
        format!(
            "{}\n{}\n\n{}",
            self.title,
            to_text(&self.answer),
            to_text(&self.details)
        )
    }

    /// The files that every run has, but for its summary.
    pub(super) fn stage<'out>(
        &self,
        plots: Vec<Plot>,
        out: &'out OutDir,
    ) -> Result<StagedResult<'out>> {
        refuse_to_replace_workload(self.scenario, out)?;
        let run = self.run;
        let mut files = StagedResult::new(out, ResultKind::Run);
        write_scenario(self.scenario, &mut files)?;
        self.page(plots)?.write(&mut files)?;
        write_requests(self.scenario, run, &mut files)?;
        // A server's client sees no workers.
        if run.summary.roles().len() > 0 {
            if run.has_lost_steps() {
                tracing::warn!(
                    "steps.csv and the timeline have only the first {} steps",
                    run.steps.len()
                );
            }
            write_steps(run, &mut files)?;
            files.write("timeline.json", |file| timeline::write(&run.steps, file))?;
        }
        Ok(files)
    }
}

/// A command has checked that before its run, but a program has not.
fn refuse_to_replace_workload(scenario: &Scenario, out: &OutDir) -> Result<()> {
    let out = out.clone().with_inputs(scenario.document.workload_files());
    out.refuse_inputs_among(&ResultKind::Run.files())
}

pub(super) fn write_scenario(scenario: &Scenario, files: &mut StagedResult) -> Result<()> {
    files.write_text(RESOLVED_SCENARIO_FILE, &scenario.to_toml()?)
}
