//! The clients of a workload, in an open or a closed loop.

use std::collections::VecDeque;

use twinfer_scheduler::{Arrival, Arrivals, Nanos, NewRequest, RequestId};

use super::request::UnsentRequest;
use crate::scenario::WorkloadSettings;

pub(super) type Requests = Box<dyn Iterator<Item = UnsentRequest> + Send>;

/// Sends each request when it is due and, in a closed loop, when a client is free. The request's clock starts then.
pub(super) struct Clients {
    requests: Requests,
    next: Option<UnsentRequest>,
    sent: u64,
    rate_multiplier: f64,
    max_tokens: Option<u32>,
    /// `None` for an open loop.
    closed_loop: Option<ClosedLoop>,
}

struct ClosedLoop {
    /// Clients that have sent nothing yet.
    unused: u32,
    /// When each of the other free clients became free.
    freed_at: VecDeque<Nanos>,
}

impl ClosedLoop {
    /// Since when a client has been free, if one is.
    fn free_since(&self) -> Option<Nanos> {
        if self.unused > 0 {
            return Some(Nanos::ZERO);
        }
        self.freed_at.front().copied()
    }

    fn take_client(&mut self) {
        if self.unused > 0 {
            self.unused -= 1;
        } else {
            self.freed_at.pop_front();
        }
    }
}

impl Clients {
    pub(super) fn new(mut requests: Requests, settings: &WorkloadSettings) -> Self {
        let closed_loop = settings.max_concurrency.map(|clients| ClosedLoop {
            unused: clients,
            freed_at: VecDeque::new(),
        });
        Self {
            next: requests.next(),
            requests,
            sent: 0,
            rate_multiplier: settings.rate_multiplier.unwrap_or(1.0),
            max_tokens: settings.max_tokens,
            closed_loop,
        }
    }

    fn send(&mut self, request: UnsentRequest, time: Nanos) -> Arrival {
        // A row with no output stays empty, and so is refused.
        let max_tokens = match self.max_tokens {
            Some(limit) if request.output_len > 0 => limit,
            _ => request.output_len,
        };
        let id = RequestId(self.sent);
        self.sent += 1;
        let mut arrival = Arrival::new(NewRequest::new(id, time, request.input_len, max_tokens));
        arrival.request.priority = request.priority;
        arrival.request.images = request.images;
        arrival.prefix = request.prefix;
        arrival.output_len = request.output_len.min(max_tokens);
        arrival
    }
}

impl Arrivals for Clients {
    fn next_time(&self) -> Option<Nanos> {
        let due = Nanos::from_secs(self.next.as_ref()?.due_s / self.rate_multiplier);
        match &self.closed_loop {
            Some(clients) => Some(clients.free_since()?.max(due)),
            None => Some(due),
        }
    }

    fn take(&mut self, now: Nanos) -> Option<Arrival> {
        let time = self.next_time().filter(|&time| time <= now)?;
        if let Some(clients) = &mut self.closed_loop {
            clients.take_client();
        }
        let request = std::mem::replace(&mut self.next, self.requests.next())?;
        Some(self.send(request, time))
    }

    fn one_ended(&mut self, now: Nanos) {
        if let Some(clients) = &mut self.closed_loop {
            clients.freed_at.push_back(now);
        }
    }
}
