use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;

use crate::report::Report;

pub(super) fn run(path: &Path) -> Result<Report> {
    let name = path.display();
    File::create_new(path)
        .and_then(|mut file| file.write_all(include_bytes!("init.toml")))
        .with_context(|| format!("cannot make a new file {name}"))?;
    Ok(Report::new(
        json!({"scenario": path}),
        format!("Wrote {name}. Edit it, and then: twinfer simulate {name}"),
    ))
}
