//! The files that make up each kind of result.

use std::collections::HashMap;
use std::path::Path;

use serde_json::value::RawValue;

/// The file in which results keep their scenario. It is no name that users give their own.
pub(crate) const RESOLVED_SCENARIO_FILE: &str = "resolved-scenario.toml";
/// A profile is of use by itself, so it is part of no result, and none removes it.
pub(crate) const PROFILE_FILE: &str = "profile.toml";
const PAGE_FILE: &str = "report.html";
const RECORDING_FILE: &str = "recording.json";

const RUN_FILES: [&str; 7] = [
    "requests.csv",
    "steps.csv",
    "timeline.json",
    "compare.json",
    RECORDING_FILE,
    RESOLVED_SCENARIO_FILE,
    PAGE_FILE,
];
const RUN_PLOTS: [&str; 3] = ["latency", "prompt-tokens", "compare"];
/// A run has these for each worker group.
const GROUP_PLOTS: [&str; 5] = ["load", "memory", "step-time", "pools", "links"];
const GROUP_PREFIXES: [&str; 3] = ["", "prefill-", "decode-"];
const SWEEP_PLOTS: [&str; 9] = [
    "pareto",
    "hit-rate",
    "attainment",
    "goodput",
    "p99-ttft",
    "p99-tpot",
    "p99-e2el",
    "mean-e2el",
    "classes",
];
const VALIDATION_PLOTS: [&str; 3] = ["tpot", "ttft", "throughput"];

/// What a command writes under `--out`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ResultKind {
    /// On either twin or through HTTP, and a comparison's too.
    Run,
    Plan,
    Sweep,
    Validation,
    KernelBench,
}

impl ResultKind {
    pub(super) const ALL: [Self; 5] = [
        Self::Run,
        Self::Plan,
        Self::Sweep,
        Self::Validation,
        Self::KernelBench,
    ];

    /// The file that comes last and goes first, so that a folder which has it holds the whole result.
    pub(crate) fn main_file(self) -> &'static str {
        match self {
            Self::Run => "summary.json",
            Self::Plan => "plan.json",
            Self::Sweep => "sweep.json",
            Self::Validation => "validation.json",
            Self::KernelBench => "bench.json",
        }
    }

    /// Every file that such a result may have, the main one first.
    pub(crate) fn files(self) -> Vec<String> {
        let (files, plots): (&[&str], &[&str]) = match self {
            Self::Run => (&RUN_FILES, &RUN_PLOTS),
            Self::Plan => (&[RESOLVED_SCENARIO_FILE], &[]),
            Self::Sweep => (&["points.csv", PAGE_FILE], &SWEEP_PLOTS),
            Self::Validation => (&[PAGE_FILE], &VALIDATION_PLOTS),
            Self::KernelBench => (&[], &["bench"]),
        };
        let mut names = vec![self.main_file().to_owned()];
        names.extend(files.iter().map(|&name| name.into()));
        names.extend(plots.iter().map(|plot| format!("{plot}.svg")));
        if self == Self::Run {
            for prefix in GROUP_PREFIXES {
                names.extend(GROUP_PLOTS.map(|plot| format!("{prefix}{plot}.svg")));
            }
        }
        names
    }

    /// The files of such a result that `folder` holds, the main one first. Without that one there is no result, and
    /// files with the other names may be the user's.
    pub(super) fn files_in(self, folder: &Path) -> Vec<String> {
        let fields = fields_of(&folder.join(self.main_file()));
        let is_there = |&field: &&str| fields.contains_key(field);
        if !self.own_fields().iter().all(is_there) {
            return Vec::new();
        }
        let mut names = self.files();
        names.retain(|name| folder.join(name).is_file());
        if self == Self::Run {
            let kind = fields.get("kind").map(|kind| kind.get());
            match kind.and_then(|json| serde_json::from_str(json).ok()) {
                Some("measured") => {}
                Some("simulated") => names.retain(|name| name != RECORDING_FILE),
                _ => names.clear(),
            }
        }
        names
    }

    /// The fields that tell such a result's main file from another tool's of that name.
    fn own_fields(self) -> &'static [&'static str] {
        match self {
            Self::Run => &["format", "completed"],
            Self::Plan => &["format", "weights_gib"],
            Self::Sweep => &["format", "points"],
            Self::Validation => &["format", "rows"],
            Self::KernelBench => &["cases"],
        }
    }

    /// Whether each has a page, of which a folder has room for one.
    pub(super) fn shares_page_with(self, other: Self) -> bool {
        let has_page = |kind: Self| kind.files().iter().any(|name| name == PAGE_FILE);
        has_page(self) && has_page(other)
    }
}

/// The top-level fields of a JSON object. Anything else has none, and a pipe is left unread.
fn fields_of(path: &Path) -> HashMap<String, Box<RawValue>> {
    if !path.is_file() {
        return HashMap::new();
    }
    let bytes = std::fs::read(path).unwrap_or_default();
    serde_json::from_slice(&bytes).unwrap_or_default()
}
