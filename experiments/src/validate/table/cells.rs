//! A row's cells by name, as they are after any corrections. A column may be missing, and a cell empty.

use super::corrections::Corrections;
use crate::error::{Error, Locate, Result};
use crate::input::CsvRow;

pub(super) struct Cells<'a> {
    row: &'a CsvRow<'a>,
    pub(super) id: &'a str,
    corrections: &'a Corrections<'a>,
}

impl<'a> Cells<'a> {
    pub(super) fn new(row: &'a CsvRow<'a>, corrections: &'a Corrections<'a>) -> Result<Self> {
        let id = row
            .table
            .find(&["id"])?
            .map_or("", |column| row.text(column));
        Ok(Self {
            row,
            id,
            corrections,
        })
    }

    /// What `read` makes of a cell. `None` if the cell is empty.
    pub(super) fn read<T>(
        &self,
        name: &str,
        read: impl Fn(&'a CsvRow<'a>, usize) -> Result<T>,
    ) -> Result<Option<T>> {
        let read_if_filled = |row: &'a CsvRow<'a>, column: Option<usize>| {
            row.filled(column)
                .map(|column| read(row, column))
                .transpose()
        };
        match self.corrections.of_cell(self.id, name) {
            Some((line, column)) => read_if_filled(line, Some(column)).at("its corrections"),
            None => read_if_filled(self.row, self.row.table.find(&[name])?),
        }
    }

    pub(super) fn has_column(&self, name: &str) -> Result<bool> {
        Ok(self.row.table.find(&[name])?.is_some())
    }

    pub(super) fn text(&self, name: &str) -> Result<&'a str> {
        let text = self.read(name, |row, column| Ok(row.text(column)))?;
        Ok(text.unwrap_or_default())
    }

    pub(super) fn word(&self, name: &str) -> Result<String> {
        Ok(self.text(name)?.to_lowercase())
    }

    pub(super) fn count(&self, name: &str) -> Result<Option<u32>> {
        self.read(name, CsvRow::integer)
    }

    pub(super) fn positive(&self, name: &str) -> Result<Option<f64>> {
        self.read(name, |row, column| match row.number(column)? {
            number if number > 0.0 => Ok(number),
            _ => Err(cell_error(row, column, "is not above 0")),
        })
    }

    pub(super) fn switch(&self, name: &str) -> Result<Option<bool>> {
        self.read(name, |row, column| {
            match row.text(column).to_lowercase().as_str() {
                "true" | "yes" | "on" | "1" => Ok(true),
                "false" | "no" | "off" | "0" => Ok(false),
                _ => Err(cell_error(row, column, "is neither true nor false")),
            }
        })
    }

    /// The dotted keys that these columns set, with their values.
    pub(super) fn keyed_counts(
        &self,
        columns: &[(&str, &'static str)],
    ) -> Result<Vec<(&'static str, u32)>> {
        let mut counts = Vec::new();
        for &(name, key) in columns {
            if let Some(count) = self.count(name)? {
                counts.push((key, count));
            }
        }
        Ok(counts)
    }
}

fn cell_error(row: &CsvRow, column: usize, problem: &str) -> Error {
    row.error(
        column,
        &format!("{problem}; correct it, or leave the cell empty"),
    )
}
