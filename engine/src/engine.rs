//! The step loop: plan, run, complete.

use std::sync::Arc;
use std::time::Instant;

use rand::SeedableRng;
use rand_pcg::Pcg64Mcg;
use rustc_hash::FxHashMap;
use twinfer_model::backend::Segment;
use twinfer_scheduler::{
    BlockHash, BlockId, Load, Nanos, NewRequest, Observer, Outcome, Plan, RequestId, Sampled, Scheduler, Sequence,
    StepCost, StepRecord, StepShape,
};

use crate::{Result, Runner, Sampling};

/// A request for the engine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Submission {
    /// Its name, which is used once.
    pub id: RequestId,
    /// When the client sent it, on the engine's clock.
    pub arrival: Nanos,
    /// Its token ids.
    pub prompt: Vec<u32>,
    /// The most tokens that it may generate.
    pub max_tokens: u32,
    /// Smaller is more urgent.
    pub priority: i32,
    /// How it picks tokens.
    pub sampling: Sampling,
    /// Tokens that end it.
    pub stop_tokens: Vec<u32>,
    /// Ends it after this many tokens as a stop token would, unknown to the scheduler.
    pub stop_after: Option<u32>,
    /// Whether each [`Token`] comes with its logits.
    pub wants_logits: bool,
}

impl Submission {
    /// A greedy request that runs to `max_tokens`.
    pub fn new(id: RequestId, arrival: Nanos, prompt: Vec<u32>, max_tokens: u32) -> Self {
        let sampling = Sampling::default();
        Self {
            id,
            arrival,
            prompt,
            max_tokens,
            priority: 0,
            sampling,
            stop_tokens: Vec::new(),
            stop_after: None,
            wants_logits: false,
        }
    }
}

/// A generated token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Whose it is.
    pub request: RequestId,
    /// Its id in the vocabulary.
    pub id: u32,
    /// The logits that it was picked from, if they were asked for.
    pub logits: Option<Vec<f32>>,
}

/// What a call of [`Engine::step`] came to.
#[derive(Debug)]
pub enum Progress {
    /// A step ran, and gave these tokens.
    Ran(Vec<Token>),
    /// There is nothing to run until a request arrives or the time comes, if one is named.
    Idle(Option<Nanos>),
}

struct Live {
    /// Its `prompt` grows by each token.
    request: Submission,
    generated: u32,
    rng: Pcg64Mcg,
    /// The hash of its last full block.
    hash: BlockHash,
}

/// A batch, copied out of the scheduler. Its tokens are filled in once the step before it has given them.
struct Planned {
    requests: Vec<RequestId>,
    segments: Vec<Segment>,
    shape: StepShape,
    load: Load,
}

/// Serves requests with a scheduler and a runner.
pub struct Engine {
    scheduler: Scheduler,
    pub(crate) runner: Runner,
    cost: Box<dyn StepCost + Send>,
    pub(crate) started: Instant,
    live: FxHashMap<RequestId, Live>,
    /// The step that was planned while the last one ran.
    next: Option<Planned>,
}

fn segment(sequence: Sequence) -> Segment {
    let (chunk, numbers) =
        (sequence.chunk(), |blocks: &[BlockId]| blocks.iter().map(|block| block.0).collect::<Vec<_>>());
    let (tokens, blocks) = (vec![0; chunk.tokens as usize], numbers(sequence.kv_blocks()));
    let mut segment = Segment { start: chunk.start, tokens, samples: sequence.samples(), blocks, ..Segment::default() };
    if let Some(states) = sequence.states() {
        segment.read = numbers(states.read.unwrap_or_default());
        segment.saves = states
            .snapshot
            .into_iter()
            .chain([(chunk.tokens, states.write)])
            .map(|(after, to)| (after, numbers(to)))
            .collect();
    }
    segment
}

impl Live {
    /// Chains the hash over the block that ends at `end`.
    fn hash_block(&mut self, end: usize, block_size: usize) -> BlockHash {
        self.hash =
            self.request.prompt[end - block_size..end].iter().fold(self.hash, |hash, &token| hash.then(token.into()));
        self.hash
    }
}

impl Engine {
    /// `scheduler` has the configuration of the runner's memory plan. Policies consult `cost`. The clock starts now.
    pub fn new(scheduler: Scheduler, runner: Runner, cost: Box<dyn StepCost + Send>) -> Self {
        assert_eq!(scheduler.config(), &runner.config, "the scheduler hands out the runner's blocks");
        Self { scheduler, runner, cost, started: Instant::now(), live: FxHashMap::default(), next: None }
    }

    /// The time on its clock.
    pub fn now(&self) -> Nanos {
        self.started.elapsed().into()
    }

    /// Its scheduler, to record or audit.
    pub fn scheduler(&mut self) -> &mut Scheduler {
        &mut self.scheduler
    }

    /// Its runner.
    pub fn runner(&self) -> &Runner {
        &self.runner
    }

