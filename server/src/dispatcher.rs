//! The server's clients as a twin's source of requests. It runs on the twin's thread, and never waits for a client.

use std::collections::BTreeSet;
use std::sync::mpsc::Receiver;

use rustc_hash::FxHashMap;
use twinfer_engine::{RequestSource, Token, Twin, is_model_failure};
use twinfer_scheduler::{
    Cluster, CopyRecord, Emitted, Ending, Nanos, NewRequest, Observer, RequestId, RequestRecord,
    StepRecord,
};

use crate::handle::{ChoiceRequest, FinishReason, TwinCommand};
use crate::metrics::ServerMetrics;
use crate::model::ServedModel;
use crate::output::OutputProcessor;
use crate::protocol::{CacheablePrompt, WorkerEvent};
use crate::reporter::Reporter;
use crate::trace::TraceWriter;
use crate::transfers::Transfers;

/// Carries out the HTTP thread's commands, and hands each token to its request.
pub(crate) struct Dispatcher<'a> {
    model: &'a ServedModel,
    metrics: &'a ServerMetrics,
    commands: Receiver<TwinCommand>,
    trace: Option<TraceWriter>,
    reporter: Reporter,
    transfers: Transfers<'a>,
    /// The requests whose clients wait. That of a prefill is answered before the request ends.
    requests: FxHashMap<RequestId, OutputProcessor<'a>>,
    deadlines: BTreeSet<(Nanos, RequestId)>,
    /// A twin reports a request's end before it returns the last tokens, so the record waits here for them.
    just_ended: Vec<RequestRecord>,
    num_ended: u64,
    has_quit: bool,
}

impl<'a> Dispatcher<'a> {
    pub(crate) fn new(
        model: &'a ServedModel,
        metrics: &'a ServerMetrics,
        commands: Receiver<TwinCommand>,
        trace: Option<TraceWriter>,
        reporter: Reporter,
        transfers: Transfers<'a>,
    ) -> Self {
        Self {
            model,
            metrics,
            commands,
            trace,
            reporter,
            transfers,
            requests: FxHashMap::default(),
            deadlines: BTreeSet::new(),
            just_ended: Vec::new(),
            num_ended: 0,
            has_quit: false,
        }
    }

    /// Closes the streams of the requests that have not ended, and returns how many have.
    pub(crate) fn close(self) -> u64 {
        self.num_ended
    }

    fn submit(&mut self, twin: &mut dyn Twin, request: ChoiceRequest) {
        let mut submission = request.submission;
        tracing::debug!(
            id = submission.id.0,
            prompt_tokens = submission.prompt.len(),
            max_tokens = submission.max_tokens,
            "request received"
        );
        submission.arrival = twin.now() - request.received.elapsed().into();
        let deadline = request.timeout.map(|timeout| submission.arrival + timeout);
        if let Some(deadline) = deadline {
            self.deadlines.insert((deadline, submission.id));
        }
        let processor = OutputProcessor::new(
            self.model,
            request.client,
            &submission,
            request.text,
            deadline,
        );
        self.requests.insert(submission.id, processor);
        if let Some(front_id) = request.front_id {
            self.reporter.follow(submission.id, front_id);
        }
        if let Some(handoff) = request.handoff {
            self.transfers.await_ready(submission.id, handoff);
        }
        twin.submit(submission);
    }

    fn carry_out(&mut self, twin: &mut dyn Twin, command: TwinCommand) {
        match command {
            TwinCommand::Submit(choices) => {
                for choice in choices {
                    self.submit(twin, choice);
                }
            }
            TwinCommand::Cancel(id) => self.cancel(twin, id),
            TwinCommand::Abandon(front_id) => {
                if let Some(id) = self.reporter.own_id(front_id) {
                    self.cancel(twin, id);
                }
            }
            TwinCommand::Report(front) => self.reporter.add_front(front, twin),
            TwinCommand::Leave => self.reporter.leave(),
            TwinCommand::CountCached(prompt, reply) => {
                let _ = reply.send(most_cached(twin.cluster_state(), &prompt));
            }
            TwinCommand::Peer(command) => {
                if let Some(engine) = twin.as_engine() {
                    self.transfers
                        .carry_out(command, engine, &mut self.reporter);
                }
            }
            TwinCommand::Quit => self.has_quit = true,
        }
    }

    fn cancel(&mut self, twin: &mut dyn Twin, id: RequestId) {
        self.transfers.revoke_lease(id);
        twin.cancel(id);
    }

