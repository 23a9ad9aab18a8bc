//! The requests of a run, and the clients that send them.

mod clients;
mod settings;
mod synthetic;
mod trace;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
pub(crate) use clients::Clients;
pub(crate) use settings::{Length, SYNTHETIC_KEYS, WorkloadSettings};
use synthetic::{MARKERS, Pictures};
use twinfer_model::Vision;
use twinfer_scheduler::{Image, SharedPrefix};

/// The least pixels of an image, as the published checkpoints have it.
pub(crate) const LEAST_PIXELS: u32 = 1 << 16;

/// A request before it is sent.
#[derive(Clone, Debug, PartialEq)]
struct Draft {
    /// When it is due, in seconds.
    due: f64,
    input_len: u32,
    output_len: u32,
    priority: i32,
    prefix: Option<SharedPrefix>,
    images: Option<Arc<Vec<Image>>>,
}

/// A workload that is ready to be played, any number of times.
#[derive(Clone)]
pub(crate) struct Workload {
    pub(crate) settings: WorkloadSettings,
    pictures: Option<Pictures>,
    /// A synthetic workload is drawn as it is played.
    trace: Option<Arc<Vec<Draft>>>,
}

impl Workload {
    /// `settings` are resolved. Their images go through `tower`, scaled to at most `max_pixels`.
    pub(crate) fn new(
        settings: &WorkloadSettings,
        tower: Option<Vision>,
        max_pixels: u32,
    ) -> Result<Self> {
        let has_images = [settings.images_per_prompt, settings.frames_per_prompt]
            .iter()
            .flatten()
            .any(|count| count.bounds()[1] > 0);
        ensure!(
            !has_images || tower.is_some(),
            "the workload has images, and the model has no vision tower; remove them"
        );
        let size = settings.image_size.map_or([448; 2], Length::bounds);
        let pictures = tower.filter(|_| has_images).map(|tower| Pictures {
            tokens: tower.tokens(tower.fit(size, [LEAST_PIXELS.min(max_pixels), max_pixels])),
            frames: tower.frames as u32,
        });
        let read = |path: &String| {
            trace::read(Path::new(path)).with_context(|| format!("the trace {path}"))
        };
        let trace = settings.trace.as_ref().map(read).transpose()?;

        let workload = Self {
            settings: settings.clone(),
            pictures,
            trace: trace.map(Arc::new),
        };
        let last = match &workload.trace {
            Some(rows) => rows[workload.len() as usize - 1].due,
            None => workload.len() as f64 / settings.request_rate.unwrap_or(f64::INFINITY),
        };
        let seconds = last / settings.rate_multiplier.unwrap_or(1.0);
        ensure!(
            seconds <= settings::MOST_SECONDS,
            "the workload spans {seconds:.0} s, which is over ten years; raise its rate, or check the unit of its times"
        );
        Ok(workload)
    }

    pub(crate) fn len(&self) -> u64 {
        self.trace
            .iter()
            .map(|rows| rows.len() as u64)
            .chain(self.settings.count())
            .min()
            .unwrap_or(0)
    }

    pub(crate) fn has_pictures(&self) -> bool {
        self.pictures.is_some()
    }

    /// The mean requests per second of the trace, if there is one.
    pub(crate) fn trace_rate(&self) -> Option<f64> {
        self.trace
            .as_ref()
            .map(|rows| self.len() as f64 / rows[self.len() as usize - 1].due.max(1e-9))
    }

    /// Changes when the trace does.
    pub(crate) fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for Draft {
            due,
            input_len,
            output_len,
            priority,
            prefix,
            ..
        } in self.trace.iter().flat_map(|rows| rows.iter())
        {
            (due.to_bits(), input_len, output_len, priority, prefix).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// The mean prompt and the mean output.
    pub(crate) fn mean_lengths(&self) -> [u32; 2] {
        let Some(rows) = &self.trace else {
            let middle = |length: Length| length.bounds().iter().sum::<u32>().div_ceil(2);
            let settings = &self.settings;
            let [input, output, stills, frames] = [
                settings.input_len,
                settings.output_len,
                settings.images_per_prompt,
                settings.frames_per_prompt,
            ]
            .map(|length| length.map_or(0, middle));
            let pictured = self.pictures.map_or(0, |each| {
                (stills + frames.div_ceil(each.frames)).saturating_mul(each.tokens + MARKERS)
            });
            return [input.saturating_add(pictured), output];
        };
        let rows = &rows[..self.len() as usize];
        let mean = |length: fn(&Draft) -> u32| {
            rows.iter().map(|row| u64::from(length(row))).sum::<u64>() / self.len()
        };
        [
            mean(|row| row.input_len) as u32,
            mean(|row| row.output_len) as u32,
        ]
    }

    pub(crate) fn clients(&self) -> Clients {
        let drafts: Box<dyn Iterator<Item = Draft> + Send> = match self.trace.clone() {
            Some(rows) => Box::new((0..self.len() as usize).map(move |index| rows[index].clone())),
            None => Box::new(synthetic::drafts(&self.settings, self.pictures)),
        };
        Clients::new(drafts, &self.settings)
    }
}