    /// Queues a request. One that cannot be served ends at once with the reason, which the next step reports.
    pub fn submit(&mut self, request: Submission) {
        let (id, vocab, size) = (request.id, self.runner.shard.model.vocab, self.runner.config.block_size as usize);
        let stray = request.prompt.iter().find(|&&token| token as usize >= vocab);
        let problem =
            stray.map(|token| format!("the token id {token} is outside the vocabulary, which ends at {}", vocab - 1));
        let problem = problem.or(request.sampling.problem().map(String::from));
        let mut new = NewRequest::new(
            id,
            request.arrival,
            request.prompt.len().try_into().unwrap_or(u32::MAX),
            request.max_tokens,
        );
        new.priority = request.priority;
        let mut live = Live {
            rng: Pcg64Mcg::seed_from_u64(request.sampling.seed),
            generated: 0,
            hash: BlockHash::default(),
            request,
        };
        new.hashes = Some(Arc::new(
            (size..=live.request.prompt.len()).step_by(size).map(|end| live.hash_block(end, size)).collect(),
        ));
        assert!(self.live.insert(id, live).is_none(), "a request's name is used once");
        self.scheduler.add(new);
        if let Some(problem) = problem {
            self.scheduler.fail(self.now(), id, problem);
        }
    }

    /// Ends a request whose client gave up.
    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.cancel(self.now(), id);
    }

    /// Runs one step, if there is one, and tells `observer` of it and of the requests that have ended.
    pub fn step(&mut self, observer: &mut dyn Observer) -> Result<Progress> {
        let start = self.now();
        let progress = match self.next.take().map_or_else(|| self.plan().map(|step| self.with_tokens(step)), Ok) {
            Ok(step) => Progress::Ran(self.run(step, start, observer)?),
            Err(until) => Progress::Idle(until),
        };
        for record in self.scheduler.take_ended() {
            self.live.remove(&record.id);
            observer.ended(&record);
        }
        Ok(progress)
    }

    /// The next step, or else the time until which to idle.
    fn plan(&mut self) -> std::result::Result<Planned, Option<Nanos>> {
        let batch = match self.scheduler.plan(self.started.elapsed().into(), &mut *self.cost) {
            Plan::Run(batch) => batch,
            Plan::Idle(until) => return Err(until),
        };
        let (requests, segments) = batch.sequences().map(|sequence| (sequence.id(), segment(sequence))).unzip();
        let mut step = Planned { requests, segments, shape: StepShape::default(), load: batch.load() };
        batch.shape_into(&mut step.shape);
        Ok(step)
    }

    fn with_tokens(&self, mut step: Planned) -> Planned {
        for (id, Segment { start, tokens, .. }) in step.requests.iter().zip(&mut step.segments) {
            let known = &self.live[id].request.prompt[*start as usize..][..tokens.len()];
            tokens.copy_from_slice(known);
        }
        step
    }

    fn run(
        &mut self,
        Planned { requests, segments, shape, load }: Planned,
        start: Nanos,
        observer: &mut dyn Observer,
    ) -> Result<Vec<Token>> {
        let mut ordered: Vec<(usize, Segment)> = segments.into_iter().enumerate().collect();
        ordered.sort_by_key(|(_, segment)| !segment.is_decode());
        let sampling: Vec<usize> =
            ordered.iter().filter(|(_, segment)| segment.samples > 0).map(|&(index, _)| index).collect();
        self.runner.launch(ordered.into_iter().map(|(_, segment)| segment).collect())?;
        let next = self.scheduler.config().async_scheduling.then(|| self.plan().ok()).flatten();

        let (mut outcome, mut tokens) = (Outcome::default(), Vec::new());
        outcome.sampled.resize(requests.len(), Sampled::default());
        for (row, (&index, best)) in sampling.iter().zip(self.runner.best(sampling.len())?).enumerate() {
            // A request that has ended since its step was planned has no use for the token.
            let Some(live) = self.live.get_mut(&requests[index]) else { continue };
            let Submission { id: request, sampling, wants_logits, .. } = live.request;
            let logits = (wants_logits || !sampling.is_greedy()).then(|| self.runner.logits(row)).transpose()?;
            let id = logits
                .as_ref()
                .filter(|_| !sampling.is_greedy())
                .map_or(best, |logits| sampling.draw(logits, best, &mut live.rng));
            live.request.prompt.push(id);
            live.generated += 1;
            let (known, size) = (live.request.prompt.len(), self.runner.config.block_size as usize);
            outcome.hashes.extend(known.is_multiple_of(size).then(|| (request, live.hash_block(known, size))));
            let stop = live.request.stop_tokens.contains(&id) || live.request.stop_after == Some(live.generated);
            outcome.sampled[index] = Sampled { tokens: 1, stop };
            tokens.push((index, Token { request, id, logits: logits.filter(|_| wants_logits) }));
        }
        self.next = next.map(|step| self.with_tokens(step));

        let end = self.now();
        observer.step(&StepRecord::new(0, start, end, &shape, load));
        let emitted = self.scheduler.complete(end, &outcome);
        observer.tokens(emitted);
        tokens.sort_by_key(|&(index, _)| index);
        let mut emitted = emitted.iter().peekable();
        Ok(tokens
            .into_iter()
            .map(|(_, token)| token)
            .filter(|token| emitted.next_if(|each| each.id == token.request).is_some())
            .collect())
    }
}
