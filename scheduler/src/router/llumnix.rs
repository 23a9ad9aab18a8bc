//! The `llumnix` router, after Sun et al., "Llumnix: Dynamic Scheduling for Large Language Model
//! Serving" (arXiv:2406.03243).

use serde::Deserialize;

use super::interface::Router;
use super::rebalance::Rebalance;
use super::workers::Workers;
use crate::new_request::NewRequest;
use crate::options::not_negative;
use crate::request::Request;
use crate::units::{Nanos, RequestId};

/// Routes as `least-loaded` does, and then moves requests from the workers whose memory is running
/// out to those that have room, since nobody knew how long each would grow.
///
/// A worker's freeness is its free tokens, less those that the head of its queue needs, for each
/// running request: roughly the steps until it must preempt. The least free worker is paired with
/// the freest, the second with the second, and so on, and each pair moves one request.
#[derive(Debug, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Llumnix {
    /// The least time between two rounds.
    #[serde(deserialize_with = "not_negative")]
    pub interval_ms: f64,
    /// A worker gives up a request if its freeness is below this.
    #[serde(deserialize_with = "not_negative")]
    pub source_freeness: f64,
    /// A worker takes a request only if its freeness would stay above this.
    #[serde(deserialize_with = "not_negative")]
    pub destination_freeness: f64,
}

impl Default for Llumnix {
    fn default() -> Self {
        Self {
            interval_ms: 20.0,
            source_freeness: 32.0,
            destination_freeness: 64.0,
        }
    }
}

impl Router for Llumnix {
    fn route(&mut self, _: &NewRequest, workers: &Workers) -> usize {
        workers.least_loaded()
    }

    fn rebalance_interval(&self) -> Option<Nanos> {
        Some(Nanos::from_millis(self.interval_ms))
    }

    fn rebalance(&mut self, moves: &mut Rebalance) {
        let workers = 0..moves.workers().count();
        let mut rooms: Vec<Room> = workers.map(|worker| Room::of(worker, moves)).collect();
        rooms.sort_by(|a, b| a.freeness().total_cmp(&b.freeness()));
        let (sources, destinations) = rooms.split_at(rooms.len() / 2);
        for (source, destination) in sources.iter().zip(destinations.iter().rev()) {
            if source.freeness() >= self.source_freeness {
                return;
            }
            for id in self.candidates(source, destination, moves) {
                if moves.migrate(id, source.worker, destination.worker).is_ok() {
                    break;
                }
            }
        }
    }
}

impl Llumnix {
    /// The requests that `destination` has room for: the head of the queue, which has no cache to
    /// copy, and then those that decode, the shortest first.
    fn candidates(&self, source: &Room, destination: &Room, moves: &Rebalance) -> Vec<RequestId> {
        let running = moves.running(source.worker);
        let mut decoding: Vec<&Request> = running.filter(|each| !each.is_prefilling()).collect();
        decoding.sort_by_key(|request| request.num_tokens());
        let head = moves.waiting(source.worker).next();
        let fits =
            |request: &&Request| destination.with(request).freeness() > self.destination_freeness;
        let in_order = head.into_iter().chain(decoding);
        in_order.filter(fits).map(Request::id).collect()
    }
}

#[derive(Clone, Copy)]
struct Room {
    worker: usize,
    /// Below 0 if the head of the queue does not fit.
    free_tokens: f64,
    running: u32,
}

impl Room {
    fn of(worker: usize, moves: &Rebalance) -> Self {
        let load = moves.workers().load(worker);
        let block_size = moves.workers().config(worker).block_size;
        let demand = moves.waiting(worker).next().map_or(0, Request::num_tokens);
        Self {
            worker,
            free_tokens: f64::from(load.free_blocks) * f64::from(block_size) - f64::from(demand),
            running: load.running,
        }
    }

    fn with(self, request: &Request) -> Self {
        Self {
            free_tokens: self.free_tokens - f64::from(request.num_tokens()),
            running: self.running + 1,
            ..self
        }
    }

    fn freeness(&self) -> f64 {
        self.free_tokens / f64::from(self.running.max(1))
    }
}
