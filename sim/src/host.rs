//! The `[host.<engine>]` tables of a profile: a serving engine's overheads.

use serde::{Deserialize, Serialize};

/// What an engine adds to its kernels' times, and how its kernels differ in a real step from those in the tables.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Host {
    /// Planning a step and preparing its inputs. Async scheduling hides this behind the step before.
    pub step_micros: f64,
    /// The same, for each request in the step.
    pub sequence_micros: f64,
    /// Launching one operation outside a graph.
    pub eager_op_micros: f64,
    /// What a GDN layer's prefill adds to the launches, since it is a dozen Triton kernels and never in a graph.
    pub gdn_prefill_micros: f64,
    /// What a layer's routed experts add to the launches outside a graph: choosing a kernel, and its buffers.
    pub eager_experts_micros: f64,
    /// Launching one layer's graph piece, and the attention or GDN kernels after it.
    pub piecewise_layer_micros: f64,
    /// Launching a whole graph.
    pub graph_micros: f64,
    /// Device time of a step outside its operations: copies, sampling, synchronisation.
    pub gap_micros: f64,
    /// The same, for each request in the step.
    pub gap_sequence_micros: f64,
    /// Device time of a GDN layer outside its listed operations: splitting, gating and copying its inputs.
    pub gap_gdn_layer_micros: f64,
    /// The same for each token in a layer of routed experts: quantising it, and sorting it to its experts and back.
    pub gap_routed_token_micros: f64,
    /// Device time that each draft adds to a step, outside the MTP head: setting it up and verifying it.
    pub draft_micros: f64,
    /// The same, for each request that decodes.
    pub draft_sequence_micros: f64,
    /// A request's way from its client to the scheduler and back.
    pub request_micros: f64,
    /// Tokenizing one token of a prompt. Requests queue for the tokenizers.
    pub prompt_token_micros: f64,
    /// Decoding, scaling and cutting up one token's worth of an image, in the same queue.
    pub image_token_micros: f64,
    /// Turning one step's tokens of a request into text and sending them. A worker's front end sends one at a time.
    pub stream_micros: f64,
    /// While the host launches a step outside a graph, it cannot hand out the tokens of the step before. This is the
    /// share of the step for which those tokens are held back. A value above 1 counts as 1.
    pub holding_share: f64,
    /// A small GEMM's table time is mostly its start and its end. This is the share of those that an engine hides, by
    /// fusing kernels or overlapping them. A value above 1 counts as 1.
    pub overlap_share: f64,
    /// Multiplies time spent on arithmetic: under sustained load the clock drops.
    pub compute_factor: f64,
    /// Multiplies time spent streaming weights: a step finds the caches cold, but its kernels' ends overlap.
    pub memory_factor: f64,
    /// Multiplies time spent streaming experts: real routing is not that of the tables.
    pub routing_factor: f64,
    /// Multiplies attention's time: real contexts are paged and of unequal length.
    pub attention_factor: f64,
    /// Multiplies the all-reduce's time: the kernel may be fused with the norm, and waits for the slowest rank.
    pub all_reduce_factor: f64,
    /// Multiplies the time of norms, gates and the like, which engines fuse or split, and which no table has.
    pub small_kernel_factor: f64,
    /// Multiplies the shared expert's time, which a second stream hides behind the routed ones.
    pub shared_expert_factor: f64,
}

/// No overheads, and kernels as they were measured.
impl Default for Host {
    fn default() -> Self {
        Self {
            step_micros: 0.0,
            sequence_micros: 0.0,
            eager_op_micros: 0.0,
            gdn_prefill_micros: 0.0,
            piecewise_layer_micros: 0.0,
            graph_micros: 0.0,
            gap_micros: 0.0,
            gap_sequence_micros: 0.0,
            request_micros: 0.0,
            prompt_token_micros: 0.0,
            holding_share: 0.0,
            eager_experts_micros: 0.0,
            gap_gdn_layer_micros: 0.0,
            gap_routed_token_micros: 0.0,
            draft_micros: 0.0,
            draft_sequence_micros: 0.0,
            image_token_micros: 0.0,
            stream_micros: 0.0,
            overlap_share: 0.0,
            compute_factor: 1.0,
            memory_factor: 1.0,
            routing_factor: 1.0,
            attention_factor: 1.0,
            all_reduce_factor: 1.0,
            small_kernel_factor: 1.0,
            shared_expert_factor: 1.0,
        }
    }
}

impl Host {
    /// Round figures for a recent engine that is written in Python. A fit starts from them, and is held near them.
    pub fn guessed() -> Self {
        Self {
            step_micros: 1000.0,
            sequence_micros: 10.0,
            eager_op_micros: 25.0,
            gdn_prefill_micros: 500.0,
            eager_experts_micros: 300.0,
            piecewise_layer_micros: 150.0,
            graph_micros: 100.0,
            gap_micros: 200.0,
            gap_sequence_micros: 2.0,
            gap_gdn_layer_micros: 10.0,
            gap_routed_token_micros: 0.03,
            draft_micros: 500.0,
            draft_sequence_micros: 20.0,
            request_micros: 5000.0,
            prompt_token_micros: 2.0,
            // What Qwen2-VL's image processor in transformers 5.27 takes on one core, for JPEGs of any size.
            image_token_micros: 60.0,
            stream_micros: 40.0,
            holding_share: 0.8,
            overlap_share: 0.15,
            shared_expert_factor: 0.5,
            ..Self::default()
        }
    }
}
