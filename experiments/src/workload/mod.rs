//! The requests of a run, and the clients that send them.

mod clients;
mod settings;
mod synthetic;
mod trace;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
pub(crate) use clients::Clients;
pub(crate) use settings::{Length, SYNTHETIC_KEYS, WorkloadSettings};
use twinfer_scheduler::SharedPrefix;

/// A request before it is sent.
#[derive(Clone, Debug, PartialEq)]
struct Draft {
    /// When it is due, in seconds.
    due: f64,
    input_len: u32,
    output_len: u32,
    priority: i32,
    prefix: Option<SharedPrefix>,
}

/// A workload that is ready to be played, any number of times.
#[derive(Clone)]
pub(crate) struct Workload {
    settings: WorkloadSettings,
    /// A synthetic workload is drawn as it is played.
    trace: Option<Arc<Vec<Draft>>>,
}

impl Workload {
    /// `settings` are resolved.
    pub(crate) fn new(settings: &WorkloadSettings) -> Result<Self> {
        let read = |path: &String| trace::read(Path::new(path)).with_context(|| format!("the trace {path}"));
        let mut trace = settings.trace.as_ref().map(read).transpose()?;
        trace.iter_mut().for_each(|rows| rows.truncate(settings.num_prompts.unwrap_or(u64::MAX) as usize));
        let workload = Self { settings: settings.clone(), trace: trace.map(Arc::new) };
        let last = match &workload.trace {
            Some(rows) => rows.last().map_or(0.0, |row| row.due),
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
        self.trace.as_ref().map_or(self.settings.num_prompts.unwrap_or(0), |rows| rows.len() as u64)
    }

    /// The mean prompt and the mean output.
    pub(crate) fn mean_lengths(&self) -> [u32; 2] {
        let Some(rows) = &self.trace else {
            let middle = |length: Length| length.bounds().iter().sum::<u32>().div_ceil(2);
            return [self.settings.input_len, self.settings.output_len].map(|length| length.map_or(0, middle));
        };
        let mean = |length: fn(&Draft) -> u32| rows.iter().map(|row| u64::from(length(row))).sum::<u64>() / self.len();
        [mean(|row| row.input_len) as u32, mean(|row| row.output_len) as u32]
    }

    pub(crate) fn clients(&self) -> Clients {
        let drafts: Box<dyn Iterator<Item = Draft> + Send> = match self.trace.clone() {
            Some(rows) => Box::new((0..rows.len()).map(move |index| rows[index].clone())),
            None => Box::new(synthetic::drafts(&self.settings)),
        };
        Clients::new(drafts, &self.settings)
    }
}
