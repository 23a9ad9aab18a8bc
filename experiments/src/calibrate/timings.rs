//! A plain table of a user's own timings of one operation. The scenario gives whatever size the table leaves out.

use std::sync::Arc;

use twinfer_model::{Bytes, Chunk, Op, Operation, Shard};
use twinfer_scheduler::StepShape;
use twinfer_sim::{CostModel, OperationTiming};

use crate::error::{Error, Result};
use crate::input::{CsvRow, CsvTable};
use crate::metrics::percentile;
use crate::scenario::Scenario;

// The names that each column may have, the usual one first.
const MICROS: &[&str] = &[
    "time_us",
    "us",
    "micros",
    "latency_us",
    "duration_us",
    "time_µs",
];
const MILLIS: &[&str] = &["time_ms", "ms", "millis", "latency_ms", "duration_ms"];
const TOKENS: &[&str] = &["tokens", "num_tokens", "m"];
const BATCH: &[&str] = &["batch_size", "batch", "requests", "num_seqs"];
const CONTEXT: &[&str] = &["context", "context_len", "seq_len", "kv_len"];
const PROMPT: &[&str] = &["tokens", "seq_len", "prompt_len", "isl"];
const BYTES: &[&str] = &["bytes", "message_bytes"];
const RANKS: &[&str] = &["ranks", "num_gpus"];
const OUTPUTS: &[&str] = &["n"];
const INPUTS: &[&str] = &["k"];

const MICROS_PER_MILLI: f64 = 1e3;
/// Two kernels for one operation seldom differ by more.
const MAX_LIKELY_RATIO: f64 = 5.0;
// Limits that keep a damaged table from overflowing a shape.
const MIN_MICROS: f64 = 1e-2;
const MAX_MICROS: f64 = 1e9;
const MAX_SIZE: u32 = 1 << 22;
const MAX_BATCH_SIZE: u32 = 1 << 14;
const MAX_BATCH_TOKENS: u32 = u32::MAX / 2;

/// What a table of timings is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TimedOperation {
    /// A projection, by m, n and k
    Gemm,
    /// One layer's routed experts on one GPU, by tokens
    Moe,
    /// One layer's attention for a token of each request, by batch_size and context
    AttentionDecode,
    /// The same for whole prompts, by their tokens and perhaps batch_size
    AttentionPrefill,
    /// One layer's delta rule for a token of each request, by batch_size
    GdnDecode,
    /// The same for whole prompts, by their tokens and perhaps batch_size
    GdnPrefill,
    /// A sum over the ranks, by bytes and perhaps ranks
    AllReduce,
}

impl TimedOperation {
    fn needed_columns(self) -> &'static [&'static [&'static str]] {
        match self {
            Self::Gemm => &[TOKENS, OUTPUTS, INPUTS],
            Self::Moe => &[TOKENS],
            Self::AttentionDecode => &[BATCH, CONTEXT],
            Self::AttentionPrefill | Self::GdnPrefill => &[PROMPT],
            Self::GdnDecode => &[BATCH],
            Self::AllReduce => &[BYTES],
        }
    }

    fn is_kind_of(self, op: Op) -> bool {
        matches!(
            (self, op),
            (Self::Moe, Op::Experts { .. })
                | (Self::AttentionDecode, Op::AttentionDecode { .. })
                | (Self::AttentionPrefill, Op::AttentionPrefill { .. })
                | (Self::GdnDecode, Op::GdnDecode { .. })
                | (Self::GdnPrefill, Op::GdnPrefill { .. })
        )
    }
}

/// `shard` is the one GPU's share of the model that was timed.
pub(super) fn read(
    text: &str,
    operation: TimedOperation,
    shard: &Shard,
) -> Result<Vec<OperationTiming>> {
    let any_time = [MICROS, MILLIS].concat();
    let table = CsvTable::new(text, &[operation.needed_columns(), &[&any_time]].concat())?;
    let time = table.column(&any_time)?;
    let micros_per_unit = if table.find(MILLIS)?.is_some() {
        MICROS_PER_MILLI
    } else {
        1.0
    };
    // A layer with a window runs the same kernel on a shorter context.
    let mut shard = shard.clone();
    shard.model.sliding_window = None;
    table.rows(|row| {
        let micros = micros_per_unit * row.number(time)?;
        if !(MIN_MICROS..=MAX_MICROS).contains(&micros) {
            return Err(row.error(
                time,
                "is not the time of one call; correct it, or the unit in its column's name",
            ));
        }
        Ok(OperationTiming::new(
            operation_of(row, operation, &shard)?,
            micros,
        ))
    })
}

