//! A table of measured runs, a row each. docs/accuracy.md lists the columns, and what is assumed of an empty one.

use super::labels::{self, LABEL_COLUMNS, Label};
use super::measurement::{Figure, Measurement, RowId, Statistic};
use crate::error::{Error, Result};
use crate::input::{CsvRow, CsvTable};
use crate::scenario::{Document, flags};

/// The first release of vLLM that schedules asynchronously by default.
const VLLM_FIRST_ASYNC: [u32; 2] = [0, 14];
/// The first that the preset `vllm` stands for.
const VLLM_FIRST_CURRENT: [u32; 2] = [0, 31];
/// NVIDIA's runs of earlier releases of SGLang show prefills that were not mixed with decodes.
const SGLANG_FIRST_MIXED: [u32; 3] = [0, 5, 6];
/// What NVIDIA's launcher adds to a prompt and the concurrency, to get its token budget.
const NVIDIA_BUDGET_MARGIN: u32 = 1500;

/// What a row's `notes` say if its requests did not come at random times.
const EVEN_ARRIVALS: &str = "evenly spaced";

// What is assumed where a row is silent.
const CONTEXT_MARGIN: u32 = 20;
const PROMPTS_PER_CLIENT: u32 = 10;
const OPEN_LOOP_CONCURRENCY: u32 = 512;

/// Columns that set a key as they stand.
const COUNT_COLUMNS: [(&str, &str); 5] = [
    ("tp", "engine.tensor_parallel_size"),
    ("pp", "engine.pipeline_parallel_size"),
    ("dp", "engine.data_parallel_size"),
    ("num_prompts", "workload.num_prompts"),
    ("concurrency", "workload.max_concurrency"),
];
/// The same, in a row whose `mode` is disaggregated.
const DISAGGREGATED_COLUMNS: [(&str, &str); 5] = [
    ("decode_workers", "decode.replicas"),
    ("prefill_workers", "prefill.replicas"),
    ("prefill_tp", "prefill.tensor_parallel_size"),
    ("prefill_dp", "prefill.data_parallel_size"),
    ("prefill_pp", "prefill.pipeline_parallel_size"),
];

pub(super) fn read(text: &str) -> Result<Vec<Measurement>> {
    let table = CsvTable::new(
        text,
        &[&["model"], &["gpu"], &["engine"], &["isl"], &["osl"]],
    )?;
    let mut number = 0;
    let measurements = table.rows(|row| {
        number += 1;
        measurement(&OptionalCells(row), number)
    })?;
    if measurements.is_empty() {
        return Err(Error::malformed("it has no rows; add one"));
    }
    Ok(measurements)
}

/// A cell that cannot be read is an error in the file, where a run that cannot be simulated is only skipped.
fn measurement(cells: &OptionalCells, number: u64) -> Result<Measurement> {
    let id = match cells.text("id")? {
        "" => RowId::Number(number),
        text => text
            .parse()
            .map_or_else(|_| RowId::Text(text.into()), RowId::Number),
    };
    let run = StatedRun::read(cells)?;
    let unknown_label = unknown_label(cells)?;
    let stated = match &unknown_label {
        Some(label) => Err(label.reason.clone()),
        None => run.settings().map_err(|reason| reason.to_string()),
    };
    let (settings, unmodelled_flags) = match stated {
        Ok((settings, unmodelled)) => (Ok(settings), unmodelled),
        Err(reason) => (Err(reason), Vec::new()),
    };
    Ok(Measurement {
        id,
        settings,
        figures: figures(cells)?,
        unmodelled_flags,
        unknown_label,
    })
}

/// The first of the row's words that names nothing which is modelled. Its model and its GPU are looked up later.
fn unknown_label(cells: &OptionalCells) -> Result<Option<Label>> {
    for column in LABEL_COLUMNS {
        let label = cells.text(column)?;
        if let Some(reason) = labels::why_unknown(column, &label.to_lowercase()) {
            return Ok(Some(Label {
                column,
                text: label.into(),
                reason,
            }));
        }
    }
    Ok(None)
}

