//! The files and folders that measured runs come in.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use super::measurement::{Measurement, RowId};
use super::table::{CORRECTION_COLUMNS, Corrections};
use super::{bench_results, table};
use crate::error::{Error, Locate, Result};
use crate::input::{CsvTable, Inputs, MAX_DATA_MIB, read_text};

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
    let mut seen = SeenFiles::default();
    let mut inputs = Inputs::default();
    inputs.keep();
    for path in paths {
        if !path.is_dir() && !bench_results::is_result_file(path) {
            seen.add(path)?;
            let text = read_text(path, MAX_DATA_MIB)?;
            rows.extend(table::read(&text, corrections).at(path.display())?);
            continue;
        }
        let mut results = bench_results::read(path, scenario, &inputs)?;
        let files = results.iter().flat_map(|result| &result.result_file);
        // A file may hold several runs.
        for file in BTreeSet::from_iter(files) {
            seen.add(file)?;
        }
        if paths.len() > 1 {
            results.iter_mut().for_each(add_folder_to_id);
        }
        rows.extend(results);
    }
    Ok(rows)
}

/// The files of different folders often have the same name.
fn add_folder_to_id(result: &mut Measurement) {
    if let Some(file) = &result.result_file {
        let with_folder = file.with_file_name(result.id.to_string());
        result.id = RowId::Text(with_folder.display().to_string());
    }
}

/// Runs that came twice would weigh double in the errors and in a fit.
#[derive(Default)]
struct SeenFiles(HashSet<PathBuf>);

impl SeenFiles {
    fn add(&mut self, file: &Path) -> Result<()> {
        // A pipe has no canonical path.
        let canonical = file.canonicalize().unwrap_or_else(|_| file.into());
        if !self.0.insert(canonical) {
            let message = format!("{} is given twice; name it once", file.display());
            return Err(Error::malformed(message));
        }
        Ok(())
    }
}
