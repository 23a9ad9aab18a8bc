//! The `[report]` table.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct ReportSettings {
    /// Whether a simulation's summary gets an `interval`.
    pub(super) interval: Option<bool>,
}
