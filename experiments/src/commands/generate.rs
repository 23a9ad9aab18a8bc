//! `twinfer generate`.

use std::path::PathBuf;

use clap::{ArgGroup, Args};

use super::engine_flags::EngineArgs;
use super::kernels_flag::KernelsFlag;
use crate::error::Result;
use crate::report::{self, Report};
use crate::scenario::{REVISION_KEY, Registry, ScenarioBuilder};
use crate::twins::{self, GenerateRequest, Prompt};

#[derive(Args)]
#[command(group = ArgGroup::new("input").required(true).args(["prompt", "token_ids"]))]
pub(super) struct GenerateArgs {
    /// A checkpoint folder, a GGUF file or a Hugging Face id. A preset or a config.json gets random weights
    #[arg(long)]
    model: String,
    /// The id's branch, tag or commit [default: main]
    #[arg(long, value_name = "NAME")]
    revision: Option<String>,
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
    #[command(flatten)]
    kernels: KernelsFlag,
}

impl GenerateArgs {
    fn request(&self) -> GenerateRequest {
        let prompt = match self.prompt.clone() {
            Some(message) if self.chat => Prompt::Chat(message),
            Some(text) => Prompt::Text(text),
            None => Prompt::TokenIds(self.token_ids.clone()),
        };
        let mut request = GenerateRequest::new(prompt, self.max_tokens);
        request.images = self.image.clone();
        request.ignore_eos = self.ignore_eos;
        request.wants_logits = self.logits;
        request.sampling.temperature = self.temperature;
        request.sampling.top_k = self.top_k;
        request.sampling.top_p = self.top_p;
        request.sampling.seed = self.seed;
        request
    }
}

pub(super) fn run(args: &GenerateArgs, registry: &Registry) -> Result<Report> {
    let registry = &args.kernels.apply(registry)?;
    let mut builder = ScenarioBuilder::new(&args.model).registry(registry);
    if let Some(revision) = &args.revision {
        builder = builder.set(REVISION_KEY, revision)?;
    }
    let scenario = args.engine.apply(builder)?.build()?;
    Ok(report::generation(&twins::generate(
        &scenario,
        &args.request(),
    )?))
}
