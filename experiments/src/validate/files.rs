//! The files and folders that measured runs come in.

use std::collections::HashSet;
use std::path::Path;

use super::measurement::{Measurement, RowId};
use super::table::{CORRECTION_COLUMNS, Corrections};
use super::{bench_results, table};
use crate::error::{Locate, Result};
use crate::input::{CsvTable, MAX_DATA_MIB, read_text};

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

    let ids: HashSet<String> = rows.iter().map(|row| row.id.to_string()).collect();
    let unmatched: Vec<&str> = corrections.ids().filter(|&id| !ids.contains(id)).collect();
    if let Some(example) = unmatched.iter().min() {
        let count = unmatched.len();
        let file = path.display();
        tracing::warn!("no row has {count} of the ids in {file}, such as `{example}`");
    }
    Ok(rows)
}

fn read_corrected(
    paths: &[&Path],
    scenario: Option<&str>,
    corrections: &Corrections,
) -> Result<Vec<Measurement>> {
    let mut rows = Vec::new();
    for path in paths {
        rows.extend(if path.is_dir() || bench_results::is_result_file(path) {
            let mut results = bench_results::read(path, scenario)?;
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
