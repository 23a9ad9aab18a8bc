//! A table of measured runs, a row each. docs/accuracy.md lists the columns, and what is assumed of an empty one.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::{Figure, Measurement, flags};
use crate::input::{Row, Sheet};
use crate::scenario::Source;

/// The first release of vLLM that schedules asynchronously by default, and the first that `vllm` stands for.
const VLLM_ASYNC: [u32; 2] = [0, 14];
const VLLM_CURRENT: [u32; 2] = [0, 31];
/// NVIDIA's runs of earlier releases of SGLang show prefills that were not mixed with decodes.
const SGLANG_GENERATED: [u32; 3] = [0, 5, 6];

struct Cells<'a>(&'a Sheet<'a>, &'a Row<'a>);

impl Cells<'_> {
    fn filled(&self, name: &str) -> Result<Option<usize>> {
        Ok(self.1.filled(self.0.find(&[name])?))
    }

    fn text(&self, name: &str) -> Result<&str> {
        Ok(self.filled(name)?.map_or("", |column| self.1.text(column)))
    }

    fn word(&self, name: &str) -> Result<String> {
        self.text(name).map(str::to_lowercase)
    }

    fn count(&self, name: &str) -> Result<Option<u32>> {
        self.filled(name)?
            .map(|column| self.1.integer(column))
            .transpose()
    }

    fn positive(&self, name: &str) -> Result<Option<f64>> {
        let Some(column) = self.filled(name)? else {
            return Ok(None);
        };
        let number = self.1.number(column)?;
        ensure!(
            number > 0.0,
            self.1.error(
                column,
                "is not above 0; correct it, or leave the cell empty"
            )
        );
        Ok(Some(number))
    }
}

pub(super) fn read(text: &str) -> Result<Vec<Measurement>> {
    let sheet = Sheet::new(
        text,
        &[&["model"], &["gpu"], &["engine"], &["isl"], &["osl"]],
    )?;
    let mut count = 0;
    let rows = sheet.rows(|row| {
        let (cells, mut unmodelled) = (Cells(&sheet, row), Vec::new());
        count += 1;
        let id = cells.text("id")?;
        let id = if id.is_empty() {
            count.into()
        } else {
            id.parse::<u64>()
                .map_or_else(|_| Value::from(id), Value::from)
        };
        // A cell that cannot be read is an error in the file, where a run that cannot be simulated is only skipped.
        let numbers = Numbers::read(&cells)?;
        let source = source(&cells, &numbers, &mut unmodelled);
        Ok(Measurement {
            id,
            figures: figures(&cells)?,
            source,
            unmodelled,
        })
    })?;
    ensure!(!rows.is_empty(), "it has no rows; add one");
    Ok(rows)
}

