use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use serde_json::{Map, Value, json};
use twinfer_scheduler::RequestRecord;

use super::ScenarioArgs;
use super::run::Measured;
use crate::registry::Plugins;
use crate::report::{Chart, Collector, Report, Style, table, tpot, ttft};

#[derive(Args)]
pub(crate) struct CompareArgs {
    #[command(flatten)]
    scenario: ScenarioArgs,
    /// Replay the real run's calls under this policy instead of its own
    #[arg(long, value_name = "NAME")]
    replay_policy: Option<String>,
}

const SHOWN: [&str; 12] = [
    "completed",
    "output_throughput",
    "total_token_throughput",
    "mean_ttft_ms",
    "p99_ttft_ms",
    "mean_tpot_ms",
    "p99_tpot_ms",
    "median_itl_ms",
    "mean_e2el_ms",
    "steps",
    "preemptions",
    "prefix_hit_rate",
];

pub(super) fn run(args: &CompareArgs, plugins: &Plugins) -> Result<Report> {
    let (mut real, out) = (args.scenario.load_real(plugins)?, args.scenario.out_dir()?);
    args.replay_policy
        .iter()
        .filter(|&name| *name != real.scenario.engine().policy)
        .try_for_each(|name| plugins.policies.make(name, &toml::Table::new()).map(drop))?;
    if !real.is_given("hardware", "gpu") {
        real.scenario.profile = Arc::new(crate::real::calibrate(
            args.scenario.source("smollm2-cpu")?,
            plugins,
        )?);
    }
    let mut measured = Measured::new(real, plugins, true)?;
    // How often drafts are right is a property of the weights, which only the real run can tell.
    for engine in measured
        .deployment
        .sides
        .iter_mut()
        .map(|placed| &mut placed.side.engine)
    {
        if engine.num_speculative_tokens > 0 && engine.synthetic_acceptance_rates.is_none() {
            engine.synthetic_acceptance_length = engine
                .synthetic_acceptance_length
                .or(measured.summary.acceptance_length);
        }
    }
    let mut run = measured.deployment.collector();
    let mut simulated = measured
        .deployment
        .simulate(&measured.workload, plugins, &mut run)?
        .to_json();
    simulated["kind"] = "simulated".into();
    let saved = &measured.saved;
    let difference = saved.replay(args.replay_policy.as_deref(), plugins)?;

    let pair = |key: &str| simulated[key].as_f64().zip(measured.json[key].as_f64());
    let error = |key: &str| {
        pair(key).map(|(ours, real)| if ours == real { 0.0 } else { ours / real - 1.0 })
    };
    let keys = simulated
        .as_object()
        .into_iter()
        .flat_map(Map::keys)
        .filter(|&key| key != "format");
    let errors: Map<String, Value> = keys
        .filter_map(|key| Some((key.clone(), error(key)?.into())))
        .collect();
    let row = |key: &str| {
        let ((ours, real), error) = (
            pair(key).unwrap_or_default(),
            error(key).unwrap_or_default(),
        );
        vec![
            key.into(),
            format!("{ours:.2}"),
            format!("{real:.2}"),
            format!("{:+.1}%", 100.0 * error),
        ]
    };
    let text = format!(
        "Measured: {}\nSimulated with the profile of: {}\n{}\n{}\n{}",
        measured.heading,
        measured.deployment.scenario.profile.device.name,
        table(&["", "simulated", "measured", "error"], 1, SHOWN.map(row)),
        saved.describe(difference.as_ref()),
        if out.is_some() {
            "compare.svg plots the two."
        } else {
            "Add --out DIR for a plot."
        }
    );
    let json = json!({
        "simulated": simulated,
        "measured": measured.json,
        "errors": errors,
        "decisions_identical": difference.is_none(),
        "first_difference": difference,
    });
    if let Some(out) = out {
        measured.write(&out)?;
        out.text(
            "profile.toml",
            &measured.deployment.scenario.profile.to_toml(),
        )?;
        out.text("compare.svg", &plot(&run, &measured.run)?)?;
        out.json("compare.json", &json)?;
    }
    Ok(Report {
        json,
        text,
        passed: difference.is_none(),
    })
}

fn plot(simulated: &Collector, measured: &Collector) -> Result<String> {
    let chart = |name: &str, metric: fn(&RequestRecord) -> Option<f64>| {
        let mut chart = Chart::of_latency(name);
        for (twin, run) in [("simulated", simulated), ("measured", measured)] {
            chart.add(
                twin,
                Style::Line,
                Chart::cumulative(run.requests.iter().filter_map(metric)),
            );
        }
        chart
    };
    Chart::svg(&[chart("TTFT", ttft), chart("TPOT", tpot)])
}
