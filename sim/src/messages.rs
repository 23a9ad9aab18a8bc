//! What is on its way to the cluster.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use twinfer_scheduler::{Arrival, Nanos, RequestId, TransferRecord};

pub(crate) enum Message {
    /// From a client.
    Request(Arrival),
    /// From a prefill worker to a decode worker.
    Cache(RequestId, TransferRecord),
}

/// Messages come out by when they arrive, and then in the order in which they were sent.
#[derive(Default)]
pub(crate) struct Messages {
    /// When each arrives, its number, and its place in `slots`.
    due: BinaryHeap<Reverse<(Nanos, u64, usize)>>,
    slots: Vec<Option<Message>>,
    empty_slots: Vec<usize>,
    num_sent: u64,
}

impl Messages {
    pub(crate) fn send(&mut self, due: Nanos, message: Message) {
        let slot = self.empty_slots.pop().unwrap_or(self.slots.len());
        if slot == self.slots.len() {
            self.slots.push(None);
        }
        self.slots[slot] = Some(message);
        self.num_sent += 1;
        self.due.push(Reverse((due, self.num_sent, slot)));
    }

    #[inline]
    pub(crate) fn next_time(&self) -> Option<Nanos> {
        self.due.peek().map(|&Reverse((time, ..))| time)
    }

    pub(crate) fn take_next(&mut self) -> Option<Message> {
        let Reverse((.., slot)) = self.due.pop()?;
        self.empty(slot)
    }

    /// Takes a client's request before it is due.
    pub(crate) fn take_request(&mut self, id: RequestId) -> Option<Message> {
        let is_it = |slot: &Option<Message>| matches!(slot, Some(Message::Request(arrival)) if arrival.request.id == id);
        let slot = self.slots.iter().position(is_it)?;
        self.due.retain(|&Reverse((.., other))| other != slot);
        self.empty(slot)
    }

    fn empty(&mut self, slot: usize) -> Option<Message> {
        self.empty_slots.push(slot);
        self.slots[slot].take()
    }
}
