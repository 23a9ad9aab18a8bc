use serde::{Deserialize, Serialize};
use twinfer_model::{Op, WeightFormat};

use crate::Timing;
use crate::cost::Work;

/// A GPU's datasheet, and what a kernel with no measurements is assumed to reach.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Device {
    /// What reports call it.
    pub name: String,
    /// Memory bandwidth.
    pub memory_gb_per_s: f64,
    /// Dense 16-bit matrix throughput.
    pub bf16_tflops: f64,
    /// The same in FP8. Without it, FP8 weights are widened and multiplied in 16 bits.
    pub fp8_tflops: Option<f64>,
    /// The same in FP4.
    pub fp4_tflops: Option<f64>,
    /// GPUs that the fast link joins: a node, or a whole NVL72 rack.
    pub linked_gpus: u32,
    /// That link, per GPU and direction.
    pub link_gb_per_s: f64,
    /// The network beyond it, per GPU and direction.
    pub network_gb_per_s: f64,
    /// Host memory, as the GPU reads it.
    #[serde(default = "pcie_5")]
    pub pcie_gb_per_s: f64,
    /// One hop over the network.
    pub network_micros: f64,
    /// What a transfer from a prefill to a decode worker takes besides its bytes: routing, handshake and notice.
    #[serde(default = "a_few_millis")]
    pub transfer_micros: f64,
    /// The least that a kernel takes.
    pub kernel_micros: f64,
    /// The share of the bandwidth that an unmeasured kernel reaches.
    pub bandwidth_share: f64,
    /// The share of the matrix throughput that it reaches.
    pub compute_share: f64,
}

fn pcie_5() -> f64 {
    64.0
}

fn a_few_millis() -> f64 {
    3000.0
}

impl Device {
    pub(crate) fn tflops(&self, format: WeightFormat) -> f64 {
        let native = match format {
            WeightFormat::Fp8 | WeightFormat::Fp8Block => self.fp8_tflops,
            WeightFormat::Nvfp4 => self.fp4_tflops,
            _ => None,
        };
        native.unwrap_or(self.bf16_tflops)
    }

    /// The microseconds that `op` would take at the datasheet's peak bandwidth and throughput.
    pub fn roofline_micros(&self, op: &Op) -> f64 {
        Work::of(op, self).roofline()
    }

    /// The bytes that `op` must move through memory, and its floating-point operations.
    pub fn demands(&self, op: &Op) -> [f64; 2] {
        let unit = Self {
            memory_gb_per_s: 1e-3,
            bf16_tflops: 1e-6,
            fp8_tflops: None,
            fp4_tflops: None,
            ..self.clone()
        };
        let work = Work::of(op, &unit);
        [work.streaming + work.activations, work.compute]
    }

    pub(crate) fn scaled_to(self, name: &str, timings: &[Timing]) -> Self {
        let plain = Self {
            name: name.into(),
            fp8_tflops: None,
            fp4_tflops: None,
            ..self
        };
        let best = |demand: fn(&Work) -> f64| {
            timings
                .iter()
                .map(|timing| demand(&Work::of(&timing.op, &plain)) / timing.micros)
                .fold(1e-8, f64::max)
        };
        let (memory, compute) = (best(|work| work.streaming), best(|work| work.compute));
        Self {
            memory_gb_per_s: plain.memory_gb_per_s * memory,
            bf16_tflops: plain.bf16_tflops * compute,
            ..plain
        }
    }

    /// The first figure that cannot be right.
    pub(crate) fn broken_key(&self) -> Option<&'static str> {
        let figures = [
            ("memory_gb_per_s", self.memory_gb_per_s),
            ("bf16_tflops", self.bf16_tflops),
            ("fp8_tflops", self.fp8_tflops.unwrap_or(1.0)),
            ("fp4_tflops", self.fp4_tflops.unwrap_or(1.0)),
            ("linked_gpus", self.linked_gpus.into()),
            ("link_gb_per_s", self.link_gb_per_s),
            ("network_gb_per_s", self.network_gb_per_s),
            ("network_micros", self.network_micros),
            ("transfer_micros", self.transfer_micros),
            ("pcie_gb_per_s", self.pcie_gb_per_s),
            ("kernel_micros", self.kernel_micros),
            ("bandwidth_share", self.bandwidth_share),
            ("compute_share", self.compute_share),
        ];
        figures
            .into_iter()
            .find(|(_, value)| !(1e-6..1e9).contains(value))
            .map(|(key, _)| key)
    }
}
