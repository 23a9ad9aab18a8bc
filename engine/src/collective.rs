//! All-reduces through the host, between the threads of ranks whose backend has no collectives of its own.

use std::sync::{Arc, Condvar, Mutex};

use twinfer_model::Bytes;
use twinfer_model::backend::{
    AbortHandle, AllReduce, Backend, BackendError, BackendInfo, Buffer, Call, Collective,
    ExtendedCall, Graph, HostMatrix, Matrix, QuantizedMatrix, Result,
};

/// Makes `backends` the ranks of a group, unless they are already. Each must then be driven by a thread of its own.
pub fn connect(backends: Vec<Box<dyn Backend>>) -> Vec<Box<dyn Backend>> {
    let rendezvous = Arc::default();
    let num_ranks = backends.len();
    let join = |(rank, inner): (usize, Box<dyn Backend>)| -> Box<dyn Backend> {
        let has_own_group = inner.breaker().is_some();
        if has_own_group || num_ranks == 1 {
            return inner;
        }
        Box::new(HostReducingBackend {
            inner,
            group: ThreadGroup {
                rendezvous: Arc::clone(&rendezvous),
                rank,
                num_ranks,
            },
            graphs: Vec::new(),
        })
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

/// A backend whose all-reduces go through the host. The device cannot capture those, so each graph is piecewise.
struct HostReducingBackend {
    inner: Box<dyn Backend>,
    group: ThreadGroup,
    graphs: Vec<Vec<GraphPiece>>,
}

/// The inner backend's graph of the calls before an all-reduce, if there are any, and that all-reduce.
#[derive(Clone, Copy)]
struct GraphPiece {
    graph: Option<Graph>,
    all_reduce: Option<AllReduce>,
}

/// Each run of calls that the device does by itself, with the all-reduce that ends it. The last may have none.
fn split_at_all_reduces(calls: &[Call]) -> impl Iterator<Item = (&[Call], Option<AllReduce>)> {
    calls
        .split_inclusive(|call| matches!(call, Call::AllReduce(_)))
        .map(|piece| match piece {
            [before @ .., Call::AllReduce(all_reduce)] => (before, Some(*all_reduce)),
            _ => (piece, None),
        })
}

impl HostReducingBackend {
    fn all_reduce(&mut self, call: AllReduce) -> Result<()> {
        let mut bytes = vec![0; call.bytes()];
        self.inner.read(call.x.buffer, 0, &mut bytes)?;
        let mut numbers = call.x.dtype.decode(&bytes);
        self.group.all_reduce(&mut numbers)?;
        self.inner
            .write(call.out.buffer, &call.out.dtype.encode(&numbers))
    }
}

impl Backend for HostReducingBackend {
    fn info(&self) -> BackendInfo {
        self.inner.info()
    }

    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.inner.alloc(bytes)
    }

    fn alloc_temporary(&mut self, bytes: usize) -> Result<Buffer> {
        self.inner.alloc_temporary(bytes)
    }

    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        self.inner.load(matrix)
    }

    fn load_quantized(&mut self, matrix: &Arc<QuantizedMatrix>) -> Result<Matrix> {
        self.inner.load_quantized(matrix)
    }

    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.inner.write_at(buffer, offset, bytes)
    }

    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.inner.read(buffer, offset, bytes)
    }

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        for (calls, all_reduce) in split_at_all_reduces(calls) {
            self.inner.run(calls)?;
            if let Some(all_reduce) = all_reduce {
                self.all_reduce(all_reduce)?;
            }
        }
        Ok(())
    }

    fn run_extended(&mut self, call: &ExtendedCall) -> Result<()> {
        self.inner.run_extended(call)
    }

    fn warm_up(&mut self, steps: &[Vec<Call>]) -> Result<()> {
        let pieces = steps.iter().flat_map(|calls| split_at_all_reduces(calls));
        let pieces: Vec<_> = pieces.map(|(calls, _)| calls.to_vec()).collect();
        self.inner.warm_up(&pieces)
    }

    fn capture(&mut self, calls: &[Call]) -> Result<Graph> {
        let mut pieces = Vec::new();
        for (calls, all_reduce) in split_at_all_reduces(calls) {
            let graph = match calls {
                [] => None,
                calls => Some(self.inner.capture(calls)?),
            };
            pieces.push(GraphPiece { graph, all_reduce });
        }
        self.graphs.push(pieces);
        Ok(Graph(self.graphs.len() - 1))
    }

    fn replay(&mut self, graph: Graph) -> Result<()> {
        for piece in self.graphs[graph.0].clone() {
            if let Some(graph) = piece.graph {
                self.inner.replay(graph)?;
            }
            if let Some(all_reduce) = piece.all_reduce {
                self.all_reduce(all_reduce)?;
            }
        }
        Ok(())
    }

    fn free_memory(&mut self) -> Option<Bytes> {
        self.inner.free_memory()
    }

    fn breaker(&self) -> Option<AbortHandle> {
        Some(self.group.breaker())
    }
}
