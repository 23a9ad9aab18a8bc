//! The `[device]` table of a profile: a GPU's datasheet.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use twinfer_model::WeightFormat;

/// Every figure of a datasheet is a divisor somewhere, or a time, so each must be positive and finite.
const VALID_FIGURES: Range<f64> = 1e-6..1e9;

/// An assumed host: two channels of DDR5-5600, and 16 cores that each do 64 multiply-adds in a cycle at 4 GHz.
const ASSUMED_HOST_GB_PER_S: f64 = 89.6;
const ASSUMED_HOST_TFLOPS: f64 = 8.192;

/// A GPU's datasheet, and what a kernel with no measurements is assumed to reach.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Device {
    /// What reports call the device.
    pub name: String,
    /// Its chip's architecture, such as `Hopper`. GPUs of one generation share their overheads.
    #[serde(default)]
    pub(crate) generation: Option<String>,
    /// Memory bandwidth.
    pub memory_gb_per_s: f64,
    /// Dense 16-bit matrix throughput.
    pub bf16_tflops: f64,
    /// The same in FP8. Without it, FP8 weights are widened and multiplied in 16 bits.
    pub fp8_tflops: Option<f64>,
    /// The same in FP4.
    pub fp4_tflops: Option<f64>,
    /// The same in INT8.
    pub int8_tflops: Option<f64>,
    /// The formats that it cannot multiply in, whatever the figures above say. A profile that is `like` another GPU
    /// has no other way to take one of those away.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lacks: Vec<Arithmetic>,
    /// GPUs that the fast link joins: a node, or a whole NVL72 rack. Without NVLink that link is PCIe.
    pub linked_gpus: u32,
    /// The fast link's rate, per GPU and direction.
    pub link_gb_per_s: f64,
    /// The rate of the network beyond that link, per GPU and direction.
    pub network_gb_per_s: f64,
    /// The rate of the link to host memory, per GPU and direction.
    #[serde(default = "default_pcie_gb_per_s")]
    pub pcie_gb_per_s: f64,
    /// The share of the host's memory bandwidth that one GPU's offloaded experts get, where the host computes with them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_gb_per_s: Option<f64>,
    /// The same of the host's matrix throughput.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_tflops: Option<f64>,
    /// One hop over the network.
    pub network_micros: f64,
    /// What a transfer from a prefill to a decode worker takes besides its bytes: routing, handshake and notice.
    #[serde(default = "default_transfer_micros")]
    pub transfer_micros: f64,
    /// The rate of such a transfer per GPU, if it has been measured. Otherwise it is that of the link or the network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transfer_gb_per_s: Option<f64>,
    /// The least that a kernel takes.
    pub kernel_micros: f64,
    /// The share of the bandwidth that an unmeasured kernel reaches, or a copy to or from host memory.
    pub bandwidth_share: f64,
    /// The share of the matrix throughput that an unmeasured kernel reaches.
    pub compute_share: f64,
}

/// A number format below 16 bits that matrix units may multiply in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is named after its format")]
pub enum Arithmetic {
    #[serde(alias = "FP8")]
    Fp8,
    #[serde(alias = "FP4", alias = "nvfp4", alias = "NVFP4")]
    Fp4,
    #[serde(alias = "INT8")]
    Int8,
}

impl Arithmetic {
    /// `None` for weights that are multiplied in 16 bits everywhere.
    fn of(format: WeightFormat) -> Option<Self> {
        match format {
            WeightFormat::Fp8 | WeightFormat::Fp8Block => Some(Self::Fp8),
            WeightFormat::Nvfp4 => Some(Self::Fp4),
            WeightFormat::Int8 => Some(Self::Int8),
            _ => None,
        }
    }
}

/// PCIe 5.0 with 16 lanes, in one direction.
fn default_pcie_gb_per_s() -> f64 {
    64.0
}

/// An assumption, which no measurement checks.
fn default_transfer_micros() -> f64 {
    3000.0
}

impl Device {
    /// Its chip's architecture, such as `Hopper`, or its name if the profile gives none.
    pub fn generation(&self) -> &str {
        self.generation.as_deref().unwrap_or(&self.name)
    }

    /// The rate that a copy between one GPU and host memory reaches. It is assumed, as for an unmeasured kernel.
    pub(crate) fn host_copy_gb_per_s(&self) -> f64 {
        self.pcie_gb_per_s * self.bandwidth_share
    }

    /// Its host's cores and memory, as a device.
    pub(crate) fn host(&self) -> Self {
        Self {
            memory_gb_per_s: self.host_gb_per_s.unwrap_or(ASSUMED_HOST_GB_PER_S),
            bf16_tflops: self.host_tflops.unwrap_or(ASSUMED_HOST_TFLOPS),
            fp8_tflops: None,
            fp4_tflops: None,
            int8_tflops: None,
            ..self.clone()
        }
    }

    /// The peak throughput with weights in `format`.
    pub(crate) fn tflops(&self, format: WeightFormat) -> f64 {
        self.narrow_tflops(format).unwrap_or(self.bf16_tflops)
    }

    /// Whether weights in `format` are widened to 16 bits to be multiplied here.
    pub(crate) fn widens(&self, format: WeightFormat) -> bool {
        format != WeightFormat::Bf16 && self.narrow_tflops(format).is_none()
    }

    /// Whether [`Device::lacks`] has the arithmetic of `format`.
    pub(crate) fn is_said_to_lack(&self, format: WeightFormat) -> bool {
        Arithmetic::of(format).is_some_and(|arithmetic| self.lacks.contains(&arithmetic))
    }

    fn narrow_tflops(&self, format: WeightFormat) -> Option<f64> {
        if self.is_said_to_lack(format) {
            return None;
        }
        match Arithmetic::of(format)? {
            Arithmetic::Fp8 => self.fp8_tflops,
            Arithmetic::Fp4 => self.fp4_tflops,
            Arithmetic::Int8 => self.int8_tflops,
        }
    }

    /// The key of the first figure that cannot be right.
    pub(crate) fn invalid_key(&self) -> Option<&'static str> {
        let figures = [
            ("memory_gb_per_s", Some(self.memory_gb_per_s)),
            ("bf16_tflops", Some(self.bf16_tflops)),
            ("fp8_tflops", self.fp8_tflops),
            ("fp4_tflops", self.fp4_tflops),
            ("int8_tflops", self.int8_tflops),
            ("linked_gpus", Some(self.linked_gpus.into())),
            ("link_gb_per_s", Some(self.link_gb_per_s)),
            ("network_gb_per_s", Some(self.network_gb_per_s)),
            ("network_micros", Some(self.network_micros)),
            ("transfer_micros", Some(self.transfer_micros)),
            ("transfer_gb_per_s", self.transfer_gb_per_s),
            ("pcie_gb_per_s", Some(self.pcie_gb_per_s)),
            ("host_gb_per_s", self.host_gb_per_s),
            ("host_tflops", self.host_tflops),
            ("kernel_micros", Some(self.kernel_micros)),
            ("bandwidth_share", Some(self.bandwidth_share)),
            ("compute_share", Some(self.compute_share)),
        ];
        figures
            .into_iter()
            .find(|(_, figure)| figure.is_some_and(|figure| !VALID_FIGURES.contains(&figure)))
            .map(|(key, _)| key)
    }
}