    /// Takes a request whose client is about to get its last output.
    fn take_request(&mut self, id: RequestId) -> Option<OutputProcessor<'a>> {
        let request = self.requests.remove(&id)?;
        if let Some(deadline) = request.deadline {
            self.deadlines.remove(&(deadline, id));
        }
        Some(request)
    }

    fn begin_transfers(&mut self, twin: &mut dyn Twin) {
        let Some(engine) = twin.as_engine() else {
            return;
        };
        for (id, location) in self.transfers.begin_ready(engine) {
            let request = self.take_request(id).expect("a prefill is ready once");
            let held = engine.cluster().scheduler(0).held(id);
            request.finish_prefill(location, held.map_or(0, |held| held.cached_tokens));
        }
    }

    fn cancel_overdue(&mut self, twin: &mut dyn Twin) {
        while let Some(&(deadline, id)) = self.deadlines.first()
            && deadline <= twin.now()
        {
            self.deadlines.pop_first();
            self.request(id).time_out();
            twin.cancel(id);
        }
    }

    fn request(&mut self, id: RequestId) -> &mut OutputProcessor<'a> {
        let request = self.requests.get_mut(&id);
        request.expect("a request is kept until it has ended")
    }

    fn finish(&mut self, record: &RequestRecord) {
        let request = self.take_request(record.id);
        self.transfers.forget(record.id);
        self.reporter.add_ended(record);
        let reason = match &request {
            Some(request) => request.finish_reason(&record.ending).ok(),
            None => record.ending.is_success().then_some(FinishReason::Length),
        };
        let reason = reason.map_or("abort", FinishReason::name);
        tracing::debug!(
            id = record.id.0,
            reason,
            cached_tokens = record.cached_tokens,
            loaded_tokens = record.loaded_tokens,
            output_tokens = record.output_len,
            "request ended"
        );
        if let Ending::Refused(refusal) = &record.ending
            && is_model_failure(refusal)
        {
            tracing::warn!("request {} has failed: {refusal}", record.id.0);
        }
        self.metrics.record_ended(record, reason);
        self.num_ended += 1;
        self.add_to_trace(record);
        if let Some(request) = request {
            request.finish(record);
        }
    }

    /// A trace that cannot be written is given up, and the server goes on.
    fn add_to_trace(&mut self, record: &RequestRecord) {
        if record.output_len > 0
            && let Some(trace) = &mut self.trace
            && let Err(error) = trace.add(record)
        {
            tracing::warn!("--record has stopped: {error}");
            self.trace = None;
        }
    }
}

impl RequestSource for Dispatcher<'_> {
    fn send_due(&mut self, twin: &mut dyn Twin) {
        while let Ok(command) = self.commands.try_recv() {
            self.carry_out(twin, command);
        }
        self.cancel_overdue(twin);
        if let Some(engine) = twin.as_engine() {
            self.transfers.end_expired(engine);
        }
    }

    fn next_time(&self) -> Option<Nanos> {
        let timeout = self.deadlines.first().map(|&(deadline, _)| deadline);
        let times = [
            timeout,
            self.transfers.next_expiry(),
            self.reporter.next_heartbeat(),
        ];
        times.into_iter().flatten().min()
    }

    fn receive(&mut self, tokens: Vec<Token>, twin: &mut dyn Twin) {
        self.metrics.set_load(twin.cluster_state());
        self.reporter.add_tokens(&tokens);
        let ids: Vec<RequestId> = tokens.iter().map(|token| token.request).collect();
        for token in tokens {
            let id = token.request;
            let hit_stop_string = self.request(id).push(token);
            if hit_stop_string {
                twin.cancel(id);
            }
        }
        for record in std::mem::take(&mut self.just_ended) {
            self.finish(&record);
        }
        for id in &ids {
            if let Some(request) = self.requests.get_mut(id) {
                request.flush();
            }
        }
        self.begin_transfers(twin);
        self.reporter.flush(twin);
    }

    fn is_finished(&self, _twin: &dyn Twin) -> bool {
        self.has_quit
    }
}

impl Observer for Dispatcher<'_> {
    fn step(&mut self, step: &StepRecord) {
        self.metrics.record_step(step.shape);
        self.reporter.add_if_measured(|| WorkerEvent::Step {
            start: step.start,
            end: step.end,
            shape: step.shape.clone(),
            load: step.load,
        });
    }

    fn copy(&mut self, copy: &CopyRecord) {
        self.reporter.add_if_measured(|| WorkerEvent::Copy(*copy));
    }

    fn copy_stall(&mut self, _worker: usize, time: Nanos) {
        self.reporter
            .add_if_measured(|| WorkerEvent::CopyStall(time));
    }

    fn tokens(&mut self, emitted: &[Emitted]) {
        let num_drafts = self.model.num_speculative_tokens;
        for each in emitted {
            self.metrics.record_emitted(each, num_drafts);
        }
    }

    fn ended(&mut self, record: &RequestRecord) {
        self.just_ended.push(record.clone());
    }
}

/// The most of a prompt that any worker has cached.
fn most_cached(cluster: &Cluster, prompt: &CacheablePrompt) -> u32 {
    let on_worker = |worker| {
        let scheduler = cluster.scheduler(worker);
        let mut request = NewRequest::new(RequestId(0), Nanos::ZERO, prompt.len(), 1);
        request.hashes = Some(prompt.block_hashes(scheduler.config()).into());
        scheduler.cached_tokens(&request)
    };
    (0..cluster.workers()).map(on_worker).max().unwrap_or(0)
}
