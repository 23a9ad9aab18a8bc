//! What goes into the engine, and what comes out.

use std::sync::Arc;

use twinfer_model::Vision;
use twinfer_scheduler::{BlockHash, Config, Image, Nanos, NewRequest, RequestId, RequestSlo, Turn};

use crate::grammar::Grammar;
use crate::hashing::{HashSpacing, PrefixHasher, keyed_hash};
use crate::logprobs::Logprobs;
use crate::sampling::Sampling;

/// A still image, or the frames of a video that share patches.
#[derive(Clone, Debug)]
pub struct Picture {
    pub(crate) image: Image,
    /// The picture's tokens across and down.
    pub(crate) grid: [u32; 2],
    pixels: Pixels,
}

#[derive(Clone, Debug)]
enum Pixels {
    /// The RGB bytes of each frame.
    Given(Arc<[Vec<u8>]>),
    /// Equal frames, which are made only when a step encodes them, so that a queue of them takes no memory.
    Noise { seed: BlockHash, frame_bytes: usize },
}

impl Picture {
    /// `size` is a width and a height that [`Vision::fit`] gave, and each frame has RGB bytes, row by row. `start` is
    /// the place of its first placeholder in the prompt. If there are fewer frames than a patch has, the last repeats.
    ///
    /// # Panics
    /// If there is no frame, or one is not of that size.
    pub fn new(tower: &Vision, start: u32, size: [u32; 2], frames: Vec<Vec<u8>>) -> Self {
        let token_side = (tower.patch * tower.merge) as u32;
        assert!(!frames.is_empty(), "a picture has a frame");
        assert!(
            frames
                .iter()
                .all(|frame| frame.len() == Self::frame_bytes(size)),
            "each frame has the picture's size"
        );
        assert!(
            size.iter()
                .all(|&length| length > 0 && length % token_side == 0),
            "a picture's sides are whole numbers of tokens"
        );
        Self {
            image: Image::new(keyed_hash((size, &frames)), start, tower.tokens(size)),
            grid: size.map(|length| length / token_side),
            pixels: Pixels::Given(frames.into()),
        }
    }

    /// A picture of noise in the place of a workload's `image`, with these tokens across and down.
    pub(crate) fn of_noise(tower: &Vision, mut image: Image, grid: [u32; 2]) -> Self {
        let token_bytes = Self::frame_bytes([(tower.patch * tower.merge) as u32; 2]);
        let pixels = Pixels::Noise {
            seed: image.hash,
            frame_bytes: token_bytes * image.tokens as usize,
        };
        image.hash = keyed_hash((image.hash.0, grid, image.frames.max(1)));
        Self {
            image,
            grid,
            pixels,
        }
    }

    /// The RGB bytes of each frame. If there are fewer frames than a patch has, the last repeats.
    pub(crate) fn frames(&self) -> Arc<[Vec<u8>]> {
        match &self.pixels {
            Pixels::Given(frames) => frames.clone(),
            Pixels::Noise { seed, frame_bytes } => {
                let noise = (0..).flat_map(|word| seed.then(word).0.to_le_bytes());
                Arc::new([noise.take(*frame_bytes).collect()])
            }
        }
    }

    /// The length of one RGB frame of this width and height.
    fn frame_bytes([width, height]: [u32; 2]) -> usize {
        3 * width as usize * height as usize
    }

    /// Makes the picture count towards the limit on frames, and not that on images.
    #[must_use]
    pub fn of_video(mut self) -> Self {
        self.image.frames = match &self.pixels {
            Pixels::Given(frames) => frames.len() as u32,
            Pixels::Noise { .. } => self.image.frames.max(1),
        };
        self
    }

    /// What a scheduler knows of the picture. Its hash has a secret key, and so differs between processes.
    pub fn image(&self) -> Image {
        self.image
    }
}

