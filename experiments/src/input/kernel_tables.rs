//! Kernel times in the layout of NVIDIA's aiconfigurator: one GPU's folder of `<op>_<engine>-<version>.csv` files.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use twinfer_model::{Bytes, Dtype, Gdn, Heads, Op, Ragged, WeightFormat};
use twinfer_scheduler::{Chunk, Config};
use twinfer_sim::Timing;

use super::{DATA_MIB, Row, Sheet, read_text};

/// Of the synthetic routings in the tables, the mildly skewed one.
const ROUTING: &str = "power_law_1.01";

/// The measurements of a folder.
#[derive(Default)]
pub(crate) struct KernelTables {
    pub(crate) by_engine: BTreeMap<String, Vec<Timing>>,
    /// The files that gave some.
    pub(crate) files: Vec<String>,
}

/// A row's cells by name.
struct Cells<'a>(&'a Sheet<'a>, &'a Row<'a>);

type Reader = fn(&Cells) -> Result<Option<Op>>;

const READERS: [(&str, Reader); 7] = [
    ("gemm_", gemm),
    ("moe_", experts),
    ("attn_context_", attention_prefill),
    ("attn_generation_", attention_decode),
    ("gdn_", gdn),
    ("custom_allreduce_", all_reduce),
    ("nccl", nccl),
];

impl KernelTables {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let listing = folder
            .read_dir()
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<_> =
            listing.with_context(|| format!("cannot read the folder {}", folder.display()))?;
        paths.sort();
        let mut tables = Self::default();
        for path in paths {
            let name = path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .to_lowercase();
            let reader = READERS.iter().find(|(start, _)| name.starts_with(start));
            let timings = match reader {
                // These were timed with the host's launches, which a captured step does not have.
                _ if !name.ends_with(".csv") || name.starts_with("moe_a2a") => continue,
                Some(&(_, reader)) => read_file(&path, reader),
                None if name.starts_with("deepep_ll") => read_exchanges(&path),
                None => continue,
            };
            let timings = timings.with_context(|| path.display().to_string())?;
            let engine = name
                .split(['-', '.'])
                .next()
                .and_then(|stem| stem.rsplit('_').next())
                .unwrap_or_default();
            let engine = if name.starts_with("deepep") {
                "deepep"
            } else {
                engine
            };
            if !timings.is_empty() {
                tables
                    .by_engine
                    .entry(engine.into())
                    .or_default()
                    .extend(timings);
                tables.files.push(name);
            }
        }
        // Engines exchange tokens with DeepEP where it runs, and its times are the smoother.
        if tables.by_engine.contains_key("deepep") {
            let others = tables
                .by_engine
                .iter_mut()
                .filter(|(engine, _)| *engine != "deepep");
            others.for_each(|(_, timings)| {
                timings.retain(|timing| !matches!(timing.op, Op::AllToAll { .. }))
            });
        }
        ensure!(
            !tables.files.is_empty(),
            "{} has no kernel tables; name one GPU's folder, with files such as gemm_vllm-0.24.0.csv",
            folder.display()
        );
        Ok(tables)
    }
}

fn read_file(path: &Path, reader: Reader) -> Result<Vec<Timing>> {
    let text = read_text(path, DATA_MIB)?;
    let sheet = Sheet::new(&text, &[&["latency_ms"]])?;
    let rows = sheet.rows(|row| {
        let cells = Cells(&sheet, row);
        let micros = cells.micros("latency_ms", 1e3)?;
        Ok(reader(&cells)?.map(|op| Timing { op, micros }))
    })?;
    Ok(rows.into_iter().flatten().collect())
}

/// DeepEP's low-latency kernels send a copy to each of a token's experts: out in FP8, and back in 16 bits.
fn read_exchanges(path: &Path) -> Result<Vec<Timing>> {
    let text = read_text(path, DATA_MIB)?;
    let sheet = Sheet::new(&text, &[&["dispatch_avg_t_us"]])?;
    let rows = sheet.rows(|row| {
        let cells = Cells(&sheet, row);
        let numbers = Bytes(1)
            * cells.size("num_token")?
            * cells.size("num_topk")?
            * cells.size("hidden_size")?;
        let timing = |name: &str, bytes| {
            Ok(Timing {
                op: Op::AllToAll { bytes, ranks: 2 },
                micros: cells.micros(name, 1.0)?,
            })
        };
        let both = [
            timing("dispatch_avg_t_us", numbers),
            timing("combine_avg_t_us", numbers * 2),
        ];
        let within_node = cells.count("node_num")? == 1;
        both.into_iter()
            .filter(|_| within_node)
            .collect::<Result<Vec<_>>>()
    })?;
    Ok(rows.concat())
}

