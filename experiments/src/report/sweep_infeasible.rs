//! The points of a sweep that have no result, and why.

use super::sweep_labels::{Labeller, describe};
use crate::error::{Error, ErrorKind};
use crate::sweep::{Point, SweepResult};

const MAX_LINES: usize = 12;
/// Of the candidates that share a cause, so many are named.
const MAX_NAMED: usize = 3;

/// A grid has a line for each such point, and a search one for each cause.
pub(super) fn describe_infeasible(sweep: &SweepResult, labeller: &Labeller) -> Vec<String> {
    let mut groups = if sweep.is_search() {
        sweep.infeasible_by_cause()
    } else {
        Vec::from_iter(sweep.infeasible().map(|each| vec![each]))
    };
    // That a layout does not fit is expected in a search. That one runs and misses the SLO is news.
    if sweep.is_search() {
        groups.sort_by_key(|group| !matches!(group[0].1.kind(), ErrorKind::NoResult(_)));
    }
    let hidden = groups.split_off(MAX_LINES.min(groups.len()));
    let mut lines = Vec::from_iter(groups.iter().map(|group| line(group, labeller)));
    if !hidden.is_empty() {
        lines.push(format!(
            "{} more are infeasible; --json lists them.",
            hidden.concat().len()
        ));
    }
    lines
}

/// The reason's figures are those of the first.
fn line(group: &[(&Point, &Error)], labeller: &Labeller) -> String {
    let name = |(point, _): &(&Point, &Error)| describe(&labeller.labels(point));
    let reason = group[0].1;
    let first = name(&group[0]);
    let named = Vec::from_iter(group[1..].iter().take(MAX_NAMED - 1).map(name)).join("; ");
    let others = match group.len() {
        1 => String::new(),
        ..=MAX_NAMED => format!(" (and likewise {named})"),
        count => format!(" (and likewise {named}; and {} more)", count - MAX_NAMED),
    };
    match first.as_str() {
        "" => format!("Infeasible: {reason}"),
        _ => format!("Infeasible, {first}{others}: {reason}"),
    }
}
