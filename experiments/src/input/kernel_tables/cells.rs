//! The cells of a kernel table's row, as sizes, formats and times.

use std::ops::Range;

use twinfer_model::{Bytes, Dtype, Heads, WeightFormat};
use twinfer_scheduler::{Chunk, Config};

use crate::error::Result;
use crate::input::table::CsvRow;

const MICROS_PER_MILLI: f64 = 1e3;

// Limits that keep a damaged table from overflowing a shape.
const PLAUSIBLE_MICROS: Range<f64> = 1e-3..1e12;
const MAX_DIMENSION: u32 = 1 << 20;
const MAX_BATCH_SIZE: u32 = 1 << 14;
const MAX_BATCH_TOKENS: u32 = u32::MAX / 2;

/// A row's cells by name. Every one must be there.
pub(super) struct Cells<'a>(pub(super) &'a CsvRow<'a>);

/// Requests that all have the same length.
pub(super) struct UniformBatch {
    pub(super) sequences: u32,
    pub(super) length: u32,
}

impl UniformBatch {
    /// Each request's whole prompt.
    pub(super) fn prompts(&self) -> impl Iterator<Item = Chunk> + use<> {
        self.each(Chunk {
            start: 0,
            tokens: self.length,
        })
    }

    /// The token after each request's cached ones.
    pub(super) fn next_tokens(&self) -> impl Iterator<Item = Chunk> + use<> {
        self.each(Chunk {
            start: self.length,
            tokens: 1,
        })
    }

    /// Each request's last token.
    pub(super) fn last_tokens(&self) -> impl Iterator<Item = Chunk> + use<> {
        self.each(Chunk {
            start: self.length - 1,
            tokens: 1,
        })
    }

    fn each(&self, chunk: Chunk) -> impl Iterator<Item = Chunk> + use<> {
        std::iter::repeat_n(chunk, self.sequences as usize)
    }
}

impl Cells<'_> {
    pub(super) fn word(&self, name: &str) -> Result<String> {
        let column = self.0.table.column(&[name])?;
        Ok(self.0.text(column).to_lowercase())
    }

    pub(super) fn micros(&self, name: &str, micros_per_unit: f64) -> Result<f64> {
        let column = self.0.table.column(&[name])?;
        let micros = self.0.number(column)? * micros_per_unit;
        if !PLAUSIBLE_MICROS.contains(&micros) {
            let problem = "is not a time above 0; correct or remove the row";
            return Err(self.0.error(column, problem));
        }
        Ok(micros)
    }

    pub(super) fn count_up_to(&self, name: &str, max: u32) -> Result<u32> {
        let column = self.0.table.column(&[name])?;
        let count = self.0.integer(column)?;
        if !(1..=max).contains(&count) {
            let problem = format!("must be from 1 to {max}; correct or remove the row");
            return Err(self.0.error(column, &problem));
        }
        Ok(count)
    }

    pub(super) fn count(&self, name: &str) -> Result<u32> {
        self.count_up_to(name, MAX_DIMENSION)
    }

    pub(super) fn size(&self, name: &str) -> Result<usize> {
        Ok(self.count(name)? as usize)
    }

    pub(super) fn batch(&self, length_column: &str) -> Result<UniformBatch> {
        let sequences = self.count_up_to("batch_size", MAX_BATCH_SIZE)?;
        let max_length = Config::MAX_TOKENS.min(MAX_BATCH_TOKENS / sequences);
        let length = self.count_up_to(length_column, max_length)?;
        Ok(UniformBatch { sequences, length })
    }

    /// The tables count a message in 16-bit numbers.
    pub(super) fn message_bytes(&self) -> Result<Bytes> {
        Ok(Dtype::Bf16.size() * self.count_up_to("message_size", u32::MAX)? as usize)
    }

    pub(super) fn weight_format(&self, name: &str) -> Result<Option<WeightFormat>> {
        Ok(match self.word(name)?.as_str() {
            "bfloat16" | "float16" => Some(WeightFormat::Bf16),
            "fp8" => Some(WeightFormat::Fp8),
            "fp8_block" => Some(WeightFormat::Fp8Block),
            "nvfp4" => Some(WeightFormat::Nvfp4),
            "int4_wo" => Some(WeightFormat::Int4),
            "w4a16_mxfp4" => Some(WeightFormat::Mxfp4),
            _ => None,
        })
    }

    /// `None` if the table has no such column, or the row has 0 there.
    pub(super) fn window(&self) -> Result<Option<u32>> {
        let Some(column) = self.0.table.find(&["window_size"])? else {
            return Ok(None);
        };
        let tokens = self.0.integer(column)?;
        Ok((tokens > 0).then_some(tokens))
    }

    /// The row's `latency_ms`.
    pub(super) fn latency_micros(&self) -> Result<f64> {
        self.micros("latency_ms", MICROS_PER_MILLI)
    }

    pub(super) fn heads(&self) -> Result<Heads> {
        Ok(Heads {
            query: self.size("num_heads")?,
            kv: self.size("num_key_value_heads")?,
            dim: self.size("head_dim")?,
        })
    }

    pub(super) fn kv_cache_dtype(&self) -> Result<Dtype> {
        let is_fp8 = self.word("kv_cache_dtype")?.starts_with("fp8");
        Ok(if is_fp8 { Dtype::E4m3 } else { Dtype::Bf16 })
    }
}
