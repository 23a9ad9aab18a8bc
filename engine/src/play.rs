//! The one loop that passes requests to a twin, and its tokens back.

use twinfer_scheduler::{
    Arrivals, CopyRecord, Emitted, Nanos, Observer, RequestRecord, StepRecord, TransferRecord,
};

use crate::error::Result;
use crate::request::Token;
use crate::twin::Twin;

/// The clients of a twin, such as a workload's or a server's. As an [`Observer`], a source gets the twin's records.
pub trait RequestSource: Observer {
    /// Submits the requests that are due by the twin's clock, and cancels those that are no longer wanted.
    fn send_due(&mut self, twin: &mut dyn Twin);

    /// When something is next due. A source that cannot know in advance uses the twin's [`Waker`](crate::Waker).
    fn next_time(&self) -> Option<Nanos>;

    /// Takes the tokens of a call to [`Twin::advance`], after that call's records.
    fn receive(&mut self, _tokens: Vec<Token>, _twin: &mut dyn Twin) {}

    /// Whether the loop should stop.
    fn is_finished(&self, twin: &dyn Twin) -> bool;
}

/// Serves the requests of `source` on `twin`, until the source is finished or the twin fails.
pub fn play(twin: &mut dyn Twin, source: &mut dyn RequestSource) -> Result<()> {
    loop {
        source.send_due(twin);
        if source.is_finished(twin) {
            return Ok(());
        }
        let tokens = twin.advance(source.next_time(), source)?;
        source.receive(tokens, twin);
    }
}

/// Serves a workload until all of its requests have ended. The times of `arrivals` are on the twin's clock.
pub fn play_arrivals(
    twin: &mut dyn Twin,
    arrivals: &mut dyn Arrivals,
    observer: &mut dyn Observer,
) -> Result<()> {
    play(twin, &mut WorkloadSource { arrivals, observer })
}

/// A workload's clients, and the observer of their run.
struct WorkloadSource<'a> {
    arrivals: &'a mut dyn Arrivals,
    observer: &'a mut dyn Observer,
}

impl RequestSource for WorkloadSource<'_> {
    fn send_due(&mut self, twin: &mut dyn Twin) {
        while let Some(arrival) = self.arrivals.take(twin.now()) {
            self.observer.sent(&arrival);
            twin.submit_arrival(arrival);
        }
    }

    fn next_time(&self) -> Option<Nanos> {
        self.arrivals.next_time()
    }

    fn is_finished(&self, twin: &dyn Twin) -> bool {
        self.arrivals.next_time().is_none() && twin.is_idle()
    }
}

impl Observer for WorkloadSource<'_> {
    fn step(&mut self, step: &StepRecord) {
        self.observer.step(step);
    }

    fn tokens(&mut self, emitted: &[Emitted]) {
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
        self.arrivals.ended(record.end, record);
        self.observer.ended(record);
    }
}
