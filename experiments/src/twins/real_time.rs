//! The simulator on the real clock, as a twin that the server can serve.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use twinfer_engine::{EngineError, Submission, Token, Twin, Waker};
use twinfer_scheduler::{
    Arrival, Cluster, CopyRecord, Emitted, Nanos, Observer, RequestId, RequestRecord, SharedPrefix,
    StepRecord, TransferRecord,
};
use twinfer_sim::Simulation;

/// Each token of a prompt is a piece of its own, so that hits are the real engine's, whatever the block size and the
/// [lookahead](twinfer_scheduler::Config::hash_lookahead).
const PREFIX_PIECE_TOKENS: u32 = 1;
/// The id of every generated token, since no model runs.
const PLACEHOLDER_TOKEN: u32 = 0;

/// A [`Twin`] that gives placeholder tokens at the times that a simulation predicts.
pub(crate) struct RealTimeSimulation {
    simulation: Simulation,
    started: Instant,
    /// The time that the simulation has been advanced to.
    reached: Nanos,
    open_requests: usize,
    /// Cancellations wait for [`Twin::advance`], which has an observer to report them to.
    to_cancel: Vec<RequestId>,
    wake_sender: SyncSender<()>,
    wake_receiver: Receiver<()>,
}

impl RealTimeSimulation {
    /// The clock starts now.
    pub(crate) fn new(simulation: Simulation) -> Self {
        let (wake_sender, wake_receiver) = sync_channel(1);
        Self {
            simulation,
            started: Instant::now(),
            reached: Nanos::ZERO,
            open_requests: 0,
            to_cancel: Vec::new(),
            wake_sender,
            wake_receiver,
        }
    }

    /// Sleeps until the simulation's next event, `until`, or a call of the waker.
    fn wait(&self, until: Option<Nanos>) {
        let due = self.simulation.next_event().into_iter().chain(until).min();
        let timeout = match due {
            Some(due) => Duration::from_nanos((due - self.now()).0),
            None => Duration::MAX,
        };
        let _ = self.wake_receiver.recv_timeout(timeout);
    }
}

impl Twin for RealTimeSimulation {
    fn now(&self) -> Nanos {
        self.started.elapsed().into()
    }

    fn submit(&mut self, request: Submission) {
        let hashes = request.block_hashes(PREFIX_PIECE_TOKENS);
        let pieces = hashes.iter().map(|hash| hash.0).collect();
        let mut arrival = Arrival::new(request.describe());
        let prompt_len = arrival.request.prompt_len;
        arrival.prefix = Some(SharedPrefix::new(pieces, PREFIX_PIECE_TOKENS, prompt_len));
        if let Some(stop_after) = request.stop_after {
            arrival.output_len = stop_after.min(request.max_tokens);
        }
        self.submit_arrival(arrival);
    }

    fn submit_arrival(&mut self, mut arrival: Arrival) {
        // A simulation cannot go back in time.
        arrival.request.arrival = arrival.request.arrival.max(self.reached);
        self.open_requests += 1;
        self.simulation.submit(arrival);
    }

    fn cancel(&mut self, id: RequestId) {
        self.to_cancel.push(id);
    }

    fn advance(
        &mut self,
        until: Option<Nanos>,
        observer: &mut dyn Observer,
    ) -> Result<Vec<Token>, EngineError> {
        let mut relay = RecordRelay {
            observer,
            tokens: Vec::new(),
            ended_requests: 0,
        };
        for id in self.to_cancel.drain(..) {
            self.simulation.abort(self.reached, id, None, &mut relay);
        }
        if relay.ended_requests == 0 {
            self.wait(until);
        }
        self.reached = self.now();
        self.simulation.advance(self.reached, &mut relay);
        self.open_requests -= relay.ended_requests;
        Ok(relay.tokens)
    }

    fn is_idle(&self) -> bool {
        self.open_requests == 0
    }

    fn waker(&self) -> Waker {
        let sender = self.wake_sender.clone();
        // If the channel is full, the next wait already ends at once.
        Waker::new(move || _ = sender.try_send(()))
    }

    fn cluster_state(&self) -> &Cluster {
        self.simulation.cluster()
    }
}

/// Passes a simulation's records on, and notes the tokens and the ends among them.
struct RecordRelay<'a> {
    observer: &'a mut dyn Observer,
    tokens: Vec<Token>,
    ended_requests: usize,
}

impl Observer for RecordRelay<'_> {
    fn step(&mut self, step: &StepRecord) {
        self.observer.step(step);
    }

    fn tokens(&mut self, emitted: &[Emitted]) {
        for each in emitted {
            let token = Token::new(each.id, PLACEHOLDER_TOKEN);
            self.tokens
                .extend(std::iter::repeat_n(token, each.tokens as usize));
        }
        self.observer.tokens(emitted);
    }

    fn transfer(&mut self, transfer: &TransferRecord) {
        self.observer.transfer(transfer);
    }

    fn copy(&mut self, copy: &CopyRecord) {
        self.observer.copy(copy);
    }

    fn copy_stall(&mut self, worker: usize, time: Nanos) {
        self.observer.copy_stall(worker, time);
    }

    fn ended(&mut self, record: &RequestRecord) {
        self.ended_requests += 1;
        self.observer.ended(record);
    }
}
