//! `twinfer import`.

use std::path::Path;

use crate::error::{Locate, Result};
use crate::import;
use crate::input::{MAX_DATA_MIB, read_stdin};
use crate::report::{self, Report};

pub(super) fn run(file: &Path) -> Result<Report> {
    let imported = if file == Path::new("-") {
        import::from_text(&read_stdin(MAX_DATA_MIB)?).at("standard input")?
    } else {
        import::from_file(file)?
    };
    for warning in &imported.warnings {
        tracing::warn!("{warning}");
    }
    Ok(report::import(&imported))
}
