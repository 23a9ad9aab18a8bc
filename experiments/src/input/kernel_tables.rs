//! Kernel times in the layout of NVIDIA's aiconfigurator: one GPU's folder of `<op>_<engine>-<version>.csv` files.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use twinfer_model::{Bytes, Dtype, Gdn, Heads, Op, Ragged, WeightFormat};
use twinfer_scheduler::{Chunk, Config};
use twinfer_sim::Timing;

use super::files::{MAX_DATA_MIB, list_folder, read_text};
use super::table::{CsvRow, CsvTable};
use crate::error::{Error, Locate, Result};

/// Of the synthetic routings in the tables, the mildly skewed one.
const ROUTING: &str = "power_law_1.01";
const DEEPEP: &str = "deepep";
const MICROS_PER_MILLI: f64 = 1e3;

// Limits that keep a damaged table from overflowing a shape.
const PLAUSIBLE_MICROS: Range<f64> = 1e-3..1e12;
const MAX_DIMENSION: u32 = 1 << 20;
const MAX_BATCH_SIZE: u32 = 1 << 14;
const MAX_BATCH_TOKENS: u32 = u32::MAX / 2;

/// Reads the operation of one row; `None` if it is of a kind that is not modelled.
type OpReader = fn(&Cells) -> Result<Option<Op>>;

/// By how the file's name begins.
const READERS: [(&str, OpReader); 7] = [
    ("gemm_", gemm),
    ("moe_", experts),
    ("attn_context_", attention_prefill),
    ("attn_generation_", attention_decode),
    ("gdn_", gdn),
    ("custom_allreduce_", all_reduce),
    ("nccl", nccl),
];

/// The measurements of a folder.
#[derive(Default)]
pub(crate) struct KernelTables {
    pub(crate) by_engine: BTreeMap<String, Vec<Timing>>,
    /// The files that gave some.
    pub(crate) files: Vec<String>,
}

impl KernelTables {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let mut tables = Self::default();
        for path in list_folder(folder)? {
            let name = path.file_name().unwrap_or_default();
            let name = name.to_string_lossy().to_lowercase();
            let timings = read_file(&path, &name).at(path.display())?;
            if !timings.is_empty() {
                let engine = engine_of(&name).into();
                tables.by_engine.entry(engine).or_default().extend(timings);
                tables.files.push(name);
            }
        }
        if tables.files.is_empty() {
            return Err(Error::malformed(format!(
                "{} has no kernel tables; name one GPU's folder, with files such as gemm_vllm-0.24.0.csv",
                folder.display()
            )));
        }
        tables.prefer_deepep();
        Ok(tables)
    }

    /// Engines exchange tokens with DeepEP where it runs, and its times are the smoother.
    fn prefer_deepep(&mut self) {
        if !self.by_engine.contains_key(DEEPEP) {
            return;
        }
        for (engine, timings) in &mut self.by_engine {
            if engine != DEEPEP {
                timings.retain(|timing| !matches!(timing.op, Op::AllToAll { .. }));
            }
        }
    }
}

fn engine_of(file_name: &str) -> &str {
    if file_name.starts_with(DEEPEP) {
        return DEEPEP;
    }
    let before_version = file_name.split(['-', '.']).next().unwrap_or_default();
    before_version.rsplit('_').next().unwrap_or_default()
}

/// No timings for a file that is not a table of a known kind.
fn read_file(path: &Path, name: &str) -> Result<Vec<Timing>> {
    // `moe_a2a` was timed with the host's launches, which a captured step does not have.
    if !name.ends_with(".csv") || name.starts_with("moe_a2a") {
        return Ok(Vec::new());
    }
    if name.starts_with("deepep_ll") {
        return read_rows(path, "dispatch_avg_t_us", deepep_exchanges);
    }
    let Some((_, read_op)) = READERS.iter().find(|(start, _)| name.starts_with(start)) else {
        return Ok(Vec::new());
    };
    read_rows(path, "latency_ms", |row| {
        let micros = row.micros("latency_ms", MICROS_PER_MILLI)?;
        Ok(Vec::from_iter(
            read_op(row)?.map(|op| Timing { op, micros }),
        ))
    })
}

fn read_rows(
    path: &Path,
    time_column: &str,
    read: impl Fn(&Cells) -> Result<Vec<Timing>>,
) -> Result<Vec<Timing>> {
    let text = read_text(path, MAX_DATA_MIB)?;
    let table = CsvTable::new(&text, &[&[time_column]])?;
    Ok(table.rows(|row| read(&Cells(row)))?.concat())
}

/// A row's cells by name. Every one must be there.
struct Cells<'a>(&'a CsvRow<'a>);

/// Requests that all have the same length.
struct UniformBatch {
    sequences: u32,
    length: u32,
}

