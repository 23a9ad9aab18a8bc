//! Steps a twin, and passes each request's text to its client. It never waits for a client.

use std::collections::BTreeSet;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Instant;

use anyhow::Result;
use axum::http::StatusCode;
use rustc_hash::FxHashMap;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;
use twinfer_scheduler::{Emitted, Ending, Nanos, RequestId, RequestRecord};

use super::error::ApiError;
use super::request::Order;
use super::stops::Stops;
use super::twin::News;
use super::{Metrics, Model, TraceWriter, Twin};
use crate::real::Decoding;
use crate::report::warn;

/// The simulator's output, a word to a token.
const PLACEHOLDER: [&str; 8] = [
    "Simulated ",
    "output: ",
    "no ",
    "model ",
    "wrote ",
    "this ",
    "placeholder ",
    "text. ",
];

pub(super) enum Command {
    Start {
        order: Box<Order>,
        received: Instant,
        client: UnboundedSender<Result<Piece, ApiError>>,
        seat: OwnedSemaphorePermit,
    },
    Cancel(RequestId),
    Quit,
}

pub(super) struct Mailbox {
    pub(super) sender: Sender<Command>,
    pub(super) wake: Box<dyn Fn() + Send + Sync>,
}

impl Mailbox {
    /// If the driver has gone, the command's client finds its channel closed.
    pub(super) fn send(&self, command: Command) {
        let _ = self.sender.send(command);
        (self.wake)();
    }
}

/// A part of an answer.
#[derive(Default)]
pub(super) struct Piece {
    pub(super) text: String,
    pub(super) ids: Vec<u32>,
    /// For the last: why it is, and the prompt tokens that were cached.
    pub(super) end: Option<(&'static str, u32)>,
}

/// Why the driver has cancelled a request.
#[derive(Clone, Copy, PartialEq)]
enum Cut {
    StopString,
    TimeOut,
}

struct Live {
    client: UnboundedSender<Result<Piece, ApiError>>,
    seat: OwnedSemaphorePermit,
    unsent: Piece,
    generated: usize,
    decoding: Decoding,
    stops: Stops,
    stop_tokens: Vec<u32>,
    deadline: Option<Nanos>,
    cut: Option<Cut>,
}

impl Live {
    fn push(&mut self, token: u32, model: &Model) {
        let text = match token {
            _ if self.cut.is_some() => return,
            _ if model.is_simulated => PLACEHOLDER[self.generated % PLACEHOLDER.len()].into(),
            _ if self.stop_tokens.contains(&token) => String::new(),
            _ => model.text.decode_next(token, &mut self.decoding),
        };
        let (text, is_stop) = self.stops.push(&text);
        self.unsent.text += &text;
        self.unsent.ids.push(token);
        (self.generated, self.cut) = (self.generated + 1, is_stop.then_some(Cut::StopString));
    }
}

pub(super) struct Driver<'a> {
    twin: Box<dyn Twin>,
    model: &'a Model,
    metrics: &'a Metrics,
    trace: Option<TraceWriter>,
    live: FxHashMap<RequestId, Live>,
    deadlines: BTreeSet<(Nanos, RequestId)>,
    news: News,
    ended: u64,
}

impl<'a> Driver<'a> {
    pub(super) fn new(
        twin: Box<dyn Twin>,
        model: &'a Model,
        metrics: &'a Metrics,
        trace: Option<TraceWriter>,
    ) -> Self {
        let (live, deadlines, news) = Default::default();
        Self {
            twin,
            model,
            metrics,
            trace,
            live,
            deadlines,
            news,
            ended: 0,
        }
    }

