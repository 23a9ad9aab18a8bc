//! What an operation asks of a device, in the terms that a [`KernelModel`](super::KernelModel) weighs.
//!
//! There is one function here for each kind of kernel, and nothing about layers: the model crate says which operations
//! a layer has. A new architecture needs an edit here only if it needs a new kind of kernel.

use twinfer_model::{
    Bytes, Dtype, Gdn, Heads, Latent, Op, Operation, Pointwise, Ragged, WeightFormat, touched_share,
};

use super::kind::Kernel;
use crate::device::Device;

/// Bytes per activation. A kernel model fitted in another precision absorbs the factor.
const ACTIVATION_BYTES: f64 = 2.0;
/// The unit of [`Work::items`] and [`Work::serial`].
const THOUSAND: f64 = 1e3;
/// A convolution has an item for each thousand channels of a sequence.
const CONV_CHANNELS_PER_ITEM: f64 = 1e3;
const BYTES_PER_MICRO_AT_ONE_GB_PER_S: f64 = 1e3;
const FLOPS_PER_MICRO_AT_ONE_TFLOPS: f64 = 1e6;
/// A multiplication and an addition.
const FLOPS_PER_WEIGHT: f64 = 2.0;
/// The same three times, for each number of the state: to read it with the key, to update it, and to read it with the
/// query.
const FLOPS_PER_STATE_NUMBER: f64 = 6.0;

/// The demands of one operation. Times are microseconds at the datasheet's peak.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    pub(crate) kernel: Kernel,
    /// The head size or the number of ranks, where kernels differ by it; 1 for experts that are dealt out; else 0.
    pub(crate) size: u32,
    /// Reading and writing activations.
    pub(crate) activations: f64,
    /// Thousands of independent pieces that each cost a start.
    pub(crate) items: f64,
    /// Thousands of elements along the axis that is not spread over the device.
    pub(crate) serial: f64,
    /// Streaming weights, cache or state; for a collective, crossing the link.
    pub(crate) streaming: f64,
    /// Arithmetic.
    pub(crate) compute: f64,
    /// Crossing the network, which no table covers.
    pub(crate) network: f64,
    /// Two sizes that place it on the correction grid.
    pub(crate) place: [f64; 2],
}

impl Work {
    /// No demands yet.
    #[inline]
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

    /// Near 1 if arithmetic binds, and near 0 if streaming does.
    #[inline]
    pub(crate) fn computing_share(&self) -> f64 {
        self.compute / (self.compute + self.streaming)
    }

    #[inline]
    pub(crate) fn of_operation(operation: &Operation, device: &Device) -> Self {
        match *operation {
            Operation::Op(ref op) => Self::of(op, device),
            Operation::MlaDecode {
                heads,
                latent,
                cache,
                batch,
            } => mla_decode(device, heads as f64, latent, cache, batch),
            Operation::MlaPrefill {
                heads,
                latent,
                cache,
                batch,
            } => mla_prefill(device, heads as f64, latent, cache, batch),
            Operation::MlaAbsorb {
                tokens,
                heads,
                head_dim,
                kv_rank,
            } => mla_absorb(
                device,
                tokens.into(),
                heads as f64,
                head_dim as f64,
                kv_rank as f64,
            ),
            Operation::OnHost(ref experts) => host_experts(device, experts),
            other => Self::of(&other.nearest_op(), device),
        }
    }

    #[inline]
    pub(crate) fn of(op: &Op, device: &Device) -> Self {
        match *op {
            Op::Gemm { m, n, k, weights } => gemm(device, m.into(), n as f64, k as f64, weights),
            Op::Experts {
                tokens,
                hidden,
                width,
                experts,
                sets,
                top_k,
                weights,
            } => {
                let load = ExpertLoad::new(tokens, experts, sets, top_k);
                routed_experts(device, load, hidden, width, weights)
            }
            Op::AttentionDecode {
                heads,
                cache,
                batch,
            } => attention_decode(device, heads, cache, batch),
            Op::AttentionPrefill {
                heads,
                cache,
                batch,
            } => attention_prefill(device, heads, cache, batch),
            Op::Conv {
                channels,
                sequences,
                tokens,
            } => conv(device, channels as f64, sequences.into(), tokens.into()),
            Op::GdnDecode {
                gdn,
                state,
                sequences,
                tokens,
            } => gdn_decode(device, gdn, state, sequences, tokens),
            Op::GdnPrefill {
                gdn,
                state,
                sequences,
                tokens,
                longest,
            } => gdn_prefill(device, gdn, state, sequences.into(), tokens.into(), longest),
            Op::Pointwise { kind, rows, width } => {
                pointwise(device, kind, rows.into(), width as f64)
            }
            // An all-reduce is a reduce-scatter and then an all-gather.
            Op::AllReduce { bytes, ranks } => ring(device, Kernel::AllReduce, 2.0, bytes, ranks),
            Op::AllGather { bytes, ranks } => ring(device, Kernel::AllGather, 1.0, bytes, ranks),
            Op::AllToAll { bytes, ranks } => all_to_all(device, bytes, ranks),
            Op::HostRead { bytes } => host_read(device, bytes),
        }
    }
}

