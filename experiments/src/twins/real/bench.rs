//! Plays a workload against an OpenAI-compatible server, with a thread for each request under way.

use std::hash::{BuildHasher, RandomState};
use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Value, json};
use twinfer_engine::{Submission, Transcript};
use twinfer_scheduler::{
    Arrival, Arrivals, Emitted, Ending, Nanos, Observer, Refusal, RequestRecord,
};

use super::endpoint::{Endpoint, ModelCard};
use crate::error::{Error, Locate, Result};
use crate::metrics::{Collector, Run};
use crate::scenario::Scenario;
use crate::workload::Workload;

const MAX_OPEN_REQUESTS: usize = 16_384;
const TOO_MANY_OPEN: &str = "too many requests are under way; set workload.max_concurrency";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// Where and how [`bench()`] sends its requests.
#[derive(Clone)]
#[non_exhaustive]
pub struct BenchOptions {
    /// The server, as in `http://127.0.0.1:8000`.
    pub url: String,
    /// Its key, if it needs one.
    pub api_key: Option<String>,
    /// The model to ask for. With none, the first that the server lists.
    pub model_name: Option<String>,
    /// The longest that one request may take.
    pub timeout: Duration,
}

impl BenchOptions {
    /// No key, the server's first model, and ten minutes for a request.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            api_key: None,
            model_name: None,
            timeout: DEFAULT_TIMEOUT,
        }
    }
}

/// A workload as a server's client measured it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BenchRun {
    /// It has no steps, and the figures that only a scheduler knows, such as `preemptions`, are 0.
    pub run: Run,
    /// The model that was asked for.
    pub model_name: String,
}

/// Sends a scenario's workload to any OpenAI-compatible server, as token ids.
pub fn bench(scenario: &Scenario, options: &BenchOptions) -> Result<BenchRun> {
    let workload = Workload::new(scenario)?;
    if workload.has_images() {
        return Err(Error::unsupported(
            "bench sends token ids, which cannot carry images; remove them from [workload]",
        ));
    }
    let endpoint = Endpoint::new(&options.url, options.api_key.clone(), options.timeout);
    let model = choose_model(&endpoint, options).at("--url: the server did not list its models")?;
    let model_name = model.name;
    let client = BenchClient {
        endpoint,
        model_name: &model_name,
        max_model_len: model.max_model_len,
        vocab: scenario.model().vocab,
        token_shift: RandomState::new().hash_one(0),
        started: Instant::now(),
    };
    let mut collector = Collector::for_client(scenario);
    collector.show_progress(workload.num_requests());
    client.play(&mut workload.arrivals(), &mut collector)?;

    let run = collector.finish_as_client();
    if run.summary.completed == 0
        && let Some(reason) = run.summary.failure_reasons.keys().next()
    {
        return Err(Error::no_result(format!(
            "every request failed ({reason}); check that the scenario describes this server"
        )));
    }
    Ok(BenchRun { run, model_name })
}

/// A server need not list a model that the user has named.
fn choose_model(endpoint: &Endpoint, options: &BenchOptions) -> Result<ModelCard> {
    let listed = endpoint.models();
    let Some(name) = &options.model_name else {
        let first = listed?.into_iter().next();
        return first.ok_or_else(|| Error::external("the list is empty"));
    };
    let mut cards = listed.into_iter().flatten();
    let card = cards.find(|card| card.name == *name);
    Ok(ModelCard {
        name: name.clone(),
        max_model_len: card.and_then(|card| card.max_model_len),
    })
}

/// The body of a request. As a `Value`, each token id would take 72 bytes.
#[derive(Serialize)]
struct CompletionBody<'a> {
    prompt: &'a [u32],
    #[serde(flatten)]
    parameters: Value,
}

struct BenchClient<'a> {
    endpoint: Endpoint,
    model_name: &'a str,
    /// The server's context, if it states one.
    max_model_len: Option<u64>,
    vocab: usize,
    /// Added to every token id, so that a second run finds nothing in the server's prefix cache.
    token_shift: u64,
    started: Instant,
}

/// A request that has ended, and the gaps between its chunks.
struct EndedRequest {
    record: RequestRecord,
    chunks: Vec<Emitted>,
    /// Its answer, if it was asked for and the server gave it.
    token_ids: Vec<u32>,
}

