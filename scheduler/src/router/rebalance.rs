//! The checked move by which a router migrates a request.

use super::workers::Workers;
use crate::blocked::Blocked;
use crate::recording::MigrationCall;
use crate::request::Request;
use crate::units::{Nanos, RequestId};

/// A migration that a router has begun, between workers as it counts them.
pub(crate) struct Move {
    pub(crate) id: RequestId,
    pub(crate) from: usize,
    pub(crate) to: usize,
}

/// What a router sees of its workers' requests, and its move. No move can lose a request or a block.
pub struct Rebalance<'a> {
    pub(crate) workers: &'a mut Workers,
    pub(crate) now: Nanos,
    pub(crate) moves: Vec<Move>,
}

impl Rebalance<'_> {
    /// The time.
    pub fn now(&self) -> Nanos {
        self.now
    }

    /// The workers. A move shows in its destination's load only from the next call on.
    pub fn workers(&self) -> &Workers {
        self.workers
    }

    /// A worker's running requests, in order of admission.
    pub fn running(&self, worker: usize) -> impl DoubleEndedIterator<Item = &Request> {
        let table = &self.workers.schedulers[worker].table;
        table.running.iter().map(|&index| &table.requests[index])
    }

    /// A worker's queue, in order of rank.
    pub fn waiting(&self, worker: usize) -> impl DoubleEndedIterator<Item = &Request> {
        let table = &self.workers.schedulers[worker].table;
        table.waiting.values().map(|&index| &table.requests[index])
    }

    /// Moves a waiting or running request. It stops once its steps in flight have completed, and goes
    /// on when its KV and state have been copied. If the room at `to` is gone by the time of the
    /// copy, it stays.
    ///
    /// A request is not eligible if it is swapped, waits for a prefill worker, or has had no token
    /// since its last move.
    pub fn migrate(&mut self, id: RequestId, from: usize, to: usize) -> Result<(), Blocked> {
        let schedulers = &mut self.workers.schedulers;
        let (Some(source), Some(destination)) = (schedulers.get(from), schedulers.get(to)) else {
            return Err(Blocked::NotEligible);
        };
        let index = source.table.index_of(id).ok_or(Blocked::NotEligible)?;
        let request = &source.table.requests[index];
        if from == to || source.config() != destination.config() || !source.table.can_leave(request)
        {
            return Err(Blocked::NotEligible);
        }
        if !request.is_waiting() {
            if !destination.table.has_slot_for_migrant() {
                return Err(Blocked::Seats);
            }
            if !destination.table.has_room_for_migrant(request) {
                return Err(Blocked::Memory);
            }
        }
        schedulers[from].migrate(self.now, MigrationCall::Pause(id));
        self.moves.push(Move { id, from, to });
        Ok(())
    }
}
