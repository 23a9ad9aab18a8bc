//! Turns what starts a vLLM or SGLang server, or what that has logged, into a scenario's settings.
//!
//! ```
//! let imported = twinfer::import::from_text("vllm serve Qwen/Qwen3-32B -tp 2 --port 8000")?;
//! assert_eq!(imported.ignored, ["--port"]);
//! let scenario = twinfer::ScenarioBuilder::from_toml(&imported.to_toml())?.build()?;
//! assert_eq!(scenario.num_gpus(), 2);
//! # Ok::<(), twinfer::Error>(())
//! ```

mod container;
mod deployment;
mod drafts;
mod implied;
mod invocation;
mod log;
mod proxy;
mod script;
mod server;
mod shell;
mod significance;
mod yaml;

use std::path::Path;

use indexmap::IndexSet;
use toml::Table;

use self::invocation::Script;
use self::server::ServerSettings;
use crate::error::{Error, Locate, Result};
use crate::input::{MAX_DATA_MIB, MAX_SETTINGS_MIB, read_text};

/// A server's settings, in a scenario's terms.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Imported {
    /// Dotted keys and their values. The GPU, the workload and the SLO are seldom among them.
    pub settings: Table,
    /// The server's flags that set nothing, without their values.
    pub ignored: Vec<String>,
    /// What may make a simulation differ from that server.
    pub warnings: Vec<String>,
}

impl Imported {
    /// The text of a scenario file with these settings.
    pub fn to_toml(&self) -> String {
        let mut sections = Table::new();
        for (dotted, value) in &self.settings {
            let (section, key) = dotted.split_once('.').unwrap_or_default();
            if let Some(table) = sections
                .entry(section)
                .or_insert(Table::new().into())
                .as_table_mut()
            {
                table.insert(key.into(), value.clone());
            }
        }
        sections.to_string()
    }
}

/// Reads a shell script or a command, a `--config` file, a file of Docker Compose or Kubernetes, or a start-up log.
/// Nothing is run, and no model is read.
pub fn from_file(path: impl AsRef<Path>) -> Result<Imported> {
    let path = path.as_ref();
    let text = read_text(path, MAX_DATA_MIB)?;
    import(&text, path.parent().unwrap_or(Path::new(""))).at(path.display())
}

/// The same from its text. A `--config` file that it names is looked for in the working directory.
pub fn from_text(text: &str) -> Result<Imported> {
    import(text, Path::new(""))
}

fn import(text: &str, folder: &Path) -> Result<Imported> {
    let Script {
        servers,
        router,
        mut warnings,
    } = read_any_kind(text)?;
    let read_server = |invocation: invocation::Invocation| match invocation.line {
        Some(line) => ServerSettings::new(invocation, folder).at(format_args!("line {line}")),
        None => ServerSettings::new(invocation, folder),
    };
    let servers = servers
        .into_iter()
        .map(read_server)
        .collect::<Result<Vec<_>>>()?;
    let settings = deployment::settings(&servers, router, &mut warnings)?;
    let ignored =
        IndexSet::<_>::from_iter(servers.iter().flat_map(|server| &server.ignored).cloned());
    let warnings = IndexSet::<_>::from_iter(
        warnings
            .into_iter()
            .chain(servers.into_iter().flat_map(|server| server.warnings)),
    );
    Ok(Imported {
        settings,
        ignored: Vec::from_iter(ignored),
        warnings: Vec::from_iter(warnings),
    })
}

/// It has at least one server.
fn read_any_kind(text: &str) -> Result<Script> {
    if let Some(script) = log::read(text) {
        return Ok(script);
    }
    let nothing = || {
        Error::malformed(
            "it has no `vllm serve` or SGLang command, no key of a --config file, and none of the lines in which a log gives \
             the server's arguments; import one of those, and a log from its first line on",
        )
    };
    // Only a log is that long.
    if text.len() as u64 > MAX_SETTINGS_MIB << 20 {
        return Err(nothing());
    }
    let text = &without_fences(text);
    if let Some(script) = yaml::read(text)? {
        return Ok(script);
    }
    match script::read(text) {
        Ok(script) if !script.servers.is_empty() => Ok(script),
        Ok(_) => Err(yaml::syntax_error(text).unwrap_or_else(nothing)),
        Err(error) => Err(yaml::syntax_error(text).unwrap_or(error)),
    }
}

/// Those of Markdown, which come with what is pasted. Every line keeps its number, and ends as on Unix.
fn without_fences(text: &str) -> String {
    let lines = text.lines().flat_map(|line| line.split('\r'));
    Vec::from_iter(lines.map(|line| if line.starts_with("```") { "" } else { line })).join("\n")
}
