use anyhow::Result;

use super::ScenarioArgs;
use crate::registry::Plugins;
use crate::report::{Report, warn};

pub(super) fn run(args: &ScenarioArgs, plugins: &Plugins) -> Result<Report> {
    let scenario = args.load(plugins)?;
    let (deployment, workload) = (scenario.deploy()?, scenario.load_workload()?);
    warn(deployment.warnings());
    let out = args.out_dir()?;
    let mut run = deployment
        .collector()
        .with_progress(workload.len())
        .with_timeline(out.is_some());
    let summary = deployment.simulate(&workload, plugins, &mut run)?;

    let mut json = summary.to_json();
    json["kind"] = "simulated".into();
    let report = Report::new(
        json,
        format!("Simulated: {}\n{}", scenario.title(), summary.to_text()),
    );
    out.iter()
        .try_for_each(|out| out.run(&deployment, &mut run, &summary, &report))?;
    Ok(report)
}
