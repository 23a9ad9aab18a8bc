//! A run's records as tables: `requests.csv` and `steps.csv`.

use twinfer_scheduler::{Nanos, RequestRecord};

use super::lines::{rows, table_line, write_lines};
use super::rows::Rows;
use crate::error::Result;
use crate::input::with_formula_guard;
use crate::metrics::{Run, SentRequest, StepRow, describe_ending};
use crate::out_dir::StagedResult;
use crate::scenario::Scenario;
use crate::workload::{images_cell, prefix_cell};

table_line! {
    /// What became of a request, and all that it takes to send it again, so that the file is also a trace.
    struct RequestLine {
        id: u64,
        arrival_s: f64,
        input_len: u32,
        output_len: u32,
        priority: i32,
        ttft_ms: Option<f64>,
        tpot_ms: Option<f64>,
        e2el_ms: f64,
        cached_tokens: Option<u32>,
        preemptions: Option<u32>,
        ending: String,
        class: Option<String>,
        conversation: Option<u64>,
        turn: Option<u32>,
        is_warmup: bool,

        // What only a twin knows.
        worker: Option<u32>,
        prefill_worker: Option<u32>,
        queue_ms: Option<f64>,
        prefill_ms: Option<f64>,
        decode_ms: Option<f64>,
        preempted_ms: Option<f64>,
        transfer_ms: Option<f64>,
        miss_reason: Option<&'static str>,
        evicted_tokens: Option<u32>,
        other_worker_tokens: Option<u32>,
        no_state_tokens: Option<u32>,

        // What its client sent, where that does not follow from the above.
        requested_output_len: Option<u32>,
        max_tokens: Option<u32>,
        predicted_output_len: Option<u32>,
        timeout_s: Option<f64>,
        parent: Option<u64>,
        think_time_s: Option<f64>,
        prefix_pieces: Option<String>,
        image_places: Option<String>,

        // What was copied for it, which only a twin knows.
        loaded_tokens: Option<u32>,
        storage_tokens: Option<u32>,
        swaps: Option<u32>,
        migrations: Option<u32>,
    }
}

impl RequestLine {
    fn new(request: &RequestRecord, warmup: Nanos) -> Self {
        Self {
            id: request.id.0,
            arrival_s: request.arrival.secs(),
            input_len: request.prompt_len,
            output_len: request.output_len,
            priority: request.priority,
            ttft_ms: request.ttft_ms(),
            tpot_ms: request.tpot_ms(),
            e2el_ms: request.e2el_ms(),
            ending: describe_ending(&request.ending),
            class: request.class.as_deref().map(String::from),
            conversation: request.turn.map(|turn| turn.conversation),
            turn: request.turn.map(|turn| turn.number),
            is_warmup: request.arrival < warmup,
            worker: request.worker,
            prefill_worker: request.prefill_worker,
            ..Self::default()
        }
    }

    fn add_time_split(&mut self, request: &RequestRecord) {
        let split = request.time_split;
        self.queue_ms = Some(split.queue.millis());
        self.prefill_ms = Some(split.prefill.millis());
        self.decode_ms = Some(split.decode.millis());
        self.preempted_ms = Some(split.preempted.millis());
        self.transfer_ms = Some(split.transfer.millis());
    }

    fn add_copies(&mut self, request: &RequestRecord) {
        self.loaded_tokens = Some(request.loaded_tokens);
        self.storage_tokens = Some(request.storage_tokens);
        self.swaps = Some(request.swaps);
        self.migrations = Some(request.migrations);
    }

    /// The reason is the one that cost the most tokens of those that had been seen.
    fn add_cache_misses(&mut self, request: &RequestRecord) {
        let misses = request.cache_misses;
        self.evicted_tokens = Some(misses.evicted);
        self.other_worker_tokens = Some(misses.other_worker);
        self.no_state_tokens = Some(misses.no_state);
        let reasons = [
            (misses.evicted, "evicted"),
            (misses.other_worker, "other_worker"),
            (misses.no_state, "no_state"),
        ];
        self.miss_reason = match reasons.into_iter().max() {
            Some((1.., reason)) => Some(reason),
            _ => Some("never_seen"),
        };
    }

