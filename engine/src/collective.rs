//! All-reduces through the host, between the threads of ranks whose backend has no collectives of its own.

use std::sync::{Arc, Condvar, Mutex};

use twinfer_model::backend::{AbortHandle, Backend, BackendError, Call, Collective, Result};

use crate::piecewise::{HostWork, Piecewise};

/// Makes `backends` the ranks of a group, unless they are already. Each must then be driven by a thread of its own.
pub fn connect(backends: Vec<Box<dyn Backend>>) -> Vec<Box<dyn Backend>> {
    let rendezvous = Arc::default();
    let num_ranks = backends.len();
    let join = |(rank, inner): (usize, Box<dyn Backend>)| -> Box<dyn Backend> {
        let has_own_group = inner.breaker().is_some();
        if has_own_group || num_ranks == 1 {
            return inner;
        }
        let group = ThreadGroup {
            rendezvous: Arc::clone(&rendezvous),
            rank,
            num_ranks,
        };
        Box::new(Piecewise::new(inner, group))
    };
    backends.into_iter().enumerate().map(join).collect()
}

/// Where the ranks meet for each all-reduce.
#[derive(Default)]
struct Rendezvous {
    round: Mutex<ReduceRound>,
    round_ended: Condvar,
}

#[derive(Default)]
struct ReduceRound {
    number: u64,
    /// What the ranks that have arrived bring, each with its rank.
    terms: Vec<(usize, Vec<f32>)>,
    /// The sum of the round before, which every rank has read before this one can end.
    sum: Vec<f32>,
    is_aborted: bool,
}

impl ReduceRound {
    /// Adds in the order of the ranks, so that the sum does not depend on who came first.
    fn finish(&mut self) {
        let mut terms = std::mem::take(&mut self.terms);
        terms.sort_unstable_by_key(|&(rank, _)| rank);
        let mut terms = terms.into_iter().map(|(_, term)| term);
        self.sum = terms.next().unwrap_or_default();
        for term in terms {
            for (sum, number) in self.sum.iter_mut().zip(term) {
                *sum += number;
            }
        }
        self.number += 1;
    }
}

/// One rank's membership of a group of threads.
struct ThreadGroup {
    rendezvous: Arc<Rendezvous>,
    rank: usize,
    num_ranks: usize,
}

impl Collective<[f32]> for ThreadGroup {
    fn all_reduce(&self, numbers: &mut [f32]) -> Result<()> {
        let Rendezvous { round, round_ended } = &*self.rendezvous;
        let mut round = round.lock().map_err(|_| BackendError::Abandoned)?;
        let joined = round.number;
        round.terms.push((self.rank, numbers.into()));
        if round.terms.len() == self.num_ranks {
            round.finish();
            round_ended.notify_all();
        }
        let round = round_ended
            .wait_while(round, |round| round.number == joined && !round.is_aborted)
            .map_err(|_| BackendError::Abandoned)?;
        if round.number == joined {
            return Err(BackendError::Abandoned);
        }
        numbers.copy_from_slice(&round.sum);
        Ok(())
    }

    fn breaker(&self) -> AbortHandle {
        let rendezvous = self.rendezvous.clone();
        Arc::new(move || {
            // A poisoned lock ends the others' waits by itself.
            if let Ok(mut round) = rendezvous.round.lock() {
                round.is_aborted = true;
            }
            rendezvous.round_ended.notify_all();
        })
    }
}

impl HostWork for ThreadGroup {
    fn takes(&self, call: &Call) -> bool {
        matches!(call, Call::AllReduce(_))
    }

    fn run(&mut self, call: &Call, device: &mut dyn Backend) -> Result<()> {
        let Call::AllReduce(call) = call else {
            unreachable!("it takes only all-reduces");
        };
        let mut bytes = vec![0; call.bytes()];
        device.read(call.x.buffer, 0, &mut bytes)?;
        let mut numbers = call.x.dtype.decode(&bytes);
        self.all_reduce(&mut numbers)?;
        device.write(call.out.buffer, &call.out.dtype.encode(&numbers))
    }

    fn abort_handle(&self) -> Option<AbortHandle> {
        Some(self.breaker())
    }
}
