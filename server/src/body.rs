//! Reading request bodies, within a bound on the bytes of all of them.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{Mutex, OwnedMutexGuard, OwnedSemaphorePermit};
use tokio::time::timeout;

use crate::api_error::ApiError;
use crate::budget::{ByteBudget, Reservation};
use crate::queue::QueueSlots;
use crate::timeouts::Timeouts;

/// The bodies that are being read or parsed.
const BODIES_BYTES: u32 = 256 << 20;
const MAX_BODY_MIB: usize = 32;
const MAX_BODY_BYTES: usize = MAX_BODY_MIB << 20;
/// What each body may have outside the budget, so that an ordinary one never waits.
const UNCOUNTED_BYTES: usize = 64 << 10;

/// A body, which has its share of the budget for as long as it lives.
#[derive(Default)]
pub(crate) struct ReceivedBody {
    bytes: Vec<u8>,
    reservation: Option<Reservation>,
    overdraft: Option<OwnedMutexGuard<()>>,
}

impl ReceivedBody {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// Bytes count as they arrive, so a client holds no more of the budget than it has sent.
pub(crate) struct BodyReader {
    budget: ByteBudget,
    /// Bodies that fill the budget, each half read, would wait for each other. So one at a time may go over it.
    overdraft: Arc<Mutex<()>>,
    timeouts: Timeouts,
}

impl Default for BodyReader {
    fn default() -> Self {
        Self::new(BODIES_BYTES, Timeouts::default())
    }
}

impl BodyReader {
    fn new(budget_bytes: u32, timeouts: Timeouts) -> Self {
        Self {
            budget: ByteBudget::new(budget_bytes),
            overdraft: Arc::default(),
            timeouts,
        }
    }

    pub(crate) async fn read(&self, body: Body) -> Result<ReceivedBody, ApiError> {
        let read = timeout(self.timeouts.body, self.read_chunks(body)).await;
        read.map_err(|_| too_slow())?
    }

    /// Takes a slot of the queue first, so that a request which would be turned away is not read.
    pub(crate) async fn read_in_turn(
        &self,
        queue: &QueueSlots,
        body: Body,
    ) -> Result<(OwnedSemaphorePermit, ReceivedBody), ApiError> {
        check_stated_size(&body)?;
        let slot = queue.take_one()?;
        Ok((slot, self.read(body).await?))
    }

    async fn read_chunks(&self, body: Body) -> Result<ReceivedBody, ApiError> {
        let mut chunks = body.into_data_stream();
        let mut received = ReceivedBody::default();
        loop {
            let next = timeout(self.timeouts.body_pause, chunks.next()).await;
            let Some(chunk) = next.map_err(|_| too_slow())? else {
                return Ok(received);
            };
            let chunk = chunk.map_err(ApiError::bad_request)?;
            let len = received.bytes.len() + chunk.len();
            if len > MAX_BODY_BYTES {
                return Err(too_large());
            }
            if len > UNCOUNTED_BYTES && received.overdraft.is_none() {
                self.make_room(&mut received, chunk.len()).await;
            }
            received.bytes.extend_from_slice(&chunk);
        }
    }

    async fn make_room(&self, body: &mut ReceivedBody, bytes: usize) {
        tokio::select! {
            biased;
            more = self.budget.reserve(bytes) => match &mut body.reservation {
                Some(reservation) => reservation.merge(more),
                None => body.reservation = Some(more),
            },
            overdraft = self.overdraft.clone().lock_owned() => body.overdraft = Some(overdraft),
        }
    }
}

/// Refuses a body whose header says that it is too large.
fn check_stated_size(body: &Body) -> Result<(), ApiError> {
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    Ok(())
}

fn too_large() -> ApiError {
    let message = format!("the body is over the limit of {MAX_BODY_MIB} MiB");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

fn too_slow() -> ApiError {
    let message = "the body did not arrive in time";
    ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::pin::pin;
    use std::time::Duration;

    use futures_util::{FutureExt, stream};
    use tokio::time::{Instant, sleep};

    use super::*;

    const MIB: usize = 1 << 20;

    /// `count` chunks of `len` bytes, each after a pause.
    fn trickle(count: usize, len: usize, pause: Duration) -> Body {
        let chunk = move |_| async move {
            sleep(pause).await;
            Ok::<_, Infallible>(vec![b' '; len])
        };
        Body::from_stream(stream::iter(0..count).then(chunk))
    }

    fn reader() -> BodyReader {
        BodyReader::new(2 * MIB as u32, Timeouts::default())
    }

    #[tokio::test(start_paused = true)]
    async fn past_the_budget_and_its_one_overdraft_only_a_small_body_is_read() {
        let reader = reader();
        let read = |len| reader.read(vec![b' '; len].into());
        let within = read(2 * MIB).await.unwrap();
        let _overdrawn = read(MIB).await.unwrap();
        let mut waiting = pin!(read(MIB));
        assert!(waiting.as_mut().now_or_never().is_none());
        assert_eq!(read(1000).await.unwrap().bytes().len(), 1000);
        drop(within);
        assert_eq!(waiting.await.unwrap().bytes().len(), MIB);
    }

    #[tokio::test(start_paused = true)]
    async fn bodies_that_fill_the_budget_half_read_all_finish() {
        let reader = reader();
        let read = async || {
            let body = reader.read(trickle(3, MIB, Duration::from_secs(1))).await;
            body.unwrap().bytes().len()
        };
        let lengths = tokio::join!(read(), read(), read());
        assert_eq!(lengths, (3 * MIB, 3 * MIB, 3 * MIB));
    }

    /// The clock is tokio's paused one, which jumps to the next timer.
    #[tokio::test(start_paused = true)]
    async fn a_body_that_stalls_or_trickles_gives_its_bytes_back() {
        for (pause, given_up_after) in [(31, 30), (7, 120)] {
            let reader = reader();
            let start = Instant::now();
            let body = trickle(1000, MIB / 8, Duration::from_secs(pause));
            let error = reader.read(body).await.err().unwrap();
            assert_eq!(error.to_json()["error"]["code"], 408);
            assert_eq!(start.elapsed().as_secs(), given_up_after);
            assert!(reader.budget.try_reserve(2 * MIB).is_some());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_of_no_stated_size_is_held_to_the_limit() {
        let body = trickle(MAX_BODY_MIB + 1, MIB, Duration::ZERO);
        let error = reader().read(body).await.err().unwrap();
        assert_eq!(error.to_json()["error"]["code"], 413);
    }
}
