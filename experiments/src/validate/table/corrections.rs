//! A table that mends cells of other tables, so that those can stay as they were published.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};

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
    /// The ids of the rows that were read so far, and the plain names of the columns.
    seen_ids: RefCell<HashSet<String>>,
    seen_columns: RefCell<HashSet<String>>,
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
            ..Self::default()
        })
    }

    /// The line that corrects a cell, and where in that line the value is.
    pub(super) fn of_cell(&self, id: &str, column: &str) -> Option<(&CsvRow<'a>, usize)> {
        let of_row = self.lines.get(id)?;
        let column = plain_name(column);
        self.seen_ids.borrow_mut().insert(id.into());
        self.seen_columns.borrow_mut().insert(column.clone());
        Some((of_row.get(&column)?, self.value_column))
    }

    /// Sentences on the lines that have had no effect.
    pub(in crate::validate) fn unused(&self) -> Vec<String> {
        let mut ids = BTreeSet::new();
        let mut columns = BTreeSet::new();
        for (id, of_row) in &self.lines {
            if self.seen_ids.borrow().contains(id) {
                columns.extend(
                    of_row
                        .keys()
                        .filter(|&column| !self.seen_columns.borrow().contains(column)),
                );
            } else {
                ids.insert(id);
            }
        }
        let of_ids = ids.first().map(|id| {
            format!(
                "no table's row has {} of its ids, such as `{id}`",
                ids.len()
            )
        });
        let of_column = |column| format!("its column `{column}` is none that is read");
        of_ids
            .into_iter()
            .chain(columns.into_iter().map(of_column))
            .collect()
    }
}
