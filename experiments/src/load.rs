//! Plays a workload against an OpenAI-compatible server, with a thread for each request under way.

use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, BufReader, Read};
use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use twinfer_engine::Submission;
use twinfer_scheduler::{
    Arrival, Arrivals, Emitted, Ending, Nanos, Observer, Refusal, RequestRecord,
};
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use crate::workload::Workload;

/// The most bytes of one answer, and the most requests under way.
const MOST_BYTES: u64 = 1 << 30;
const MOST_OPEN: usize = 16_384;

pub(crate) struct Endpoint {
    agent: Agent,
    /// Up to and with /v1.
    base: String,
    key: Option<String>,
    pub(crate) model: String,
}

/// The body of a response that is no error.
fn accepted(response: Response<Body>) -> Result<impl BufRead> {
    let (status, body) = (
        response.status(),
        BufReader::new(response.into_body().into_reader().take(MOST_BYTES)),
    );
    if !status.is_success() {
        let json: Value = serde_json::from_reader(body).unwrap_or_default();
        let advice = if status == 401 {
            "; set OPENAI_API_KEY"
        } else {
            ""
        };
        bail!(
            "{status}: {}{advice}",
            json["error"]["message"]
                .as_str()
                .or(json["message"].as_str())
                .unwrap_or("no reason given")
        );
    }
    Ok(body)
}

impl Endpoint {
    pub(crate) fn new(url: &str, model: Option<String>, timeout: Duration) -> Result<Self> {
        let root = ["/", "/completions", "/chat", "/v1"]
            .iter()
            .fold(url.trim(), |url, end| url.trim_end_matches(end));
        let config = Agent::config_builder()
            .tls_config(
                TlsConfig::builder()
                    .root_certs(RootCerts::PlatformVerifier)
                    .build(),
            )
            .timeout_connect(Some(timeout.min(Duration::from_secs(30))))
            .timeout_global(Some(timeout))
            .http_status_as_error(false)
            .max_redirects(0);
        let mut endpoint = Self {
            agent: config.build().new_agent(),
            base: format!(
                "{}{root}/v1",
                if root.contains("://") { "" } else { "http://" }
            ),
            key: std::env::var("OPENAI_API_KEY").ok(),
            model: String::new(),
        };
        endpoint.model = model.map_or_else(
            || {
                endpoint
                    .first_model()
                    .context("--url: the server did not list its models")
            },
            Ok,
        )?;
        Ok(endpoint)
    }

    fn signed<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        self.key.iter().fold(request, |request, key| {
            request.header("authorization", format!("Bearer {key}"))
        })
    }

    fn first_model(&self) -> Result<String> {
        let list: Value = serde_json::from_reader(accepted(
            self.signed(self.agent.get(format!("{}/models", self.base)))
                .call()?,
        )?)?;
        list["data"][0]["id"]
            .as_str()
            .map(String::from)
            .context("the list is empty")
    }

    /// Streams one completion into `record`, and notes when each chunk of it came.
    fn complete(
        &self,
        body: &Value,
        record: &mut RequestRecord,
        times: &mut Vec<Nanos>,
        start: Instant,
    ) -> Result<()> {
        let request = self
            .signed(self.agent.post(format!("{}/completions", self.base)))
            .content_type("application/json");
        let (mut usage, mut is_finished) = (Value::Null, false);
        for line in accepted(request.send(body.to_string())?)?.lines() {
            let (line, now) = (line?, start.elapsed().into());
            let Some(data) = line
                .strip_prefix("data:")
                .map(str::trim)
                .filter(|&data| data != "[DONE]")
            else {
                continue;
            };
            let mut chunk: Value = serde_json::from_str(data).context("a chunk is not JSON")?;
            ensure!(chunk["error"].is_null(), "{}", chunk["error"]["message"]);
            if let Some(choice) = chunk["choices"].get(0) {
                times.push(now);
                is_finished |= choice["finish_reason"].is_string();
            }
            usage = chunk
                .get_mut("usage")
                .filter(|usage| usage.is_object())
                .map_or(usage, Value::take);
        }
        ensure!(is_finished, "the stream ended before the answer did");
        let count = |value: &Value| value.as_u64().map(|count| count as u32);
        record.prompt_len = count(&usage["prompt_tokens"]).unwrap_or(record.prompt_len);
        record.output_len = count(&usage["completion_tokens"]).unwrap_or(times.len() as u32);
        record.cached_tokens = count(&usage["prompt_tokens_details"]["cached_tokens"]).unwrap_or(0);
        (record.first_token, record.end) = (times.first().copied(), times[times.len() - 1]);
        Ok(())
    }

    /// Prompts stay below the vocabulary's last tenth, where the special tokens are. `salt` shifts them, so that a
    /// second run finds nothing in the server's prefix cache.
    fn send(
        &self,
        arrival: &Arrival,
        vocab: usize,
        salt: u64,
        start: Instant,
    ) -> (RequestRecord, Vec<Nanos>) {
        let ordinary = (vocab - vocab / 10) as u64;
        let prompt = Submission::made_up(arrival, vocab, None)
            .prompt
            .into_iter()
            .map(|id| (u64::from(id) + salt % ordinary) % ordinary);
        let mut body = json!({
            "model": self.model,
            "prompt": Vec::from_iter(prompt),
            "max_tokens": arrival.output_len,
            "temperature": 0,
            "ignore_eos": true,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        if arrival.request.priority != 0 {
            body["priority"] = arrival.request.priority.into();
        }
        let (mut record, mut times) = (
            RequestRecord::new(&arrival.request, Nanos::ZERO, Ending::Length),
            Vec::new(),
        );
        record.arrival = start.elapsed().into();
        if let Err(error) = self.complete(&body, &mut record, &mut times, start) {
            (record.end, record.ending) = (
                start.elapsed().into(),
                Ending::Refused(Refusal::Other(format!("{error:#}"))),
            );
            times.clear();
        }
        (record, times)
    }

    pub(crate) fn play(
        &self,
        workload: &Workload,
        vocab: usize,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let (mut clients, (sender, ended), mut open) = (workload.clients(), channel(), 0);
        let (salt, start) = (RandomState::new().hash_one(0), Instant::now());
        thread::scope(|scope| {
            while clients.next_time().is_some() || open > 0 {
                while let Some(arrival) = clients.take(start.elapsed().into()) {
                    let (sender, advice) = (
                        sender.clone(),
                        "too many requests are under way; set workload.max_concurrency",
                    );
                    ensure!(open < MOST_OPEN, advice);
                    let send = move || _ = sender.send(self.send(&arrival, vocab, salt, start));
                    thread::Builder::new()
                        .spawn_scoped(scope, send)
                        .context(advice)?;
                    open += 1;
                }
                let wait = clients.next_time().map_or(Duration::MAX, |due| {
                    Duration::from_nanos(due.0).saturating_sub(start.elapsed())
                });
                let Ok((record, times)) = ended.recv_timeout(wait) else {
                    continue;
                };
                observer.tokens(&Vec::from_iter(
                    times
                        .windows(2)
                        .map(|pair| Emitted::new(record.id, 1, Some(pair[1] - pair[0]))),
                ));
                observer.ended(&record);
                clients.one_ended(record.end);
                open -= 1;
            }
            Ok(())
        })
    }
}
