//! What a client adds to a request as it sends it.

use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;
use twinfer_scheduler::{Arrival, BlockHash, Config, Nanos, NewRequest, RequestId};

use super::request::{Details, UnsentRequest};
use crate::scenario::{Seconds, WorkloadSettings};

// Each kind of draw has a random stream of its own.
const PREDICTION_STREAM: u64 = 1;
const THINK_STREAM: u64 = 2;

/// The settings of a class that apply to drawn and to recorded requests alike.
pub(super) struct Habits {
    priority: Option<i32>,
    max_tokens: Option<u32>,
    prediction_error: Option<f64>,
    timeout_s: Option<f64>,
    think_time_s: Option<Seconds>,
    /// The `max_tokens` that tells nothing, as when a client of vLLM gives none.
    max_model_len: u32,
}

impl Habits {
    pub(super) fn new(settings: &WorkloadSettings, max_model_len: u32) -> Self {
        Self {
            priority: settings.priority,
            // A run's requests.csv must stay within the limits of a trace.
            max_tokens: settings
                .max_tokens
                .map(|tokens| tokens.min(Config::MAX_TOKENS)),
            prediction_error: settings.prediction_error,
            timeout_s: settings.timeout_s,
            think_time_s: settings.think_time_s.clone(),
            max_model_len,
        }
    }

    /// `seed` is the request's own, and does not depend on when it is sent, so every policy meets the same draws.
    pub(super) fn arrival(
        &self,
        request: &UnsentRequest,
        id: RequestId,
        time: Nanos,
        seed: BlockHash,
    ) -> Arrival {
        let no_details = Details::default();
        let details = request.details.as_deref().unwrap_or(&no_details);
        let uninformative = self.prediction_error.map(|_| self.max_model_len);
        // A row with no output stays empty, and so is refused.
        let max_tokens = match self.max_tokens.or(details.max_tokens).or(uninformative) {
            Some(limit) if request.output_len > 0 => limit,
            _ => request.output_len,
        };
        let output_len = request.output_len.min(max_tokens);

        let mut new = NewRequest::new(id, time, request.input_len, max_tokens);
        new.priority = self.priority.unwrap_or(request.priority);
        new.images = details.images.clone();
        new.class = details.class.clone();
        new.timeout = self.timeout_s.or(details.timeout_s).map(Nanos::from_secs);
        new.predicted_output_len = details
            .predicted_output_len
            .or_else(|| self.predict(output_len, seed));
        let mut arrival = Arrival::new(new);
        arrival.prefix = request.prefix.clone();
        arrival.output_len = output_len;
        arrival
    }

    fn predict(&self, output_len: u32, seed: BlockHash) -> Option<u32> {
        let error = self.prediction_error?;
        let deviations: f64 =
            Pcg64Mcg::seed_from_u64(seed.then(PREDICTION_STREAM).0).sample(StandardNormal);
        let predicted = f64::from(output_len) * (error * deviations).exp();
        Some((predicted.round() as u32).clamp(1, Config::MAX_TOKENS))
    }

    pub(super) fn think_time(&self, seed: BlockHash) -> Option<Nanos> {
        let seconds = self.think_time_s.as_ref()?;
        let mut rng = Pcg64Mcg::seed_from_u64(seed.then(THINK_STREAM).0);
        Some(Nanos::from_secs(seconds.draw(&mut rng)))
    }
}
