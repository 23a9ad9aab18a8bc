//! The real engine and the simulator, as the server sees either.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use twinfer_engine::{Engine, Submission};
use twinfer_scheduler::{
    Arrival, Cluster, Emitted, Nanos, Observer, RequestId, RequestRecord, SharedPrefix,
};
use twinfer_sim::Simulation;

/// Tokens to a piece of a prompt that the simulator's prefix cache can tell apart.
const PIECE: u32 = 16;

/// What has happened since it was last emptied.
#[derive(Default)]
pub(crate) struct News {
    pub(super) emitted: Vec<Emitted>,
    pub(super) ended: Vec<RequestRecord>,
}

impl Observer for News {
    fn tokens(&mut self, emitted: &[Emitted]) {
        self.emitted.extend(emitted);
    }

    fn ended(&mut self, record: &RequestRecord) {
        self.ended.push(record.clone());
    }
}

pub(crate) trait Twin {
    fn now(&self) -> Nanos;

    fn submit(&mut self, request: Submission);

    fn cancel(&mut self, id: RequestId, news: &mut News);

    /// Waits until something happens, the time is `until`, or it is woken. Returns the ids of the emitted tokens.
    fn advance(&mut self, until: Option<Nanos>, news: &mut News) -> Result<Vec<u32>>;

    fn waker(&self) -> Box<dyn Fn() + Send + Sync>;

    fn cluster(&mut self) -> &Cluster;
}

impl Twin for Engine {
    fn now(&self) -> Nanos {
        self.now()
    }

    fn submit(&mut self, request: Submission) {
        self.submit(request);
    }

    fn cancel(&mut self, id: RequestId, _: &mut News) {
        self.abort(id, None);
    }

    fn advance(&mut self, until: Option<Nanos>, news: &mut News) -> Result<Vec<u32>> {
        Ok(self
            .advance(until, news)?
            .into_iter()
            .map(|token| token.id)
            .collect())
    }

    fn waker(&self) -> Box<dyn Fn() + Send + Sync> {
        let waker = self.waker();
        Box::new(move || waker.wake())
    }

    fn cluster(&mut self) -> &Cluster {
        self.cluster()
    }
}

/// A simulation whose clock is the real one.
pub(crate) struct Simulated {
    simulation: Simulation,
    started: Instant,
    /// The time that it has been advanced to.
    reached: Nanos,
}

impl Simulated {
    pub(crate) fn new(simulation: Simulation) -> Self {
        Self {
            simulation,
            started: Instant::now(),
            reached: Nanos::ZERO,
        }
    }
}

impl Twin for Simulated {
    fn now(&self) -> Nanos {
        self.started.elapsed().into()
    }

    fn submit(&mut self, request: Submission) {
        let mut arrival = Arrival::new(request.describe());
        let pieces = request
            .block_hashes(PIECE)
            .iter()
            .map(|hash| hash.0)
            .collect();
        arrival.prefix = Some(SharedPrefix::new(pieces, PIECE, arrival.request.prompt_len));
        arrival.output_len = request
            .stop_after
            .unwrap_or(u32::MAX)
            .min(request.max_tokens);
        arrival.request.arrival = request.arrival.max(self.reached);
        self.simulation.submit(arrival);
    }

    fn cancel(&mut self, id: RequestId, news: &mut News) {
        self.simulation.abort(self.reached, id, None, news);
    }

    fn advance(&mut self, until: Option<Nanos>, news: &mut News) -> Result<Vec<u32>> {
        match self.simulation.next_event().into_iter().chain(until).min() {
            _ if !news.ended.is_empty() => {}
            Some(due) => thread::park_timeout(Duration::from_nanos((due - self.now()).0)),
            None => thread::park(),
        }
        self.reached = self.now();
        self.simulation.advance(self.reached, news);
        Ok(vec![
            0;
            news.emitted
                .iter()
                .map(|each| each.tokens as usize)
                .sum()
        ])
    }

    fn waker(&self) -> Box<dyn Fn() + Send + Sync> {
        let driver = thread::current();
        Box::new(move || driver.unpark())
    }

    fn cluster(&mut self) -> &Cluster {
        self.simulation.cluster()
    }
}
