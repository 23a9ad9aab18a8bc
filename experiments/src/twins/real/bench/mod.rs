//! Plays a workload against an OpenAI-compatible server.

mod answer;
mod chat;
mod client;
mod endpoint;
mod gaps;
mod images;
mod prompt;

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use twinfer_scheduler::BlockHash;

use self::client::BenchClient;
use self::endpoint::{Endpoint, ModelCard};
use self::prompt::Prompts;
use crate::error::{Error, Locate, Result};
use crate::metrics::{Collector, Run};
use crate::scenario::Scenario;
use crate::workload::Workload;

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
    /// Sends messages to `/v1/chat/completions`, and not token ids to `/v1/completions`. A workload with images is
    /// always sent so.
    pub chat: bool,
}

impl BenchOptions {
    /// No key, the server's first model, token ids, and ten minutes for a request.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            api_key: None,
            model_name: None,
            timeout: DEFAULT_TIMEOUT,
            chat: false,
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
    /// Whether the requests were chats.
    pub is_chat: bool,
}

impl BenchRun {
    /// Whether the server said how many tokens it found cached. If not, `prefix_hit_rate` is 0 and means nothing.
    pub fn has_cached_tokens(&self) -> bool {
        self.run.has_cached_tokens
    }
}

/// Sends a scenario's workload to any OpenAI-compatible server, as token ids or as chats.
pub fn bench(scenario: &Scenario, options: &BenchOptions) -> Result<BenchRun> {
    let workload = Workload::new(scenario)?;
    let is_chat = options.chat || workload.has_images();
    let endpoint = Endpoint::new(&options.url, options.api_key.clone(), options.timeout);
    let model = choose_model(&endpoint, options).at("--url: the server did not list its models")?;
    let model_name = model.name;
    let salt = BlockHash(RandomState::new().hash_one(0));
    let prompts = Prompts::new(scenario.model(), salt, is_chat);
    let client = BenchClient {
        endpoint,
        model_name: &model_name,
        max_model_len: model.max_model_len,
        salt,
        started: Instant::now(),
    };
    let mut collector = Collector::for_client(scenario);
    collector.show_progress(workload.num_requests());
    let gaps = client.play(prompts, &mut workload.arrivals(), &mut collector)?;
    gaps.warn();

    let mut run = collector.finish_as_client();
    run.has_cached_tokens = gaps.has_cached_tokens;
    if run.summary.completed == 0
        && let Some(reason) = run.summary.failure_reasons.keys().next()
    {
        return Err(Error::no_result(format!(
            "every request failed ({reason}); check that the scenario describes this server"
        )));
    }
    Ok(BenchRun {
        run,
        model_name,
        is_chat,
    })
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
