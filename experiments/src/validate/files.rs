//! The files and folders that measured runs come in.

use std::collections::HashSet;
use std::path::Path;

use super::measurement::{Measurement, RowId};
use super::table::{CORRECTION_COLUMNS, Corrections};
use super::{bench_results, table};
use crate::error::{Error, Locate, Result};
use crate::input::{CsvTable, Inputs, MAX_DATA_MIB, absolute, read_text};

pub(super) fn read(
    paths: &[&Path],
    scenario: Option<&str>,
    corrections: Option<&Path>,
) -> Result<Vec<Measurement>> {
    let Some(path) = corrections else {
        return read_corrected(paths, scenario, &Corrections::default());
    };
    let text = read_text(path, MAX_DATA_MIB)?;
    let table = CsvTable::new(&text, &CORRECTION_COLUMNS).at(path.display())?;
    let corrections = Corrections::read(&table).at(path.display())?;
    let rows = read_corrected(paths, scenario, &corrections)?;

    for unused in corrections.unused() {
        tracing::warn!("{}: {unused}", path.display());
    }
    Ok(rows)
}

fn read_corrected(
    paths: &[&Path],
    scenario: Option<&str>,
    corrections: &Corrections,
) -> Result<Vec<Measurement>> {
    let mut rows = Vec::new();
    let mut seen = HashSet::new();
    let mut inputs = Inputs::default();
    inputs.keep();
    for path in paths {
        if !seen.insert(absolute(path)?) {
            return Err(Error::malformed(format!(
                "{} is given twice; name it once",
                path.display()
            )));
        }
        rows.extend(if path.is_dir() || bench_results::is_result_file(path) {
            let mut results = bench_results::read(path, scenario, &inputs)?;
            // The files of different folders often have the same name.
            if paths.len() > 1 && path.is_dir() {
                for result in &mut results {
                    result.id = RowId::Text(path.join(result.id.to_string()).display().to_string());
                }
            }
            results
        } else {
            table::read(&read_text(path, MAX_DATA_MIB)?, corrections).at(path.display())?
        });
    }
    Ok(rows)
}
