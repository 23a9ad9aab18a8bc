//! A sweep's figures against its load, or else against the first number that it varies.

use indexmap::IndexMap;

use super::charts::{Chart, MAX_SERIES, Plot, Scale, SeriesStyle};
use super::run_plots::named_bounds;
use super::sweep_labels::{HOST_SIZE, Label, Labeller, describe};
use super::sweep_tables::{Figure, of_class, shown_classes};
use crate::error::Result;
use crate::scenario::Slo;
use crate::sweep::{PointResult, SweepResult};

/// Loads that span more than this factor get a logarithmic axis.
const MAX_LINEAR_SPAN: f64 = 20.0;

/// Ceilings that differ by less than this, in percent of the prompt tokens, are drawn as one.
const SAME_CEILING: f64 = 1.0;

/// A latency's file, its title, itself, and the bound that it is held to.
type Latency = (&'static str, &'static str, Figure, fn(Slo) -> Option<f64>);
const LATENCIES: [Latency; 3] = [
    (
        "p99-ttft",
        "p99 TTFT",
        |summary| Some(summary.p99_ttft_ms),
        |slo| slo.ttft_ms,
    ),
    (
        "p99-tpot",
        "p99 TPOT",
        |summary| Some(summary.p99_tpot_ms),
        |slo| slo.tpot_ms,
    ),
    (
        "p99-e2el",
        "p99 E2EL",
        |summary| Some(summary.p99_e2el_ms),
        |slo| slo.e2el_ms,
    ),
];

/// Each curve by its name, with its points from left to right.
struct Curves<'a> {
    x_label: String,
    by_name: IndexMap<String, Vec<(f64, &'a PointResult)>>,
}

/// None if the sweep varies no number, or so much else that the curves could not be told apart.
pub(super) fn all(sweep: &SweepResult, labeller: &Labeller) -> Result<Vec<Plot>> {
    let Some((first, first_result)) = sweep.finished().next() else {
        return Ok(Vec::new());
    };
    let Some(curves) = Curves::new(sweep, labeller, &labeller.labels_at(first)) else {
        return Ok(Vec::new());
    };
    let scenario = sweep.scenario(&sweep.points[first])?;
    let mut plots = Vec::new();
    if labeller.is_about_the_cache() {
        let mean_ttft =
            curves.latency_chart("Mean TTFT", None, |summary| Some(summary.mean_ttft_ms));
        plots.push(Chart::plot(
            "hit-rate",
            &[curves.hit_rate_chart(), mean_ttft],
        )?);
    }
    if scenario.has_slo() {
        let share: Figure = |summary| Some(100.0 * summary.slo_attainment?);
        let mut attainment = curves.chart(
            "SLO attainment",
            "requests within the SLO, %",
            Scale::Linear,
            None,
            share,
        );
        attainment.mark_y("target", 100.0 * sweep.attainment);
        plots.push(Chart::plot("attainment", &[attainment])?);
        let goodput = curves.chart(
            "Goodput",
            "requests/s within the SLO",
            Scale::Linear,
            None,
            |summary| summary.request_goodput,
        );
        plots.push(Chart::plot("goodput", &[goodput])?);
    }
    for (file, title, figure, bound) in LATENCIES {
        let mut chart = curves.latency_chart(title, None, figure);
        for (name, ms) in named_bounds(&scenario, bound) {
            chart.mark_y(&name, ms);
        }
        plots.push(Chart::plot(file, &[chart])?);
    }
    let mean_e2el = curves.latency_chart("Mean E2EL", None, |summary| Some(summary.mean_e2el_ms));
    plots.push(Chart::plot("mean-e2el", &[mean_e2el])?);

    let mut of_classes = Vec::new();
    for class in shown_classes(first_result) {
        let mut chart =
            curves.latency_chart(&format!("p99 TTFT of {class}"), Some(class), |summary| {
                Some(summary.p99_ttft_ms)
            });
        if let Some(ms) = scenario.slo_of(Some(class)).ttft_ms {
            chart.mark_y("SLO", ms);
        }
        of_classes.push(chart);
    }
    if !of_classes.is_empty() {
        plots.push(Chart::plot("classes", &of_classes)?);
    }
    Ok(plots)
}

