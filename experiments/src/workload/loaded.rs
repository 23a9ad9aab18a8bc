//! A scenario's workload, with its files read and its images sized.

use std::hash::Hasher;

use twinfer_scheduler::Arrivals;

use super::clients::Clients;
use super::population::Population;
use super::source::Source;
use crate::error::{Error, Locate, Result};
use crate::scenario::{Class, MeanLengths, Scenario, Slo, WorkloadSettings, resolve_classes};

/// A workload that is ready to be played, any number of times.
#[derive(Clone, Debug)]
pub struct Workload {
    settings: WorkloadSettings,
    /// The common trace or the workload without classes, and then each class that has requests of its own.
    pub(super) sources: Vec<Source>,
    /// The classes whose requests are in the common trace.
    classes_in_trace: Vec<Class>,
    max_model_len: u32,
}

impl Workload {
    /// The workload of a scenario. If that names a trace or a dataset, it is read now.
    pub fn new(scenario: &Scenario) -> Result<Self> {
        let settings = scenario.workload();
        let mut workload = Self {
            settings: settings.clone(),
            sources: Vec::new(),
            classes_in_trace: Vec::new(),
            max_model_len: scenario.engine().max_model_len,
        };
        if settings.trace.is_some() || scenario.classes.is_empty() {
            workload
                .sources
                .push(Source::new(settings, None, 0, scenario)?);
        }
        for (class, number) in scenario.classes.iter().zip(1..) {
            let name = &class.name;
            if class.is_in_common_trace {
                if !workload.sources[0]
                    .trace()
                    .is_some_and(|trace| trace.has_class(name))
                {
                    tracing::warn!("no row of the trace has the class `{name}`");
                }
                workload.classes_in_trace.push(class.clone());
            } else {
                let source = Source::new(&class.settings, Some(name.clone()), number, scenario);
                workload
                    .sources
                    .push(source.at(format_args!("the class `{name}`"))?);
            }
        }
        Ok(workload)
    }

    /// How many requests it sends. That is an estimate if conversations differ in length or a duration ends it, and 0
    /// if it depends on how fast they are served.
    pub fn num_requests(&self) -> u64 {
        self.expected_requests().round() as u64
    }

    /// Its clients, before the first has sent anything. Requests are numbered from 0 as they are sent.
    pub fn arrivals(&self) -> impl Arrivals + Send + use<> {
        let population = |source: &Source| {
            let classes = match source.recipe.class {
                Some(_) => &[][..],
                None => &self.classes_in_trace,
            };
            Population::new(
                source.script(),
                source.settings(),
                classes,
                self.max_model_len,
            )
        };
        Clients::new(self.sources.iter().map(population).collect())
    }

    pub(crate) fn settings(&self) -> &WorkloadSettings {
        &self.settings
    }

    /// With the [settings](Self::settings) of another that was made from the same scenario.
    pub(crate) fn with_settings(&self, other: WorkloadSettings) -> Result<Self> {
        self.changed(|settings| *settings = other)
    }

    pub(crate) fn with_seed(&self, seed: u64) -> Result<Self> {
        self.changed(|settings| settings.seed = seed)
    }

    /// In an open loop at this mean rate. A trace, a schedule and a mix of classes keep their pattern.
    pub(crate) fn at_rate(&self, rate: f64) -> Result<Self> {
        let first = &self.sources[0];
        let has_pattern = first.trace().is_some() || self.settings.rate_schedule.is_some();
        if !has_pattern && self.settings.classes.is_empty() {
            return self.changed(|settings| {
                settings.num_conversations = settings.stated_conversations();
                settings.max_concurrency = None;
                settings.rate_multiplier = None;
                settings.request_rate = Some(rate);
            });
        }
        let rates: Option<f64> = self
            .sources
            .iter()
            .map(Source::rate_before_multiplier)
            .sum();
        let Some(own_rate) = rates else {
            let message = "a sweep turns up the rates of all classes together, and one has none; give each a request_rate";
            return Err(Error::setting("workload.classes", message));
        };
        self.changed(|settings| {
            settings.max_concurrency = None;
            settings.rate_multiplier = Some(rate / own_rate);
            for class in &mut settings.classes {
                class.keys.remove("rate_multiplier");
                class.keys.remove("max_concurrency");
            }
        })
    }

