//! The thread that reads caches from one prefill worker, one after another.
//!
//! UCX cannot call off a read that has been posted. After a stall it could go on, and write to blocks that another
//! request has by then. So each prefill worker gets an agent of its own, which is given up before a failure is reported.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use twinfer_engine::{CacheLocation, PoolLayout, ReadPiece};

use super::nixl::Agent;

/// A cache is read in batches, whose ends show that the link works.
const MAX_BATCH_BYTES: usize = 2 << 20;
const MAX_BATCH_PIECES: usize = 64;
const BATCHES_IN_FLIGHT_PER_RANK: usize = 8;
/// A read fails once no batch has ended for this long.
const MAX_STALL: Duration = Duration::from_secs(10);
/// Each costs some megabytes and open files, for as long as the process lives.
const MAX_PARKED_CONNECTIONS: usize = 16;
/// Linux has this folder if a network card can write to memory by itself.
const RDMA_DEVICES: &str = "/dev/infiniband";
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// The two pools, and how to reach the other one.
pub(super) struct Link {
    pub(super) own: Arc<PoolLayout>,
    pub(super) remote: PoolLayout,
    pub(super) metadata: Vec<u8>,
    pub(super) is_on_loopback: bool,
}

pub(super) struct FinishedRead {
    pub(super) bytes: u64,
    /// Without its wait for earlier reads.
    pub(super) duration: Duration,
}

struct Job {
    source: CacheLocation,
    destination: CacheLocation,
    result: oneshot::Sender<Result<FinishedRead, String>>,
}

pub(super) struct Reader {
    /// `None` once it has been closed.
    thread: Mutex<Option<(Sender<Job>, JoinHandle<()>)>>,
    is_closing: Arc<AtomicBool>,
}

impl Reader {
    pub(super) fn start(link: Link) -> Self {
        let (sender, jobs) = channel();
        let is_closing = Arc::new(AtomicBool::new(false));
        let stop = is_closing.clone();
        let thread = thread::spawn(move || serve_jobs(&link, &jobs, &stop));
        Self {
            thread: Mutex::new(Some((sender, thread))),
            is_closing,
        }
    }

    /// Nothing writes to `destination` once this has returned, whatever the result.
    pub(super) async fn read(
        &self,
        source: CacheLocation,
        destination: CacheLocation,
    ) -> Result<FinishedRead, String> {
        let (result, answer) = oneshot::channel();
        if let Some((jobs, _)) = &*self.thread.lock().expect("no holder panics") {
            let _ = jobs.send(Job {
                source,
                destination,
                result,
            });
        }
        let answer = answer.await;
        answer.unwrap_or_else(|_| Err("its reader has stopped".into()))
    }

    /// Waits for the agent to go, which must not happen while the process exits.
    pub(super) fn close(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
        let thread = self.thread.lock().expect("no holder panics").take();
        if let Some((jobs, handle)) = thread {
            drop(jobs);
            let _ = handle.join();
        }
    }
}

fn serve_jobs(link: &Link, jobs: &Receiver<Job>, stop: &AtomicBool) {
    let mut connection = Connection::open(link).ok();
    let mut num_parked = 0;
    for job in jobs {
        let opened = connection.take().map_or_else(|| Connection::open(link), Ok);
        let read = opened.and_then(|opened| match opened.read(link, &job, stop) {
            Ok(finished) => {
                connection = Some(opened);
                Ok(finished)
            }
            Err(ReadError::Stalled) => {
                if num_parked < MAX_PARKED_CONNECTIONS {
                    opened.park();
                    num_parked += 1;
                }
                Err(format!("the read has stalled for {MAX_STALL:?}"))
            }
            Err(ReadError::Failed(cause)) => Err(cause),
        });
        if let Err(cause) = &read {
            // Each of those would stall as long.
            for waiting in jobs.try_iter() {
                let _ = waiting.result.send(Err(cause.clone()));
            }
        }
        let _ = job.result.send(read);
    }
}

enum ReadError {
    Stalled,
    Failed(String),
}

impl From<String> for ReadError {
    fn from(cause: String) -> Self {
        Self::Failed(cause)
    }
}

struct Connection {
    agent: Agent,
    peer: String,
}

impl Connection {
    fn open(link: &Link) -> Result<Self, String> {
        let agent = Agent::to_read(&link.own, link.is_on_loopback)?;
        let peer = agent.connect(&link.metadata)?;
        Ok(Self { agent, peer })
    }

