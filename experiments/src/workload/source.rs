//! Where one population's requests come from, and what can be said of them before they are sent.

use std::hash::{Hash, Hasher};
use std::path::Path;
use std::sync::Arc;

use super::images::ImageShape;
use super::request::{MAX_SPAN_S, Script};
use super::sharegpt::Dataset;
use super::synthetic::{Recipe, SyntheticScript};
use super::times::RateSchedule;
use super::trace::{Trace, TraceScript};
use crate::error::{Error, Locate, Result};
use crate::scenario::{
    ALLOWED_TOKENS, ALLOWED_TURNS, Length, MAX_REQUESTS, MeanLengths, Scenario, WorkloadSettings,
};

/// Stands for the span of a trace whose requests all come at once.
const MIN_TRACE_SPAN_S: f64 = 1e-9;

/// A workload without classes, one class, or a trace whose rows name their classes.
#[derive(Clone, Debug)]
pub(super) struct Source {
    pub(super) recipe: Recipe,
    /// `None` for requests that are drawn as they are played.
    pub(super) trace: Option<Arc<Trace>>,
}

impl Source {
    /// Reads the files that `settings` name. `namespace` is 0 for no class, and else the class's own number.
    pub(super) fn new(
        settings: &WorkloadSettings,
        class: Option<Arc<str>>,
        namespace: u32,
        scenario: &Scenario,
    ) -> Result<Self> {
        let mut recipe = Recipe {
            settings: settings.clone(),
            class,
            namespace,
            image_shape: ImageShape::new(settings, scenario)?,
            dataset: None,
        };
        let inputs = &scenario.document.inputs;
        if let Some(path) = &settings.dataset {
            recipe.dataset = Some(Dataset::read(
                path,
                settings.dataset_tokenizer.as_deref(),
                inputs,
            )?);
        }
        let mut source = Self {
            recipe,
            trace: None,
        };
        if let Some(path) = &settings.trace {
            let trace = Trace::read(Path::new(path), settings, inputs)
                .at(format_args!("the trace {path}"))?;
            source.trace = Some(trace);
        }
        if source.has_images() && scenario.model().vision.is_none() {
            let message = "the trace has images, and the model has no vision tower; remove its column `image_places`";
            return Err(Error::setting("workload.trace", message));
        }
        source.check_size()?;
        Ok(source)
    }

    pub(super) fn settings(&self) -> &WorkloadSettings {
        &self.recipe.settings
    }

    pub(super) fn script(&self) -> Box<dyn Script> {
        match &self.trace {
            Some(trace) => Box::new(TraceScript::new(trace.clone(), &self.recipe)),
            None => Box::new(SyntheticScript::new(self.recipe.clone())),
        }
    }

    pub(super) fn trace(&self) -> Option<&Trace> {
        self.trace.as_deref()
    }

    pub(super) fn has_images(&self) -> bool {
        self.recipe.image_shape.is_some() || self.trace().is_some_and(Trace::has_images)
    }

    pub(super) fn has_conversations(&self) -> bool {
        self.settings().turns.is_some() || self.trace().is_some_and(Trace::has_conversations)
    }

    /// The requests that are expected; 0 if that depends on how fast they are served.
    pub(super) fn num_requests(&self) -> f64 {
        let settings = self.settings();
        if let Some(trace) = self.trace() {
            let end_s = settings.duration_s.unwrap_or(f64::INFINITY) * self.multiplier();
            return trace
                .played_rows(settings)
                .partition_point(|row| row.due_s < end_s) as f64;
        }
        let by_time = self
            .end_s()
            .zip(self.opening_rate())
            .map(|(end_s, rate)| end_s * rate);
        let conversations = [self.stated_conversations(), by_time].into_iter().flatten();
        conversations.reduce(f64::min).unwrap_or(0.0) * self.mean_turns()
    }

    fn stated_conversations(&self) -> Option<f64> {
        let settings = self.settings();
        match settings.stated_requests() {
            Some(requests) => Some(requests as f64 / self.mean_turns()),
            None => Some(settings.stated_conversations()? as f64),
        }
    }

