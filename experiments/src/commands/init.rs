//! `twinfer init`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use serde_json::json;

use crate::error::{Error, Result};
use crate::report::Report;

pub(super) fn run(path: &Path) -> Result<Report> {
    File::create_new(path)
        .and_then(|mut file| file.write_all(include_bytes!("init.toml")))
        .map_err(|cause| Error::io("make a new file", path, cause))?;
    let name = path.display();
    let text = format!("Wrote {name}. Edit it, and then: twinfer simulate {name}");
    Ok(Report::new(json!({"scenario": path}), text))
}