    /// Returns how many requests have ended.
    pub(super) fn run(mut self, commands: &Receiver<Command>) -> Result<u64> {
        loop {
            for command in commands.try_iter() {
                match command {
                    Command::Start {
                        order,
                        received,
                        client,
                        seat,
                    } => self.start(*order, received, client, seat),
                    Command::Cancel(id) if self.live.contains_key(&id) => {
                        self.twin.cancel(id, &mut self.news)
                    }
                    Command::Cancel(_) => {}
                    Command::Quit => return Ok(self.ended),
                }
            }
            while let Some((_, id)) = self
                .deadlines
                .first()
                .copied()
                .filter(|&(time, _)| time <= self.twin.now())
            {
                self.deadlines.pop_first();
                self.live
                    .get_mut(&id)
                    .into_iter()
                    .for_each(|live| live.cut = live.cut.or(Some(Cut::TimeOut)));
                self.twin.cancel(id, &mut self.news);
            }
            let tokens = self.twin.advance(
                self.deadlines.first().map(|&(time, _)| time),
                &mut self.news,
            )?;
            self.metrics.set_load(self.twin.cluster());
            self.pass_on(tokens);
        }
    }

    fn start(
        &mut self,
        order: Order,
        received: Instant,
        client: UnboundedSender<Result<Piece, ApiError>>,
        seat: OwnedSemaphorePermit,
    ) {
        let Order {
            mut submission,
            stop,
            timeout,
        } = order;
        submission.arrival = self.twin.now() - received.elapsed().into();
        let deadline = timeout.map(|timeout| submission.arrival + timeout);
        self.deadlines
            .extend(deadline.map(|time| (time, submission.id)));
        let ((unsent, decoding), stop_tokens) =
            (Default::default(), submission.stop_tokens.clone());
        let live = Live {
            client,
            seat,
            unsent,
            generated: 0,
            decoding,
            stops: Stops::new(stop),
            stop_tokens,
            deadline,
            cut: None,
        };
        self.live.insert(submission.id, live);
        self.twin.submit(submission);
    }

    fn pass_on(&mut self, tokens: Vec<u32>) {
        let (News { emitted, ended }, mut tokens) =
            (std::mem::take(&mut self.news), tokens.into_iter());
        for each @ &Emitted {
            id, tokens: count, ..
        } in &emitted
        {
            self.metrics.emitted(each, self.model.drafts);
            let live = self
                .live
                .get_mut(&id)
                .expect("a request is live until it has ended");
            tokens
                .by_ref()
                .take(count as usize)
                .for_each(|token| live.push(token, self.model));
            if live.cut == Some(Cut::StopString) {
                self.twin.cancel(id, &mut self.news);
            }
        }
        ended.iter().for_each(|record| self.end(record));
        for Emitted { id, .. } in emitted {
            if let Some(live) = self
                .live
                .get_mut(&id)
                .filter(|live| !live.unsent.ids.is_empty())
            {
                let _ = live.client.send(Ok(std::mem::take(&mut live.unsent)));
            }
        }
    }

    fn end(&mut self, record: &RequestRecord) {
        let mut live = self.live.remove(&record.id).expect("a request ends once");
        live.deadline
            .map(|time| self.deadlines.remove(&(time, record.id)));
        let reason = match (&record.ending, live.cut) {
            (_, Some(Cut::StopString)) | (Ending::Stop, None) => Ok("stop"),
            (Ending::Length | Ending::ContextFull, None) => Ok("length"),
            (Ending::Refused(refusal), _) => Err(ApiError::new(StatusCode::BAD_REQUEST, refusal)),
            _ => Err(ApiError::new(
                StatusCode::REQUEST_TIMEOUT,
                "the request has passed its time-out",
            )),
        };
        self.metrics
            .ended(record, reason.as_ref().map_or("abort", |reason| reason));
        self.ended += 1;
        if let Some(Err(error)) = self
            .trace
            .as_mut()
            .filter(|_| record.output_len > 0)
            .map(|trace| trace.add(record))
        {
            warn([format!("--record has stopped: {error}")]);
            self.trace = None;
        }
        if live.cut.is_none() {
            live.unsent.text += &(live.stops.held + &self.model.text.decode_rest(&live.decoding));
        }
        // First, or the client's next request could find the queue still full.
        drop(live.seat);
        let _ = live.client.send(reason.map(|reason| Piece {
            end: Some((reason, record.cached_tokens)),
            ..live.unsent
        }));
    }
}