    /// In a closed loop of this many clients, which nothing else holds back.
    pub(crate) fn with_clients(&self, clients: u32) -> Result<Self> {
        if self.sources.len() > 1 || self.sources[0].recipe.class.is_some() {
            let message = "a number of users cannot be dealt out to classes; give each a request_rate, and use max_load = \"rate\"";
            return Err(Error::setting("sweep.max_load", message));
        }
        self.changed(|settings| {
            settings.max_concurrency = Some(clients);
            settings.request_rate = None;
            settings.rate_schedule = None;
            if settings.trace.is_some() {
                settings.rate_multiplier = Some(f64::MAX);
            }
        })
    }

    /// With every answer cut to its first token.
    pub(crate) fn prompts_only(&self) -> Result<Self> {
        self.changed(|settings| {
            settings.max_tokens = Some(1);
            for class in &mut settings.classes {
                class.keys.remove("max_tokens");
            }
        })
    }

    /// `change` leaves the files and the classes' names as they are.
    fn changed(&self, change: impl FnOnce(&mut WorkloadSettings)) -> Result<Self> {
        let mut changed = self.clone();
        change(&mut changed.settings);
        let classes = resolve_classes(&changed.settings, &Slo::default())?;
        for source in &mut changed.sources {
            let class = classes
                .iter()
                .find(|class| Some(&class.name) == source.recipe.class.as_ref());
            source.recipe.settings = class
                .map_or(&changed.settings, |class| &class.settings)
                .clone();
        }
        Ok(changed)
    }

    /// Whether anything but the server's speed decides when requests come. Otherwise a slower server only stretches the
    /// whole run.
    pub(crate) fn follows_a_clock(&self) -> bool {
        self.all_settings().any(|settings| {
            settings.follows_a_clock()
                || settings.think_time_s.is_some()
                || settings.timeout_s.is_some()
        })
    }

    pub(crate) fn has_images(&self) -> bool {
        self.sources.iter().any(Source::has_images)
    }

    pub(crate) fn has_conversations(&self) -> bool {
        self.sources.iter().any(Source::has_conversations)
    }

    /// The clients of all closed loops. `None` if there is no such loop.
    pub(crate) fn num_clients(&self) -> Option<u32> {
        let clients = self
            .all_settings()
            .filter_map(|settings| settings.max_concurrency);
        clients.reduce(u32::saturating_add)
    }

    /// The mean requests per second that are due, if all come at set times.
    pub(crate) fn offered_rate(&self) -> Option<f64> {
        let rate = |source: &Source| Some(source.opening_rate()? * source.mean_turns());
        self.sources.iter().map(rate).sum()
    }

    /// Hashes what it has read from files.
    pub(crate) fn hash_files(&self, hasher: &mut impl Hasher) {
        for source in &self.sources {
            source.hash_files(hasher);
        }
    }

    pub(crate) fn mean_lengths(&self) -> MeanLengths {
        let mut sums = [0.0; 2];
        let mut requests = 0.0;
        for source in &self.sources {
            let lengths = source.mean_lengths();
            let weight = source.num_requests().round().max(1.0);
            sums[0] += weight * f64::from(lengths.input);
            sums[1] += weight * f64::from(lengths.output);
            requests += weight;
        }
        let [input, output] = sums.map(|sum| (sum / requests).round() as u32);
        MeanLengths { input, output }
    }

    fn all_settings(&self) -> impl Iterator<Item = &WorkloadSettings> {
        self.sources.iter().map(Source::settings)
    }
}