/// There is at least one of `timings`.
pub(super) fn warn_if_far_off(timings: &[OperationTiming], shard: &Shard, scenario: &Scenario) {
    let mut cost = CostModel::new(
        shard,
        scenario.engine(),
        Arc::new(scenario.profile().clone()),
    );
    let ratio = |timing: &OperationTiming| timing.micros / cost.operation_micros(&timing.operation);
    let mut ratios = Vec::from_iter(timings.iter().map(ratio));
    ratios.sort_by(f64::total_cmp);
    let median = percentile(&ratios, 0.5);
    if median.max(median.recip()) > MAX_LIKELY_RATIO {
        tracing::warn!(
            "the times are {median:.3} times the profile's; check their unit, and that each is of one layer on one GPU"
        );
    }
}

/// `None` if the table has no such column.
fn optional_count(row: &CsvRow, names: &[&str], max: u32) -> Result<Option<u32>> {
    let Some(column) = row.table.find(names)? else {
        return Ok(None);
    };
    let count = row.integer(column)?;
    if !(1..=max).contains(&count) {
        return Err(row.error(
            column,
            &format!("must be from 1 to {max}; correct or remove the row"),
        ));
    }
    Ok(Some(count))
}

fn operation_of(row: &CsvRow, operation: TimedOperation, shard: &Shard) -> Result<Operation> {
    let count = |names, max| Ok::<_, Error>(optional_count(row, names, max)?.unwrap_or(1));
    let batch_size = count(BATCH, MAX_BATCH_SIZE)?;
    let length = |names| count(names, MAX_SIZE.min(MAX_BATCH_TOKENS / batch_size));
    let decode = |start| Chunk { start, tokens: 1 };
    let each_request = match operation {
        TimedOperation::Gemm => {
            let gemm = Op::Gemm {
                m: count(TOKENS, MAX_SIZE)?,
                n: count(OUTPUTS, MAX_SIZE)? as usize,
                k: count(INPUTS, MAX_SIZE)? as usize,
                weights: shard.model.formats.attention,
            };
            return Ok(gemm.into());
        }
        TimedOperation::AllReduce => {
            let ranks = optional_count(row, RANKS, MAX_BATCH_SIZE)?
                .map_or(shard.ranks, |ranks| ranks as usize);
            if ranks == 1 {
                return Err(Error::malformed(
                    "an all-reduce takes several GPUs; set engine.tensor_parallel_size, or add a column `ranks`",
                ));
            }
            let bytes = Bytes(count(BYTES, u32::MAX)?.into());
            return Ok(Op::AllReduce { bytes, ranks }.into());
        }
        TimedOperation::Moe | TimedOperation::GdnDecode => decode(1),
        TimedOperation::AttentionDecode => decode(length(CONTEXT)?),
        TimedOperation::AttentionPrefill | TimedOperation::GdnPrefill => Chunk {
            start: 0,
            tokens: length(PROMPT)?.max(2),
        },
    };
    let mut step = StepShape::default();
    for _ in 0..batch_size {
        step.push(each_request, 1);
    }
    let mut operations = shard
        .step_operations(&step)
        .into_iter()
        .map(|(each, _)| each);
    let Some(mut found) = operations.find(|each| operation.is_kind_of(each.nearest_op())) else {
        return Err(Error::setting(
            "model.name",
            "the scenario's model has no such operation; name the model that was timed",
        ));
    };
    if let Operation::Op(Op::Experts { tokens, .. }) = &mut found {
        *tokens = count(TOKENS, MAX_SIZE)?;
    }
    Ok(found)
}
