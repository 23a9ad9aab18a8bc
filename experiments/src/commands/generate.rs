use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Args};
use serde_json::json;
use twinfer_engine::{Progress, Submission};
use twinfer_model::Preset;
use twinfer_scheduler::{Ending, RequestId};

use crate::real::{Real, Text};
use crate::registry::Plugins;
use crate::report::{Collector, Report, progress_bar};
use crate::scenario::Source;

#[derive(Args)]
#[command(group = ArgGroup::new("input").required(true).args(["prompt", "token_ids"]))]
pub(crate) struct GenerateArgs {
    /// A checkpoint folder or a Hugging Face id. A preset or a config.json gets random weights
    #[arg(long)]
    model: String,
    /// The text to continue
    #[arg(long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Send the prompt as a user's message, through the chat template
    #[arg(long, conflicts_with = "token_ids")]
    chat: bool,
    /// The prompt as token ids
    #[arg(long, value_delimiter = ',', value_name = "1,2,3", value_parser = |id: &str| id.trim().parse::<u32>())]
    token_ids: Vec<u32>,
    /// The most tokens to generate
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: u32,
    /// Go on past stop tokens
    #[arg(long)]
    ignore_eos: bool,
    /// 0 is greedy
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// Sample among this many of the best tokens; 0 for all
    #[arg(long, default_value_t = 0)]
    top_k: usize,
    /// Sample among the best tokens that have this much probability
    #[arg(long, default_value_t = 1.0)]
    top_p: f32,
    /// The seed for sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Add the logits at the prompt's last position to the JSON
    #[arg(long)]
    logits: bool,
    /// The same as --set engine.backend=NAME [default: cpu]
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// bfloat16 or float32
    #[arg(long)]
    dtype: Option<String>,
    /// Override a key, as in engine.kv_cache_dtype=fp8
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl GenerateArgs {
    fn source(&self) -> Result<Source> {
        let mut source = Source::default();
        source.insert("model", "name", self.model.clone().into());
        for (key, value) in [("backend", &self.backend), ("dtype", &self.dtype)] {
            value.iter().for_each(|value| _ = source.insert("engine", key, value.clone().into()));
        }
        source.apply(&self.set).map(|()| source)
    }

    fn submission(&self, text: &Text, stop_tokens: &[u32]) -> Result<Submission> {
        let prompt = match &self.prompt {
            Some(prompt) if self.chat => text.encode_chat(&json!([{"role": "user", "content": prompt}]))?,
            Some(prompt) => text.encode(prompt)?,
            None => self.token_ids.clone(),
        };
        let mut request = Submission::new(RequestId(0), twinfer_scheduler::Nanos::ZERO, prompt, self.max_tokens);
        request.stop_tokens =
            text.stop_tokens().chain(stop_tokens.iter().copied()).filter(|_| !self.ignore_eos).collect();
        request.wants_logits = self.logits;
        let sampling = &mut request.sampling;
        (sampling.temperature, sampling.top_k, sampling.top_p, sampling.seed) =
            (self.temperature, self.top_k, self.top_p, self.seed);
        ensure!(sampling.problem().is_none(), "{}", sampling.problem().unwrap_or_default());
        Ok(request)
    }
}

/// Gives the engine a context and a pool for one request of `tokens`, where the user has not set them.
fn size_for(real: &mut Real, tokens: u32) -> Result<()> {
    let [context, blocks, bytes, seats] =
        ["max_model_len", "num_gpu_blocks_override", "kv_cache_memory_bytes", "max_num_seqs"]
            .map(|key| real.is_given("engine", key));
    let (engine, spec) = (&mut real.scenario.sides[0].engine, &real.scenario.spec);
    if !context {
        engine.max_model_len = tokens.min(spec.max_positions);
    }
    if !seats {
        engine.max_num_seqs = 1;
    }
    if !blocks && !bytes {
        engine.max_mamba_cache_size = engine.max_mamba_cache_size.or((engine.preset == Preset::Sglang).then_some(5));
        engine.num_gpu_blocks_override = Some(u32::MAX);
        let needed = real.scenario.deploy()?.last().plan.worst_case_blocks();
        real.scenario.sides[0].engine.num_gpu_blocks_override = Some(needed as u32 + 1);
    }
    Ok(())
}

pub(super) fn run(args: &GenerateArgs, plugins: &Plugins) -> Result<Report> {
    let mut real = Real::new(args.source()?, plugins)?;
    let text = real.checkpoint()?.map(|folder| Text::open(&folder)).transpose()?.unwrap_or_default();
    let mut request = args.submission(&text, &real.scenario.spec.eos_tokens)?;
    let prompt = request.prompt.clone();
    size_for(&mut real, u32::try_from(prompt.len())?.saturating_add(args.max_tokens).max(2))?;
    let mut engine = real.start(plugins)?.engine;
    request.arrival = engine.now();
    engine.submit(request);

    let (mut run, mut tokens, mut logits) = (Collector::default(), Vec::new(), None);
    let bar = progress_bar(args.max_tokens.into(), "tokens");
    while run.requests.is_empty() {
        let Progress::Ran(generated) = engine.step(&mut run)? else { continue };
        for token in generated {
            logits = logits.or(token.logits);
            tokens.push(token.id);
            bar.inc(1);
        }
    }
    let finish_reason = match &run.requests.first().context("the request was lost")?.ending {
        Ending::Refused(reason) => bail!("the request cannot be served: {reason}"),
        Ending::Stop => "stop",
        _ => "length",
    };
    let decoded = text.decode(&tokens[..tokens.len() - usize::from(finish_reason == "stop")])?;
    let mut json =
        json!({"token_ids": tokens, "text": decoded, "finish_reason": finish_reason, "prompt_token_ids": prompt});
    if let Some(logits) = logits {
        json["prompt_logits"] = logits.into();
    }
    Ok(Report::new(json, decoded.unwrap_or_else(|| tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(","))))
}