/// A request for the engine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Submission {
    /// The request's id, which no other open request may have.
    pub id: RequestId,
    /// When the client sent it, on the engine's clock.
    pub arrival: Nanos,
    /// The prompt's token ids.
    pub prompt: Vec<u32>,
    /// The most tokens to generate.
    pub max_tokens: u32,
    /// Smaller is more urgent.
    pub priority: i32,
    /// How tokens are picked.
    pub sampling: Sampling,
    /// Tokens that end the request.
    pub stop_tokens: Vec<u32>,
    /// Ends the request after this many tokens as a stop token would, unknown to the scheduler.
    pub stop_after: Option<u32>,
    /// Whether each [`Token`] comes with its logits.
    pub wants_logits: bool,
    /// The pictures in the prompt, in order.
    pub pictures: Vec<Picture>,
    /// A guess at the output. As far as the guess goes, it takes the place of the MTP head's drafts.
    pub prediction: Vec<u32>,
    /// Its tenant, or its kind of traffic.
    pub class: Option<Arc<str>>,
    /// Its place in a conversation.
    pub turn: Option<Turn>,
    /// Its SLO, if that is not its class's.
    pub slo: Option<Arc<RequestSlo>>,
    /// For policies, a guess at how many tokens it will generate.
    pub predicted_output_len: Option<u32>,
    /// It is cancelled this long after its arrival.
    pub timeout: Option<Nanos>,
    /// No stop token is picked until this many tokens have been generated. A grammar that is complete ends it sooner.
    pub min_tokens: u32,
    /// Tokens, each with what is added to its logit.
    pub logit_bias: Vec<(u32, f32)>,
    /// What the output must be a sentence of. The request ends when that is complete.
    pub grammar: Option<Arc<dyn Grammar>>,
    /// Each [`Token`] comes with its log probability, and those of this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens. They need the whole prompt computed, so it shares no blocks with any other.
    pub prompt_logprobs: Option<usize>,
    /// The request shares cached blocks only with those that have the same salt.
    pub cache_salt: Option<Arc<str>>,
    /// A prefill or a decode worker serves it from its prompt to its end, with no transfer.
    #[doc(hidden)]
    pub is_whole: bool,
    /// How many requests the engine took before it. Unlike an id, this is never used again.
    pub(crate) serial: u64,
}

impl Submission {
    /// A greedy request that runs to `max_tokens`.
    pub fn new(id: RequestId, arrival: Nanos, prompt: Vec<u32>, max_tokens: u32) -> Self {
        Self {
            id,
            arrival,
            prompt,
            max_tokens,
            priority: 0,
            sampling: Sampling::default(),
            stop_tokens: Vec::new(),
            stop_after: None,
            wants_logits: false,
            pictures: Vec::new(),
            prediction: Vec::new(),
            class: None,
            turn: None,
            slo: None,
            predicted_output_len: None,
            timeout: None,
            min_tokens: 0,
            logit_bias: Vec::new(),
            grammar: None,
            logprobs: None,
            prompt_logprobs: None,
            cache_salt: None,
            is_whole: false,
            serial: 0,
        }
    }

    /// What a scheduler is told of the request, but for the block hashes.
    pub fn describe(&self) -> NewRequest {
        let prompt_len = self.prompt.len().try_into().unwrap_or(u32::MAX);
        let mut request = NewRequest::new(self.id, self.arrival, prompt_len, self.max_tokens);
        request.priority = self.priority;
        request.class = self.class.clone();
        request.turn = self.turn;
        request.slo = self.slo.clone();
        request.predicted_output_len = self.predicted_output_len;
        request.timeout = self.timeout;
        request.is_whole = self.is_whole;
        if !self.pictures.is_empty() {
            request.images = Some(Arc::new(self.images().collect()));
        }
        request
    }

    pub(crate) fn images(&self) -> impl Iterator<Item = Image> {
        self.pictures.iter().map(Picture::image)
    }

    /// A hash for each full block of the prompt. The hashes have a secret key, and so differ between processes.
    pub fn block_hashes(&self, block_size: u32) -> Vec<BlockHash> {
        self.block_hashes_with(HashSpacing {
            block_size,
            lookahead: 0,
        })
    }

    /// The hashes that a scheduler with this `config` needs.
    #[doc(hidden)]
    pub fn block_hashes_for(&self, config: &Config) -> Vec<BlockHash> {
        self.block_hashes_with(HashSpacing::of(config))
    }

    fn block_hashes_with(&self, spacing: HashSpacing) -> Vec<BlockHash> {
        let mut hashes = Vec::new();
        self.hash_prompt(|num_tokens, hasher| {
            if spacing.has_hash_after(num_tokens) {
                hashes.push(hasher.hash());
            }
        });
        hashes
    }

