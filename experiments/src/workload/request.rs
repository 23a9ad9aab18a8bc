//! A request as a trace or a random draw gives it.

use std::sync::Arc;

use twinfer_scheduler::{Image, SharedPrefix};

/// A request before a client sends it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct UnsentRequest {
    /// When it is due, in seconds.
    pub(super) due_s: f64,
    pub(super) input_len: u32,
    pub(super) output_len: u32,
    pub(super) priority: i32,
    pub(super) prefix: Option<SharedPrefix>,
    pub(super) images: Option<Arc<Vec<Image>>>,
}