fn figures(cells: &Cells) -> Result<[Option<Figure>; 3]> {
    let first = |columns: &[(&str, &'static str)]| {
        let figures = columns
            .iter()
            .map(|&(name, key)| Ok(cells.positive(name)?.map(|value| Figure { key, value })));
        figures
            .collect::<Result<Vec<_>>>()
            .map(|figures| figures.into_iter().flatten().next())
    };
    let per_user = cells.positive("tok_s_per_user")?.map(|rate| Figure {
        key: "median_tpot_ms",
        value: 1e3 / rate,
    });
    Ok([
        first(&[("ttft_mean_ms", "mean_ttft_ms")])?,
        first(&[
            ("tpot_mean_ms", "mean_tpot_ms"),
            ("tpot_p50_ms", "median_tpot_ms"),
        ])?
        .or(per_user),
        first(&[
            ("total_tok_s_per_gpu", "total_token_throughput_per_gpu"),
            ("output_tok_s_per_gpu", "output_throughput_per_gpu"),
        ])?,
    ])
}

/// A row's numbers that describe the run.
struct Numbers {
    /// Each with the key that it sets.
    settings: Vec<(&'static str, Option<u32>)>,
    lengths: [Option<u32>; 2],
    range_ratio: Option<f64>,
    request_rate: Option<f64>,
    concurrency: Option<u32>,
    /// All of them, and those that experts are spread over.
    gpus: [Option<u32>; 2],
}

impl Numbers {
    fn read(cells: &Cells) -> Result<Self> {
        let columns = [
            ("tp", "engine.tensor_parallel_size"),
            ("pp", "engine.pipeline_parallel_size"),
            ("dp", "engine.data_parallel_size"),
            ("num_prompts", "workload.num_prompts"),
            ("concurrency", "workload.max_concurrency"),
            ("decode_workers", "decode.replicas"),
            ("prefill_workers", "prefill.replicas"),
            ("prefill_tp", "prefill.tensor_parallel_size"),
            ("prefill_pp", "prefill.pipeline_parallel_size"),
        ];
        Ok(Self {
            settings: columns
                .into_iter()
                .map(|(name, key)| Ok((key, cells.count(name)?)))
                .collect::<Result<_>>()?,
            lengths: [cells.count("isl")?, cells.count("osl")?],
            range_ratio: cells.positive("range_ratio")?,
            request_rate: cells.positive("request_rate")?,
            concurrency: cells.count("concurrency")?,
            gpus: [cells.count("num_gpus")?, cells.count("ep")?],
        })
    }
}

fn source(cells: &Cells, numbers: &Numbers, unmodelled: &mut Vec<String>) -> Result<Source> {
    let mut source = Source::default();
    ensure!(
        numbers.concurrency.is_some() || numbers.request_rate.is_some(),
        "it states no concurrency and no request_rate"
    );
    let is_split = cells.word("mode")?.starts_with("disagg");
    for &(key, count) in numbers
        .settings
        .iter()
        .filter(|(key, _)| is_split || key.starts_with(['e', 'w']))
    {
        count
            .map(|count| source.set(key, count.into()))
            .transpose()?;
    }
    source.insert("model", "name", cells.text("model")?.into());
    source.insert("hardware", "gpu", cells.text("gpu")?.into());
    engine(cells, &mut source)?;
    topology(numbers, is_split, &mut source);
    let context = workload(numbers, &mut source)?;
    source.insert("engine", "max_model_len", context.into());
    let stated = Some(cells.text("flags")?.to_owned()).filter(|flags| !flags.is_empty());
    let flags = stated
        .map_or_else(|| generated_flags(cells, numbers), Ok)?
        .replace(
            "<concurrency>",
            &numbers.concurrency.unwrap_or(512).to_string(),
        );
    *unmodelled = flags::apply(
        &flags.replace("<isl+osl+20>", &context.to_string()),
        &mut source,
    )?;
    Ok(source)
}

/// The leading numbers of the engine's version.
fn version(cells: &Cells) -> Result<Vec<u32>> {
    Ok(cells
        .word("engine_version")?
        .trim_start_matches('v')
        .split('.')
        .map_while(|part| part.parse().ok())
        .collect())
}

/// NVIDIA's runs state no flags. These are what its launcher sets (aiconfigurator 0.12.0, `generator/rule_plugin`).
fn generated_flags(cells: &Cells, numbers: &Numbers) -> Result<String> {
    let budget = [numbers.lengths[0], numbers.concurrency]
        .into_iter()
        .flatten()
        .fold(1500, u32::saturating_add);
    Ok(
        match (
            cells.word("source")?.contains("nvidia"),
            cells.word("engine")?.as_str(),
        ) {
            (true, "vllm") => format!("--max-num-batched-tokens {budget}"),
            (true, _) if version(cells)?[..] >= SGLANG_GENERATED[..] => {
                format!("--enable-mixed-chunk --chunked-prefill-size {budget}")
            }
            _ => String::new(),
        },
    )
}

fn engine(cells: &Cells, source: &mut Source) -> Result<()> {
    let version = version(cells)?;
    let is_before = |release: [u32; 2]| version.len() >= 2 && version[..] < release[..];
    let preset = match cells.word("engine")?.as_str() {
        "sglang" => "sglang",
        "vllm" if version.len() >= 2 && !is_before(VLLM_CURRENT) => "vllm",
        "vllm" => "vllm-0.26",
        other => bail!("the engine `{other}` is not modelled; there are vllm and sglang"),
    };
    source.insert("engine", "preset", preset.into());
    source.insert(
        "engine",
        "async_scheduling",
        (preset == "sglang" || !is_before(VLLM_ASYNC)).into(),
    );
    // Random prompts share nothing.
    source.insert("engine", "enable_prefix_caching", false.into());
    let precision = cells.word("precision")?;
    if !precision.is_empty() {
        source.insert("model", "quantization", precision.clone().into());
    }
    if ["fp8", "fp4", "nvfp4"].contains(&precision.as_str()) {
        source.insert("engine", "kv_cache_dtype", "fp8".into());
    }
    let speculation = cells.word("spec_decode")?;
    if !["", "none"].contains(&speculation.as_str()) {
        let drafts = speculation
            .strip_prefix("mtp")
            .with_context(|| format!("the speculation `{speculation}` is not modelled"))?;
        source.insert(
            "engine",
            "num_speculative_tokens",
            drafts.parse::<u32>().unwrap_or(3).into(),
        );
    }
    Ok(())
}

fn topology(
    Numbers {
        gpus: [gpus, experts],
        ..
    }: &Numbers,
    is_split: bool,
    source: &mut Source,
) {
    let size = |key: &str| {
        source
            .get("engine", key)
            .and_then(toml::Value::as_integer)
            .unwrap_or(1)
            .max(1)
    };
    let replica = size("tensor_parallel_size")
        .saturating_mul(size("data_parallel_size"))
        .saturating_mul(size("pipeline_parallel_size"));
    if is_split {
        source.default_to("decode", "replicas", 1);
        source.default_to("prefill", "data_parallel_size", 1);
    } else if let Some(gpus) = gpus {
        source.insert(
            "engine",
            "replicas",
            (i64::from(*gpus) / replica).max(1).into(),
        );
    }
    if let Some(sets @ 2..) = experts {
        source.insert(
            if is_split { "decode" } else { "engine" },
            "expert_parallel_size",
            (*sets).into(),
        );
    }
}

/// Returns a context that holds its requests.
fn workload(numbers: &Numbers, source: &mut Source) -> Result<u32> {
    let mut context = 20u32;
    for (key, length) in ["input_len", "output_len"].into_iter().zip(numbers.lengths) {
        let length = length.context("it lacks isl or osl")?;
        let least = (f64::from(length) * numbers.range_ratio.unwrap_or(1.0)) as u32;
        source.insert("workload", key, vec![least.max(1), length].into());
        context = context.saturating_add(length);
    }
    source.insert("workload", "prompts_per_client", 10.into());
    numbers
        .request_rate
        .map(|rate| source.insert("workload", "request_rate", rate.into()));
    Ok(context)
}
