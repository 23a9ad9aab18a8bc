//! The server's clients as a twin's source of requests. It runs on the twin's thread, and never waits for a client.

use std::collections::BTreeSet;
use std::sync::mpsc::Receiver;

use rustc_hash::FxHashMap;
use twinfer_engine::{RequestSource, Token, Twin, is_model_failure};
use twinfer_scheduler::{Emitted, Ending, Nanos, Observer, RequestId, RequestRecord};

use crate::handle::{ChoiceRequest, FinishReason, TwinCommand};
use crate::metrics::ServerMetrics;
use crate::model::ServedModel;
use crate::output::OutputProcessor;
use crate::trace::TraceWriter;

/// Carries out the HTTP thread's commands, and hands each token to its request.
pub(crate) struct Dispatcher<'a> {
    model: &'a ServedModel,
    metrics: &'a ServerMetrics,
    commands: Receiver<TwinCommand>,
    trace: Option<TraceWriter>,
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
    ) -> Self {
        Self {
            model,
            metrics,
            commands,
            trace,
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
        twin.submit(submission);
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
        let request = self.requests.remove(&record.id);
        let request = request.expect("a request ends once");
        if let Some(deadline) = request.deadline {
            self.deadlines.remove(&(deadline, record.id));
        }
        let reason = request.finish_reason(&record.ending);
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
        request.finish(record);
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
            match command {
                TwinCommand::Submit(choices) => {
                    for choice in choices {
                        self.submit(twin, choice);
                    }
                }
                TwinCommand::Cancel(id) => twin.cancel(id),
                TwinCommand::Quit => self.has_quit = true,
            }
        }
        self.cancel_overdue(twin);
    }

    fn next_time(&self) -> Option<Nanos> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    fn receive(&mut self, tokens: Vec<Token>, twin: &mut dyn Twin) {
        self.metrics.set_load(twin.cluster_state());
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
    }

    fn is_finished(&self, _twin: &dyn Twin) -> bool {
        self.has_quit
    }
}

impl Observer for Dispatcher<'_> {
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
