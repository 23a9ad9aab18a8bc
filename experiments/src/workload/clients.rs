use std::collections::VecDeque;

use twinfer_scheduler::{Arrival, Arrivals, Nanos, NewRequest, RequestId};

use super::{Draft, WorkloadSettings};

/// Sends each request when it is due and, in a closed loop, when a client is free. Its clock starts then.
pub(crate) struct Clients {
    drafts: Box<dyn Iterator<Item = Draft> + Send>,
    next: Option<(Nanos, Draft)>,
    sent: u64,
    rate_multiplier: f64,
    max_tokens: Option<u32>,
    /// Clients that have sent nothing yet; `None` for an open loop.
    unused: Option<u32>,
    /// When each of the other free clients became free.
    freed: VecDeque<Nanos>,
}

impl Clients {
    pub(super) fn new(
        drafts: Box<dyn Iterator<Item = Draft> + Send>,
        settings: &WorkloadSettings,
    ) -> Self {
        let mut clients = Self {
            drafts,
            next: None,
            sent: 0,
            rate_multiplier: settings.rate_multiplier.unwrap_or(1.0),
            max_tokens: settings.max_tokens,
            unused: settings.max_concurrency,
            freed: VecDeque::new(),
        };
        clients.advance();
        clients
    }

    fn advance(&mut self) -> Option<(Nanos, Draft)> {
        let next = self
            .drafts
            .next()
            .map(|draft| (Nanos::from_secs(draft.due / self.rate_multiplier), draft));
        std::mem::replace(&mut self.next, next)
    }
}

impl Arrivals for Clients {
    fn next_time(&self) -> Option<Nanos> {
        let due = self.next.as_ref()?.0;
        if self.unused == Some(0) {
            self.freed.front().map(|&free| free.max(due))
        } else {
            Some(due)
        }
    }

    fn take(&mut self, now: Nanos) -> Option<Arrival> {
        let time = self.next_time().filter(|&time| time <= now)?;
        match &mut self.unused {
            Some(0) => drop(self.freed.pop_front()),
            Some(unused) => *unused -= 1,
            None => {}
        }
        let (_, draft) = self.advance()?;
        let max_tokens = self
            .max_tokens
            .filter(|_| draft.output_len > 0)
            .unwrap_or(draft.output_len);
        let mut arrival = Arrival::new(NewRequest::new(
            RequestId(self.sent),
            time,
            draft.input_len,
            max_tokens,
        ));
        (
            arrival.request.priority,
            arrival.request.images,
            arrival.prefix,
        ) = (draft.priority, draft.images, draft.prefix);
        arrival.output_len = draft.output_len.min(max_tokens);
        self.sent += 1;
        Some(arrival)
    }

    fn one_ended(&mut self, now: Nanos) {
        if self.unused.is_some() {
            self.freed.push_back(now);
        }
    }
}
