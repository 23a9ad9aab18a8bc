//! Long work for a request, off the HTTP thread, which ends early once nobody waits for it.

use std::sync::{Arc, Weak};
use std::time::Instant;

use axum::http::StatusCode;

use crate::api_error::ApiError;
use crate::budget::ByteBudget;

/// The most jobs that one lane runs at once.
const MAX_THREADS: u32 = 8;

/// Runs jobs of one kind, as many at once as their sizes allow. A job waits only for others in its own lane.
pub(crate) struct Lane {
    budget: ByteBudget,
    /// What the smallest job counts as, which bounds the threads.
    min_job_bytes: usize,
}

impl Lane {
    pub(crate) fn new(bytes: u32) -> Self {
        Self {
            budget: ByteBudget::new(bytes),
            min_job_bytes: (bytes / MAX_THREADS) as usize,
        }
    }

    /// Dropping the future, as a hang-up does, ends the job at its next [`Interest::check`].
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        job: impl FnOnce(Interest) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let reservation = self.budget.reserve(bytes.max(self.min_job_bytes)).await;
        let waiter = Arc::new(());
        let interest = Interest {
            waiter: Arc::downgrade(&waiter),
            deadline: None,
        };
        let thread = tokio::task::spawn_blocking(move || {
            let _until_the_job_ends = reservation;
            job(interest)
        });
        let result = thread.await;
        result.map_err(|panic| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, panic))?
    }
}

/// Tells a job whether its result is still wanted.
pub(crate) struct Interest {
    waiter: Weak<()>,
    /// A request's time-out is in its body, so the job that parses the body sets this.
    pub(crate) deadline: Option<Instant>,
}

impl Interest {
    /// An error if the client has hung up, or its time-out has passed.
    pub(crate) fn check(&self) -> Result<(), ApiError> {
        let is_overdue = self.deadline.is_some_and(|time| time <= Instant::now());
        if is_overdue || self.waiter.strong_count() == 0 {
            return Err(ApiError::timed_out());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_job_that_nobody_waits_for_is_told_so_and_holds_its_lane_until_it_ends() {
        let lane = Lane::new(80);
        let (go_on, told_to_go_on) = channel();
        let (report, reported) = channel();
        let job = move |interest: Interest| {
            told_to_go_on.recv().unwrap();
            report.send(interest.check().is_ok()).unwrap();
            Ok(())
        };
        assert!(lane.run(80, job).now_or_never().is_none());
        assert!(lane.budget.try_reserve(1).is_none());
        go_on.send(()).unwrap();
        assert_eq!(reported.recv(), Ok(false));
        assert!(lane.run(80, |interest| interest.check()).await.is_ok());
    }
}