impl Cells<'_> {
    fn word(&self, name: &str) -> Result<String> {
        let column = self.0.table.column(&[name])?;
        Ok(self.0.text(column).to_lowercase())
    }

    fn micros(&self, name: &str, micros_per_unit: f64) -> Result<f64> {
        let column = self.0.table.column(&[name])?;
        let micros = self.0.number(column)? * micros_per_unit;
        if !PLAUSIBLE_MICROS.contains(&micros) {
            let problem = "is not a time above 0; correct or remove the row";
            return Err(self.0.error(column, problem));
        }
        Ok(micros)
    }

    fn count_up_to(&self, name: &str, max: u32) -> Result<u32> {
        let column = self.0.table.column(&[name])?;
        let count = self.0.integer(column)?;
        if !(1..=max).contains(&count) {
            let problem = format!("must be from 1 to {max}; correct or remove the row");
            return Err(self.0.error(column, &problem));
        }
        Ok(count)
    }

    fn count(&self, name: &str) -> Result<u32> {
        self.count_up_to(name, MAX_DIMENSION)
    }

    fn size(&self, name: &str) -> Result<usize> {
        Ok(self.count(name)? as usize)
    }

    fn batch(&self, length_column: &str) -> Result<UniformBatch> {
        let sequences = self.count_up_to("batch_size", MAX_BATCH_SIZE)?;
        let max_length = Config::MAX_TOKENS.min(MAX_BATCH_TOKENS / sequences);
        let length = self.count_up_to(length_column, max_length)?;
        Ok(UniformBatch { sequences, length })
    }

    /// The tables count a message in 16-bit numbers.
    fn message_bytes(&self) -> Result<Bytes> {
        Ok(Dtype::Bf16.size() * self.count_up_to("message_size", u32::MAX)? as usize)
    }

    fn weight_format(&self, name: &str) -> Result<Option<WeightFormat>> {
        Ok(match self.word(name)?.as_str() {
            "bfloat16" | "float16" => Some(WeightFormat::Bf16),
            "fp8" => Some(WeightFormat::Fp8),
            "fp8_block" => Some(WeightFormat::Fp8Block),
            "nvfp4" => Some(WeightFormat::Nvfp4),
            _ => None,
        })
    }

    fn heads(&self) -> Result<Heads> {
        Ok(Heads {
            query: self.size("num_heads")?,
            kv: self.size("num_key_value_heads")?,
            dim: self.size("head_dim")?,
        })
    }

    fn kv_cache_dtype(&self) -> Result<Dtype> {
        let is_fp8 = self.word("kv_cache_dtype")?.starts_with("fp8");
        Ok(if is_fp8 { Dtype::E4m3 } else { Dtype::Bf16 })
    }
}

fn gemm(row: &Cells) -> Result<Option<Op>> {
    let m = row.count("m")?;
    let n = row.size("n")?;
    let k = row.size("k")?;
    let format = row.weight_format("gemm_dtype")?;
    Ok(format.map(|weights| Op::Gemm { m, n, k, weights }))
}

fn experts(row: &Cells) -> Result<Option<Op>> {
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

fn attention_prefill(row: &Cells) -> Result<Option<Op>> {
    let UniformBatch { sequences, length } = row.batch("isl")?;
    let prompt = Chunk {
        start: 0,
        tokens: length,
    };
    Ok(Some(Op::AttentionPrefill {
        heads: row.heads()?,
        cache: row.kv_cache_dtype()?,
        batch: Ragged::of(std::iter::repeat_n(prompt, sequences as usize)),
    }))
}

fn attention_decode(row: &Cells) -> Result<Option<Op>> {
    let UniformBatch { sequences, length } = row.batch("step")?;
    let next_token = Chunk {
        start: length,
        tokens: 1,
    };
    Ok(Some(Op::AttentionDecode {
        heads: row.heads()?,
        cache: row.kv_cache_dtype()?,
        batch: Ragged::of(std::iter::repeat_n(next_token, sequences as usize)),
    }))
}

fn gdn(row: &Cells) -> Result<Option<Op>> {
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
        "fused_recurrent_packed_decode" => Some(Op::GdnDecode {
            gdn,
            state,
            sequences,
            tokens,
        }),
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
fn all_reduce(row: &Cells) -> Result<Option<Op>> {
    let bytes = row.message_bytes()?;
    let ranks = row.size("num_gpus")?;
    let is_in_graph = row.word("backend")?.ends_with("_graph");
    Ok(is_in_graph.then_some(Op::AllReduce { bytes, ranks }))
}

fn nccl(row: &Cells) -> Result<Option<Op>> {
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
fn deepep_exchanges(row: &Cells) -> Result<Vec<Timing>> {
    let numbers = row.size("num_token")? * row.size("num_topk")? * row.size("hidden_size")?;
    if row.count("node_num")? != 1 {
        return Ok(Vec::new());
    }
    let exchange = |column: &str, dtype: Dtype| {
        let bytes = dtype.size() * numbers;
        Ok::<_, Error>(Timing {
            op: Op::AllToAll { bytes, ranks: 2 },
            micros: row.micros(column, 1.0)?,
        })
    };
    Ok(vec![
        exchange("dispatch_avg_t_us", Dtype::E4m3)?,
        exchange("combine_avg_t_us", Dtype::Bf16)?,
    ])
}
