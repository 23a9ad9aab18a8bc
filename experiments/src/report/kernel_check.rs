//! The report of `kernels check`.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::output::{Report, percent, table};
use crate::error::Result;
use crate::kernels::{CheckOutcome, OUTCOMES_FILE};
use crate::out_dir::OutDir;

/// An error of more than this many times its tolerance, as of a case with no result, is shown as no number.
const MAX_SHOWN_EXCESS: f32 = 1e4;

/// The checks by operation and backend, and each failure. It has passed if all have. Its file is `check.json`.
pub fn kernel_check(outcomes: &[CheckOutcome], out: Option<&OutDir>) -> Result<Report> {
    let failures: Vec<&CheckOutcome> = outcomes.iter().filter(|outcome| !outcome.passed).collect();
    let mut lines = vec![check_table(outcomes)];
    let devices: BTreeSet<_> = outcomes
        .iter()
        .map(|outcome| format!("{} ran on: {}", outcome.backend, outcome.device))
        .collect();
    lines.extend(devices);
    let mut causes = BTreeSet::new();
    for failure in &failures {
        let is_repeat = !causes.insert(&failure.worst);
        lines.push(describe_failure(failure, is_repeat));
    }
    let passes = outcomes.len() - failures.len();
    lines.push(format!(
        "{passes} of {} comparisons passed.",
        outcomes.len()
    ));

    let passed = failures.is_empty();
    let json = json!({"passed": passed, "cases": outcomes});
    if let Some(out) = out {
        out.write_json(OUTCOMES_FILE, &json)?;
    }
    let text = lines.join("\n");
    Ok(Report { json, text, passed })
}

fn check_table(outcomes: &[CheckOutcome]) -> String {
    let mut groups = BTreeMap::<[&str; 3], Vec<&CheckOutcome>>::new();
    for outcome in outcomes {
        let names = [outcome.op, &outcome.backend, &outcome.against];
        groups.entry(names).or_default().push(outcome);
    }
    let share_of_tolerance =
        |outcome: &&CheckOutcome| outcome.error / outcome.tolerance.max(f32::MIN_POSITIVE);
    let row = |(names, outcomes): ([&str; 3], Vec<&CheckOutcome>)| {
        let passes = outcomes.iter().filter(|outcome| outcome.passed).count();
        let largest_share = outcomes.iter().map(share_of_tolerance).fold(0.0, f32::max);
        let mut cells = names.map(String::from).to_vec();
        cells.push(format!("{passes}/{}", outcomes.len()));
        cells.push(if largest_share > MAX_SHOWN_EXCESS {
            "beyond".into()
        } else {
            percent(largest_share.into())
        });
        cells
    };
    let header = [
        "Operation",
        "Backend",
        "Against",
        "passed",
        "most of a tolerance",
    ];
    table(&header, 3, groups.into_iter().map(row))
}

/// A cause that `is_repeat` is cut to its first line, since a compiler's messages are long.
fn describe_failure(outcome: &CheckOutcome, is_repeat: bool) -> String {
    let CheckOutcome {
        op,
        shape,
        backend,
        against,
        error,
        tolerance,
        reason,
        worst,
        ..
    } = outcome;
    let worst = match worst.split_once('\n') {
        Some((first_line, _)) if is_repeat => first_line,
        _ => worst,
    };
    let heading = format!("FAILED {op} on {backend} against {against} ({shape})");
    if *reason == CheckOutcome::DID_NOT_RUN {
        return format!("{heading}\n  It did not run: {worst}");
    }
    if *error == f32::MAX {
        return format!("{heading}\n  {worst}");
    }
    format!(
        "{heading}\n  {worst}\n  The error is {error:.1e}, and {tolerance:.1e} is allowed: {reason}."
    )
}