impl Cells<'_> {
    fn word(&self, name: &str) -> Result<String> {
        Ok(self.1.text(self.0.column(&[name])?).to_lowercase())
    }

    fn micros(&self, name: &str, unit: f64) -> Result<f64> {
        let column = self.0.column(&[name])?;
        let micros = self.1.number(column)? * unit;
        ensure!(
            (1e-3..1e12).contains(&micros),
            self.1
                .error(column, "is not a time above 0; correct or remove the row")
        );
        Ok(micros)
    }

    fn within(&self, name: &str, most: u32) -> Result<u32> {
        let column = self.0.column(&[name])?;
        let error = || {
            self.1.error(
                column,
                &format!("must be from 1 to {most}; correct or remove the row"),
            )
        };
        Some(self.1.integer(column)?)
            .filter(|count| (1..=most).contains(count))
            .ok_or_else(error)
    }

    fn count(&self, name: &str) -> Result<u32> {
        self.within(name, 1 << 20)
    }

    fn size(&self, name: &str) -> Result<usize> {
        Ok(self.count(name)? as usize)
    }

    /// Requests, and the tokens of each.
    fn batch(&self, length: &str) -> Result<(u32, u32)> {
        let sequences = self.within("batch_size", 1 << 14)?;
        Ok((
            sequences,
            self.within(length, Config::MAX_TOKENS.min(u32::MAX / 2 / sequences))?,
        ))
    }

    /// Message sizes count 16-bit numbers.
    fn message(&self) -> Result<(Bytes, usize)> {
        Ok((
            Bytes(2) * self.within("message_size", u32::MAX)? as usize,
            self.size("num_gpus")?,
        ))
    }

    fn weights(&self, name: &str) -> Result<Option<WeightFormat>> {
        Ok(match self.word(name)?.as_str() {
            "bfloat16" | "float16" => Some(WeightFormat::Bf16),
            "fp8" => Some(WeightFormat::Fp8),
            "fp8_block" => Some(WeightFormat::Fp8Block),
            "nvfp4" => Some(WeightFormat::Nvfp4),
            _ => None,
        })
    }

    fn attention(&self) -> Result<(Heads, Dtype)> {
        let heads = Heads {
            query: self.size("num_heads")?,
            kv: self.size("num_key_value_heads")?,
            dim: self.size("head_dim")?,
        };
        Ok((
            heads,
            if self.word("kv_cache_dtype")?.starts_with("fp8") {
                Dtype::E4m3
            } else {
                Dtype::Bf16
            },
        ))
    }
}

fn gemm(row: &Cells) -> Result<Option<Op>> {
    let (m, n, k) = (row.count("m")?, row.size("n")?, row.size("k")?);
    Ok(row
        .weights("gemm_dtype")?
        .map(|weights| Op::Gemm { m, n, k, weights }))
}

fn experts(row: &Cells) -> Result<Option<Op>> {
    let (tokens, hidden, experts) = (
        row.count("num_tokens")?,
        row.size("hidden_size")?,
        row.count("num_experts")?,
    );
    let (top_k, experts) = (row.within("topk", experts)? as usize, experts as usize);
    let width = row.size("inter_size")?.div_ceil(row.size("moe_tp_size")?);
    let (wanted, sets) = (
        row.word("distribution")? == ROUTING,
        row.size("moe_ep_size")?,
    );
    Ok(row
        .weights("moe_dtype")?
        .filter(|_| wanted)
        .map(|weights| Op::Experts {
            tokens,
            hidden,
            width,
            experts,
            sets,
            top_k,
            weights,
        }))
}

fn attention_prefill(row: &Cells) -> Result<Option<Op>> {
    let ((heads, cache), (sequences, tokens)) = (row.attention()?, row.batch("isl")?);
    let batch = Ragged::of((0..sequences).map(|_| Chunk { start: 0, tokens }));
    Ok(Some(Op::AttentionPrefill {
        heads,
        cache,
        batch,
    }))
}

fn attention_decode(row: &Cells) -> Result<Option<Op>> {
    let ((heads, cache), (sequences, start)) = (row.attention()?, row.batch("step")?);
    let batch = Ragged::of((0..sequences).map(|_| Chunk { start, tokens: 1 }));
    Ok(Some(Op::AttentionDecode {
        heads,
        cache,
        batch,
    }))
}

/// The collectors keep the state in float32.
fn gdn(row: &Cells) -> Result<Option<Op>> {
    let gdn = Gdn {
        key_heads: row.size("num_k_heads")?,
        value_heads: row.size("num_v_heads")?,
        key_dim: row.size("head_k_dim")?,
        value_dim: row.size("head_v_dim")?,
        conv_kernel: row.size("d_conv")?,
    };
    let (kernel, (sequences, longest), state) =
        (row.word("kernel")?, row.batch("seq_len")?, Dtype::F32);
    let tokens = sequences * longest;
    Ok(match kernel.as_str() {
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
        _ => kernel.starts_with("chunk_gdr").then_some(Op::GdnPrefill {
            gdn,
            state,
            sequences,
            tokens,
            longest,
        }),
    })
}

/// Rows timed outside a graph include the launch, which the engine's overheads cover.
fn all_reduce(row: &Cells) -> Result<Option<Op>> {
    let (bytes, ranks) = row.message()?;
    Ok(row
        .word("backend")?
        .ends_with("_graph")
        .then_some(Op::AllReduce { bytes, ranks }))
}

fn nccl(row: &Cells) -> Result<Option<Op>> {
    let (bytes, ranks) = row.message()?;
    Ok(
        match (
            row.word("op_name")?.as_str(),
            row.word("nccl_dtype")?.as_str(),
        ) {
            ("all_gather", "half") => Some(Op::AllGather { bytes, ranks }),
            ("alltoall", "half") if ranks > 2 => Some(Op::AllToAll { bytes, ranks }),
            _ => None,
        },
    )
}