impl<'a> Curves<'a> {
    fn new(sweep: &'a SweepResult, labeller: &Labeller, first_labels: &[Label]) -> Option<Self> {
        let is_number = |label: &Label| !label.is_count() && label.value.parse::<f64>().is_ok();
        let x_column = first_labels
            .iter()
            .position(Label::is_load)
            .or_else(|| first_labels.iter().position(is_number))?;
        let mut by_name: IndexMap<String, Vec<_>> = IndexMap::new();
        for (index, result) in sweep.finished() {
            let mut labels = labeller.labels_at(index);
            let Ok(x) = labels.remove(x_column).value.parse::<f64>() else {
                continue;
            };
            let name = describe(labels.iter().filter(|label| !label.is_count()));
            by_name.entry(name).or_default().push((x, result));
        }
        for points in by_name.values_mut() {
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
        }
        let mut x_label = first_labels[x_column].name.clone();
        if x_label == HOST_SIZE {
            x_label = format!("host memory, GiB ({HOST_SIZE})");
        }
        (by_name.len() <= MAX_SERIES).then_some(Self { x_label, by_name })
    }

    fn x_scale(&self) -> Scale {
        let xs = self
            .by_name
            .values()
            .flatten()
            .map(|&(x, _)| x)
            .filter(|x| x.is_finite());
        let least = xs.clone().fold(f64::INFINITY, f64::min);
        if least > 0.0 && xs.fold(0.0, f64::max) > MAX_LINEAR_SPAN * least {
            Scale::Logarithmic
        } else {
            Scale::Linear
        }
    }

    fn hit_rate_chart(&self) -> Chart {
        let mut chart = self.chart(
            "Hit rate of all tiers",
            "prompt tokens, %",
            Scale::Linear,
            None,
            |summary| Some(100.0 * summary.total_hit_rate()),
        );
        let ceilings = self.distinct_ceilings();
        let is_common = ceilings.len() == 1;
        for (name, points) in ceilings {
            let name = match is_common {
                true => "ceiling".into(),
                false => format!("ceiling of {name}"),
            };
            chart.add(&name, SeriesStyle::Guide, points);
        }
        chart
    }

    /// Each with the name of the first curve that has it. Curves of one workload have nearly the same.
    fn distinct_ceilings(&self) -> Vec<(&str, Vec<(f64, f64)>)> {
        let percent = of_class(None, |summary| Some(100.0 * summary.ceiling_hit_rate?));
        let mut ceilings: Vec<(&str, Vec<(f64, f64)>)> = Vec::new();
        for (name, points) in &self.by_name {
            let places = points.iter().map(|&(x, result)| (x, result.mean(&percent)));
            let ceiling: Vec<_> = places.filter(|(_, y)| y.is_finite()).collect();
            let is_drawn = |&(x, y): &(f64, f64)| {
                let mut drawn = ceilings.iter().flat_map(|(_, points)| points);
                drawn.any(|other| other.0 == x && (other.1 - y).abs() < SAME_CEILING)
            };
            if !ceiling.iter().all(is_drawn) {
                ceilings.push((name, ceiling));
            }
        }
        ceilings
    }

    fn latency_chart(&self, title: &str, class: Option<&str>, figure: Figure) -> Chart {
        self.chart(title, "ms (log scale)", Scale::Logarithmic, class, figure)
    }

    /// The bars are 95% confidence intervals over the seeds.
    fn chart(
        &self,
        title: &str,
        y_label: &str,
        y_scale: Scale,
        class: Option<&str>,
        figure: Figure,
    ) -> Chart {
        let mut chart = Chart::new(title, &self.x_label, y_label);
        chart.x_scale = self.x_scale();
        chart.y_scale = y_scale;
        let figure = of_class(class, figure);
        for (name, points) in &self.by_name {
            let place = |&(x, result): &(f64, &PointResult)| {
                (x, result.mean(&figure), result.ci95(&figure).unwrap_or(0.0))
            };
            // The only curve has no name of its own, and needs one beside a guide.
            let name = if name.is_empty() { title } else { name };
            chart.add_with_errors(name, points.iter().map(place).collect());
        }
        chart
    }
}
