//! `twinfer init`.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use serde_json::json;

use crate::error::{Error, Result};
use crate::report::Report;
use crate::terminal::{printable_line, shell_path};

pub(super) fn run(path: &Path) -> Result<Report> {
    let mut file =
        File::create_new(path).map_err(|cause| Error::io("make a new file", path, cause))?;
    if let Err(cause) = file.write_all(include_bytes!("init.toml")) {
        // Half a scenario would pass for a whole one, and would stand in the way of another try.
        let _ = fs::remove_file(path);
        return Err(Error::io("write", path, cause));
    }
    let text = format!(
        "Wrote {}. Edit it, and then: twinfer simulate {}",
        printable_line(path.display()),
        shell_path(path)
    );
    Ok(Report::new(json!({"scenario": path}), text))
}
