//! Sums across the ranks of a tensor-parallel group.

use std::sync::Arc;

use super::error::Result;

/// Aborts a group's collectives, from any thread and without waiting.
pub type AbortHandle = Arc<dyn Fn() + Send + Sync>;

/// One rank's end of a group that sums `Numbers`, which are on the host or on a device.
pub trait Collective<Numbers: ?Sized> {
    /// Gives every rank the same sum. All ranks make their all-reduces in the same order.
    fn all_reduce(&self, numbers: &mut Numbers) -> Result<()>;

    /// The group's abort handle. Once the handle has been called no rank waits for another: what is under way fails,
    /// and so does all that follows.
    fn breaker(&self) -> AbortHandle;
}
