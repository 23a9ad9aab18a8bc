//! What a scenario has that the runs of its own model, GPU and engine had not. Each is a noun phrase.

use twinfer_model::EngineVersion;
use twinfer_sim::MeasuredGroup;

/// A context counts as measured up to this many times the longest that was.
const CONTEXT_REACH: f64 = 1.5;
/// The same for the requests that run at once.
const LOAD_REACH: u32 = 4;

/// What changes the kernels that run, or their speed. `newest` is the engine's newest version that was measured.
pub(super) fn unlike_kernels(
    measured: &MeasuredGroup,
    wanted: &MeasuredGroup,
    newest: Option<EngineVersion>,
) -> Vec<String> {
    let mut unlike = wanted.features.clone();
    unlike.retain(|feature| !measured.features.contains(feature));
    for format in &wanted.formats {
        if !measured.formats.contains(format) {
            unlike.push(format!("{format} weights"));
        }
    }
    if !reaches_context(measured, wanted) {
        unlike.push(format!("requests of {} tokens", wanted.longest_context));
    }
    if let Some(newest) = newest {
        let [version, _] = versions_by_speed(wanted, newest);
        let [first, last] = versions_by_speed(measured, newest);
        if !(first..=last).contains(&version) {
            unlike.push(format!("the speed of version {version}"));
        }
    }
    unlike
}

/// What changes only the sizes that they run at.
pub(super) fn unlike_sizes(
    measured: &MeasuredGroup,
    wanted: &MeasuredGroup,
    peak_running: u32,
) -> Vec<String> {
    let mut unlike = Vec::new();
    for size in &wanted.tensor_parallel_sizes {
        if !measured.tensor_parallel_sizes.contains(size) {
            unlike.push(format!("TP{size}"));
        }
    }
    if measured
        .most_clients
        .is_some_and(|clients| peak_running > clients.saturating_mul(LOAD_REACH))
    {
        unlike.push(format!("{peak_running} requests at once"));
    }
    unlike
}

pub(super) fn reaches_context(measured: &MeasuredGroup, wanted: &MeasuredGroup) -> bool {
    f64::from(wanted.longest_context) <= CONTEXT_REACH * f64::from(measured.longest_context)
}

/// A group's first and last version. One that is not stated, or is later than the newest, has the newest's speed.
fn versions_by_speed(group: &MeasuredGroup, newest: EngineVersion) -> [EngineVersion; 2] {
    [group.versions.first(), group.versions.last()]
        .map(|version| version.map_or(newest, |&stated| stated.min(newest)))
}
