//! How each policy or router of a sweep differs from the first, on the same requests.

use indexmap::IndexMap;

use super::blocks::Block;
use super::output::readable;
use super::sweep_labels::{Labeller, describe};
use super::sweep_tables::{Figure, labelled_table, of_class, shown_classes, with_interval};
use crate::metrics::Summary;
use crate::sweep::{Estimate, PointResult, SweepResult};

/// With more contenders than this, only the table compares them.
const MAX_VERDICTS: usize = 8;
/// A verdict passes over a difference below this share of the baseline's figure.
const NOTABLE_SHARE: f64 = 0.01;

struct Criterion {
    name: &'static str,
    column: &'static str,
    figure: Figure,
    is_more_better: bool,
}

const CRITERIA: [Criterion; 6] = [
    Criterion {
        name: "SLO attainment",
        column: "% in SLO",
        figure: |summary| Some(100.0 * summary.slo_attainment?),
        is_more_better: true,
    },
    Criterion {
        name: "mean TTFT",
        column: "TTFT ms",
        figure: |summary| Some(summary.mean_ttft_ms),
        is_more_better: false,
    },
    Criterion {
        name: "p99 TTFT",
        column: "p99 TTFT ms",
        figure: |summary| Some(summary.p99_ttft_ms),
        is_more_better: false,
    },
    Criterion {
        name: "mean E2EL",
        column: "E2EL ms",
        figure: |summary| Some(summary.mean_e2el_ms),
        is_more_better: false,
    },
    Criterion {
        name: "throughput",
        column: "tok/s",
        figure: |summary| Some(summary.output_throughput),
        is_more_better: true,
    },
    // Latencies are only of the requests that completed.
    Criterion {
        name: "failed requests",
        column: "failed",
        figure: |summary| Some(summary.failed as f64),
        is_more_better: false,
    },
];

/// A further one, for a sweep that is about the cache.
const HIT_RATE: Criterion = Criterion {
    name: "hit rate",
    column: "% hits",
    figure: |summary| Some(100.0 * summary.total_hit_rate()),
    is_more_better: true,
};

/// A point beside its baseline.
#[derive(Clone, Copy)]
struct Pair<'a> {
    index: usize,
    own: &'a PointResult,
    baseline: &'a PointResult,
}

/// Nothing unless the sweep varies a policy, a router or their parameters.
pub(super) fn paired_differences(sweep: &SweepResult, labeller: &Labeller) -> Vec<Block> {
    let name_at = |index: usize| {
        describe(
            labeller
                .labels_at(index)
                .iter()
                .filter(|label| label.is_scheduling),
        )
    };
    let mut criteria = Vec::from(CRITERIA);
    if labeller.is_about_the_cache() {
        criteria.push(HIT_RATE);
    }
    let mut rows = Vec::new();
    let mut by_contest: IndexMap<(String, String), Vec<Pair>> = IndexMap::new();
    for (index, baseline_index) in sweep.baselines() {
        let (Ok(own), Ok(baseline)) = (
            &sweep.points[index].result,
            &sweep.points[baseline_index].result,
        ) else {
            continue;
        };
        let pair = Pair {
            index,
            own,
            baseline,
        };
        rows.extend(pair.rows(&criteria));
        by_contest
            .entry((name_at(index), name_at(baseline_index)))
            .or_default()
            .push(pair);
    }
    let columns: Vec<_> = criteria.iter().map(|each| each.column).collect();
    let Some(table) = labelled_table(labeller, &columns, rows) else {
        return Vec::new();
    };

    let mut blocks = vec![Block::Heading("Paired differences")];
    if by_contest.len() <= MAX_VERDICTS {
        for ((contender, baseline), pairs) in &by_contest {
            blocks.push(
                format!(
                    "{contender} against {baseline}: {}.",
                    verdict(pairs, &criteria, None)
                )
                .into(),
            );
            for class in shown_classes(pairs[0].own) {
                blocks.push(
                    format!("  For {class}: {}.", verdict(pairs, &criteria, Some(class))).into(),
                );
            }
        }
    }
    blocks.push(Block::Sentence(
        "Each figure less that of the first policy or router, on the same requests:".into(),
    ));
    blocks.push(table.into());
    blocks
}

impl<'a> Pair<'a> {
    /// One for all requests, and one for each class.
    fn rows(
        self,
        criteria: &[Criterion],
    ) -> impl Iterator<Item = (usize, Option<&'a str>, Vec<String>)> {
        let classes = [None]
            .into_iter()
            .chain(shown_classes(self.own).into_iter().map(Some));
        classes.map(move |class| {
            let cells = criteria
                .iter()
                .map(|each| self.cell(of_class(class, each.figure)));
            (self.index, class, cells.collect())
        })
    }

    /// Empty if both have nothing of it.
    fn cell(self, figure: impl Fn(&Summary) -> f64) -> String {
        if self.own.mean(&figure) == 0.0 && self.baseline.mean(&figure) == 0.0 {
            return String::new();
        }
        describe_difference(self.own.difference_from(self.baseline, figure))
    }

    /// `None` if the difference is slight, or within its interval.
    fn is_better(self, criterion: &Criterion, class: Option<&str>) -> Option<bool> {
        let figure = of_class(class, criterion.figure);
        let difference = self.own.difference_from(self.baseline, &figure);
        let slight = NOTABLE_SHARE * self.baseline.mean(&figure);
        let is_clear = difference.mean.abs() > difference.ci95.unwrap_or(0.0).max(slight);
        is_clear.then_some((difference.mean > 0.0) == criterion.is_more_better)
    }
}

/// As in `better in mean TTFT; worse in throughput (1 of 4 points)`.
fn verdict(pairs: &[Pair], criteria: &[Criterion], class: Option<&str>) -> String {
    let mut clauses = Vec::new();
    for (word, is_better) in [("better", true), ("worse", false)] {
        let mut places = Vec::new();
        for criterion in criteria {
            match pairs
                .iter()
                .filter(|pair| pair.is_better(criterion, class) == Some(is_better))
                .count()
            {
                0 => {}
                count if count == pairs.len() => places.push(criterion.name.to_owned()),
                count => places.push(format!(
                    "{} ({count} of {} points)",
                    criterion.name,
                    pairs.len()
                )),
            }
        }
        if !places.is_empty() {
            clauses.push(format!("{word} in {}", places.join(", ")));
        }
    }
    if clauses.is_empty() {
        return "no clear difference".into();
    }
    clauses.join("; ")
}

/// A star marks a difference whose interval leaves out zero.
fn describe_difference(Estimate { mean, ci95, .. }: Estimate) -> String {
    if mean.is_nan() {
        return String::new();
    }
    let sign = if mean > 0.0 { "+" } else { "" };
    let star = if ci95.is_some_and(|half_width| mean.abs() > half_width) {
        "*"
    } else {
        " "
    };
    let figure = with_interval(mean, ci95).unwrap_or_else(|| readable(mean));
    format!("{sign}{figure}{star}")
}
