//! One rank's part in a step: it fills in the tokens, runs the model, samples, and drafts. Every rank of a worker gets
//! the same logits and has the same random streams, so all pick the same tokens without telling each other.

use std::sync::Arc;

use rand::SeedableRng;
use rand_pcg::Pcg64Mcg;
use rustc_hash::FxHashMap;
use twinfer_model::backend::Segment;
use twinfer_scheduler::{BlockHash, BlockId, Chunk, Outcome, RequestId, Role, Sampled, Sequence};

use crate::forward::Hidden;
use crate::hashing::PrefixHasher;
use crate::runner::Input;
use crate::{Result, Runner, Submission, Token};

/// A request's part in a batch, copied out of the scheduler. Its tokens are not known until the step before has run.
pub(crate) struct Entry {
    id: RequestId,
    is_admitted: bool,
    segment: Segment,
}

pub(crate) fn numbers(blocks: &[BlockId]) -> Vec<u32> {
    blocks.iter().map(|block| block.0).collect()
}

impl Entry {
    pub(crate) fn new(sequence: Sequence) -> Self {
        let (Chunk { start, tokens }, samples, blocks) = (
            sequence.chunk(),
            sequence.samples(),
            numbers(sequence.kv_blocks()),
        );
        let mut segment = Segment {
            start,
            tokens: vec![0; tokens as usize],
            samples,
            blocks,
            ..Segment::default()
        };
        if let Some(states) = sequence.states() {
            // The state after each draft is saved too, and the next step reads that of the last one accepted.
            let certain = tokens - samples.saturating_sub(1);
            let drafts = (certain + 1..=tokens).zip(states.drafts.chunks(states.write.len()));
            let saves = states
                .snapshot
                .into_iter()
                .chain([(certain, states.write)])
                .chain(drafts);
            segment.saves = saves.map(|(after, to)| (after, numbers(to))).collect();
            segment.read = numbers(states.read.unwrap_or_default());
        }
        Self {
            id: sequence.id(),
            is_admitted: sequence.is_admitted(),
            segment,
        }
    }
}

pub(crate) struct Step {
    pub(crate) entries: Vec<Entry>,
    /// Images that the encoder's cache drops after the step.
    pub(crate) evicted: Vec<BlockHash>,
}

#[derive(Default)]
pub(crate) struct Answer {
    pub(crate) outcome: Outcome,
    /// In the order of the batch.
    pub(crate) tokens: Vec<Token>,
    pub(crate) replayed: bool,
}

struct Live {
    request: Arc<Submission>,
    /// The prompt and the output so far, and their hash.
    tokens: Vec<u32>,
    hash: PrefixHasher,
    rng: Pcg64Mcg,
    drafts: Vec<u32>,
    /// Where its state is, if drafts have been accepted since the scheduler's blocks were written.
    state: Option<Vec<u32>>,
}

impl Live {
    fn generated(&self) -> usize {
        self.tokens.len() - self.request.prompt.len()
    }

    /// The scheduler plans as if all drafts in flight are accepted, so a sampling segment's start is found here.
    fn fill(
        &mut self,
        Entry {
            is_admitted,
            segment,
            ..
        }: &Entry,
        role: Role,
    ) -> Segment {
        let mut segment = segment.clone();
        if *is_admitted {
            (self.drafts, self.state) = (Vec::new(), None);
        }
        if role == Role::Prefill {
            segment.samples = 0;
        }
        let drafts = segment.samples.saturating_sub(1) as usize;
        if segment.samples > 0 {
            segment.start = (self.tokens.len() + drafts - segment.tokens.len()) as u32;
        }
        self.drafts.truncate(drafts);
        let known = self.tokens[segment.start as usize..]
            .iter()
            .chain(&self.drafts);
        segment
            .tokens
            .iter_mut()
            .zip(known)
            .for_each(|(place, &token)| *place = token);
        segment.read = self.state.take().unwrap_or(segment.read);
        segment
    }
}

pub(crate) struct Rank {
    pub(crate) runner: Runner,
    live: FxHashMap<RequestId, Live>,
    /// The embeddings of each encoded image, in the format of activations.
    encoded: FxHashMap<BlockHash, Vec<u8>>,
}

/// A segment, its request, and that request's place in the batch.
struct Member {
    index: usize,
    id: RequestId,
    segment: Segment,
}