#[inline]
pub(crate) fn transfer_micros(bytes: f64, gb_per_s: f64) -> f64 {
    bytes / (gb_per_s * BYTES_PER_MICRO_AT_ONE_GB_PER_S)
}

#[inline]
fn memory_micros(device: &Device, bytes: f64) -> f64 {
    transfer_micros(bytes, device.memory_gb_per_s)
}

#[inline]
fn compute_micros(device: &Device, flops: f64, format: WeightFormat) -> f64 {
    flops / (device.tflops(format) * FLOPS_PER_MICRO_AT_ONE_TFLOPS)
}

fn gemm(device: &Device, m: f64, n: f64, k: f64, weights: WeightFormat) -> Work {
    Work {
        activations: memory_micros(device, ACTIVATION_BYTES * m * (n + k)),
        serial: k / THOUSAND,
        streaming: memory_micros(device, n * k * weights.bytes_per_weight()),
        compute: compute_micros(device, FLOPS_PER_WEIGHT * m * n * k, weights),
        ..Work::new(Kernel::Gemm(weights), [m, n * k])
    }
}

/// What the GPU with the busiest set of experts expects under even routing. The correction grid holds what skew does.
struct ExpertLoad {
    is_expert_parallel: bool,
    /// The mean over all experts.
    tokens_per_expert: f64,
    /// Its experts that get any token.
    touched_experts: f64,
    /// Pairs of a token and one of its experts.
    pairs: f64,
}

impl ExpertLoad {
    fn new(tokens: u32, experts: usize, sets: usize, top_k: usize) -> Self {
        let own = experts.div_ceil(sets) as f64;
        let touched = touched_share(tokens.into(), experts, top_k);
        let tokens_per_expert = f64::from(tokens) * top_k as f64 / experts as f64;
        Self {
            is_expert_parallel: sets > 1,
            tokens_per_expert,
            touched_experts: busiest(own * touched, 1.0 - touched, sets).min(own),
            pairs: busiest(own * tokens_per_expert, 1.0, sets),
        }
    }
}

/// About the largest of `sets` counts with this mean, whose variance is `spread` times the mean.
fn busiest(mean: f64, spread: f64, sets: usize) -> f64 {
    // The expected largest of n normal values is near sqrt(ln n) deviations for n up to a hundred.
    mean + (mean * spread * (sets as f64).ln()).sqrt()
}

fn routed_experts(
    device: &Device,
    load: ExpertLoad,
    hidden: usize,
    width: usize,
    weights: WeightFormat,
) -> Work {
    let weights_per_expert = (3 * hidden * width) as f64;
    let activations_per_pair = (2 * hidden + 4 * width) as f64;
    let weight_bytes = load.touched_experts * weights_per_expert * weights.bytes_per_weight();
    let flops = FLOPS_PER_WEIGHT * load.pairs * weights_per_expert;
    let place = [load.tokens_per_expert, weights_per_expert];
    Work {
        size: load.is_expert_parallel.into(),
        activations: memory_micros(device, ACTIVATION_BYTES * load.pairs * activations_per_pair),
        items: load.touched_experts / THOUSAND,
        serial: (hidden + width) as f64 / THOUSAND,
        streaming: memory_micros(device, weight_bytes),
        compute: compute_micros(device, flops, weights),
        ..Work::new(Kernel::Experts(weights), place)
    }
}

#[inline]
fn attention_decode(device: &Device, heads: Heads, cache: Dtype, batch: Ragged) -> Work {
    let sequences = f64::from(batch.sequences);
    let mean_context = batch.context as f64 / sequences;
    let place = [mean_context, sequences * heads.kv as f64];
    let work = Work::new(Kernel::AttentionDecode(cache), place);
    attention(work, device, heads, cache, batch)
}

#[inline]
fn attention_prefill(device: &Device, heads: Heads, cache: Dtype, batch: Ragged) -> Work {
    let tokens = f64::from(batch.tokens);
    let keys_per_query = batch.pairs as f64 / tokens;
    let place = [keys_per_query, tokens * heads.query as f64];
    let work = Work::new(Kernel::AttentionPrefill(cache), place);
    attention(work, device, heads, cache, batch)
}

