use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Args};
use serde_json::{Map, Value, json};
use twinfer_engine::Submission;
use twinfer_model::Preset;
use twinfer_scheduler::{Ending, Nanos, RequestId};
use twinfer_server::{ImageProcessor, Media, Tokenizer};

use super::EngineArgs;
use crate::real::Real;
use crate::registry::Plugins;
use crate::report::{Report, progress_bar};
use crate::scenario::{Scenario, Source};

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
    /// An image in PNG, JPEG or WebP, for the prompt's next placeholder or to go before it; repeat it for more
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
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
    #[command(flatten)]
    engine: EngineArgs,
}

impl GenerateArgs {
    fn prompt(&self, text: &Tokenizer) -> Result<Vec<u32>> {
        let Some(prompt) = &self.prompt else {
            return Ok(self.token_ids.clone());
        };
        if !self.chat {
            return Ok(text.encode(prompt)?);
        }
        let parts = self
            .image
            .iter()
            .map(|_| json!({"type": "image"}))
            .chain([json!({"type": "text", "text": prompt})]);
        let content = if self.image.is_empty() {
            json!(prompt)
        } else {
            Value::from_iter(parts)
        };
        Ok(text.encode_chat(&json!([{"role": "user", "content": content}]), &Map::new())?)
    }

    fn submission(&self, text: &Tokenizer, scenario: &Scenario) -> Result<Submission> {
        let tower = scenario
            .tower()
            .context("--image: the model has no vision tower, or language_model_only is set");
        let tower = (!self.image.is_empty()).then_some(tower).transpose()?;
        let mut request = Submission::new(
            RequestId(0),
            Nanos::ZERO,
            self.prompt(text)?,
            self.max_tokens,
        );
        if let Some(tower) = tower {
            let read =
                |path| crate::input::read_bytes(path, crate::input::IMAGE_MIB).map(Media::Image);
            let media: Vec<Media> = self
                .image
                .iter()
                .map(PathBuf::as_path)
                .map(read)
                .collect::<Result<_>>()?;

            ImageProcessor::new(tower, scenario.engine(), text).attach(
                &mut request,
                &media,
                text,
            )?;
        }
        if !self.ignore_eos {
            request.stop_tokens = text.stop_tokens(&scenario.spec);
        }
        request.wants_logits = self.logits;
        let sampling = &mut request.sampling;
        (
            sampling.temperature,
            sampling.top_k,
            sampling.top_p,
            sampling.seed,
        ) = (self.temperature, self.top_k, self.top_p, self.seed);
        ensure!(
            sampling.problem().is_none(),
            "{}",
            sampling.problem().unwrap_or_default()
        );
        Ok(request)
    }
}

/// Gives the engine a context and a pool for one request of `tokens`, where the user has not set them.
fn size_for(real: &mut Real, tokens: u32) -> Result<()> {
    let [context, blocks, bytes, seats] = [
        "max_model_len",
        "num_gpu_blocks_override",
        "kv_cache_memory_bytes",
        "max_num_seqs",
    ]
    .map(|key| real.is_given("engine", key));
    let longest = real.scenario.spec.max_positions;
    for engine in real.scenario.engines() {
        if !context {
            engine.max_model_len = tokens.min(longest);
        }
        if !seats {
            engine.max_num_seqs = 1;
        }
        if !blocks && !bytes {
            let slots =
                (engine.preset == Preset::Sglang).then_some(5 + engine.num_speculative_tokens);
            (engine.max_mamba_cache_size, engine.num_gpu_blocks_override) =
                (engine.max_mamba_cache_size.or(slots), Some(u32::MAX));
        }
    }
    if !blocks && !bytes {
        for (placed, engine) in real
            .scenario
            .deploy()?
            .sides
            .iter()
            .zip(real.scenario.engines())
        {
            engine.num_gpu_blocks_override = Some(placed.plan.worst_case_blocks() as u32 + 1);
        }
    }
    Ok(())
}

pub(super) fn run(args: &GenerateArgs, plugins: &Plugins) -> Result<Report> {
    let mut source = Source::default();
    source.insert("model", "name", args.model.clone().into());
    let mut real = Real::new(args.engine.apply(source)?, plugins)?;
    real.load_tower(!args.image.is_empty());
    let text = real.text()?;
    let mut request = args.submission(&text, &real.scenario)?;
    let prompt = request.prompt.clone();
    size_for(
        &mut real,
        u32::try_from(prompt.len())?
            .saturating_add(args.max_tokens)
            .max(2),
    )?;
    let started = real.start(plugins)?;
    let (mut engine, mut run) = (started.engine, started.deployment.collector());
    request.arrival = engine.now();
    engine.submit(request);

    let (mut generated, bar) = (Vec::new(), progress_bar(args.max_tokens.into(), "tokens"));
    while !engine.is_idle() {
        generated.extend(engine.advance(None, &mut run)?);
        bar.set_position(generated.len() as u64);
    }
    let tokens: Vec<u32> = generated.iter().map(|token| token.id).collect();
    let finish_reason = match &run.requests.first().context("the request was lost")?.ending {
        Ending::Refused(reason) => bail!("the request cannot be served: {reason}"),
        Ending::Stop => "stop",
        _ => "length",
    };
    let decoded = text.decode(&tokens[..tokens.len() - usize::from(finish_reason == "stop")])?;
    let mut json = json!({"token_ids": tokens, "text": decoded, "finish_reason": finish_reason, "prompt_token_ids": prompt});
    if let Some(first) = generated.first().filter(|_| args.logits) {
        (json["prompt_logits"], json["mtp_logits"]) =
            (json!(first.logits), json!(first.draft_logits));
    }
    if let Some(length) = run.acceptance_length(&started.deployment) {
        json["spec_decode_acceptance_length"] = length.into();
    }
    Ok(Report::new(
        json,
        decoded.unwrap_or_else(|| {
            tokens
                .iter()
                .map(u32::to_string)
                .collect::<Vec<_>>()
                .join(",")
        }),
    ))
}
