//! What an operation asks of a device, in the terms that a [`KernelModel`](super::KernelModel) weighs.

use std::fmt;

use serde::{Deserialize, Serialize};
use twinfer_model::{Dtype, Heads, Op, Pointwise, Ragged, WeightFormat, touched_share};

use crate::Device;

/// Bytes per activation. A kernel model fitted in another precision absorbs the factor.
const ACTIVATION: f64 = 2.0;

/// The operations that one kernel model describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is named after its `Op`")]
pub enum Kernel {
    Gemm(WeightFormat),
    Experts(WeightFormat),
    AttentionDecode(Dtype),
    AttentionPrefill(Dtype),
    Conv,
    GdnDecode,
    GdnPrefill,
    Pointwise(Pointwise),
    AllReduce,
    AllGather,
    AllToAll,
    HostRead,
}

impl Kernel {
    pub(crate) fn is_collective(self) -> bool {
        matches!(self, Self::AllReduce | Self::AllGather | Self::AllToAll)
    }

    /// Whether the kernel model of `other` can stand in for this one's: they differ at most in number format.
    pub(super) fn resembles(self, other: Self) -> bool {
        match self {
            Self::Pointwise(_) => self == other,
            _ => std::mem::discriminant(&self) == std::mem::discriminant(&other),
        }
    }
}

/// The demands of one operation. Times are microseconds at the datasheet's peak.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    pub(super) kernel: Kernel,
    /// The head size or the number of ranks, where kernels differ by it; 1 for experts that are dealt out; else 0.
    pub(super) size: u32,
    /// Reading and writing activations.
    pub(crate) activations: f64,
    /// Thousands of independent pieces that each cost a start.
    pub(super) items: f64,
    /// Thousands of elements along the axis that is not spread over the device.
    pub(super) serial: f64,
    /// Streaming weights, cache or state; for a collective, crossing the link.
    pub(crate) streaming: f64,
    /// Arithmetic.
    pub(crate) compute: f64,
    /// Crossing the network, which no table covers.
    pub(super) network: f64,
    /// Two sizes that place it on the correction grid.
    pub(super) place: [f64; 2],
}

/// About the largest of `sets` counts with this mean, whose variance is `spread` times the mean.
fn busiest(mean: f64, spread: f64, sets: usize) -> f64 {
    // The expected largest of n normal values is near sqrt(ln n) deviations for n up to a hundred.
    mean + (mean * spread * (sets as f64).ln()).sqrt()
}

impl Work {
    fn new(kernel: Kernel, place: [f64; 2]) -> Self {
        Self {
            kernel,
            size: 0,
            activations: 0.0,
            items: 0.0,
            serial: 0.0,
            streaming: 0.0,
            compute: 0.0,
            network: 0.0,
            place,
        }
    }

    pub(crate) fn roofline(&self) -> f64 {
        (self.streaming + self.activations).max(self.compute) + self.network
    }