impl Rank {
    pub(crate) fn new(runner: Runner) -> Self {
        Self {
            runner,
            live: FxHashMap::default(),
            encoded: FxHashMap::default(),
        }
    }

    pub(crate) fn add(&mut self, request: Arc<Submission>) {
        let (rng, hash) = (
            Pcg64Mcg::seed_from_u64(request.sampling.seed),
            request.hash_prompt(self.runner.config.block_size).1,
        );
        self.live.insert(
            request.id,
            Live {
                tokens: request.prompt.clone(),
                hash,
                rng,
                drafts: Vec::new(),
                state: None,
                request,
            },
        );
    }

    pub(crate) fn remove(&mut self, id: RequestId) {
        self.live.remove(&id);
    }

    fn live(&mut self, id: RequestId) -> &mut Live {
        self.live
            .get_mut(&id)
            .expect("a request leaves after its last step")
    }

    fn input(&self, members: &[Member]) -> Input {
        let mut input = Input::default();
        for Member { id, segment, .. } in members {
            let (places, request) = (
                segment.start..segment.start + segment.tokens.len() as u32,
                &self.live[id].request,
            );
            input
                .positions
                .extend(places.map(|place| request.rope_position(place)));
            input.segments.push(segment.clone());
        }
        input
    }

    pub(crate) fn step(&mut self, Step { entries, evicted }: &Step) -> Result<Answer> {
        let role = self.runner.config.role;
        let member = |(index, entry): (usize, &Entry)| Member {
            index,
            id: entry.id,
            segment: self.live(entry.id).fill(entry, role),
        };
        let mut members: Vec<Member> = entries.iter().enumerate().map(member).collect();
        members.sort_by_key(|member| !member.segment.is_decode());

        let mut input = self.input(&members);
        input.embeddings = self.embeddings(&members)?;
        evicted
            .iter()
            .for_each(|hash| _ = self.encoded.remove(hash));
        let mut answer = Answer {
            replayed: self.runner.launch(input)?,
            ..Answer::default()
        };
        let best = self.runner.best(
            members
                .iter()
                .map(|member| member.segment.samples as usize)
                .sum(),
        )?;

        answer
            .outcome
            .sampled
            .resize(members.len(), Sampled::default());
        let (mut tokens, mut row) = (vec![Vec::new(); members.len()], 0);
        for member in members.iter().filter(|member| member.segment.samples > 0) {
            tokens[member.index] = self.sample(member, row, &best, &mut answer.outcome)?;
            row += member.segment.samples as usize;
        }
        if self.runner.config.num_speculative_tokens > 0 {
            self.draft(members, &mut tokens)?;
        }
        answer.tokens = tokens.into_iter().flatten().collect();
        Ok(answer)
    }

    /// The rows of the step that pictures fill: the first of each run, and its bytes.
    fn embeddings(&mut self, members: &[Member]) -> Result<Vec<(usize, Vec<u8>)>> {
        let (mut runs, mut first_row) = (Vec::new(), 0);
        for Member { id, segment, .. } in members {
            let chunk = Chunk {
                start: segment.start,
                tokens: segment.tokens.len() as u32,
            };
            for picture in self.live[id]
                .request
                .pictures
                .iter()
                .filter(|picture| picture.image.overlaps(chunk))
            {
                let image = picture.image;
                if !self.encoded.contains_key(&image.hash) {
                    self.encoded
                        .insert(image.hash, self.runner.encode(picture)?);
                }
                let (bytes, from) = (&self.encoded[&image.hash], image.start.max(chunk.start));
                let to = (image.start + image.tokens).min(chunk.start + chunk.tokens);
                let [begin, end] = [from, to].map(|place| {
                    (place - image.start) as usize * (bytes.len() / image.tokens as usize)
                });
                runs.push((
                    (first_row + from - chunk.start) as usize,
                    bytes[begin..end].into(),
                ));
            }
            first_row += chunk.tokens;
        }
        Ok(runs)
    }

