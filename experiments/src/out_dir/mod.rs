//! Writing results so that no file is seen half done, no folder mixes two results of one kind, and no input is lost.

mod folder;
mod pending_file;
mod result_kind;
mod staged;

pub use folder::OutDir;
pub(crate) use result_kind::{PROFILE_FILE, RESOLVED_SCENARIO_FILE, ResultKind};
pub(crate) use staged::StagedResult;
