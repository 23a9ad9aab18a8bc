use std::sync::Arc;

use super::Result;

/// Aborts a group's collectives, from any thread and without waiting.
pub type AbortHandle = Arc<dyn Fn() + Send + Sync>;

/// One rank's end of a group that sums `Numbers`, which are on the host or on a device.
pub trait Collective<Numbers: ?Sized> {
    /// Gives every rank the same sum. All ranks call it in the same order.
    fn all_reduce(&self, numbers: &mut Numbers) -> Result<()>;

    /// Once it has been called no rank waits for another: what is under way fails, and so does all that follows.
    fn breaker(&self) -> AbortHandle;
}
