//! Plays a workload through a front, on workers that were started for that run alone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use twinfer_engine::Submission;
use twinfer_model::Vision;
use twinfer_scheduler::{Arrival, Arrivals, Ending, Nanos, Observer, Refusal, RequestRecord};

use super::forward::OpenRequest;
use super::links::{Health, Links};
use super::relay::relay;
use super::routing::Front;
use crate::connections::raise_file_limit;
use crate::http_client::PATIENCE;
use crate::protocol::{Description, WORKLOAD_ROUTE, WorkloadRequest};
use crate::server::{ServerError, ServerOptions};

/// What a prompt is made up from.
#[derive(Clone, Copy)]
pub struct PromptLimits {
    /// The size of the vocabulary.
    pub vocab_size: usize,
    /// The vision tower, if the workers have one.
    pub tower: Option<Vision>,
    /// The context of the workers that generate output.
    pub max_model_len: u32,
}

impl Front {
    /// Serves `arrivals` from time zero until every request has ended. All workers must be listening, and stay up.
    pub fn play(
        &mut self,
        arrivals: &mut dyn Arrivals,
        observer: &mut dyn Observer,
        limits: PromptLimits,
    ) -> Result<(), ServerError> {
        raise_file_limit(ServerOptions::default().max_requests);
        let deadline = self.now() + PATIENCE.into();
        while self.worker_origins.contains(&None) && self.now() < deadline {
            self.advance(Some(deadline), observer);
        }
        self.origin = Instant::now();

        let mut num_open = 0;
        loop {
            self.require_every_worker()?;
            let mut ended = Vec::new();
            while let Some(arrival) = arrivals.take(self.now()) {
                observer.sent(&arrival);
                num_open += 1;
                ended.extend(self.send(arrival, limits));
            }
            if num_open == 0 && arrivals.next_time().is_none() {
                return Ok(());
            }
            if ended.is_empty() {
                ended = self.advance(arrivals.next_time(), observer);
            }
            for record in ended {
                num_open -= 1;
                arrivals.ended(record.end, &record);
                observer.ended(&record);
            }
        }
    }

    /// Figures from fewer workers than the scenario has would mislead.
    fn require_every_worker(&self) -> Result<(), ServerError> {
        let Some(index) = self.worker_origins.iter().position(Option::is_none) else {
            return Ok(());
        };
        let worker = &self.links.workers[index];
        Err(ServerError::Workers(match &*worker.health.borrow() {
            Health::Down(cause) => format!("{worker} is down: {cause}"),
            _ => format!("{worker} has stopped"),
        }))
    }

    /// Returns the record of a request that is too long for its prompt to be worth making up.
    fn send(&mut self, arrival: Arrival, limits: PromptLimits) -> Option<RequestRecord> {
        if arrival.request.prompt_len >= limits.max_model_len {
            let ending = Ending::Refused(Refusal::TooLong);
            return Some(RequestRecord::new(&arrival.request, self.now(), ending));
        }
        let mut submission = Submission::made_up(&arrival, limits.vocab_size, limits.tower);
        self.transcript.begin(&arrival, &mut submission.prompt);
        let description = Description::of(&submission);
        let request = WorkloadRequest {
            request: arrival.request,
            output_len: arrival.output_len,
            prompt: submission.prompt,
            kv_transfer_params: None,
        };
        let links = self.links.clone();
        self.runtime
            .spawn(send_and_wait(links, description, request));
        None
    }
}

/// Whatever becomes of the request, the routers' thread learns of it.
async fn send_and_wait(links: Arc<Links>, description: Description, request: WorkloadRequest) {
    let body = serde_json::to_vec(&request).expect("its keys are strings");
    let patience = request
        .request
        .timeout
        .map(|Nanos(nanos)| Duration::from_nanos(nanos));
    let mut open = OpenRequest::new(links, description).await;
    let answered = async move {
        if let Ok((worker, response)) = open.send(WORKLOAD_ROUTE, &body).await {
            let _ = relay(open, worker, response, None).await;
        }
    };
    let _ = tokio::time::timeout(patience.unwrap_or(Duration::MAX), answered).await;
}