impl BenchClient<'_> {
    fn now(&self) -> Nanos {
        self.started.elapsed().into()
    }

    fn play(&self, arrivals: &mut dyn Arrivals, observer: &mut dyn Observer) -> Result<()> {
        let (sender, ended) = channel();
        let mut open = 0;
        let mut transcript = Transcript::default();
        let mut lacks_answers = false;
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
                    let mut prompt = self.made_up_prompt(&arrival);
                    transcript.begin(&arrival, &mut prompt);
                    let sender = sender.clone();
                    let send = move || sender.send(self.send(&arrival, &prompt)).is_ok();
                    let spawned = thread::Builder::new().spawn_scoped(scope, send);
                    spawned.map_err(Error::external).at(TOO_MANY_OPEN)?;
                    open += 1;
                }
                let wait = match arrivals.next_time() {
                    Some(due) => Duration::from_nanos((due - self.now()).0),
                    None if open == 0 => Duration::ZERO,
                    None => Duration::MAX,
                };
                if let Ok(EndedRequest {
                    record,
                    chunks,
                    token_ids,
                }) = ended.recv_timeout(wait)
                {
                    observer.tokens(&chunks);
                    observer.ended(&record);
                    lacks_answers |=
                        record.turn.is_some() && record.ending.is_success() && token_ids.is_empty();
                    transcript.add_answer(record.id, &token_ids);
                    transcript.finish(record.id);
                    arrivals.ended(record.end, &record);
                    open -= 1;
                }
            }
            if lacks_answers {
                tracing::warn!(
                    "the server does not return token ids, so later turns quoted made-up answers, which it had not cached"
                );
            }
            Ok(())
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

    fn send(&self, arrival: &Arrival, prompt: &[u32]) -> EndedRequest {
        let parameters = self.parameters(arrival);
        let body = CompletionBody { prompt, parameters };
        let patience = arrival.request.timeout;
        let mut record = RequestRecord::new(&arrival.request, Nanos::ZERO, Ending::Length);
        record.arrival = self.now();
        let answer = match self
            .endpoint
            .complete(&body, patience.map(|time| Duration::from_nanos(time.0)))
        {
            Ok(answer) => answer,
            Err(error) => {
                record.end = self.now();
                record.ending = match patience {
                    Some(patience) if record.end >= record.arrival + patience => Ending::Cancelled,
                    _ => Ending::Refused(Refusal::Other(error.to_string())),
                };
                return EndedRequest {
                    record,
                    chunks: Vec::new(),
                    token_ids: Vec::new(),
                };
            }
        };
        let since_start = |time: &Instant| Nanos::from(*time - self.started);
        let times: Vec<Nanos> = answer.chunk_times.iter().map(since_start).collect();
        record.first_token = Some(times[0]);
        record.end = times[times.len() - 1];

        let count = |value: &Value| value.as_u64().map(|count| count as u32);
        let usage = &answer.usage;
        record.prompt_len = count(&usage["prompt_tokens"]).unwrap_or(record.prompt_len);
        record.output_len = count(&usage["completion_tokens"]).unwrap_or(times.len() as u32);
        record.cached_tokens = count(&usage["prompt_tokens_details"]["cached_tokens"]).unwrap_or(0);

        let chunk = |pair: &[Nanos]| Emitted::new(record.id, 1, Some(pair[1] - pair[0]));
        let chunks = times.windows(2).map(chunk).collect();
        EndedRequest {
            record,
            chunks,
            token_ids: answer.token_ids,
        }
    }

    fn made_up_prompt(&self, arrival: &Arrival) -> Vec<u32> {
        // Prompts stay below the vocabulary's last tenth, where the special tokens are.
        let ordinary_tokens = (self.vocab - self.vocab / 10) as u64;
        let shifted = |id: u32| {
            ((u64::from(id) + self.token_shift % ordinary_tokens) % ordinary_tokens) as u32
        };
        let prompt = Submission::made_up(arrival, self.vocab, None).prompt;
        prompt.into_iter().map(shifted).collect()
    }

    fn parameters(&self, arrival: &Arrival) -> Value {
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
            body["prompt_cache_key"] =
                format!("{:x}-{}", self.token_shift, turn.conversation).into();
            body["return_token_ids"] = true.into();
        }
        body
    }
}
