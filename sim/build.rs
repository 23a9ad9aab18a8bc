//! Turns the built-in profiles into JSON. Every command begins by reading one, and TOML is slow to read.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

const FOLDER: &str = "profiles";
/// The tables that all built-in profiles share: `[versions]` and `[track_record]`.
const SHARED_TABLES: &str = "serving.toml";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={FOLDER}");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let shared_tables = fs::read_to_string(Path::new(FOLDER).join(SHARED_TABLES))?;
    for entry in fs::read_dir(FOLDER)? {
        let entry = entry?;
        let name = PathBuf::from(entry.file_name());
        if name.extension() != Some("toml".as_ref()) || name == Path::new(SHARED_TABLES) {
            continue;
        }
        let text = fs::read_to_string(entry.path())? + "\n" + &shared_tables;
        let profile: toml::Table = text
            .parse()
            .map_err(|error| format!("{}: {error}", name.display()))?;
        let json = serde_json::to_string(&profile)?;
        fs::write(out_dir.join(name.with_extension("json")), json)?;
    }
    Ok(())
}
