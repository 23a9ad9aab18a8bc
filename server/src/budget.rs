//! Memory that requests share.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Bytes of a [`ByteBudget`], which go back to it when this is dropped.
pub(crate) type Reservation = OwnedSemaphorePermit;

/// A number of bytes, given out in the order in which they are asked for. Whoever asks for more than all gets all.
pub(crate) struct ByteBudget {
    free: Arc<Semaphore>,
    total: u32,
}

impl ByteBudget {
    pub(crate) fn new(total: u32) -> Self {
        Self {
            free: Arc::new(Semaphore::new(total as usize)),
            total,
        }
    }

    pub(crate) async fn reserve(&self, bytes: usize) -> Reservation {
        let reserved = self
            .free
            .clone()
            .acquire_many_owned(self.at_most_all(bytes));
        reserved.await.expect("the semaphore is never closed")
    }

    pub(crate) fn try_reserve(&self, bytes: usize) -> Option<Reservation> {
        let reserved = self
            .free
            .clone()
            .try_acquire_many_owned(self.at_most_all(bytes));
        reserved.ok()
    }

    fn at_most_all(&self, bytes: usize) -> u32 {
        bytes.min(self.total as usize) as u32
    }
}
