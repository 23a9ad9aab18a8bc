//! The operation that a row of each kind of table has timed; `None` if it is of a kind that is not modelled.

use twinfer_model::{Dtype, Gdn, Op, Ragged};
use twinfer_sim::OperationTiming;

use super::cells::{Cells, UniformBatch};
use crate::error::{Error, Result};

/// Of the synthetic routings in the tables, the mildly skewed one.
const ROUTING: &str = "power_law_1.01";
/// The GPUs of one node in an NVL72 rack.
pub(super) const GPUS_PER_NVL72_NODE: usize = 4;

pub(super) fn gemm(row: &Cells) -> Result<Option<Op>> {
    let m = row.count("m")?;
    let n = row.size("n")?;
    let k = row.size("k")?;
    let format = row.weight_format("gemm_dtype")?;
    Ok(format.map(|weights| Op::Gemm { m, n, k, weights }))
}

pub(super) fn experts(row: &Cells) -> Result<Option<Op>> {
    let tokens = row.count("num_tokens")?;
    let hidden = row.size("hidden_size")?;
    let experts = row.count("num_experts")?;
    let top_k = row.count_up_to("topk", experts)?;
    let width = row.size("inter_size")?.div_ceil(row.size("moe_tp_size")?);
    let sets = row.size("moe_ep_size")?;
    let format = row.weight_format("moe_dtype")?;
    if row.word("distribution")? != ROUTING {
        return Ok(None);
    }
    Ok(format.map(|weights| Op::Experts {
        tokens,
        hidden,
        width,
        experts: experts as usize,
        sets,
        top_k: top_k as usize,
        weights,
    }))
}

pub(super) fn attention_prefill(row: &Cells) -> Result<Option<Op>> {
    Ok(Some(Op::AttentionPrefill {
        heads: row.heads()?,
        cache: row.kv_cache_dtype()?,
        batch: Ragged::in_window(row.batch("isl")?.prompts(), row.window()?),
    }))
}

pub(super) fn attention_decode(row: &Cells) -> Result<Option<Op>> {
    Ok(Some(Op::AttentionDecode {
        heads: row.heads()?,
        cache: row.kv_cache_dtype()?,
        batch: Ragged::in_window(row.batch("step")?.next_tokens(), row.window()?),
    }))
}

pub(super) fn gdn(row: &Cells) -> Result<Option<Op>> {
    let gdn = Gdn {
        key_heads: row.size("num_k_heads")?,
        value_heads: row.size("num_v_heads")?,
        key_dim: row.size("head_k_dim")?,
        value_dim: row.size("head_v_dim")?,
        conv_kernel: row.size("d_conv")?,
    };
    // The collectors keep the state in float32.
    let state = Dtype::F32;
    let UniformBatch { sequences, length } = row.batch("seq_len")?;
    let tokens = sequences * length;
    Ok(match row.word("kernel")?.as_str() {
        "causal_conv1d_fn" | "causal_conv1d_update" => Some(Op::Conv {
            channels: gdn.channels(),
            sequences,
            tokens,
        }),
        "fused_recurrent_packed_decode" | "fused_recurrent_gated_delta_rule" => {
            Some(Op::GdnDecode {
                gdn,
                state,
                sequences,
                tokens,
            })
        }
        kernel if kernel.starts_with("chunk_gdr") => Some(Op::GdnPrefill {
            gdn,
            state,
            sequences,
            tokens,
            longest: length,
        }),
        _ => None,
    })
}

/// Rows timed outside a graph include the launch, which the engine's overheads cover.
pub(super) fn all_reduce(row: &Cells) -> Result<Option<Op>> {
    let bytes = row.message_bytes()?;
    let ranks = row.size("num_gpus")?;
    let is_in_graph = row.word("backend")?.ends_with("_graph");
    Ok(is_in_graph.then_some(Op::AllReduce { bytes, ranks }))
}

/// Across the nodes of a rack, engines sum with the kernels for multi-node NVLink. The other rows there time NCCL, which
/// they fall back to without that.
pub(super) fn multinode_all_reduce(row: &Cells) -> Result<Option<Op>> {
    let bytes = row.message_bytes()?;
    let ranks = row.size("num_gpus")?;
    let kernel = row.word("kernel")?;
    let is_used = if ranks > GPUS_PER_NVL72_NODE {
        kernel.contains("mnnvl")
    } else {
        kernel.ends_with("_graph")
    };
    Ok(is_used.then_some(Op::AllReduce { bytes, ranks }))
}

pub(super) fn nccl(row: &Cells) -> Result<Option<Op>> {
    let bytes = row.message_bytes()?;
    let ranks = row.size("num_gpus")?;
    if row.word("nccl_dtype")? != "half" {
        return Ok(None);
    }
    Ok(match row.word("op_name")?.as_str() {
        "all_gather" => Some(Op::AllGather { bytes, ranks }),
        "alltoall" if ranks > 2 => Some(Op::AllToAll { bytes, ranks }),
        _ => None,
    })
}

/// DeepEP's low-latency kernels send a copy to each of a token's experts: out in FP8, and back in 16 bits. Only runs
/// within one node are used.
pub(super) fn deepep_exchanges(row: &Cells) -> Result<Vec<OperationTiming>> {
    let numbers = row.size("num_token")? * row.size("num_topk")? * row.size("hidden_size")?;
    if row.count("node_num")? != 1 {
        return Ok(Vec::new());
    }
    let exchange = |column: &str, dtype: Dtype| {
        let bytes = dtype.size() * numbers;
        let micros = row.micros(column, 1.0)?;
        Ok::<_, Error>(OperationTiming::new(
            Op::AllToAll { bytes, ranks: 2 },
            micros,
        ))
    };
    Ok(vec![
        exchange("dispatch_avg_t_us", Dtype::E4m3)?,
        exchange("combine_avg_t_us", Dtype::Bf16)?,
    ])
}
