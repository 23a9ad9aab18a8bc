//! The plots of one run.

use twinfer_model::MemoryPlan;
use twinfer_scheduler::RequestRecord;

use super::cache_plots;
use super::charts::{Chart, MAX_SERIES, Plot, SeriesStyle, parts_of_whole};
use super::group_steps::GroupSteps;
use super::memory::memory_plot;
use crate::error::Result;
use crate::metrics::{RoleSummary, Run};
use crate::scenario::{Deployment, Scenario, Slo};
use crate::validate::Metric;

pub(super) fn all(deployment: &Deployment, run: &Run) -> Result<Vec<Plot>> {
    let mut plots = vec![latencies(&deployment.scenario, run)?];
    plots.extend(cache_plots::prompt_tokens(&run.summary)?);
    let is_split = deployment.groups.len() > 1;
    let mut link_curves = run.link_curves.iter();
    let mut first_worker = 0;
    for (group, (role_name, role)) in deployment.groups.iter().zip(run.summary.roles()) {
        let workers = first_worker..first_worker + group.settings.num_workers();
        first_worker = workers.end;
        let steps = GroupSteps::new(run, workers, is_split.then_some(role_name));

        plots.push(load(&steps)?);
        plots.extend(cache_plots::pools(&steps, &group.memory)?);
        if let Some(curves) = link_curves.next() {
            plots.extend(cache_plots::links(&steps, curves)?);
        }
        plots.push(memory(&group.memory, &steps)?);
        if role.step_time_shares().len() > 0 {
            plots.push(step_time(role, &steps)?);
        }
    }
    Ok(plots)
}

/// The requests whose latencies make one curve.
pub(super) struct LatencyCurve<'a> {
    name: &'a str,
    run: &'a Run,
    /// `None` for all requests.
    class: Option<&'a str>,
}

impl<'a> LatencyCurve<'a> {
    pub(super) fn of_run(name: &'a str, run: &'a Run) -> Self {
        Self {
            name,
            run,
            class: None,
        }
    }

    fn requests(&self, scenario: &Scenario) -> impl Iterator<Item = &RequestRecord> {
        self.run.requests.iter().filter(move |request| {
            let class = request.class.as_deref();
            let is_counted =
                request.ending.is_success() && request.arrival >= scenario.warmup_of(class);
            is_counted && (self.class.is_none() || self.class == class)
        })
    }
}

/// A curve for each class, if there are a few, and else one for all requests.
pub(super) fn latencies(scenario: &Scenario, run: &Run) -> Result<Plot> {
    let of_class = |(name, _)| LatencyCurve {
        name,
        run,
        class: Some(name),
    };
    let mut curves = Vec::from_iter(run.summary.classes().map(of_class));
    if !(2..=MAX_SERIES).contains(&curves.len()) {
        curves = vec![LatencyCurve::of_run("requests", run)];
    }
    latency_curves("latency", scenario, &curves)
}

pub(super) fn latency_curves(
    name: &str,
    scenario: &Scenario,
    curves: &[LatencyCurve],
) -> Result<Plot> {
    type Latency = fn(&RequestRecord) -> Option<f64>;
    let chart = |title: &str, metric: Metric, latency: Latency, bound: fn(Slo) -> Option<f64>| {
        let mut chart = Chart::of_latency(title);
        for curve in curves {
            // The band gives every request the range of the mean, in proportion.
            let range = match curves {
                [_] => metric.relative_range(&curve.run.summary),
                _ => None,
            };
            chart.add_distribution(
                curve.name,
                curve.requests(scenario).filter_map(latency),
                range,
            );
        }
        for (name, ms) in named_bounds(scenario, bound) {
            chart.mark_x(&name, ms);
        }
        chart
    };
    let charts = [
        chart("TTFT", Metric::Ttft, RequestRecord::ttft_ms, |slo| {
            slo.ttft_ms
        }),
        chart("TPOT", Metric::Tpot, RequestRecord::tpot_ms, |slo| {
            slo.tpot_ms
        }),
        chart(
            "E2EL",
            Metric::E2el,
            |request| Some(request.e2el_ms()),
            |slo| slo.e2el_ms,
        ),
    ];
    Chart::plot(name, &charts)
}

/// One bound of the SLO, with its name in a legend: once if all classes have the same, and else for each.
pub(super) fn named_bounds(
    scenario: &Scenario,
    bound: fn(Slo) -> Option<f64>,
) -> Vec<(String, f64)> {
    let classes = &scenario.classes;
    let first = classes.first().map_or(scenario.slo, |class| class.slo);
    if classes.iter().all(|class| bound(class.slo) == bound(first)) {
        return Vec::from_iter(bound(first).map(|ms| ("SLO".into(), ms)));
    }
    let of_classes = classes.iter().take(MAX_SERIES);
    of_classes
        .filter_map(|class| Some((format!("SLO of {}", class.name), bound(class.slo)?)))
        .collect()
}

fn load(group: &GroupSteps) -> Result<Plot> {
    let mut pool = Chart::new(&group.title("Pool use"), "time, s", "blocks held, %");
    let held = group.over_time(|step| 100.0 * step.load.pool_use());
    pool.add("held", SeriesStyle::Line, held);

    let mut queue = Chart::new(
        &group.title("Batch and queue"),
        "time, s",
        "requests per worker",
    );
    let batch = group.over_time(|step| (step.decodes + step.prefills).into());
    queue.add("in the batch", SeriesStyle::Line, batch);
    let waiting = group.over_time(|step| step.load.waiting.into());
    queue.add("waiting", SeriesStyle::Line, waiting);
    Chart::plot(&group.file_name("load"), &[pool, queue])
}

fn memory(plan: &MemoryPlan, group: &GroupSteps) -> Result<Plot> {
    memory_plot(
        plan,
        &group.file_name("memory"),
        &group.title("Memory of one GPU"),
    )
}

fn step_time(role: &RoleSummary, group: &GroupSteps) -> Result<Plot> {
    let shares = role.step_time_shares().filter(|&(_, share)| share > 0.0);
    let parts: Vec<_> = shares
        .map(|(name, share)| (name.replace('_', " "), 100.0 * share))
        .collect();
    let title = group.title("Where step time goes");
    parts_of_whole(&group.file_name("step-time"), &title, "%", &parts)
}
