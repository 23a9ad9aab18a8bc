//! The `[track_record]` table of a profile: the measured serving behind its overheads, and how well it was predicted.

use serde::{Deserialize, Serialize};
use twinfer_model::{EngineVersion, ModelSpec, WeightFormat};

use crate::device::Device;

/// What a profile's overheads were fitted to, and their errors on runs that they were not fitted to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TrackRecord {
    /// Four times in five, the TPOTs of two layouts of one model are right about each other to within this factor.
    pub between_layouts: Option<f64>,
    /// The errors on deployments like one that was measured.
    pub measured: Option<ErrorRanges>,
    /// Those on groups that were left out of the fit, and had others like them in it.
    pub near: Option<ErrorRanges>,
    /// Those on groups that were left out, and had none.
    pub extrapolated: Option<ErrorRanges>,
    /// The runs.
    pub groups: Vec<MeasuredGroup>,
}

/// The 10th and the 90th percentile of measured over predicted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ErrorRanges {
    /// Of the time to first token.
    pub ttft: [f64; 2],
    /// Of the time per output token.
    pub tpot: [f64; 2],
}

/// The runs of one model on one GPU under one engine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MeasuredGroup {
    /// The model's name.
    pub model: String,
    /// Its layers, its width and its experts. Models that agree in these count as one.
    pub shape: [usize; 3],
    /// Its family, such as `hybrid MoE`.
    pub family: String,
    /// The GPU's name.
    pub gpu: String,
    /// The GPU's [generation](Device::generation).
    pub generation: String,
    /// `vllm` or `sglang`.
    pub engine: String,
    /// How many runs there are.
    pub runs: usize,
    /// Their versions, oldest first.
    pub versions: Vec<EngineVersion>,
    /// The main formats of their weights.
    pub formats: Vec<WeightFormat>,
    /// What any of them used that not every run does, such as `drafts`.
    pub features: Vec<String>,
    /// Their tensor-parallel sizes.
    #[serde(default)]
    pub tensor_parallel_sizes: Vec<u32>,
    /// The most clients of any of them, if any was a closed loop.
    pub most_clients: Option<u32>,
    /// The largest of their mean contexts, in tokens.
    pub longest_context: u32,
    /// The median of their measured TPOT over that of the fit, if the fit misses them by much.
    pub misfit: Option<f64>,
    /// The errors to expect here, if the profile was calibrated on these runs themselves.
    pub own_errors: Option<ErrorRanges>,
}

impl ErrorRanges {
    /// These ranges for TTFT and TPOT.
    pub fn new(ttft: [f64; 2], tpot: [f64; 2]) -> Self {
        Self { ttft, tpot }
    }

    fn is_valid(&self) -> bool {
        let is_range = |[low, high]: [f64; 2]| is_factor(low) && is_factor(high) && low <= high;
        is_range(self.ttft) && is_range(self.tpot)
    }
}

/// A run that is slowed by a larger factor could overflow the clock.
fn is_factor(factor: f64) -> bool {
    (1e-3..=1e3).contains(&factor)
}

impl TrackRecord {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn is_valid(&self) -> bool {
        let by_grade = [self.measured, self.near, self.extrapolated];
        let by_group = self.groups.iter().map(|group| group.own_errors);
        let mut ranges = by_grade.into_iter().chain(by_group).flatten();
        ranges.all(|each| each.is_valid()) && self.between_layouts.is_none_or(is_factor)
    }
}

impl MeasuredGroup {
    /// One run of `model`, which is called `name`. Nothing is said yet of how it was run.
    pub fn of_run(name: &str, model: &ModelSpec, device: &Device, engine: &str) -> Self {
        let experts = model.moe.map_or(0, |moe| moe.experts);
        Self {
            model: name.into(),
            shape: [model.layers.len(), model.hidden, experts],
            family: family_of(model),
            gpu: device.name.clone(),
            generation: device.generation().into(),
            engine: engine.into(),
            runs: 1,
            versions: Vec::new(),
            formats: vec![model.main_format()],
            features: Vec::new(),
            tensor_parallel_sizes: Vec::new(),
            most_clients: None,
            longest_context: 0,
            misfit: None,
            own_errors: None,
        }
    }

    /// Whether both are of one model, GPU and engine.
    pub fn is_same_group(&self, other: &Self) -> bool {
        (self.shape, &self.family) == (other.shape, &other.family)
            && (&self.gpu, &self.engine) == (&other.gpu, &other.engine)
    }

    /// Takes in the runs of `other`.
    pub fn absorb(&mut self, other: &Self) {
        self.runs += other.runs;
        self.longest_context = self.longest_context.max(other.longest_context);
        self.most_clients = [self.most_clients, other.most_clients]
            .into_iter()
            .flatten()
            .max();
        add_missing(
            &mut self.tensor_parallel_sizes,
            &other.tensor_parallel_sizes,
        );
        add_missing(&mut self.versions, &other.versions);
        add_missing(&mut self.formats, &other.formats);
        add_missing(&mut self.features, &other.features);
    }
}

fn add_missing<T: Clone + Ord>(list: &mut Vec<T>, others: &[T]) {
    list.extend_from_slice(others);
    list.sort();
    list.dedup();
}

/// Models of one family run the same kinds of kernel.
fn family_of(model: &ModelSpec) -> String {
    let mixer = if model.gdn.is_some() {
        "hybrid "
    } else if model.attention.latent.is_some() {
        "latent-attention "
    } else if model.sliding_window.is_some() {
        "windowed "
    } else {
        ""
    };
    let mlp = if model.moe.is_some() { "MoE" } else { "dense" };
    format!("{mixer}{mlp}")
}
