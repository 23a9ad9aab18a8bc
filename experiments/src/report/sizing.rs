//! The answer to `sweep --fewest-gpus`.

use serde_json::{Value, json};

use super::blocks::Block;
use super::output::{money, percent, readable};
use super::sweep_labels::{Labeller, describe};
use super::table::Table;
use crate::error::{Error, Result};
use crate::scenario::Scenario;
use crate::sweep::{PointResult, Size, SweepResult};

/// From the cheapest that may do to the safe choice.
struct Range<'a> {
    at_best: &'a Size,
    expected: &'a Size,
    /// `None` if every deployment may miss the SLO.
    safe: Option<&'a Size>,
}

impl<'a> Range<'a> {
    /// `None` if nothing was sized.
    fn of(sweep: &'a SweepResult) -> Option<Self> {
        let sizings = || {
            sweep
                .finished()
                .filter_map(|(_, result)| result.sizing.as_ref())
        };
        let cheapest = sizings().min_by(|a, b| a.expected.cost.total_cmp(&b.expected.cost))?;
        Some(Self {
            at_best: cheapest.at_best.as_ref().unwrap_or(&cheapest.expected),
            expected: &cheapest.expected,
            safe: sizings().next()?.safe.as_ref(),
        })
    }
}

pub(super) fn range_json(sweep: &SweepResult) -> Option<Value> {
    let Range {
        at_best,
        expected,
        safe,
    } = Range::of(sweep)?;
    Some(json!({"at_best": at_best, "expected": expected, "safe": safe}))
}

/// The sentences before the commands of the winner, whose `scenario` and `result` these are.
pub(super) fn describe_answer(
    sweep: &SweepResult,
    scenario: &Scenario,
    result: &PointResult,
) -> Result<Vec<Block>> {
    let Some(range) = Range::of(sweep) else {
        return Ok(Vec::new());
    };
    let has_ranges = result.interval().is_some();
    let title = match (has_ranges, range.safe, scenario.price_per_hour()) {
        (true, Some(_), _) => "The safe choice",
        (true, None, _) => {
            "No deployment meets the SLO if it is as slow as the simulator's 80% range allows. The cheapest as simulated"
        }
        (false, _, Some(_)) => "The cheapest",
        (false, _, None) => "The fewest GPUs",
    };
    let cost = result.runs[0]
        .summary
        .cost_per_million_output_tokens
        .map(|_| {
            let per_million =
                result.mean(|summary| summary.cost_per_million_output_tokens.unwrap_or(0.0));
            format!(", and {} for a million output tokens", money(per_million))
        });
    let mut sentences = vec![format!(
        "{title}: {}{}.",
        describe_deployment(scenario),
        cost.unwrap_or_default()
    )];
    if has_ranges {
        let deployment_of = |size: &Size| {
            Ok::<_, Error>(describe_deployment(&sweep.scenario_with(&size.settings)?))
        };
        if let Some(safe) = range.safe {
            let span = match scenario.price_per_hour() {
                Some(_) if range.at_best.cost == safe.cost => {
                    format!("{} an hour", money(safe.cost))
                }
                None if safe.num_gpus == 1 => "1 GPU".into(),
                None if range.at_best.num_gpus == safe.num_gpus => {
                    format!("{} GPUs", safe.num_gpus)
                }
                Some(_) => format!(
                    "{} to {} an hour",
                    money(range.at_best.cost),
                    money(safe.cost)
                ),
                None => format!("{} to {} GPUs", range.at_best.num_gpus, safe.num_gpus),
            };
            sentences.push(format!("The traffic needs {span}, by the simulator's 80% range. The safe choice meets the SLO at its slow end."));
        }
        sentences.push(format!(
            "As simulated, {} would do.",
            deployment_of(range.expected)?
        ));
    }
    Ok(sentences.into_iter().map(Block::Sentence).collect())
}

/// As in `8 x H100 SXM (4 x TP2) at 20.00 an hour`.
fn describe_deployment(scenario: &Scenario) -> String {
    let price = scenario
        .price_per_hour()
        .map(|price| format!(" at {} an hour", money(price)));
    format!(
        "{} ({}){}",
        scenario.gpus_in_words(),
        scenario.topology(),
        price.unwrap_or_default()
    )
}

/// The winner and the runners-up. `None` if there are none.
pub(super) fn table(sweep: &SweepResult, labeller: &Labeller) -> Option<Table> {
    let header = [
        "deployment",
        "bound by",
        "GPUs",
        "as\nsimulated",
        "an hour",
        "a million\noutput tokens",
        "TTFT\nms",
        "TPOT\nms",
        "in\nSLO",
    ];
    let has_ranges = sweep
        .finished()
        .any(|(_, result)| result.interval().is_some());
    let mut rows = Vec::new();
    for (index, result) in sweep.finished() {
        let sizing = result.sizing.as_ref()?;
        let summary = &result.runs[0].summary;
        let chosen = sizing.safe.as_ref().unwrap_or(&sizing.expected);
        let if_priced = |amount: f64| {
            summary
                .cost_per_million_output_tokens
                .map_or(String::new(), |_| money(amount))
        };
        rows.push(vec![
            describe(&labeller.labels_at(index)),
            sizing.bound_by.clone(),
            sizing
                .safe
                .as_ref()
                .map_or("not safe".into(), |safe| safe.num_gpus.to_string()),
            if has_ranges {
                sizing.expected.num_gpus.to_string()
            } else {
                String::new()
            },
            if_priced(chosen.cost),
            if_priced(result.mean(|summary| summary.cost_per_million_output_tokens.unwrap_or(0.0))),
            readable(result.mean(|summary| summary.mean_ttft_ms)),
            readable(result.mean(|summary| summary.mean_tpot_ms)),
            result.slo_attainment().map(percent).unwrap_or_default(),
        ]);
    }
    (!rows.is_empty()).then(|| Table::new(&header, 2, rows).without_empty_columns())
}