    /// Picks a token at each position for as long as it equals the draft that follows. Drafts are greedy, so this is
    /// exact rejection sampling, and a seeded request draws what it would without them.
    fn sample(
        &mut self,
        Member { index, id, segment }: &Member,
        first_row: usize,
        best: &[u32],
        outcome: &mut Outcome,
    ) -> Result<Vec<Token>> {
        let (live, mut tokens) = (
            self.live.get_mut(id).expect("it is in the step"),
            Vec::new(),
        );
        let Submission {
            sampling,
            wants_logits,
            stop_after,
            ..
        } = *live.request;
        let stop = loop {
            let row = first_row + tokens.len();
            let logits = (wants_logits || !sampling.is_greedy())
                .then(|| self.runner.logits(row))
                .transpose()?;
            let drawn = logits.as_ref().filter(|_| !sampling.is_greedy());
            let token = drawn.map_or(best[row], |logits| {
                sampling.draw(logits, best[row], &mut live.rng)
            });
            live.tokens.push(token);
            live.hash.push_token(token);
            outcome.hashes.extend(
                live.tokens
                    .len()
                    .is_multiple_of(self.runner.config.block_size as usize)
                    .then_some((*id, live.hash.hash())),
            );
            tokens.push(Token {
                request: *id,
                id: token,
                logits: logits.filter(|_| wants_logits),
                draft_logits: None,
            });
            let stop = live.request.stop_tokens.contains(&token)
                || stop_after == Some(live.generated() as u32);
            if stop || live.drafts.get(tokens.len() - 1) != Some(&token) {
                break stop;
            }
        };
        let rejected = segment.samples as usize - tokens.len();
        live.state = segment
            .saves
            .iter()
            .nth_back(rejected)
            .filter(|_| tokens.len() > 1)
            .map(|(_, blocks)| blocks.clone());
        outcome.sampled[*index] = Sampled {
            tokens: tokens.len() as u8,
            stop,
        };
        Ok(tokens)
    }

    /// Runs the MTP head over the step's rows, each with the token that follows it, which fills the head's cache and
    /// gives the first draft. Each further draft takes a pass of one row.
    fn draft(&mut self, mut members: Vec<Member>, tokens: &mut [Vec<Token>]) -> Result<()> {
        let (mut selected, mut first_row) = (Vec::new(), 0);
        for Member { id, segment, .. } in &mut members {
            let following = &self.live[id].tokens[segment.start as usize + 1..];
            segment
                .tokens
                .iter_mut()
                .zip(following)
                .for_each(|(place, &token)| *place = token);
            selected
                .extend((segment.samples > 0).then(|| (first_row + following.len() - 1) as u32));
            first_row += segment.tokens.len();
        }
        let mut drafts = self
            .runner
            .draft(self.input(&members), Hidden::Trunk, &selected)?;
        members.retain(|member| member.segment.samples > 0);
        for (row, Member { index, id, segment }) in members.iter_mut().enumerate() {
            if let Some(last) = tokens[*index]
                .last_mut()
                .filter(|token| token.logits.is_some())
            {
                last.draft_logits = Some(self.runner.logits(row)?);
            }
            let live = self.live(*id);
            (live.drafts, segment.start) = (vec![drafts[row]], live.tokens.len() as u32 - 2);
        }
        let (config, rows) = (
            self.runner.config.clone(),
            Vec::from_iter(0..members.len() as u32),
        );
        for _ in (1..config.num_speculative_tokens).take_while(|_| !rows.is_empty()) {
            for (Member { segment, .. }, &draft) in members.iter_mut().zip(&drafts) {
                *segment = Segment {
                    start: segment.start + 1,
                    tokens: vec![draft],
                    samples: 1,
                    blocks: std::mem::take(&mut segment.blocks),
                    ..Segment::default()
                };
                // At the end of the context there may be no block, and then the draft is never verified.
                if segment.start / config.block_size >= segment.blocks.len() as u32 {
                    (segment.start, segment.blocks) = (0, vec![0]);
                }
            }
            drafts = self
                .runner
                .draft(self.input(&members), Hidden::Head, &rows)?;
            members
                .iter()
                .zip(&drafts)
                .for_each(|(member, &draft)| self.live(member.id).drafts.push(draft));
        }
        for Member { id, .. } in members {
            let live = self.live(id);
            let predicted = live.request.prediction.iter().skip(live.generated());
            live.drafts
                .iter_mut()
                .zip(predicted)
                .for_each(|(draft, &token)| *draft = token);
        }
        Ok(())
    }
}