    /// Gives it up without closing it, where that is safe. Over TCP, UCX aborts a process that comes to answer a read
    /// after the reader has gone, as a stalled prefill worker would on recovering. And without RDMA, an agent that is
    /// never asked again writes nothing.
    fn park(self) {
        if !Path::new(RDMA_DEVICES).exists() {
            std::mem::forget(self);
        }
    }

    fn read(&self, link: &Link, job: &Job, stop: &AtomicBool) -> Result<FinishedRead, ReadError> {
        let start = Instant::now();
        let of_ranks = link
            .own
            .plan_reads(&job.destination, &link.remote, &job.source);
        let pieces = of_ranks.iter().flatten();
        let bytes = pieces.map(|piece| piece.to.len as u64).sum();
        let max_in_flight = BATCHES_IN_FLIGHT_PER_RANK * of_ranks.len();
        let mut batches = in_turns(&of_ranks).into_iter();

        let mut in_flight = VecDeque::new();
        let mut last_progress = Instant::now();
        loop {
            for batch in batches.by_ref().take(max_in_flight - in_flight.len()) {
                in_flight.push_back(self.agent.post(&self.peer, &batch)?);
            }
            let Some(oldest) = in_flight.front() else {
                let duration = start.elapsed();
                return Ok(FinishedRead { bytes, duration });
            };
            if self.agent.has_ended(oldest)? {
                in_flight.pop_front();
                last_progress = Instant::now();
            } else if stop.load(Ordering::Relaxed) {
                return Err(ReadError::Failed("this worker is stopping".into()));
            } else if last_progress.elapsed() > MAX_STALL {
                return Err(ReadError::Stalled);
            } else {
                thread::sleep(POLL_INTERVAL);
            }
        }
    }
}

/// The ranks take turns, since each GPU may have a network card of its own.
fn in_turns(of_ranks: &[Vec<ReadPiece>]) -> Vec<Vec<ReadPiece>> {
    let numbered = of_ranks
        .iter()
        .flat_map(|pieces| batches_of(pieces).into_iter().enumerate());
    let mut numbered = Vec::from_iter(numbered);
    numbered.sort_by_key(|(turn, _)| *turn);
    numbered.into_iter().map(|(_, batch)| batch).collect()
}

fn batches_of(pieces: &[ReadPiece]) -> Vec<Vec<ReadPiece>> {
    let mut batches: Vec<Vec<ReadPiece>> = Vec::new();
    let mut room = 0;
    for piece in pieces {
        let mut offset = 0;
        while offset < piece.to.len {
            if room == 0 || batches[batches.len() - 1].len() == MAX_BATCH_PIECES {
                batches.push(Vec::new());
                room = MAX_BATCH_BYTES;
            }
            let len = room.min(piece.to.len - offset);
            let batch = batches.last_mut().expect("one has been begun");
            batch.push(ReadPiece {
                from: piece.from.part(offset, len),
                to: piece.to.part(offset, len),
            });
            offset += len;
            room -= len;
        }
    }
    batches
}

#[cfg(test)]
mod tests {
    use twinfer_engine::MemorySpan;

    use super::*;

    #[test]
    fn batches_have_every_byte_once_and_stay_within_their_limits() {
        const SHIFT: u64 = 1 << 40;
        let lens = [
            vec![5 * MAX_BATCH_BYTES / 2],
            vec![100; 200],
            vec![MAX_BATCH_BYTES],
        ]
        .concat();
        let span = |start, len| MemorySpan {
            start,
            len,
            gpu: None,
        };
        let mut end = 0;
        let mut pieces = Vec::new();
        for len in lens {
            pieces.push(ReadPiece {
                from: span(SHIFT + end, len),
                to: span(end, len),
            });
            end += len as u64;
        }
        let mut next = 0;
        for batch in batches_of(&pieces) {
            assert!((1..=MAX_BATCH_PIECES).contains(&batch.len()));
            assert!(batch.iter().map(|piece| piece.to.len).sum::<usize>() <= MAX_BATCH_BYTES);
            for ReadPiece { from, to } in batch {
                assert_eq!((to.start, from), (next, span(SHIFT + next, to.len)));
                next += to.len as u64;
            }
        }
        assert_eq!(next, end);
    }
}
