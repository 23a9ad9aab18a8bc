//! One rank's part in a step: it fills in the tokens, runs the model, samples, and drafts.
//!
//! Every rank of a worker gets the same best tokens and logits, and has the same random streams, so all pick the
//! same tokens without telling each other.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;
use twinfer_scheduler::{BlockHash, BlockId, Chunk, Outcome, RequestId, Role, Sampled};

use crate::drafter::propose_drafts;
use crate::error::Result;
use crate::hashing::HashSpacing;
use crate::logprobs::Logprobs;
use crate::non_finite::NonFinite;
use crate::prompt_logprobs::score_prompts;
use crate::request::{Submission, Token};
use crate::request_state::{BatchedRequest, CachedRequestState, RequestStates};
use crate::runner::{PictureRows, Runner};
use crate::scheduler_output::{ModelRunnerOutput, SchedulerOutput};

/// A [`Runner`], and the state of the requests that it runs. Together they do the job of vLLM's model runner.
pub(crate) struct RankExecutor {
    pub(crate) runner: Runner,
    pub(crate) requests: RequestStates,
    /// The rank's shard of each block of the host tier that has been written.
    pub(crate) host_blocks: FxHashMap<BlockId, Vec<u8>>,
    pub(crate) last_step_end: Option<Instant>,
    /// The embeddings of each encoded image, in the format of activations.
    encoder_cache: FxHashMap<BlockHash, Vec<u8>>,
    /// Whether a whole row of logits has been found finite, which shows that the output head's weights are.
    is_output_head_sound: bool,
}

impl RankExecutor {
    pub(crate) fn new(runner: Runner) -> Self {
        Self {
            runner,
            requests: RequestStates::default(),
            host_blocks: FxHashMap::default(),
            last_step_end: None,
            encoder_cache: FxHashMap::default(),
            is_output_head_sound: false,
        }
    }

    pub(crate) fn add_request(&mut self, request: Arc<Submission>) {
        self.requests.insert(CachedRequestState::new(request));
    }

    pub(crate) fn remove_request(&mut self, id: RequestId) {
        self.requests.remove(id);
    }

    pub(crate) fn execute_model(&mut self, step: &SchedulerOutput) -> Result<ModelRunnerOutput> {
        let batch = self.prepare_batch(step);
        let mut input = self.requests.model_input(&batch);
        input.embeddings = self.picture_embeddings(&batch)?;
        for hash in &step.evicted_images {
            self.encoder_cache.remove(hash);
        }

        let replayed_graph = self.runner.launch(input)?;
        let mut outcome = Outcome::default();
        let mut tokens = self.sample(&batch, &mut outcome)?;
        let scored_chunks = score_prompts(&mut self.runner, &mut self.requests, &batch)?;
        if self.runner.config.num_speculative_tokens > 0 {
            self.save_boundary_states(step, &batch, &outcome)?;
            propose_drafts(&mut self.runner, &mut self.requests, batch, &mut tokens)?;
        }
        if self.runner.pool.is_exposed && self.runner.config.role == Role::Prefill {
            // Another process may read the cache as soon as the step is reported.
            self.runner.wait_for_device()?;
        }
        Ok(ModelRunnerOutput {
            outcome,
            tokens: tokens.into_iter().flatten().collect(),
            scored_chunks,
            failures: self.failures(step),
            replayed_graph,
        })
    }

    fn failures(&self, step: &SchedulerOutput) -> Vec<(Arc<Submission>, String)> {
        let mut failures = Vec::new();
        for scheduled in &step.requests {
            let state = self.requests.get(scheduled.id);
            if let Some(reason) = &state.failure {
                failures.push((state.request.clone(), reason.clone()));
            }
        }
        failures
    }

    /// The step's requests with their tokens. Decodes come first, as backends need.
    fn prepare_batch(&mut self, step: &SchedulerOutput) -> Vec<BatchedRequest> {
        let mut batch = Vec::with_capacity(step.requests.len());
        for (scheduled_index, scheduled) in step.requests.iter().enumerate() {
            let state = self.requests.get_mut(scheduled.id);
            batch.push(BatchedRequest {
                id: scheduled.id,
                scheduled_index,
                segment: state.complete_segment(scheduled, self.runner.config.role),
            });
        }
        batch.sort_by_key(|request| !request.segment.is_decode());
        batch
    }

