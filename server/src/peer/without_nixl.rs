//! What takes the place of `nixl.rs` in a build without the feature `nixl`. No agent can be made.

use twinfer_engine::{PoolLayout, ReadPiece};

const LACKS_NIXL: &str =
    "this twinfer was built without NIXL; build it with --features nixl, as docs/clusters.md says";

/// Why this program cannot use NIXL.
pub fn check_nixl() -> Result<(), String> {
    Err(LACKS_NIXL.into())
}

pub(crate) enum Agent {}

pub(super) enum PostedRead {}

impl Agent {
    pub(super) fn to_be_read(_: &PoolLayout, _: bool) -> Result<Self, String> {
        Err(LACKS_NIXL.into())
    }

    pub(super) fn to_read(_: &PoolLayout, _: bool) -> Result<Self, String> {
        Err(LACKS_NIXL.into())
    }

    pub(super) fn metadata(&self) -> Result<Vec<u8>, String> {
        match *self {}
    }

    pub(super) fn connect(&self, _: &[u8]) -> Result<String, String> {
        match *self {}
    }

    pub(super) fn post(&self, _: &str, _: &[ReadPiece]) -> Result<PostedRead, String> {
        match *self {}
    }

    pub(super) fn has_ended(&self, _: &PostedRead) -> Result<bool, String> {
        match *self {}
    }
}