/// Fills in the demands, which are the same for both kernels of grouped-query attention.
#[inline]
fn attention(work: Work, device: &Device, heads: Heads, cache: Dtype, batch: Ragged) -> Work {
    let query_width = (heads.query * heads.dim) as f64;
    let kv_width = (2 * heads.kv * heads.dim) as f64;
    let cache_bytes = batch.context as f64 * kv_width * cache.size().0 as f64;
    Work {
        size: heads.dim as u32,
        items: f64::from(batch.sequences) * heads.kv as f64 / THOUSAND,
        ..any_attention(work, device, 2.0 * query_width, cache_bytes, batch)
    }
}

/// Fills in what every attention kernel has, latent or not. `width` is the numbers of a token's queries and outputs
/// together, each of which meets one number of every key or value that the token attends to.
#[inline]
fn any_attention(
    work: Work,
    device: &Device,
    width: f64,
    streamed_bytes: f64,
    batch: Ragged,
) -> Work {
    let flops = FLOPS_PER_WEIGHT * batch.pairs as f64 * width;
    Work {
        activations: memory_micros(device, ACTIVATION_BYTES * f64::from(batch.tokens) * width),
        serial: f64::from(batch.longest_context) / THOUSAND,
        streaming: memory_micros(device, streamed_bytes),
        compute: compute_micros(device, flops, WeightFormat::Bf16),
        ..work
    }
}

/// Every head reads the same latents: all of one with its query, and the part that does not rotate as the value.
#[inline]
fn mla_decode(device: &Device, heads: f64, latent: Latent, cache: Dtype, batch: Ragged) -> Work {
    let sequences = f64::from(batch.sequences);
    let key_and_value = (latent.cached_width() + latent.kv_rank) as f64;
    let cache_bytes = batch.context as f64 * latent.cached_width() as f64 * cache.size().0 as f64;
    let mean_context = batch.context as f64 / sequences;
    let work = Work::new(Kernel::MlaDecode(cache), [mean_context, sequences]);
    Work {
        // Kernels tile the heads, so their speed changes in steps with the number of heads.
        size: heads as u32,
        items: sequences / THOUSAND,
        ..any_attention(work, device, heads * key_and_value, cache_bytes, batch)
    }
}

/// Each head reads keys and values of its own, in 16 bits whatever the cache has.
#[inline]
fn mla_prefill(device: &Device, heads: f64, latent: Latent, cache: Dtype, batch: Ragged) -> Work {
    let tokens = f64::from(batch.tokens);
    let width = heads * (latent.key_dim() + latent.value_dim) as f64;
    let expanded_bytes = ACTIVATION_BYTES * batch.context as f64 * width;
    let keys_per_query = batch.pairs as f64 / tokens;
    let work = Work::new(Kernel::MlaPrefill(cache), [keys_per_query, tokens * heads]);
    Work {
        items: f64::from(batch.sequences) * heads / THOUSAND,
        ..any_attention(work, device, width, expanded_bytes, batch)
    }
}

#[inline]
fn mla_absorb(device: &Device, tokens: f64, heads: f64, head_dim: f64, kv_rank: f64) -> Work {
    let weights = heads * head_dim * kv_rank;
    Work {
        activations: memory_micros(
            device,
            ACTIVATION_BYTES * tokens * heads * (head_dim + kv_rank),
        ),
        streaming: memory_micros(device, weights * WeightFormat::Bf16.bytes_per_weight()),
        compute: compute_micros(
            device,
            FLOPS_PER_WEIGHT * tokens * weights,
            WeightFormat::Bf16,
        ),
        ..Work::new(Kernel::MlaAbsorb, [tokens, heads])
    }
}

#[inline]
fn conv(device: &Device, channels: f64, sequences: f64, tokens: f64) -> Work {
    Work {
        activations: memory_micros(device, 2.0 * ACTIVATION_BYTES * tokens * channels),
        items: sequences * channels / (CONV_CHANNELS_PER_ITEM * THOUSAND),
        ..Work::new(Kernel::Conv, [tokens * channels, tokens / sequences])
    }
}