    /// The hasher after the prompt's last token. `visit` sees it after each token, with the number of tokens so far.
    pub(crate) fn hash_prompt(&self, mut visit: impl FnMut(usize, &PrefixHasher)) -> PrefixHasher {
        let mut hasher = PrefixHasher::new();
        if let Some(salt) = &self.cache_salt {
            hasher.push_salt(salt);
        }
        if self.prompt_logprobs.is_some() {
            hasher.push_salt((self.id, self.serial));
        }
        let mut images = self.images().peekable();
        for (position, &token) in self.prompt.iter().enumerate() {
            // All pictures have the same placeholders, so a picture's own hash must go in too.
            if let Some(image) = images.next_if(|image| image.start as usize == position) {
                hasher.push_picture(image.hash);
            }
            hasher.push_token(token);
            visit(position + 1, &hasher);
        }
        hasher
    }

    /// Shows `take` all that the prompt's cache depends on, and its salt. Unlike a hash here, those bytes are the same
    /// in every process. Each list comes after its length, so that no two prompts give the same bytes.
    #[doc(hidden)]
    pub fn spell_prompt(&self, mut take: impl FnMut(&[u8])) {
        let mut take_list = |bytes: &[u8]| {
            take(&(bytes.len() as u64).to_le_bytes());
            take(bytes);
        };
        take_list(bytemuck::cast_slice(&self.prompt));
        take_list(self.cache_salt.as_deref().unwrap_or_default().as_bytes());
        for picture in &self.pictures {
            let frames = picture.frames();
            let [across, down] = picture.grid;
            let place = [picture.image.start, across, down, frames.len() as u32];
            take_list(bytemuck::cast_slice(&place));
            for frame in frames.iter() {
                take_list(frame);
            }
        }
    }

    /// The time, row and column by which the token at `index` is rotated (M-RoPE). A picture takes only as many
    /// positions as its longer side has tokens, so the text after it has positions below its indices.
    pub(crate) fn rope_position(&self, index: u32) -> [u32; 3] {
        let mut positions_saved = 0;
        for Picture { image, grid, .. } in &self.pictures {
            if index < image.start {
                break;
            }
            let [across, down] = *grid;
            let offset = index - image.start;
            if offset < image.tokens {
                let first = image.start - positions_saved;
                return [first, first + offset / across, first + offset % across];
            }
            positions_saved += image.tokens - across.max(down);
        }
        [index - positions_saved; 3]
    }

    /// Why a model with this vocabulary cannot serve the request, if it cannot.
    pub fn problem(&self, vocab: usize) -> Option<String> {
        let biased = self.logit_bias.iter().map(|(token, _)| token);
        let mut tokens = self.prompt.iter().chain(&self.prediction).chain(biased);
        if let Some(token) = tokens.find(|&&token| token as usize >= vocab) {
            let last = vocab - 1;
            return Some(format!(
                "the token id {token} is outside the vocabulary, which ends at {last}"
            ));
        }
        if !self.pictures_are_in_place() {
            return Some("the pictures overlap, are empty, or pass the end of the prompt".into());
        }
        if !self.logit_bias.iter().all(|(_, bias)| bias.is_finite()) {
            return Some("a logit bias is not finite".into());
        }
        self.sampling.problem().map(String::from)
    }

    fn pictures_are_in_place(&self) -> bool {
        let mut end = 0;
        for image in self.images() {
            if u64::from(image.start) < end || image.tokens == 0 {
                return false;
            }
            end = u64::from(image.start) + u64::from(image.tokens);
        }
        end <= self.prompt.len() as u64
    }
}

/// A generated token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// The request that generated the token.
    pub request: RequestId,
    /// The token's id in the vocabulary.
    pub id: u32,
    /// The logits that the token was picked from, if they were asked for.
    pub logits: Option<Vec<f32>>,
    /// With them, for the last token of a step, the logits of the MTP head's first draft.
    pub draft_logits: Option<Vec<f32>>,
    /// How likely the token was, if that was asked for.
    pub logprobs: Option<Logprobs>,
    /// With a request's first token, the same for each token of its prompt from the second on.
    pub prompt_logprobs: Vec<Logprobs>,
}

impl Token {
    /// A token with no logits.
    pub fn new(request: RequestId, id: u32) -> Self {
        Self {
            request,
            id,
            logits: None,
            draft_logits: None,
            logprobs: None,
            prompt_logprobs: Vec::new(),
        }
    }
}
