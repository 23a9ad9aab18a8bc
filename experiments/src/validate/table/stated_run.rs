//! From what a row says of its run to a scenario.

use twinfer_model::{EngineVersion, Preset};

use super::cells::Cells;
use super::releases;
use crate::error::{Error, Result};
use crate::scenario::{Document, flags};
use crate::validate::labels;

/// The first release of vLLM that schedules asynchronously by default.
const VLLM_FIRST_ASYNC: EngineVersion = EngineVersion::new(0, 14, 0);
/// NVIDIA's runs of earlier releases of SGLang show prefills that were not mixed with decodes.
const SGLANG_FIRST_MIXED: EngineVersion = EngineVersion::new(0, 5, 6);
/// What NVIDIA's launcher adds to a prompt and the concurrency, to get its token budget.
const NVIDIA_BUDGET_MARGIN: u32 = 1500;

/// What a row's `notes` say if its requests did not come at random times.
const EVEN_ARRIVALS: &str = "evenly spaced";

// What is assumed where a row is silent.
const CONTEXT_MARGIN: u32 = 20;
const PROMPTS_PER_CLIENT: u32 = 10;
const OPEN_LOOP_CONCURRENCY: u32 = 512;

const PARALLEL_SIZES: [&str; 3] = [
    "tensor_parallel_size",
    "data_parallel_size",
    "pipeline_parallel_size",
];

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

/// What a row says of how its run was set up. Its numbers have been read; its words are read as they are needed.
pub(super) struct StatedRun<'a> {
    cells: &'a Cells<'a>,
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
    version: Option<EngineVersion>,
    drafts: Option<u32>,
    acceptance_length: Option<f64>,
    distinct_prompts: Option<u32>,
    has_prefix_cache: Option<bool>,
}

impl<'a> StatedRun<'a> {
    pub(super) fn read(cells: &'a Cells<'a>) -> Result<Self> {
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
            version: releases::engine_version(cells)?,
            drafts: cells.count("mtp_tokens")?,
            acceptance_length: cells.positive("accept_length")?,
            distinct_prompts: cells.count("distinct_prompts")?,
            has_prefix_cache: cells.switch("enable_prefix_caching")?,
        })
    }

    /// The run's scenario, and the flags that have no effect on it.
    pub(super) fn settings(&self) -> Result<(Document, Vec<String>)> {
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
        self.set_replicas(&mut settings)?;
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

    fn set_engine(&self, settings: &mut Document) -> Result<()> {
        let (preset, is_async) = match (self.cells.word("engine")?.as_str(), self.version) {
            ("sglang", _) => (Preset::Sglang, true),
            (_, None) => (Preset::Vllm026, true),
            (_, Some(version)) => (Preset::of_vllm(version), version >= VLLM_FIRST_ASYNC),
        };
        settings.insert("engine", "preset", preset.to_string());
        settings.insert("engine", "async_scheduling", is_async);
        if let Some(version) = self.version {
            settings.insert("engine", "version", version.to_string());
        }
        if let Some(is_on) = self.has_prefix_cache {
            settings.insert("engine", "enable_prefix_caching", is_on);
        }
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
        let in_label = labels::mtp_drafts(&self.cells.word("spec_decode")?);
        if let Some(drafts) = self.drafts.or(in_label) {
            settings.insert("engine", "num_speculative_tokens", drafts);
        }
        if let Some(length) = self.acceptance_length {
            settings.insert("engine", "synthetic_acceptance_length", length);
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
        }
        if let Some(size @ 2..) = self.expert_parallel_size {
            let section = if is_disaggregated { "decode" } else { "engine" };
            settings.insert(section, "expert_parallel_size", size);
        }
        Ok(())
    }

    /// The flags may give the parallel sizes, so this comes after them.
    fn set_replicas(&self, settings: &mut Document) -> Result<()> {
        let Some(gpus) = self.num_gpus else {
            return Ok(());
        };
        if self.is_disaggregated()? {
            return Ok(());
        }
        let size = |key: &str| {
            settings
                .get("engine", key)
                .and_then(toml::Value::as_integer)
        };
        let sizes = PARALLEL_SIZES.map(|key| size(key).unwrap_or(1).max(1));
        let gpus_per_replica = sizes.into_iter().fold(1, i64::saturating_mul);
        let replicas = i64::from(gpus) / gpus_per_replica;
        settings.insert("engine", "replicas", replicas.max(1));
        Ok(())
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
        if let Some((prompts @ 1.., length)) = self.distinct_prompts.zip(self.input_len) {
            settings.insert("workload", "prefix_len", length);
            settings.insert("workload", "num_prefixes", prompts);
        }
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
        } else if self.version >= Some(SGLANG_FIRST_MIXED) {
            format!("--enable-mixed-chunk --chunked-prefill-size {budget}")
        } else {
            String::new()
        })
    }
}