    /// When a synthetic workload stops sending, if a time and not a count decides.
    fn end_s(&self) -> Option<f64> {
        let settings = self.settings();
        if settings.duration_s.is_some() || self.stated_conversations().is_some() {
            return settings.duration_s;
        }
        Some(RateSchedule::of(settings)?.last_change_s())
    }

    fn multiplier(&self) -> f64 {
        self.settings().rate_multiplier.unwrap_or(1.0)
    }

    /// The mean conversations per second that are due, if they follow a clock. A trace counts its requests.
    pub(super) fn opening_rate(&self) -> Option<f64> {
        Some(self.rate_before_multiplier()? * self.multiplier())
    }

    pub(super) fn rate_before_multiplier(&self) -> Option<f64> {
        let settings = self.settings();
        if let Some(trace) = self.trace() {
            let rows = trace.played_rows(settings);
            return Some(rows.len() as f64 / rows.last()?.due_s.max(MIN_TRACE_SPAN_S));
        }
        let Some(schedule) = RateSchedule::of(settings) else {
            return settings.request_rate.filter(|rate| rate.is_finite());
        };
        let by_count = || schedule.time_of(self.stated_conversations()? / self.multiplier());
        let end_s = self
            .end_s()
            .or_else(by_count)
            .unwrap_or(schedule.last_change_s());
        Some(schedule.arrivals_by(end_s) / end_s)
    }

    /// The requests for each that [`Source::opening_rate`] counts.
    pub(super) fn mean_turns(&self) -> f64 {
        let Some(turns) = &self.settings().turns else {
            return 1.0;
        };
        let mean = turns.mean(ALLOWED_TURNS);
        match &self.recipe.dataset {
            Some(dataset) => dataset.means(mean.ceil() as usize).1,
            None => mean,
        }
    }

    pub(super) fn mean_lengths(&self) -> MeanLengths {
        let settings = self.settings();
        if let Some(trace) = self.trace() {
            let rows = trace.played_rows(settings).iter();
            return MeanLengths::of(rows.map(|row| (row.input_len, row.output_len)));
        }
        let turns = self.mean_turns();
        let mean = |length: &Option<Length>| {
            length
                .as_ref()
                .map_or(0, |length| length.mean(ALLOWED_TOKENS).ceil() as u32)
        };
        let mut lengths = match &self.recipe.dataset {
            Some(dataset) => dataset.means(turns.ceil() as usize).0,
            None => MeanLengths {
                input: mean(&settings.input_len),
                output: mean(&settings.output_len),
            },
        };
        if let Some(shape) = self.recipe.image_shape {
            lengths.input = lengths.input.saturating_add(shape.mean_tokens(settings));
        }
        let earlier_turns = (turns - 1.0) / 2.0;
        let history = earlier_turns * (f64::from(lengths.input) + f64::from(lengths.output));
        lengths.input = lengths.input.saturating_add(history as u32);
        lengths
    }

    /// Hashes what it has read from files.
    pub(super) fn hash_files(&self, hasher: &mut impl Hasher) {
        self.recipe.dataset.hash(hasher);
        self.trace().map(Trace::fingerprint).hash(hasher);
    }

    fn check_size(&self) -> Result<()> {
        let requests = self.num_requests();
        if requests > MAX_REQUESTS as f64 {
            let message = format!(
                "the workload has {requests:.0} requests, and the limit is {MAX_REQUESTS}; shorten it"
            );
            return Err(Error::setting("workload", message));
        }
        let span_s = requests / self.mean_turns() / self.opening_rate().unwrap_or(f64::INFINITY);
        if span_s > MAX_SPAN_S {
            let message = format!(
                "the workload spans {span_s:.0} s, which is over ten years; raise its rate, or set workload.trace_time_unit"
            );
            return Err(Error::setting("workload", message));
        }
        Ok(())
    }
}