#[inline]
fn gdn_decode(device: &Device, gdn: Gdn, state: Dtype, sequences: u32, tokens: u32) -> Work {
    let state_len = gdn.state_len() as f64;
    // Each sequence reads a state, and each token writes one, since a draft may be rejected.
    let state_bytes = f64::from(sequences + tokens) * state_len * state.size().0 as f64;
    let flops = FLOPS_PER_STATE_NUMBER * f64::from(tokens) * state_len;
    Work {
        items: f64::from(sequences) * gdn.value_heads as f64 / THOUSAND,
        streaming: memory_micros(device, state_bytes),
        compute: compute_micros(device, flops, WeightFormat::Bf16),
        ..Work::new(Kernel::GdnDecode, [state_bytes, gdn.value_heads as f64])
    }
}

#[inline]
fn gdn_prefill(
    device: &Device,
    gdn: Gdn,
    state: Dtype,
    sequences: f64,
    tokens: f64,
    longest_chunk: u32,
) -> Work {
    let state_len = gdn.state_len() as f64;
    let heads = sequences * gdn.value_heads as f64;
    let inputs_and_outputs = (gdn.channels() + gdn.values()) as f64;
    // Each sequence reads a state and writes one.
    let state_bytes = 2.0 * sequences * state_len * state.size().0 as f64;
    let flops = FLOPS_PER_STATE_NUMBER * tokens * state_len;
    Work {
        activations: memory_micros(device, ACTIVATION_BYTES * tokens * inputs_and_outputs),
        items: heads / THOUSAND,
        serial: f64::from(longest_chunk) / THOUSAND,
        streaming: memory_micros(device, state_bytes),
        compute: compute_micros(device, flops, WeightFormat::Bf16),
        ..Work::new(Kernel::GdnPrefill, [tokens / sequences, heads])
    }
}

fn pointwise(device: &Device, kind: Pointwise, rows: f64, width: f64) -> Work {
    let reads_and_writes = match kind {
        // The input, the residual both ways, and the output.
        Pointwise::Norm => 4.0,
        // Two inputs and the output.
        Pointwise::Swiglu | Pointwise::OutputGate | Pointwise::GatedNorm | Pointwise::SharedAdd => {
            3.0
        }
        _ => 2.0,
    };
    Work {
        activations: memory_micros(device, reads_and_writes * ACTIVATION_BYTES * rows * width),
        ..Work::new(Kernel::Pointwise(kind), [rows, width])
    }
}

/// A ring that sends all but one rank's share `rounds` times. Beyond a node, each GPU then exchanges its own share with
/// its peers on the other nodes.
fn ring(device: &Device, kernel: Kernel, rounds: f64, bytes: Bytes, ranks: usize) -> Work {
    let bytes = bytes.0 as f64;
    let local_ranks = ranks.min(device.linked_gpus as usize) as f64;
    let nodes = (ranks as f64 / local_ranks).ceil();
    let link_bytes = rounds * bytes * (1.0 - 1.0 / local_ranks);
    let network_bytes = bytes / local_ranks * (1.0 - 1.0 / nodes);
    let crossing = transfer_micros(network_bytes, device.network_gb_per_s);
    Work {
        size: local_ranks as u32,
        streaming: transfer_micros(link_bytes, device.link_gb_per_s),
        network: rounds * (crossing + nodes.log2() * device.network_micros),
        ..Work::new(kernel, [bytes, 1.0])
    }
}

fn all_to_all(device: &Device, bytes: Bytes, ranks: usize) -> Work {
    let bytes = bytes.0 as f64;
    let remote_share = (1.0 - f64::from(device.linked_gpus) / ranks as f64).max(0.0);
    let network = if remote_share > 0.0 {
        transfer_micros(bytes * remote_share, device.network_gb_per_s) + device.network_micros
    } else {
        0.0
    };
    Work {
        streaming: transfer_micros(bytes * (1.0 - remote_share), device.link_gb_per_s),
        network,
        ..Work::new(Kernel::AllToAll, [bytes, 1.0])
    }
}

fn host_read(device: &Device, bytes: Bytes) -> Work {
    Work {
        streaming: transfer_micros(bytes.0 as f64, device.pcie_gb_per_s),
        ..Work::new(Kernel::HostRead, [1.0; 2])
    }
}

/// The same work as on a GPU, at the host's rates. Each token's row goes there, and comes back.
fn host_experts(device: &Device, experts: &Op) -> Work {
    let on_host = Work::of(experts, &device.host());
    let Op::Experts {
        tokens,
        hidden,
        weights,
        ..
    } = *experts
    else {
        return on_host;
    };
    let copied_bytes = 2.0 * ACTIVATION_BYTES * f64::from(tokens) * hidden as f64;
    Work {
        kernel: Kernel::HostExperts(weights),
        activations: on_host.activations + transfer_micros(copied_bytes, device.pcie_gb_per_s),
        ..on_host
    }
}
