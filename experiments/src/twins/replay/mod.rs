//! Feeding recorded calls to a fresh scheduler, to see whether it decides the same.

mod recording;
mod vllm;
mod vllm_driver;

use std::path::Path;

pub use recording::{Mismatch, RunRecording};
use serde_json::Value;
pub use vllm::VllmReplay;
pub use vllm_driver::VllmStep;

use crate::error::{Error, Locate, Result};
use crate::input::{MAX_DATA_MIB, read_text};
use crate::scenario::Registry;

/// What [`replay`] found, by the kind of file.
#[derive(Debug)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "a replay gives one")]
pub enum Replay {
    /// Steps that were recorded from vLLM's scheduler.
    Vllm(VllmReplay),
    /// The `recording.json` of a real run, and the first decision that differs now.
    Run(RunRecording, Option<Mismatch>),
}

/// Plays a recording under the policies that it names, or else under `other_policy`.
pub fn replay(
    file: impl AsRef<Path>,
    other_policy: Option<&str>,
    registry: &Registry,
) -> Result<Replay> {
    let file = file.as_ref();
    let text = read_text(file, MAX_DATA_MIB)?;
    replay_text(&text, other_policy, registry).at(file.display())
}

fn replay_text(text: &str, other_policy: Option<&str>, registry: &Registry) -> Result<Replay> {
    let json: Value = serde_json::from_str(text).map_err(Error::malformed)?;
    if json.get("workers").is_none() {
        return Ok(Replay::Vllm(vllm::replay(json, other_policy, registry)?));
    }
    let recording = RunRecording::from_json(json)?;
    let mismatch = recording.replay(other_policy, registry)?;
    Ok(Replay::Run(recording, mismatch))
}
