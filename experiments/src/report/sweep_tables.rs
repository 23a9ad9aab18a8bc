//! A sweep's tables: its points and their classes.

use super::output::{decimals_for, percent, readable};
use super::sweep_labels::Labeller;
use super::table::Table;
use crate::metrics::Summary;
use crate::sweep::{Aim, LoadAxis, PointResult, SweepResult};

/// With more classes than this, only the files have their figures.
const MAX_SHOWN_CLASSES: usize = 4;
const MAX_DECIMALS: usize = 3;

pub(super) type Figure = fn(&Summary) -> Option<f64>;

/// Those of the storage tier count among the loaded.
const HITS_BY_TIER: [(&str, Figure); 3] = [
    ("GPU hits", |summary| Some(summary.prefix_hit_rate)),
    ("loaded", |summary| Some(summary.host_hit_rate)),
    ("ceiling", |summary| summary.ceiling_hit_rate),
];

/// A search shows its best candidates, and a grid every point.
fn shown_points(sweep: &SweepResult) -> Vec<(usize, &PointResult)> {
    if sweep.aim != Aim::MostLoad {
        return sweep.finished().collect();
    }
    let mut ranked = sweep.ranked();
    ranked.truncate(SweepResult::LEADING_CANDIDATES);
    ranked
}

/// The names of the classes that the tables and plots show.
pub(super) fn shown_classes(result: &PointResult) -> Vec<&str> {
    let classes = result.runs[0].summary.classes();
    if classes.len() > MAX_SHOWN_CLASSES {
        return Vec::new();
    }
    classes.map(|(name, _)| name).collect()
}

/// A figure of a class, or with `None` of all requests. It is NaN where there is none.
pub(super) fn of_class(class: Option<&str>, figure: Figure) -> impl Fn(&Summary) -> f64 {
    move |summary| {
        let part = class.map_or(Some(summary), |name| summary.class(name));
        part.and_then(figure).unwrap_or(f64::NAN)
    }
}

/// A table whose rows each have a point, perhaps a class, and figures. `None` if there are no rows.
pub(super) fn labelled_table(
    labeller: &Labeller,
    figure_names: &[&str],
    rows: Vec<(usize, Option<&str>, Vec<String>)>,
) -> Option<Table> {
    let mut header: Vec<String> = labeller
        .labels_at(rows.first()?.0)
        .into_iter()
        .map(|label| label.name)
        .collect();
    let has_classes = rows.iter().any(|(_, class, _)| class.is_some());
    if has_classes {
        header.push("class".into());
    }
    let label_columns = header.len();
    header.extend(figure_names.iter().map(|&name| name.into()));
    let rows = rows.into_iter().map(|(index, class, figures)| {
        let mut cells: Vec<String> = labeller
            .labels_at(index)
            .into_iter()
            .map(|label| label.value)
            .collect();
        if has_classes {
            cells.push(class.unwrap_or("(all)").into());
        }
        cells.extend(figures);
        cells
    });
    Some(Table::new(&header, label_columns, rows).without_empty_columns())
}

pub(super) fn name_of_load(sweep: &SweepResult) -> &'static str {
    match sweep.load_axis {
        Some(LoadAxis::Users) => "most users",
        _ if sweep.counts_conversations() => "most conv/s",
        _ => "most req/s",
    }
}

