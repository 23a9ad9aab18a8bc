//! A table that mends cells of other tables, so that those can stay as they were published.

use std::collections::HashMap;

use crate::error::Result;
use crate::input::{CsvRow, CsvTable, plain_name};

/// The columns of a table of corrections.
pub(in crate::validate) const CORRECTION_COLUMNS: [&[&str]; 3] = [&["id"], &["column"], &["value"]];

/// Each line gives a new `value` to one `column` of the row with its `id`.
#[derive(Default)]
pub(in crate::validate) struct Corrections<'a> {
    /// By the id, and then by the column's plain name.
    lines: HashMap<String, HashMap<String, CsvRow<'a>>>,
    value_column: usize,
}

impl<'a> Corrections<'a> {
    pub(in crate::validate) fn read(table: &'a CsvTable<'a>) -> Result<Self> {
        let id = table.column(&["id"])?;
        let column = table.column(&["column"])?;
        let mut lines = HashMap::<String, HashMap<String, CsvRow>>::new();
        table.rows(|line| {
            let of_row = lines.entry(line.text(id).into()).or_default();
            match of_row.insert(plain_name(line.text(column)), line.clone()) {
                Some(earlier) => {
                    let problem = format!(
                        "of this id is corrected in line {} too; remove one",
                        earlier.line
                    );
                    Err(line.error(column, &problem))
                }
                None => Ok(()),
            }
        })?;
        let value_column = table.column(&["value"])?;
        Ok(Self {
            lines,
            value_column,
        })
    }

    /// The line that corrects a cell, and where in that line the value is.
    pub(super) fn of_cell(&self, id: &str, column: &str) -> Option<(&CsvRow<'a>, usize)> {
        let line = self.lines.get(id)?.get(&plain_name(column))?;
        Some((line, self.value_column))
    }

    /// The ids of the rows that it mends.
    pub(in crate::validate) fn ids(&self) -> impl Iterator<Item = &str> {
        self.lines.keys().map(String::as_str)
    }
}
