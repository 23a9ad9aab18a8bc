//! A report, and the tables in its text.

use comfy_table::{CellAlignment, Table, presets};
use serde_json::Value;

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

/// A table whose first `label_columns` hold words, and the rest numbers.
pub(super) fn table(
    header: &[&str],
    label_columns: usize,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::UTF8_BORDERS_ONLY)
        .set_header(header)
        .add_rows(rows);
    for column in table.column_iter_mut().skip(label_columns) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.to_string()
}

/// A share as a whole percentage.
pub(super) fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}
