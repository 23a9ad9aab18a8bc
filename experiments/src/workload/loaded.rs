//! A scenario's workload, with its trace read and its images sized.

use std::hash::{Hash, Hasher};
use std::path::Path;
use std::sync::Arc;

use twinfer_model::Vision;
use twinfer_scheduler::Arrivals;

use super::clients::{Clients, Requests};
use super::request::UnsentRequest;
use super::synthetic::{self, ImageShape};
use super::trace;
use crate::error::{Error, Locate, Result};
use crate::scenario::{Length, MeanLengths, Scenario, WorkloadSettings};

/// The latest that a request may be sent: ten years in.
const MAX_SPAN_S: f64 = 3.2e8;
const DEFAULT_IMAGE_SIDE: u32 = 448;
/// Stands for the span of a trace whose requests all come at once.
const MIN_TRACE_SPAN_S: f64 = 1e-9;

/// A workload that is ready to be played, any number of times.
#[derive(Clone, Debug)]
pub struct Workload {
    pub(crate) settings: WorkloadSettings,
    image_shape: Option<ImageShape>,
    /// `None` for a synthetic workload, which is drawn as it is played.
    trace: Option<Arc<Vec<UnsentRequest>>>,
}

impl Workload {
    /// The workload of a scenario. If that names a trace, it is read now.
    pub fn new(scenario: &Scenario) -> Result<Self> {
        let settings = scenario.workload();
        let mut workload = Self {
            settings: settings.clone(),
            image_shape: image_shape(scenario)?,
            trace: None,
        };
        if let Some(path) = &settings.trace {
            let requests = trace::read(Path::new(path)).at(format_args!("the trace {path}"))?;
            tracing::info!("read {} requests from {path}", requests.len());
            workload.trace = Some(Arc::new(requests));
        }
        workload.check_span()?;
        Ok(workload)
    }

    /// How many requests it sends.
    pub fn num_requests(&self) -> u64 {
        let stated = self.settings.num_requests();
        match &self.trace {
            Some(rows) => stated.unwrap_or(u64::MAX).min(rows.len() as u64),
            None => stated.unwrap_or(0),
        }
    }

    /// Its clients, before the first has sent anything. Requests are numbered from 0 as they are sent.
    pub fn arrivals(&self) -> impl Arrivals + Send + use<> {
        let count = self.num_requests() as usize;
        let requests: Requests = match self.trace.clone() {
            Some(rows) => Box::new((0..count).map(move |index| rows[index].clone())),
            None => Box::new(synthetic::requests(&self.settings, self.image_shape)),
        };
        Clients::new(requests, &self.settings)
    }

    /// Whether requests come at set times. Otherwise a slower server only stretches the whole run.
    pub(crate) fn follows_a_clock(&self) -> bool {
        self.trace.is_some() || self.settings.request_rate.is_some_and(f64::is_finite)
    }

    pub(crate) fn has_images(&self) -> bool {
        self.image_shape.is_some()
    }

    /// The mean requests per second of the trace, if there is one.
    pub(crate) fn trace_rate(&self) -> Option<f64> {
        let span_s = self.played_rows()?.last()?.due_s;
        Some(self.num_requests() as f64 / span_s.max(MIN_TRACE_SPAN_S))
    }

    /// The mean requests per second that are due, if they [follow a clock](Workload::follows_a_clock).
    pub(crate) fn offered_rate(&self) -> Option<f64> {
        let rate = self.trace_rate().or(self.settings.request_rate)?;
        Some(rate * self.settings.rate_multiplier.unwrap_or(1.0))
    }

    /// Hashes the trace's rows, if there are any.
    pub(crate) fn hash_trace(&self, hasher: &mut impl Hasher) {
        for row in self.played_rows().unwrap_or_default() {
            let lengths = (row.input_len, row.output_len);
            (row.due_s.to_bits(), lengths, row.priority, &row.prefix).hash(hasher);
        }
    }

    pub(crate) fn mean_lengths(&self) -> MeanLengths {
        let Some(rows) = self.played_rows() else {
            return self.mean_synthetic_lengths();
        };
        MeanLengths::of(rows.iter().map(|row| (row.input_len, row.output_len)))
    }

    fn mean_synthetic_lengths(&self) -> MeanLengths {
        let middle = |length: Option<Length>| {
            let [low, high] = length.map_or([0; 2], Length::bounds);
            (low + high).div_ceil(2)
        };
        let settings = &self.settings;
        let mut input = middle(settings.input_len);
        if let Some(shape) = self.image_shape {
            let video_pieces = middle(settings.frames_per_prompt).div_ceil(shape.frames);
            let images = middle(settings.images_per_prompt) + video_pieces;
            input = input.saturating_add(images.saturating_mul(shape.tokens_with_markers()));
        }
        let output = middle(settings.output_len);
        MeanLengths { input, output }
    }

    fn played_rows(&self) -> Option<&[UnsentRequest]> {
        Some(&self.trace.as_ref()?[..self.num_requests() as usize])
    }

    fn check_span(&self) -> Result<()> {
        let rate = self.settings.request_rate.unwrap_or(f64::INFINITY);
        let last_due_s = match self.played_rows().and_then(<[_]>::last) {
            Some(last) => last.due_s,
            None => self.num_requests() as f64 / rate,
        };
        let span_s = last_due_s / self.settings.rate_multiplier.unwrap_or(1.0);
        if span_s <= MAX_SPAN_S {
            return Ok(());
        }
        let message = format!(
            "the workload spans {span_s:.0} s, which is over ten years; raise its rate, or check the unit of its times"
        );
        Err(Error::setting("workload", message))
    }
}

/// `None` if no request has an image.
fn image_shape(scenario: &Scenario) -> Result<Option<ImageShape>> {
    let settings = scenario.workload();
    let has_some = |count: Option<Length>| count.is_some_and(|count| count.bounds() != [0, 0]);
    if !has_some(settings.images_per_prompt) && !has_some(settings.frames_per_prompt) {
        return Ok(None);
    }
    let Some(tower) = scenario.model().vision else {
        let message = "the workload has images, and the model has no vision tower; remove them";
        return Err(Error::setting("workload.images_per_prompt", message));
    };
    let size = settings
        .image_size
        .unwrap_or(Length::Fixed(DEFAULT_IMAGE_SIDE));
    let max_pixels = scenario.engine().max_pixels;
    let min_pixels = Vision::MIN_PIXELS.min(max_pixels);
    let scaled = tower.fit(size.bounds(), [min_pixels, max_pixels]);
    Ok(Some(ImageShape {
        tokens: tower.tokens(scaled),
        frames: tower.frames as u32,
    }))
}
