//! A report, and how its numbers are written.

use serde_json::Value;

use super::table::Table;

/// What there is to say of a result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// For scripts.
    pub json: Value,
    /// For a terminal.
    pub text: String,
    /// False if a check failed.
    pub passed: bool,
}

impl Report {
    pub(crate) fn new(json: Value, text: String) -> Self {
        let passed = true;
        Self { json, text, passed }
    }
}

/// The text of a [`Table`].
pub(super) fn table(
    header: &[&str],
    label_columns: usize,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    Table::new(header, label_columns, rows).to_text()
}

/// A share as a whole percentage.
pub(super) fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// To at least three digits.
pub(super) fn readable(value: f64) -> String {
    format!("{value:.*}", decimals_for(value))
}

/// What it takes to write `value` to three digits, but at most two.
pub(super) fn decimals_for(value: f64) -> usize {
    match value.abs() {
        100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    }
}

/// In the currency of the user's prices, to at least two digits.
pub(super) fn money(amount: f64) -> String {
    let leading_zeros = (-amount.log10()).floor().max(0.0) as usize;
    format!("{amount:.*}", 2 + leading_zeros)
}
