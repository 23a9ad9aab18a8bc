//! The report and the files of one run.

use std::io::{self, Write};

use twinfer_scheduler::RequestRecord;

use super::headline::headline;
use super::output::Report;
use super::page::Page;
use super::summary::describe_run;
use super::{run_plots, timeline};
use crate::error::Result;
use crate::metrics::{Run, describe_ending};
use crate::out_dir::OutDir;
use crate::scenario::{Deployment, Scenario};

/// The first five are the columns of a trace, so the file can be played again.
const REQUEST_COLUMNS: [&str; 11] = [
    "id",
    "arrival_s",
    "input_len",
    "output_len",
    "priority",
    "ttft_ms",
    "tpot_ms",
    "e2el_ms",
    "cached_tokens",
    "preemptions",
    "ending",
];

/// A simulation of `scenario`. Its files are the summary, the resolved scenario, the requests, a timeline, plots and a
/// page, from whichever records the run has kept.
pub fn simulation(scenario: &Scenario, run: &Run, out: Option<&OutDir>) -> Result<Report> {
    let mut json = run.summary.to_json();
    json["kind"] = "simulated".into();
    let report = Report::new(
        json,
        format!(
            "Simulated: {}\n{}\n\n{}",
            scenario.title(),
            headline(scenario.slo(), &run.summary),
            describe_run(run)
        ),
    );
    if let Some(out) = out {
        write_run(&scenario.deploy()?, run, &report, out)?;
    }
    Ok(report)
}

/// The summary goes last, so a folder that has it is complete.
pub(super) fn write_run(
    deployment: &Deployment,
    run: &Run,
    report: &Report,
    out: &OutDir,
) -> Result<()> {
    write_scenario(&deployment.scenario, out)?;
    let (title, text) = report.text.split_once('\n').unwrap_or_default();
    let page = Page {
        title,
        text,
        scenario: Some(deployment.scenario.to_toml()?),
        plots: run_plots::all(deployment, run)?,
    };
    page.write(out)?;
    write_requests(&run.requests, out)?;
    if run.summary.steps > run.steps.len() as u64 {
        tracing::warn!("the timeline has only the first {} steps", run.steps.len());
    }
    out.write("timeline.json", |file| timeline::write(&run.steps, file))?;
    out.write_json("summary.json", &report.json)?;
    Ok(())
}

pub(super) fn write_scenario(scenario: &Scenario, out: &OutDir) -> Result<()> {
    out.write_text(Scenario::RESOLVED_FILE, &scenario.to_toml()?)?;
    Ok(())
}

pub(super) fn write_requests(requests: &[RequestRecord], out: &OutDir) -> Result<()> {
    out.write("requests.csv", |file| requests_as_csv(requests, file))?;
    Ok(())
}

fn requests_as_csv(requests: &[RequestRecord], file: &mut dyn Write) -> io::Result<()> {
    let mut csv = csv::Writer::from_writer(file);
    csv.write_record(REQUEST_COLUMNS)?;
    for request in requests {
        csv.serialize((
            request.id.0,
            request.arrival.secs(),
            request.prompt_len,
            request.output_len,
            request.priority,
            request.ttft_ms(),
            request.tpot_ms(),
            request.e2el_ms(),
            request.cached_tokens,
            request.preemptions,
            describe_ending(&request.ending),
        ))?;
    }
    csv.flush()
}