pub(super) fn points_table(sweep: &SweepResult, labeller: &Labeller) -> Option<Table> {
    let hit_columns: &[(&str, Figure)] = match labeller.is_about_the_cache() {
        true => &HITS_BY_TIER,
        false => &[("hits", |summary| Some(summary.prefix_hit_rate))],
    };
    let mut names = vec![
        name_of_load(sweep),
        "requests",
        "req/s",
        "tok/s/GPU",
        "tok/s/user",
        "TTFT ms",
        "TPOT ms",
    ];
    names.extend(hit_columns.iter().map(|(name, _)| name));
    names.extend(["failed", "in SLO", "front", ""]);
    let row = |(index, result): (usize, &PointResult)| {
        let point = &sweep.points[index];
        let mut cells = vec![
            describe_max_load(result).unwrap_or_default(),
            describe_run_length(result).unwrap_or_default(),
            describe_mean(result, |summary| summary.request_throughput),
            format!("{:.0}", result.tokens_per_s_per_gpu()),
            format!("{:.1}", result.tokens_per_s_per_user()),
            describe_mean(result, |summary| summary.mean_ttft_ms),
            describe_mean(result, |summary| summary.mean_tpot_ms),
        ];
        for &(_, figure) in hit_columns {
            let share = result.mean(of_class(None, figure));
            cells.push(if share > 0.0 {
                percent(share)
            } else {
                String::new()
            });
        }
        cells.extend([
            describe_failures(result).unwrap_or_default(),
            result.slo_attainment().map(percent).unwrap_or_default(),
            if point.pareto { "*" } else { "" }.into(),
            if point.tied { "tied" } else { "" }.into(),
        ]);
        (index, None, cells)
    };
    let mut table = labelled_table(
        labeller,
        &names,
        shown_points(sweep).into_iter().map(row).collect(),
    )?;
    table.has_spare_labels = true;
    Some(table)
}

pub(super) fn classes_table(sweep: &SweepResult, labeller: &Labeller) -> Option<Table> {
    let mut rows = Vec::new();
    for (index, result) in shown_points(sweep) {
        for name in shown_classes(result) {
            let cell = |figure: Figure| describe_mean(result, of_class(Some(name), figure));
            let cells = vec![
                cell(|class| Some(class.mean_ttft_ms)),
                cell(|class| Some(class.p99_ttft_ms)),
                cell(|class| Some(100.0 * class.slo_attainment?)),
                cell(|class| class.fair_share),
                describe_mean(result, of_class(None, |summary| summary.jain_fairness)),
            ];
            rows.push((index, Some(name), cells));
        }
    }
    labelled_table(
        labeller,
        &[
            "TTFT ms",
            "p99 TTFT ms",
            "in SLO, %",
            "fair share",
            "Jain's index",
        ],
        rows,
    )
}

/// As a share, since the latencies are only of the others.
fn describe_failures(result: &PointResult) -> Option<String> {
    let failed = result.mean(|summary| summary.failed as f64);
    let completed = result.mean(|summary| summary.completed as f64);
    (failed > 0.0).then(|| format!("{:.1}%", 100.0 * failed / (failed + completed)))
}

fn describe_max_load(result: &PointResult) -> Option<String> {
    // At most two decimals, and none for users.
    let rounded = |load: f64| (load * 100.0).round() / 100.0;
    let load = rounded(result.max_load?);
    Some(match result.max_load_interval {
        Some([low, high]) => format!("{load} ({} to {})", rounded(low), rounded(high)),
        None => load.to_string(),
    })
}

/// The requests of the runs at the most load, which the search has chosen.
fn describe_run_length(result: &PointResult) -> Option<String> {
    result.max_load?;
    let requests = result.mean(|summary| (summary.completed + summary.failed) as f64);
    Some(format!("{requests:.0}"))
}

fn describe_mean(result: &PointResult, figure: impl Fn(&Summary) -> f64) -> String {
    let mean = result.mean(&figure);
    if mean.is_nan() {
        return String::new();
    }
    with_interval(mean, result.ci95(&figure)).unwrap_or_else(|| readable(mean))
}

/// With as many decimals as it takes to show the interval. `None` if there is none to show.
pub(super) fn with_interval(mean: f64, half_width: Option<f64>) -> Option<String> {
    let half_width = half_width?;
    let shows_it = |&decimals: &usize| (half_width * 10f64.powi(decimals as i32)).round() > 0.0;
    let decimals = (decimals_for(mean.abs().max(half_width))..=MAX_DECIMALS).find(shows_it)?;
    Some(format!("{mean:.decimals$} ± {half_width:.decimals$}"))
}
