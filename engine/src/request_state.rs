//! What a rank remembers of its requests between steps, and the model's input that is made from that.

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::Arc;

use rand::SeedableRng;
use rand_pcg::Pcg64Mcg;
use rustc_hash::FxHashMap;
use twinfer_model::backend::Segment;
use twinfer_scheduler::{RequestId, Role};

use crate::grammar::GrammarError;
use crate::hashing::PrefixHasher;
use crate::logit_processor::LogitProcessor;
use crate::non_finite::NonFinite;
use crate::request::Submission;
use crate::runner::ModelInput;
use crate::scheduler_output::ScheduledRequest;

/// A request as a rank knows it. The scheduler knows only its lengths and its blocks.
#[derive(Clone)]
pub(crate) struct CachedRequestState {
    pub(crate) request: Arc<Submission>,
    /// The prompt and the output so far.
    pub(crate) tokens: Vec<u32>,
    /// Has hashed all of `tokens`.
    pub(crate) hasher: PrefixHasher,
    rng: Pcg64Mcg,
    processor: LogitProcessor,
    /// The guesses at what follows `tokens`, which the next step verifies.
    pub(crate) drafts: Vec<u32>,
    /// Where the GDN state is if the last step accepted drafts. The scheduler names the state before the drafts.
    pub(crate) state_after_drafts: Option<Vec<u32>>,
    /// Why the engine must end the request. Until it does, the request goes on with a stand-in for each bad token.
    pub(crate) failure: Option<String>,
}

impl CachedRequestState {
    pub(crate) fn new(request: Arc<Submission>) -> Self {
        Self {
            tokens: request.prompt.clone(),
            hasher: request.hash_prompt(|_, _| ()),
            rng: Pcg64Mcg::seed_from_u64(request.sampling.seed),
            processor: LogitProcessor::new(&request),
            drafts: Vec::new(),
            state_after_drafts: None,
            failure: None,
            request,
        }
    }

    pub(crate) fn num_output_tokens(&self) -> usize {
        self.tokens.len() - self.request.prompt.len()
    }

    /// The first reason is the one that is reported.
    pub(crate) fn fail(&mut self, reason: impl Display) {
        self.failure.get_or_insert_with(|| reason.to_string());
    }

    /// `token`, or a stand-in if `pass` gave none, which fails the request.
    pub(crate) fn token_or_fail(&mut self, token: Option<u32>, pass: NonFinite) -> u32 {
        if token.is_none() {
            self.fail(pass.reason());
        }
        token.unwrap_or_default()
    }

    /// Whether the next token takes more than the best one, which the device finds by itself.
    pub(crate) fn needs_logits(&self) -> bool {
        let request = &self.request;
        !request.sampling.is_greedy()
            || request.wants_logits
            || request.logprobs.is_some()
            || self.processor.has_effect(request)
    }

    /// Picks the next token. `best` has the largest of the model's `logits`.
    pub(crate) fn pick(&mut self, logits: &[f32], mut best: u32) -> u32 {
        let mut logits = Cow::Borrowed(logits);
        if self.processor.has_effect(&self.request) {
            match self.processor.apply(&self.request, logits.to_mut()) {
                Ok(token) => best = token,
                Err(error) => {
                    self.fail_by_grammar(&error);
                    return best;
                }
            }
        }
        let sampling = self.request.sampling;
        if sampling.is_greedy() {
            return best;
        }
        sampling.draw(&logits, best, &mut self.rng)
    }

    fn fail_by_grammar(&mut self, error: &GrammarError) {
        self.fail(format_args!(
            "the answer cannot be held to its format: {error}"
        ));
    }

    /// Adds a sampled token, and says whether it ends the request.
    pub(crate) fn append(&mut self, token: u32) -> bool {
        self.tokens.push(token);
        self.hasher.push_token(token);
        match self.processor.accept(&self.request, token) {
            Ok(true) => return true,
            Ok(false) => {}
            Err(error) => self.fail_by_grammar(&error),
        }
        self.request.stop_tokens.contains(&token)
            || self.request.stop_after == Some(self.num_output_tokens() as u32)
    }

    /// For a request that has new blocks. The GDN state that counts is then the one that the scheduler names.
    pub(crate) fn forget_drafts(&mut self) {
        self.drafts.clear();
        self.state_after_drafts = None;
    }

    /// The scheduled segment, with what the scheduler cannot know: the token ids, and which drafts were accepted.
    pub(crate) fn complete_segment(&mut self, scheduled: &ScheduledRequest, role: Role) -> Segment {
        let mut segment = scheduled.segment.clone();
        if scheduled.is_admitted {
            self.forget_drafts();
        }
        if role == Role::Prefill && !self.request.is_whole {
            segment.samples = 0;
        }
        let num_drafts = segment.samples.saturating_sub(1) as usize;
        self.drafts.truncate(num_drafts);
        if segment.samples > 0 {
            // The scheduler's start assumes that all drafts in flight were accepted.
            segment.start = (self.tokens.len() + num_drafts - segment.tokens.len()) as u32;
        }
        let known = self.tokens[segment.start as usize..]
            .iter()
            .chain(&self.drafts);
        for (slot, &token) in segment.tokens.iter_mut().zip(known) {
            *slot = token;
        }
        if let Some(blocks) = self.state_after_drafts.take() {
            segment.read = blocks;
        }
        segment
    }
}

/// A request's rows in a pass of the model.
pub(crate) struct BatchedRequest {
    pub(crate) id: RequestId,
    /// The request's place in the scheduler's output. A pass has another order, with decodes first.
    pub(crate) scheduled_index: usize,
    pub(crate) segment: Segment,
}

/// The state of each request that a rank has.
#[derive(Default)]
pub(crate) struct RequestStates(FxHashMap<RequestId, CachedRequestState>);

impl RequestStates {
    pub(crate) fn insert(&mut self, state: CachedRequestState) {
        self.0.insert(state.request.id, state);
    }

    pub(crate) fn remove(&mut self, id: RequestId) {
        self.0.remove(&id);
    }

    pub(crate) fn find(&self, id: RequestId) -> Option<&CachedRequestState> {
        self.0.get(&id)
    }

    pub(crate) fn get(&self, id: RequestId) -> &CachedRequestState {
        self.0
            .get(&id)
            .expect("a request is removed after its last step")
    }

    pub(crate) fn get_mut(&mut self, id: RequestId) -> &mut CachedRequestState {
        self.0
            .get_mut(&id)
            .expect("a request is removed after its last step")
    }

    /// The input of a pass over `batch`, without the embeddings of pictures.
    pub(crate) fn model_input(&self, batch: &[BatchedRequest]) -> ModelInput {
        let mut input = ModelInput::default();
        for BatchedRequest { id, segment, .. } in batch {
            let request = &self.get(*id).request;
            let indices = segment.start..segment.start + segment.tokens.len() as u32;
            input
                .positions
                .extend(indices.map(|index| request.rope_position(index)));
            input.segments.push(segment.clone());
        }
        input
    }
}
