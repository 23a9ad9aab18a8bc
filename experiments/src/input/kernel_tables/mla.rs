//! The tables of multi-head latent attention. All have DeepSeek-V3's sizes, and name only the heads on one GPU.

use std::sync::LazyLock;

use twinfer_model::layers::OpTable;
use twinfer_model::{
    Bytes, EngineSettings, Latent, ModelSpec, ModuleKind, Operation, Preset, Quantization, Ragged,
    Shard,
};
use twinfer_scheduler::{Chunk, StepShape};
use twinfer_sim::OperationTiming;

use super::cells::Cells;
use crate::error::Result;

/// DeepSeek-V3, cut to one layer.
static MODEL: LazyLock<ModelSpec> = LazyLock::new(|| {
    let mut model =
        ModelSpec::preset("deepseek-v3", Some(Quantization::Bf16)).expect("it is a preset");
    model.layers.truncate(1);
    model
});

fn latent() -> Latent {
    MODEL
        .attention
        .latent
        .expect("DeepSeek has latent attention")
}

fn alone(row: &Cells, operation: Operation) -> Result<Vec<OperationTiming>> {
    Ok(vec![OperationTiming::new(operation, row.latency_micros()?)])
}

pub(super) fn absorption(row: &Cells) -> Result<Vec<OperationTiming>> {
    let absorb = Operation::MlaAbsorb {
        tokens: row.count("num_tokens")?,
        heads: row.size("num_heads")?,
        head_dim: latent().nope_dim,
        kv_rank: latent().kv_rank,
    };
    alone(row, absorb)
}

pub(super) fn decode_kernel(row: &Cells) -> Result<Vec<OperationTiming>> {
    let decode = Operation::MlaDecode {
        heads: row.size("num_heads")?,
        latent: latent(),
        cache: row.kv_cache_dtype()?,
        batch: Ragged::of(row.batch("step")?.next_tokens()),
    };
    alone(row, decode)
}

/// The rows of FlashAttention time a prefill over the latents themselves, which is not the modelled kernel.
pub(super) fn prefill_kernel(row: &Cells) -> Result<Vec<OperationTiming>> {
    if row.word("kernel")? == "flash_attention" {
        return Ok(Vec::new());
    }
    let prefill = Operation::MlaPrefill {
        heads: row.size("num_heads")?,
        latent: latent(),
        cache: row.kv_cache_dtype()?,
        batch: Ragged::of(row.batch("isl")?.prompts()),
    };
    alone(row, prefill)
}

pub(super) fn decode_block(row: &Cells) -> Result<Vec<OperationTiming>> {
    whole_block(row, row.batch("step")?.last_tokens())
}

pub(super) fn prefill_block(row: &Cells) -> Result<Vec<OperationTiming>> {
    whole_block(row, row.batch("isl")?.prompts())
}

/// A row that times the attention kernel together with the projections around it. Rows with FP8 queries are left out,
/// since vLLM quantises those only if it is asked to.
fn whole_block(row: &Cells, chunks: impl Iterator<Item = Chunk>) -> Result<Vec<OperationTiming>> {
    let Some(shard) = shard_of(row)? else {
        return Ok(Vec::new());
    };
    if row.word("mla_dtype")? == "fp8" {
        return Ok(Vec::new());
    }
    let mut shape = StepShape::default();
    for chunk in chunks {
        shape.push(chunk, 0);
    }
    let mut others = OpTable::of_attention(&shard).all(&shape);
    let is_attention = |(operation, _): &(Operation, usize)| {
        matches!(
            operation,
            Operation::MlaDecode { .. } | Operation::MlaPrefill { .. }
        )
    };
    let attention = others
        .iter()
        .position(is_attention)
        .expect("the block attends");
    let (operation, _) = others.remove(attention);
    let mut timing = OperationTiming::new(operation, row.latency_micros()?);
    timing.others = others;
    Ok(vec![timing])
}

/// `None` if the row's format is not modelled, or its heads are no GPU's share of the model's.
fn shard_of(row: &Cells) -> Result<Option<Shard>> {
    let all_heads = MODEL.attention.heads.query;
    let own_heads = row.size("num_heads")?;
    let Some(format) = row.weight_format("gemm_type")? else {
        return Ok(None);
    };
    if !all_heads.is_multiple_of(own_heads) {
        return Ok(None);
    }
    let mut model = MODEL.clone();
    model.set_format(ModuleKind::Attention, format);
    let mut settings = EngineSettings::defaults(Preset::Vllm, &model, Bytes(0));
    settings.tensor_parallel_size = (all_heads / own_heads) as u32;
    settings.kv_cache_dtype = Some(row.kv_cache_dtype()?);
    Ok(Some(Shard::new(&model, &settings)?))
}
