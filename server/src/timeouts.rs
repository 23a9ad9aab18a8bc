//! How long the server waits for a client.

use std::time::Duration;

#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    /// For a request's header, from when its connection was opened or last answered.
    pub(crate) header: Duration,
    /// For the next bytes of a body.
    pub(crate) body_pause: Duration,
    /// For a whole body, during which it holds a slot of the queue.
    pub(crate) body: Duration,
    /// For a client to take any more of a response.
    pub(crate) unread_response: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            header: Duration::from_secs(30),
            body_pause: Duration::from_secs(30),
            body: Duration::from_secs(120),
            unread_response: Duration::from_secs(600),
        }
    }
}