    fn add_what_was_sent(&mut self, sent: &SentRequest) {
        if sent.output_len != self.output_len {
            self.requested_output_len = Some(sent.output_len);
        }
        if let Some(options) = &sent.options {
            self.predicted_output_len = options.predicted_output_len;
            self.timeout_s = options.timeout.map(Nanos::secs);
            self.image_places = options.images.as_ref().map(|images| images_cell(images));
        }
        if sent.max_tokens != sent.output_len || self.predicted_output_len.is_some() {
            self.max_tokens = Some(sent.max_tokens);
        }
        self.parent = sent.follows.map(|(id, _)| id.0);
        self.think_time_s = sent.follows.map(|(_, time)| time.secs());
        self.prefix_pieces = sent.prefix.as_ref().map(prefix_cell);
    }
}

table_line! {
    struct StepLine {
        worker: u32,
        start_s: f64,
        end_s: f64,
        /// What the simulator priced it at, or the engine took.
        price_ms: f64,
        decodes: u32,
        decode_tokens: u32,
        decode_context: u64,
        prefills: u32,
        prefill_tokens: u32,
        prefill_context: u64,
        running: u32,
        waiting: u32,
        used_blocks: u32,
        free_blocks: u32,
        pool_use: f64,
        cached_blocks: u32,
        cached_state_blocks: u32,
        host_blocks: u32,
        swapped_blocks: u32,
        storage_blocks: u32,
    }
}

impl From<&StepRow> for StepLine {
    fn from(step: &StepRow) -> Self {
        Self {
            worker: step.worker as u32,
            start_s: step.start.secs(),
            end_s: step.end.secs(),
            price_ms: (step.end - step.start).millis(),
            decodes: step.decodes,
            decode_tokens: step.decode_tokens,
            decode_context: step.decode_context,
            prefills: step.prefills,
            prefill_tokens: step.tokens - step.decode_tokens,
            prefill_context: step.prefill_context,
            running: step.load.running,
            waiting: step.load.waiting,
            used_blocks: step.load.used_blocks,
            free_blocks: step.load.free_blocks,
            pool_use: step.load.pool_use(),
            cached_blocks: step.load.cached_blocks,
            cached_state_blocks: step.load.cached_state_blocks,
            host_blocks: step.load.host_blocks,
            swapped_blocks: step.load.swapped_blocks,
            storage_blocks: step.load.storage_blocks,
        }
    }
}

fn request_lines(scenario: &Scenario, run: &Run) -> impl Iterator<Item = RequestLine> {
    let line = |(index, request): (usize, &RequestRecord)| {
        let mut line = RequestLine::new(request, scenario.warmup_of(request.class.as_deref()));
        // A server's client sees no workers, and gets no usage with a failure.
        let is_of_a_twin = run.summary.roles().len() > 0;
        if is_of_a_twin {
            line.preemptions = Some(request.preemptions);
        }
        if is_of_a_twin || (run.has_cached_tokens && request.ending.is_success()) {
            line.cached_tokens = Some(request.cached_tokens);
        }
        if run.summary.mean_queue_ms.is_some() {
            line.add_time_split(request);
            line.add_copies(request);
        }
        let was_admitted = request.time_split.queue < request.end - request.arrival;
        if run.summary.cache_miss_tokens.is_some() && was_admitted {
            line.add_cache_misses(request);
        }
        if let Some(sent) = run.sent.get(index) {
            line.add_what_was_sent(sent);
        }
        line
    };
    run.requests.iter().enumerate().map(line)
}

pub(super) fn write_requests(
    scenario: &Scenario,
    run: &Run,
    files: &mut StagedResult,
) -> Result<()> {
    let lines = request_lines(scenario, run).map(|line| RequestLine {
        class: line.class.as_deref().map(with_formula_guard),
        ..line
    });
    files.write("requests.csv", |file| write_lines(lines, file))
}

pub(super) fn write_steps(run: &Run, files: &mut StagedResult) -> Result<()> {
    files.write("steps.csv", |file| {
        write_lines(run.steps.iter().map(StepLine::from), file)
    })
}

/// Those of `requests.csv`.
pub(crate) fn request_rows<'a>(scenario: &'a Scenario, run: &'a Run) -> Rows<'a> {
    rows(request_lines(scenario, run))
}

/// Those of `steps.csv`.
pub(crate) fn step_rows(run: &Run) -> Rows<'_> {
    if run.has_lost_steps() {
        tracing::warn!("only the first {} steps were kept", run.steps.len());
    }
    rows(run.steps.iter().map(StepLine::from))
}
