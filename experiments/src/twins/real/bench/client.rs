//! Sends each request at its time, with a thread for each that is under way.

use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Value, json};
use twinfer_scheduler::{
    Arrival, Arrivals, BlockHash, Emitted, Ending, Nanos, Observer, Refusal, RequestRecord,
};

use super::answer::{Output, StreamedAnswer};
use super::endpoint::Endpoint;
use super::gaps::Gaps;
use super::prompt::{Prompt, Prompts};
use crate::error::{Error, Locate, Result};

const MAX_OPEN_REQUESTS: usize = 16_384;
const TOO_MANY_OPEN: &str = "too many requests are under way; set workload.max_concurrency";

#[derive(Serialize)]
struct RequestBody {
    #[serde(flatten)]
    prompt: Prompt,
    #[serde(flatten)]
    parameters: Value,
}

pub(super) struct BenchClient<'a> {
    pub(super) endpoint: Endpoint,
    pub(super) model_name: &'a str,
    /// The server's context, if it states one.
    pub(super) max_model_len: Option<u64>,
    /// Goes into every prompt and image, so that a second run finds nothing in the server's caches.
    pub(super) salt: BlockHash,
    pub(super) started: Instant,
}

struct EndedRequest {
    arrival: Arrival,
    record: RequestRecord,
    /// `None` if it has failed.
    answer: Option<StreamedAnswer>,
}

impl BenchClient<'_> {
    fn now(&self) -> Nanos {
        self.since_start(Instant::now())
    }

    fn since_start(&self, time: Instant) -> Nanos {
        (time - self.started).into()
    }

    pub(super) fn play(
        &self,
        mut prompts: Prompts,
        arrivals: &mut dyn Arrivals,
        observer: &mut dyn Observer,
    ) -> Result<Gaps> {
        let (sender, ended) = channel();
        let mut open = 0;
        let mut gaps = Gaps::default();
        thread::scope(|scope| {
            while arrivals.next_time().is_some() || open > 0 {
                while let Some(arrival) = arrivals.take(self.now()) {
                    if open == MAX_OPEN_REQUESTS {
                        return Err(Error::setting("workload.max_concurrency", TOO_MANY_OPEN));
                    }
                    observer.sent(&arrival);
                    if let Some(record) = self.refusal(&arrival) {
                        observer.ended(&record);
                        arrivals.ended(record.end, &record);
                        continue;
                    }
                    let body = RequestBody {
                        prompt: prompts.begin(&arrival),
                        parameters: self.parameters(&arrival, prompts.needs_token_ids(&arrival)),
                    };
                    let sender = sender.clone();
                    let send = move || sender.send(self.send(arrival, body)).is_ok();
                    let spawned = thread::Builder::new().spawn_scoped(scope, send);
                    spawned.map_err(Error::external).at(TOO_MANY_OPEN)?;
                    open += 1;
                }
                let wait = match arrivals.next_time() {
                    Some(due) => Duration::from_nanos((due - self.now()).0),
                    None if open == 0 => Duration::ZERO,
                    None => Duration::MAX,
                };
                if let Ok(request) = ended.recv_timeout(wait) {
                    observer.tokens(&later_chunks(&request));
                    observer.ended(&request.record);
                    let record = take_answer(request, &mut prompts, &mut gaps);
                    arrivals.ended(record.end, &record);
                    open -= 1;
                }
            }
            Ok(gaps)
        })
    }

    /// Ends a request that the server could only refuse, before its tokens are made up.
    fn refusal(&self, arrival: &Arrival) -> Option<RequestRecord> {
        if u64::from(arrival.request.prompt_len) <= self.max_model_len? {
            return None;
        }
        let ending = Ending::Refused(Refusal::TooLong);
        let mut record = RequestRecord::new(&arrival.request, self.now(), ending);
        record.arrival = record.end;
        Some(record)
    }

    fn send(&self, arrival: Arrival, body: RequestBody) -> EndedRequest {
        let route = body.prompt.route();
        // This draws the images, which is no part of the request's latency.
        let bytes = serde_json::to_vec(&body).map_err(Error::external);
        drop(body);

        let patience = arrival.request.timeout;
        let limit = patience.map(|time| Duration::from_nanos(time.0));
        let mut record = RequestRecord::new(&arrival.request, Nanos::ZERO, Ending::Length);
        record.arrival = self.now();
        let answer = bytes.and_then(|bytes| self.endpoint.complete(route, bytes, limit));
        match &answer {
            Ok(answer) => self.record_answer(&mut record, answer, arrival.output_len),
            Err(error) => {
                record.end = self.now();
                record.ending = match patience {
                    Some(patience) if record.end >= record.arrival + patience => Ending::Cancelled,
                    _ => Ending::Refused(Refusal::Other(error.to_string())),
                };
            }
        }
        EndedRequest {
            arrival,
            record,
            answer: answer.ok(),
        }
    }

    fn record_answer(&self, record: &mut RequestRecord, answer: &StreamedAnswer, max_tokens: u32) {
        let usage = &answer.usage;
        let ran_out = answer.finish_reason == "length";
        // A chunk may have several tokens, so their number is the last resort.
        let likely_len = match answer.output.token_ids.len() {
            0 if ran_out => max_tokens,
            0 => answer.chunk_times.len() as u32,
            returned => returned as u32,
        };
        record.first_token = Some(self.since_start(answer.chunk_times[0]));
        record.end = self.since_start(answer.end);
        record.prompt_len = usage.prompt_tokens.unwrap_or(record.prompt_len);
        record.output_len = usage.completion_tokens.unwrap_or(likely_len);
        record.cached_tokens = usage.cached_tokens.unwrap_or(0);
        record.ending = if !ran_out {
            Ending::Stop
        } else if record.output_len < max_tokens {
            Ending::ContextFull
        } else {
            Ending::Length
        };
    }

    fn parameters(&self, arrival: &Arrival, needs_token_ids: bool) -> Value {
        let mut body = json!({
            "model": self.model_name,
            "max_tokens": arrival.output_len,
            "temperature": 0,
            "ignore_eos": true,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        if arrival.request.priority != 0 {
            body["priority"] = arrival.request.priority.into();
        }
        if let Some(class) = &arrival.request.class {
            body["user"] = json!(class);
        }
        if let Some(turn) = arrival.request.turn {
            body["prompt_cache_key"] = format!("{:x}-{}", self.salt.0, turn.conversation).into();
        }
        if needs_token_ids {
            body["return_token_ids"] = true.into();
        }
        body
    }
}

/// Each chunk after the first, with the time since the one before it.
fn later_chunks(request: &EndedRequest) -> Vec<Emitted> {
    let Some(answer) = &request.answer else {
        return Vec::new();
    };
    let id = request.record.id;
    let chunk = |pair: &[Instant]| Emitted::new(id, 1, Some((pair[1] - pair[0]).into()));
    answer.chunk_times.windows(2).map(chunk).collect()
}

/// Keeps a request's answer for later turns, notes what it lacks, and returns the request's record.
fn take_answer(request: EndedRequest, prompts: &mut Prompts, gaps: &mut Gaps) -> RequestRecord {
    let arrival = &request.arrival;
    match request.answer {
        None => prompts.finish(arrival, Output::default(), 0),
        Some(answer) => {
            gaps.add(arrival, &answer);
            gaps.lacks_token_ids |=
                prompts.needs_token_ids(arrival) && answer.output.token_ids.is_empty();
            prompts.finish(arrival, answer.output, request.record.output_len);
        }
    }
    request.record
}