    #[inline]
    pub(crate) fn of(op: &Op, device: &Device) -> Self {
        let moving = |bytes: f64| bytes / (device.memory_gb_per_s * 1e3);
        let computing = |flops: f64, format| flops / (device.tflops(format) * 1e6);
        let attention = |kernel, heads: Heads, cache: Dtype, batch: Ragged, place| Self {
            size: heads.dim as u32,
            activations: moving(
                2.0 * ACTIVATION * f64::from(batch.tokens) * (heads.query * heads.dim) as f64,
            ),
            items: f64::from(batch.sequences) * heads.kv as f64 / 1e3,
            serial: f64::from(batch.longest_context) / 1e3,
            streaming: moving(
                batch.context as f64 * (2 * heads.kv * heads.dim) as f64 * cache.size().0 as f64,
            ),
            compute: computing(
                4.0 * batch.pairs as f64 * (heads.query * heads.dim) as f64,
                WeightFormat::Bf16,
            ),
            ..Self::new(kernel, place)
        };
        match *op {
            Op::Gemm { m, n, k, weights } => {
                let (m, n, k) = (f64::from(m), n as f64, k as f64);
                Self {
                    activations: moving(ACTIVATION * m * (n + k)),
                    serial: k / 1e3,
                    streaming: moving(n * k * weights.bytes_per_weight()),
                    compute: computing(2.0 * m * n * k, weights),
                    ..Self::new(Kernel::Gemm(weights), [m, n * k])
                }
            }
            Op::Experts {
                tokens,
                hidden,
                width,
                experts,
                sets,
                top_k,
                weights,
            } => {
                // What the busiest set expects under even routing. The correction grid holds what skew does to it.
                let (own, per_expert) =
                    (experts.div_ceil(sets) as f64, (3 * hidden * width) as f64);
                let share = touched_share(tokens.into(), experts, top_k);
                let touched = busiest(own * share, 1.0 - share, sets).min(own);
                let each = f64::from(tokens) * top_k as f64 / experts as f64;
                let pairs = busiest(own * each, 1.0, sets);
                Self {
                    activations: moving(ACTIVATION * pairs * (2 * hidden + 4 * width) as f64),
                    items: touched / 1e3,
                    serial: (hidden + width) as f64 / 1e3,
                    streaming: moving(touched * per_expert * weights.bytes_per_weight()),
                    compute: computing(2.0 * pairs * per_expert, weights),
                    size: u32::from(sets > 1),
                    ..Self::new(Kernel::Experts(weights), [each, per_expert])
                }
            }
            Op::AttentionDecode {
                heads,
                cache,
                batch,
            } => {
                let sequences = f64::from(batch.sequences);
                let place = [
                    batch.context as f64 / sequences,
                    sequences * heads.kv as f64,
                ];
                attention(Kernel::AttentionDecode(cache), heads, cache, batch, place)
            }
            Op::AttentionPrefill {
                heads,
                cache,
                batch,
            } => {
                let tokens = f64::from(batch.tokens);
                let place = [batch.pairs as f64 / tokens, tokens * heads.query as f64];
                attention(Kernel::AttentionPrefill(cache), heads, cache, batch, place)
            }
            Op::Conv {
                channels,
                sequences,
                tokens,
            } => {
                let (channels, sequences, tokens) =
                    (channels as f64, f64::from(sequences), f64::from(tokens));
                Self {
                    activations: moving(2.0 * ACTIVATION * tokens * channels),
                    items: sequences * channels / 1e6,
                    ..Self::new(Kernel::Conv, [tokens * channels, tokens / sequences])
                }
            }
            Op::GdnDecode {
                gdn,
                state,
                sequences,
                tokens,
            } => {
                // Each draft position keeps a state of its own.
                let bytes =
                    f64::from(sequences + tokens) * gdn.state_len() as f64 * state.size().0 as f64;
                let heads = f64::from(sequences) * gdn.value_heads as f64;
                Self {
                    items: heads / 1e3,
                    streaming: moving(bytes),
                    compute: computing(
                        6.0 * f64::from(tokens) * gdn.state_len() as f64,
                        WeightFormat::Bf16,
                    ),
                    ..Self::new(Kernel::GdnDecode, [bytes, gdn.value_heads as f64])
                }
            }
            Op::GdnPrefill {
                gdn,
                state,
                sequences,
                tokens,
                longest,
            } => {
                let (sequences, tokens) = (f64::from(sequences), f64::from(tokens));
                let heads = sequences * gdn.value_heads as f64;
                Self {
                    activations: moving(
                        ACTIVATION * tokens * (gdn.channels() + gdn.values()) as f64,
                    ),
                    items: heads / 1e3,
                    serial: f64::from(longest) / 1e3,
                    streaming: moving(
                        2.0 * sequences * gdn.state_len() as f64 * state.size().0 as f64,
                    ),
                    compute: computing(6.0 * tokens * gdn.state_len() as f64, WeightFormat::Bf16),
                    ..Self::new(Kernel::GdnPrefill, [tokens / sequences, heads])
                }
            }
            Op::Pointwise { kind, rows, width } => {
                let passes = match kind {
                    Pointwise::Norm => 4.0,
                    Pointwise::Swiglu
                    | Pointwise::OutputGate
                    | Pointwise::GatedNorm
                    | Pointwise::SharedAdd => 3.0,
                    _ => 2.0,
                };
                let (rows, width) = (f64::from(rows), width as f64);
                let activations = moving(passes * ACTIVATION * rows * width);
                Self {
                    activations,
                    ..Self::new(Kernel::Pointwise(kind), [rows, width])
                }
            }
            Op::AllReduce { bytes, ranks } => {
                Self::collective(Kernel::AllReduce, 2.0, bytes.0 as f64, ranks, device)
            }
            Op::AllGather { bytes, ranks } => {
                Self::collective(Kernel::AllGather, 1.0, bytes.0 as f64, ranks, device)
            }
            Op::AllToAll { bytes, ranks } => {
                let (bytes, remote) = (
                    bytes.0 as f64,
                    (1.0 - f64::from(device.linked_gpus) / ranks as f64).max(0.0),
                );
                Self {
                    streaming: bytes * (1.0 - remote) / (device.link_gb_per_s * 1e3),
                    network: bytes * remote / (device.network_gb_per_s * 1e3)
                        + remote.ceil() * device.network_micros,
                    ..Self::new(Kernel::AllToAll, [bytes, 1.0])
                }
            }
            Op::HostRead { bytes } => Self {
                streaming: bytes.0 as f64 / (device.pcie_gb_per_s * 1e3),
                ..Self::new(Kernel::HostRead, [1.0; 2])
            },
        }
    }

    /// A ring that sends all but one rank's share `rounds` times. Beyond a node, each GPU then exchanges its own
    /// share with its peers on the other nodes.
    fn collective(kernel: Kernel, rounds: f64, bytes: f64, ranks: usize, device: &Device) -> Self {
        let local = ranks.min(device.linked_gpus as usize) as f64;
        let nodes = (ranks as f64 / local).ceil();
        let crossing = bytes / local * (1.0 - 1.0 / nodes) / (device.network_gb_per_s * 1e3);
        Self {
            size: local as u32,
            streaming: rounds * bytes * (1.0 - 1.0 / local) / (device.link_gb_per_s * 1e3),
            network: rounds * (crossing + nodes.log2() * device.network_micros),
            ..Self::new(kernel, [bytes, 1.0])
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Gemm(format) => write!(f, "GEMM, {format}"),
            Self::Experts(format) => write!(f, "routed experts, {format}"),
            Self::AttentionDecode(cache) => write!(f, "attention decode, {cache}"),
            Self::AttentionPrefill(cache) => write!(f, "attention prefill, {cache}"),
            Self::Conv => f.write_str("GDN convolution"),
            Self::GdnDecode => f.write_str("GDN decode"),
            Self::GdnPrefill => f.write_str("GDN prefill"),
            Self::Pointwise(kind) => kind.serialize(f),
            Self::AllReduce => f.write_str("all-reduce"),
            Self::AllGather => f.write_str("all-gather"),
            Self::AllToAll => f.write_str("all-to-all"),
            Self::HostRead => f.write_str("reading host memory"),
        }
    }
}