    /// The rows of the step that pictures fill. Pictures that are not in the encoder cache are encoded here.
    fn picture_embeddings(&mut self, batch: &[BatchedRequest]) -> Result<Vec<PictureRows>> {
        let mut runs = Vec::new();
        let mut first_row = 0;
        for BatchedRequest { id, segment, .. } in batch {
            let chunk = Chunk {
                start: segment.start,
                tokens: segment.tokens.len() as u32,
            };
            let pictures = self.requests.get(*id).request.pictures.iter();
            for picture in pictures.filter(|picture| picture.image.overlaps(chunk)) {
                let image = picture.image;
                let embeddings = match self.encoder_cache.entry(image.hash) {
                    Entry::Occupied(cached) => cached.into_mut(),
                    Entry::Vacant(missing) => missing.insert(self.runner.encode(picture)?),
                };
                let row_bytes = embeddings.len() / image.tokens as usize;
                let offset_of = |index: u32| (index - image.start) as usize * row_bytes;
                let start = image.start.max(chunk.start);
                let end = (image.start + image.tokens).min(chunk.start + chunk.tokens);
                runs.push(PictureRows {
                    first_row: (first_row + start - chunk.start) as usize,
                    bytes: embeddings[offset_of(start)..offset_of(end)].to_vec(),
                });
            }
            first_row += chunk.tokens;
        }
        Ok(runs)
    }

    /// Waits for the step's logits, and fills in `outcome`. Returns each request's tokens, in the scheduler's order.
    fn sample(
        &mut self,
        batch: &[BatchedRequest],
        outcome: &mut Outcome,
    ) -> Result<Vec<Vec<Token>>> {
        let num_logit_rows = batch.iter().map(|request| request.segment.samples as usize);
        let best = self.runner.best_tokens(num_logit_rows.sum())?;
        outcome.sampled.resize(batch.len(), Sampled::default());
        let mut tokens = vec![Vec::new(); batch.len()];
        let mut first_row = 0;
        for request in batch.iter().filter(|request| request.segment.samples > 0) {
            tokens[request.scheduled_index] =
                self.sample_request(request, first_row, &best, outcome)?;
            first_row += request.segment.samples as usize;
        }
        Ok(tokens)
    }

    /// Picks a token from each of the request's rows of logits, for as long as it equals the draft that follows.
    /// Drafts are greedy, so this is exact rejection sampling, and a seeded request draws what it would without them.
    fn sample_request(
        &mut self,
        batched: &BatchedRequest,
        first_row: usize,
        best: &[Option<u32>],
        outcome: &mut Outcome,
    ) -> Result<Vec<Token>> {
        let spacing = HashSpacing::of(&self.runner.config);
        let mut tokens = Vec::new();
        let stop = loop {
            let row = first_row + tokens.len();
            let token = self.pick_token(batched.id, row, best[row])?;
            let state = self.requests.get_mut(batched.id);
            let matches_draft = state.drafts.get(tokens.len()) == Some(&token.id);
            let stop = state.append(token.id);
            tokens.push(token);
            if spacing.has_hash_after(state.tokens.len()) {
                outcome.hashes.push((batched.id, state.hasher.hash()));
            }
            if stop || !matches_draft {
                break stop;
            }
        };

        let has_accepted_drafts = tokens.len() > 1;
        if has_accepted_drafts {
            let num_rejected = batched.segment.samples as usize - tokens.len();
            let save = batched.segment.saves.iter().nth_back(num_rejected);
            let state = self.requests.get_mut(batched.id);
            state.state_after_drafts = save.map(|(_, blocks)| blocks.clone());
        }
        outcome.sampled[batched.scheduled_index] = Sampled {
            tokens: tokens.len() as u8,
            stop,
        };
        Ok(tokens)
    }

    /// `best` has the largest logit of `row`. The logits themselves are read from the device only if they are needed.
    fn pick_token(&mut self, id: RequestId, row: usize, best: Option<u32>) -> Result<Token> {
        let state = self.requests.get_mut(id);
        let mut token = Token::new(id, state.token_or_fail(best, NonFinite::Model));
        if !state.needs_logits() && self.is_output_head_sound {
            return Ok(token);
        }
        let logits = self.runner.logits(row)?;
        if !logits.iter().all(|logit| logit.is_finite()) {
            state.fail(NonFinite::Model.reason());
            return Ok(token);
        }
        self.is_output_head_sound = true;
        token.id = state.pick(&logits, token.id);
        if let Some(num_top) = state.request.logprobs {
            token.logprobs = Some(Logprobs::new(&logits, token.id, num_top));
        }
        if state.request.wants_logits {
            token.logits = Some(logits);
        }
        Ok(token)
    }

    /// The step has saved a GDN state after each draft. Now that it is known which of them count, one that lies on a
    /// block boundary goes where the prefix cache expects it.
    fn save_boundary_states(
        &mut self,
        step: &SchedulerOutput,
        batch: &[BatchedRequest],
        outcome: &Outcome,
    ) -> Result<()> {
        for BatchedRequest {
            scheduled_index,
            segment,
            ..
        } in batch
        {
            let num_kept = u32::from(outcome.sampled[*scheduled_index].tokens);
            let boundaries = &step.requests[*scheduled_index].boundary_states;
            // The first save may be in the blocks of a later boundary, so the order matters.
            for (after, saved) in segment.saves.iter().filter(|(after, _)| *after <= num_kept) {
                let position = segment.start + after;
                if let Some((_, blocks)) = boundaries.iter().find(|(at, _)| *at == position) {
                    self.runner.copy_state(saved, blocks)?;
                }
            }
        }
        Ok(())
    }
}
