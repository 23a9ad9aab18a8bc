//! Plays the steps that were recorded from vLLM's scheduler. There, a request with all its tokens computed samples
//! one, and time is counted in steps.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use twinfer_scheduler::{
    Config, Ending, Nanos, NewRequest, Outcome, Plan, RequestId, Scheduler, SharedPrefix,
    StateLayout, StepShape,
};

use crate::input::{DATA_MIB, read_text, typed};
use crate::real::SavedRun;
use crate::registry::Plugins;
use crate::report::Report;

const MOST_STEPS: u64 = 1_000_000;

#[derive(Args)]
pub(crate) struct ReplayArgs {
    /// Steps recorded from vLLM, or the recording.json of a real run
    file: PathBuf,
    /// Replay under this policy instead of the recorded one
    #[arg(long)]
    policy: Option<String>,
}

#[derive(Deserialize)]
struct File {
    settings: serde_json::Map<String, Value>,
    requests: Vec<Recorded>,
    steps: Option<Vec<Step>>,
    outcome: Option<String>,
}

#[derive(Deserialize)]
struct Recorded {
    id: u64,
    #[serde(default)]
    arrival_step: u64,
    prompt_len: u32,
    output_len: u32,
    #[serde(default)]
    priority: i32,
    prefix_group: Option<i64>,
    prefix_len: Option<u32>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct Step {
    step: u64,
    scheduled: Vec<(u64, u32, u32)>,
    admitted: Vec<u64>,
    preempted: Vec<u64>,
    free_blocks: u32,
    finished: Vec<u64>,
}

pub(super) fn run(args: &ReplayArgs, plugins: &Plugins) -> Result<Report> {
    let text = read_text(&args.file, DATA_MIB)?;
    let replay = || {
        let json: Value = serde_json::from_str(&text)?;
        if json.get("workers").is_some() {
            return SavedRun::from_json(json)?.report(args.policy.as_deref(), plugins);
        }
        let mut file: File = typed("", json)?;
        file.settings.extend(
            args.policy
                .iter()
                .map(|name| ("policy".into(), name.as_str().into())),
        );
        compare(file, plugins)
    };
    replay().with_context(|| args.file.display().to_string())
}

fn compare(mut file: File, plugins: &Plugins) -> Result<Report> {
    file.requests
        .sort_by_key(|request| (request.arrival_step, request.id));
    let (steps, refused) = play(scheduler(file.settings, plugins)?, &file.requests)?;
    let mut lines: Vec<String> = refused
        .iter()
        .map(|(id, reason)| format!("Request {id} was refused: {reason}."))
        .collect();
    let differing = |recorded: &Vec<Step>| {
        (0..steps.len().max(recorded.len())).find(|&at| steps.get(at) != recorded.get(at))
    };
    let difference = file.steps.as_ref().and_then(|recorded| {
        differing(recorded)
            .map(|at| json!({"step": at, "recorded": recorded.get(at), "replayed": steps.get(at)}))
    });
    let unstalled = file.outcome.as_deref() == Some("stalled") && !refused.is_empty();
    lines.push(match &difference {
        None if file.steps.is_none() => {
            format!(
                "Played {} steps; the file has none to compare them with.",
                steps.len()
            )
        }
        None => format!("All {} steps match the recording.", steps.len()),
        Some(_) if unstalled => format!(
            "The recording stalls instead; the other requests took {} steps.",
            steps.len()
        ),
        Some(at) => {
            format!(
                "Step {} differs.\n  recorded: {}\n  replayed: {}",
                at["step"], at["recorded"], at["replayed"]
            )
        }
    });
    let refused: Vec<Value> = refused
        .iter()
        .map(|(id, reason)| json!({"id": id, "reason": reason}))
        .collect();
    let matches = file.steps.as_ref().map(|_| difference.is_none());
    let json = json!({"matches": matches, "first_difference": difference, "refused": refused, "steps": steps});
    Ok(Report {
        json,
        text: lines.join("\n"),
        passed: difference.is_none() || unstalled,
    })
}

fn scheduler(mut settings: serde_json::Map<String, Value>, plugins: &Plugins) -> Result<Scheduler> {
    let policy: String = typed(
        "settings.policy",
        settings.remove("policy").unwrap_or("fcfs".into()),
    )?;
    let groups: u32 = typed(
        "settings.state_groups",
        settings.remove("state_groups").unwrap_or(0.into()),
    )?;
    let mut config = Config::new(16, 0, Config::MAX_TOKENS);
    config.state = if groups == 0 {
        StateLayout::None
    } else {
        StateLayout::Shared { groups }
    };
    config.keep_unwritten_blocks = true;
    let mut merged = serde_json::to_value(config)?;
    for (key, value) in settings {
        *merged.get_mut(&key).with_context(|| {
            format!("settings.{key} is not a setting of the scheduler; remove it")
        })? = value;
    }
    Ok(Scheduler::new(
        typed("settings", merged)?,
        plugins.policies.make(&policy, &toml::Table::new())?,
    )?)
}

impl Recorded {
    fn to_request(&self, config: &Config) -> NewRequest {
        let mut request = NewRequest::new(
            RequestId(self.id),
            Nanos(self.arrival_step),
            self.prompt_len,
            self.output_len,
        );
        request.priority = self.priority;
        request.hashes = self.prefix_group.zip(self.prefix_len).map(|(group, len)| {
            let prefix = SharedPrefix::new(
                [group as u64].into(),
                len,
                self.prompt_len.min(config.max_model_len),
            );
            Arc::new(prefix.block_hashes(config.block_size))
        });
        request
    }
}

type Refused = Vec<(u64, String)>;

fn play(mut scheduler: Scheduler, requests: &[Recorded]) -> Result<(Vec<Step>, Refused)> {
    let (mut steps, mut refused, mut in_flight) = (Vec::new(), Vec::new(), None);
    let mut requests = requests.iter().peekable();
    while requests.peek().is_some() || scheduler.has_work() {
        let mut step = Step {
            step: steps.len() as u64,
            ..Step::default()
        };
        ensure!(
            step.step < MOST_STEPS,
            "it takes over {MOST_STEPS} steps; shorten it"
        );
        while let Some(request) = requests.next_if(|request| request.arrival_step <= step.step) {
            scheduler.add(request.to_request(scheduler.config()));
        }
        let now = Nanos(step.step);
        let mut outcome = None;
        if let Plan::Run(batch) = scheduler.plan(now, &mut |_: &StepShape| Nanos(1)) {
            step.scheduled = batch
                .sequences()
                .map(|each| (each.id().0, each.chunk().tokens, each.chunk().start))
                .collect();
            step.admitted = batch
                .sequences()
                .filter(|each| each.is_admitted())
                .map(|each| each.id().0)
                .collect();
            outcome = Some(Outcome::plain(&batch));
        }
        step.preempted = scheduler.preempted().iter().map(|id| id.0).collect();
        step.free_blocks = scheduler.load().free_blocks;
        if scheduler.config().async_scheduling {
            std::mem::swap(&mut outcome, &mut in_flight);
        }
        if let Some(outcome) = outcome {
            scheduler.complete(now, &outcome);
        }
        for record in scheduler.take_ended() {
            match record.ending {
                Ending::Refused(refusal) => refused.push((record.id.0, refusal.to_string())),
                _ => step.finished.push(record.id.0),
            }
        }
        step.preempted.sort_unstable();
        step.finished.sort_unstable();
        steps.push(step);
    }
    Ok((steps, refused))
}