/// For each metric, the first of its columns that is filled in.
fn figures(cells: &OptionalCells) -> Result<Vec<Figure>> {
    let column = |name: &str, statistic: Statistic| -> Result<Option<Figure>> {
        Ok(cells
            .positive(name)?
            .map(|value| Figure { statistic, value }))
    };
    let ttft = column("ttft_mean_ms", Statistic::MEAN_TTFT)?;

    let mean_tpot = column("tpot_mean_ms", Statistic::MEAN_TPOT)?;
    let median_tpot = column("tpot_p50_ms", Statistic::MEDIAN_TPOT)?;
    let tpot_from_rate = cells.positive("tok_s_per_user")?.map(|rate| Figure {
        statistic: Statistic::MEDIAN_TPOT,
        value: 1e3 / rate,
    });
    let tpot = mean_tpot.or(median_tpot).or(tpot_from_rate);

    let total = column("total_tok_s_per_gpu", Statistic::TOTAL_TOKENS_PER_GPU)?;
    let output = column("output_tok_s_per_gpu", Statistic::OUTPUT_TOKENS_PER_GPU)?;
    Ok([ttft, tpot, total.or(output)]
        .into_iter()
        .flatten()
        .collect())
}

/// A row's cells by name. A column may be missing, and a cell empty.
struct OptionalCells<'a>(&'a CsvRow<'a>);

impl<'a> OptionalCells<'a> {
    fn filled(&self, name: &str) -> Result<Option<usize>> {
        Ok(self.0.filled(self.0.table.find(&[name])?))
    }

    fn has_column(&self, name: &str) -> Result<bool> {
        Ok(self.0.table.find(&[name])?.is_some())
    }

