//! Collectives between threads, for backends that have none of their own.

use std::sync::{Arc, Condvar, Mutex};

use twinfer_model::Bytes;
use twinfer_model::backend::*;

#[derive(Default)]
struct Round {
    number: u64,
    /// What the ranks that have arrived bring, each with its rank.
    terms: Vec<(usize, Vec<f32>)>,
    /// That of the round before, which every rank has read before this one can end.
    sum: Vec<f32>,
    is_broken: bool,
}

struct Threads {
    meeting: Arc<(Mutex<Round>, Condvar)>,
    rank: usize,
    ranks: usize,
}

impl Collective<[f32]> for Threads {
    fn all_reduce(&self, numbers: &mut [f32]) -> Result<()> {
        let (round, ended) = &*self.meeting;
        let mut round = round.lock().map_err(|_| BackendError::Abandoned)?;
        let own = round.number;
        round.terms.push((self.rank, numbers.into()));
        if round.terms.len() == self.ranks {
            // In the order of the ranks, so that the sum does not depend on who came first.
            let mut terms = std::mem::take(&mut round.terms);
            terms.sort_unstable_by_key(|&(rank, _)| rank);
            round.sum = terms.remove(0).1;
            terms.iter().for_each(|(_, term)| {
                round
                    .sum
                    .iter_mut()
                    .zip(term)
                    .for_each(|(sum, term)| *sum += term)
            });
            round.number += 1;
            ended.notify_all();
        }
        let round = ended.wait_while(round, |round| round.number == own && !round.is_broken);
        let round = round
            .ok()
            .filter(|round| round.number != own)
            .ok_or(BackendError::Abandoned)?;
        numbers.copy_from_slice(&round.sum);
        Ok(())
    }

    fn breaker(&self) -> Breaker {
        let meeting = self.meeting.clone();
        Arc::new(move || {
            meeting
                .0
                .lock()
                .iter_mut()
                .for_each(|round| round.is_broken = true);
            meeting.1.notify_all();
        })
    }
}

/// A backend whose all-reduces go through the host. A graph is the captured stretches between them.
struct Connected {
    inner: Box<dyn Backend>,
    threads: Threads,
    graphs: Vec<Vec<(Option<Graph>, Option<AllReduce>)>>,
}

/// Makes `backends` the ranks of a group, unless they are already. Each must then be driven by a thread of its own.
pub fn connect(backends: Vec<Box<dyn Backend>>) -> Vec<Box<dyn Backend>> {
    let (meeting, ranks) = (Arc::default(), backends.len());
    let join = |(rank, inner): (usize, Box<dyn Backend>)| match inner.breaker() {
        None if ranks > 1 => {
            let threads = Threads {
                meeting: Arc::clone(&meeting),
                rank,
                ranks,
            };
            Box::new(Connected {
                inner,
                threads,
                graphs: Vec::new(),
            })
        }
        _ => inner,
    };
    backends.into_iter().enumerate().map(join).collect()
}

fn stretches(calls: &[Call]) -> impl Iterator<Item = (&[Call], Option<AllReduce>)> {
    calls
        .split_inclusive(|call| matches!(call, Call::AllReduce(_)))
        .map(|stretch| match stretch {
            [before @ .., Call::AllReduce(sum)] => (before, Some(*sum)),
            _ => (stretch, None),
        })
}

impl Connected {
    fn sum(&mut self, call: Option<AllReduce>) -> Result<()> {
        let Some(call @ AllReduce { x, out, .. }) = call else {
            return Ok(());
        };
        let mut bytes = vec![0; call.bytes()];
        self.inner.read(x.buffer, 0, &mut bytes)?;
        let mut numbers = x.dtype.decode(&bytes);
        self.threads.all_reduce(&mut numbers)?;
        self.inner.write(out.buffer, &out.dtype.encode(&numbers))
    }
}

impl Backend for Connected {
    fn info(&self) -> BackendInfo {
        self.inner.info()
    }

    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.inner.alloc(bytes)
    }

    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        self.inner.load(matrix)
    }

    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.inner.write_at(buffer, offset, bytes)
    }

    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.inner.read(buffer, offset, bytes)
    }

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        stretches(calls)
            .try_for_each(|(calls, sum)| self.inner.run(calls).and_then(|()| self.sum(sum)))
    }

    fn capture(&mut self, calls: &[Call]) -> Result<Graph> {
        let capture = |(calls, sum): (&[Call], _)| {
            Ok((
                (!calls.is_empty())
                    .then(|| self.inner.capture(calls))
                    .transpose()?,
                sum,
            ))
        };
        self.graphs
            .push(stretches(calls).map(capture).collect::<Result<_>>()?);
        Ok(Graph(self.graphs.len() - 1))
    }

    fn replay(&mut self, graph: Graph) -> Result<()> {
        for (stretch, sum) in self.graphs[graph.0].clone() {
            stretch.map(|graph| self.inner.replay(graph)).transpose()?;
            self.sum(sum)?;
        }
        Ok(())
    }

    fn free_memory(&mut self) -> Option<Bytes> {
        self.inner.free_memory()
    }

    fn breaker(&self) -> Option<Breaker> {
        Some(self.threads.breaker())
    }
}
