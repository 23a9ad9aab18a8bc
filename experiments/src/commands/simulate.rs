use anyhow::Result;
use serde_json::json;

use super::ScenarioArgs;
use crate::registry::Plugins;
use crate::report::{Collector, Report, describe_fit, warn};
use crate::workload::Workload;

pub(super) fn run(args: &ScenarioArgs, plugins: &Plugins) -> Result<Report> {
    let scenario = args.load(plugins)?;
    let (deployment, workload) = (scenario.deploy()?, Workload::new(&scenario.workload)?);
    warn(&deployment.plan.warnings);
    let out = args.out_dir()?;
    let mut run = Collector::default().with_progress(workload.len()).with_timeline(out.is_some());
    let summary = scenario.simulate(&deployment, &workload, plugins, &mut run)?;

    let [input, output] = workload.mean_lengths();
    let tokens = input.saturating_add(output);
    let fit = deployment.plan.fit(tokens);
    let mut json = summary.to_json();
    (json["kind"], json["requests_that_fit"], json["limit"]) =
        ("simulated".into(), fit.requests.into(), json!(fit.limit));
    if let Some(out) = out {
        out.scenario(&scenario)?;
        out.run(&mut run, &json)?;
    }
    Ok(Report::new(
        json,
        format!("Simulated: {}\n{}\n{}", scenario.title(), summary.to_text(), describe_fit(fit, tokens)),
    ))
}