    fn text(&self, name: &str) -> Result<&'a str> {
        Ok(self.filled(name)?.map_or("", |column| self.0.text(column)))
    }

    fn word(&self, name: &str) -> Result<String> {
        Ok(self.text(name)?.to_lowercase())
    }

    fn count(&self, name: &str) -> Result<Option<u32>> {
        self.filled(name)?
            .map(|column| self.0.integer(column))
            .transpose()
    }

    fn positive(&self, name: &str) -> Result<Option<f64>> {
        let Some(column) = self.filled(name)? else {
            return Ok(None);
        };
        let number = self.0.number(column)?;
        if number <= 0.0 {
            let problem = "is not above 0; correct it, or leave the cell empty";
            return Err(self.0.error(column, problem));
        }
        Ok(Some(number))
    }

    /// The dotted keys that these columns set, with their values.
    fn keyed_counts(&self, columns: &[(&str, &'static str)]) -> Result<Vec<(&'static str, u32)>> {
        let mut counts = Vec::new();
        for &(name, key) in columns {
            if let Some(count) = self.count(name)? {
                counts.push((key, count));
            }
        }
        Ok(counts)
    }
}

/// What a row says of how its run was set up. Its numbers have been read; its words are read as they are needed.
struct StatedRun<'a> {
    cells: &'a OptionalCells<'a>,
    counts: Vec<(&'static str, u32)>,
    disaggregated_counts: Vec<(&'static str, u32)>,
    input_len: Option<u32>,
    output_len: Option<u32>,
    range_ratio: Option<f64>,
    request_rate: Option<f64>,
    concurrency: Option<u32>,
    num_gpus: Option<u32>,
    expert_parallel_size: Option<u32>,
    prefill_expert_parallel_size: Option<u32>,
}

impl<'a> StatedRun<'a> {
    fn read(cells: &'a OptionalCells<'a>) -> Result<Self> {
        Ok(Self {
            cells,
            counts: cells.keyed_counts(&COUNT_COLUMNS)?,
            disaggregated_counts: cells.keyed_counts(&DISAGGREGATED_COLUMNS)?,
            input_len: cells.count("isl")?,
            output_len: cells.count("osl")?,
            range_ratio: cells.positive("range_ratio")?,
            request_rate: cells.positive("request_rate")?,
            concurrency: cells.count("concurrency")?,
            num_gpus: cells.count("num_gpus")?,
            expert_parallel_size: cells.count("ep")?,
            prefill_expert_parallel_size: cells.count("prefill_ep")?,
        })
    }

    /// The run's scenario, and the flags that have no effect on it.
    fn settings(&self) -> Result<(Document, Vec<String>)> {
        if self.concurrency.is_none() && self.request_rate.is_none() {
            return Err(Error::malformed(
                "it states no concurrency and no request_rate",
            ));
        }
        let mut settings = Document::default();
        settings.insert("model", "name", self.cells.text("model")?);
        settings.insert("hardware", "gpu", self.cells.text("gpu")?);
        for &(key, count) in &self.counts {
            settings.insert_dotted(key, count)?;
        }
        self.set_engine(&mut settings)?;
        self.set_precision(&mut settings)?;
        self.set_drafts(&mut settings)?;
        self.set_layout(&mut settings)?;
        let context = self.set_workload(&mut settings)?;
        settings.insert("engine", "max_model_len", context);
        let unmodelled = self.apply_flags(context, &mut settings)?;
        Ok((settings, unmodelled))
    }

    fn is_disaggregated(&self) -> Result<bool> {
        Ok(self.cells.word("mode")?.starts_with("disagg"))
    }

    /// A table that has `prefill_flags` gives each side its own. In any other, `flags` are those of both sides.
    fn apply_flags(&self, context: u32, settings: &mut Document) -> Result<Vec<String>> {
        let engine = match self.cells.word("engine")?.as_str() {
            "sglang" => flags::Engine::Sglang,
            _ => flags::Engine::Vllm,
        };
        let flags = self.flags("flags", context)?;
        if !self.is_disaggregated()? || !self.cells.has_column("prefill_flags")? {
            return flags::apply(&flags, engine, "engine", settings);
        }
        let mut unmodelled = flags::apply(&flags, engine, "decode", settings)?;
        for flag in flags::apply(
            &self.flags("prefill_flags", context)?,
            engine,
            "prefill",
            settings,
        )? {
            if !unmodelled.contains(&flag) {
                unmodelled.push(flag);
            }
        }
        Ok(unmodelled)
    }

    /// The leading numbers of the engine's version.
    fn version(&self) -> Result<Vec<u32>> {
        let text = self.cells.word("engine_version")?;
        let parts = text.trim_start_matches('v').split('.');
        Ok(parts.map_while(|part| part.parse().ok()).collect())
    }

    fn set_engine(&self, settings: &mut Document) -> Result<()> {
        let version = self.version()?;
        let is_known = version.len() >= 2;
        let (preset, is_async) = match self.cells.word("engine")?.as_str() {
            "sglang" => ("sglang", true),
            _ if !is_known => ("vllm-0.26", true),
            _ if version[..] >= VLLM_FIRST_CURRENT[..] => ("vllm", true),
            _ => ("vllm-0.26", version[..] >= VLLM_FIRST_ASYNC[..]),
        };
        settings.insert("engine", "preset", preset);
        settings.insert("engine", "async_scheduling", is_async);
        // Random prompts share nothing.
        settings.insert("engine", "enable_prefix_caching", false);
        Ok(())
    }

    fn set_precision(&self, settings: &mut Document) -> Result<()> {
        let precision = self.cells.word("precision")?;
        let is_nvfp4 = ["fp4", "nvfp4"].contains(&precision.as_str());
        let stated = self.cells.word("kv_cache_dtype")?;
        let kv_cache_dtype = match stated.as_str() {
            // The published NVFP4 checkpoints state an FP8 cache.
            "" | "auto" if is_nvfp4 => "fp8",
            "" if precision == "fp8" => "fp8",
            "" => "auto",
            other => other,
        };
        settings.insert("engine", "kv_cache_dtype", kv_cache_dtype);
        if !precision.is_empty() {
            settings.insert("model", "quantization", precision);
        }
        Ok(())
    }

    fn set_drafts(&self, settings: &mut Document) -> Result<()> {
        if let Some(drafts) = labels::mtp_drafts(&self.cells.word("spec_decode")?) {
            settings.insert("engine", "num_speculative_tokens", drafts);
        }
        Ok(())
    }

    fn set_layout(&self, settings: &mut Document) -> Result<()> {
        let is_disaggregated = self.is_disaggregated()?;
        if is_disaggregated {
            for &(key, count) in &self.disaggregated_counts {
                settings.insert_dotted(key, count)?;
            }
            settings.insert_default("decode", "replicas", 1);
            settings.insert_default("prefill", "data_parallel_size", 1);
            if let Some(size @ 2..) = self.prefill_expert_parallel_size {
                settings.insert("prefill", "expert_parallel_size", size);
            }
        } else if let Some(gpus) = self.num_gpus {
            let replicas = gpus / self.gpus_per_replica();
            settings.insert("engine", "replicas", replicas.max(1));
        }
        if let Some(size @ 2..) = self.expert_parallel_size {
            let section = if is_disaggregated { "decode" } else { "engine" };
            settings.insert(section, "expert_parallel_size", size);
        }
        Ok(())
    }

    fn gpus_per_replica(&self) -> u32 {
        let sizes = self
            .counts
            .iter()
            .filter(|(key, _)| key.ends_with("parallel_size"));
        sizes
            .map(|&(_, size)| size.max(1))
            .fold(1, u32::saturating_mul)
    }

    /// Returns a context that holds the workload's requests.
    fn set_workload(&self, settings: &mut Document) -> Result<u32> {
        let mut context = CONTEXT_MARGIN;
        for (key, length) in [
            ("input_len", self.input_len),
            ("output_len", self.output_len),
        ] {
            let longest = length.ok_or_else(|| Error::malformed("it lacks isl or osl"))?;
            let shortest = (f64::from(longest) * self.range_ratio.unwrap_or(1.0)) as u32;
            settings.insert("workload", key, vec![shortest.max(1), longest]);
            context = context.saturating_add(longest);
        }
        settings.insert("workload", "prompts_per_client", PROMPTS_PER_CLIENT);
        if let Some(rate) = self.request_rate {
            settings.insert("workload", "request_rate", rate);
            if self.cells.word("notes")?.contains(EVEN_ARRIVALS) {
                settings.insert("workload", "burstiness", f64::INFINITY);
            }
        }
        Ok(context)
    }

    /// The server's flags, with the placeholders of a template filled in.
    fn flags(&self, column: &str, context: u32) -> Result<String> {
        let flags = match self.cells.text(column)? {
            "" => self.nvidia_launcher_flags()?,
            stated => stated.into(),
        };
        let concurrency = self.concurrency.unwrap_or(OPEN_LOOP_CONCURRENCY);
        Ok(flags
            .replace("<concurrency>", &concurrency.to_string())
            .replace("<isl+osl+20>", &context.to_string()))
    }

    /// NVIDIA's runs state no flags. These are what its launcher sets (aiconfigurator 0.12.0, `generator/rule_plugin`).
    fn nvidia_launcher_flags(&self) -> Result<String> {
        if !self.cells.word("source")?.contains("nvidia") {
            return Ok(String::new());
        }
        let budget = NVIDIA_BUDGET_MARGIN
            .saturating_add(self.input_len.unwrap_or(0))
            .saturating_add(self.concurrency.unwrap_or(0));
        Ok(if self.cells.word("engine")? == "vllm" {
            format!("--max-num-batched-tokens {budget}")
        } else if self.version()?[..] >= SGLANG_FIRST_MIXED[..] {
            format!("--enable-mixed-chunk --chunked-prefill-size {budget}")
        } else {
            String::new()
        })
    }
}
