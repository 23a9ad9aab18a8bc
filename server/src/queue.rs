//! The bound on the requests that run or wait. Each choice of a response counts as one.

use std::sync::Arc;

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::api_error::ApiError;

pub(crate) struct QueueSlots {
    free: Arc<Semaphore>,
    total: u32,
}

impl QueueSlots {
    pub(crate) fn new(total: u32) -> Self {
        Self {
            free: Arc::new(Semaphore::new(total as usize)),
            total,
        }
    }

    /// A request has one from before its body is read.
    pub(crate) fn take_one(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        self.take(1)
    }

    /// Makes a request's one slot into one for each of its choices.
    pub(crate) fn extend(
        &self,
        slots: &mut OwnedSemaphorePermit,
        num_choices: usize,
    ) -> Result<(), ApiError> {
        if num_choices > self.total as usize {
            return Err(ApiError::bad_request(format_args!(
                "the prompts and n make {num_choices} choices, and --max-requests is {}; send fewer at once",
                self.total
            )));
        }
        if num_choices > 1 {
            slots.merge(self.take(num_choices as u32 - 1)?);
        }
        Ok(())
    }

    fn take(&self, count: u32) -> Result<OwnedSemaphorePermit, ApiError> {
        let taken = self.free.clone().try_acquire_many_owned(count);
        taken.map_err(|_| {
            ApiError::new(
                StatusCode::TOO_MANY_REQUESTS,
                "the queue is full; try again later",
            )
        })
    }

    /// Waits for every request to end, and lets no new one in from now on.
    pub(crate) async fn drain(&self) {
        if let Ok(every_slot) = self.free.acquire_many(self.total).await {
            every_slot.forget();
        }
    }
}
