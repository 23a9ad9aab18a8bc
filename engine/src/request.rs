//! What goes into the engine, and what comes out.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use twinfer_model::Vision;
use twinfer_scheduler::{BlockHash, Image, Nanos, NewRequest, RequestId};

use crate::Sampling;

/// A still image, or the frames of a video that share patches.
#[derive(Clone, Debug)]
pub struct Picture {
    pub(crate) image: Image,
    /// Its tokens across and down.
    pub(crate) grid: [u32; 2],
    pub(crate) frames: Arc<[Vec<u8>]>,
}

impl Picture {
    /// `size` is a width and a height that [`Vision::fit`] gave, and each frame has RGB bytes, row by row. `start` is
    /// the place of its first placeholder in the prompt. If there are fewer frames than a patch has, the last repeats.
    ///
    /// # Panics
    /// If there is no frame, or one is not of that size.
    pub fn new(tower: &Vision, start: u32, size: [u32; 2], frames: Vec<Vec<u8>>) -> Self {
        let (side, mut hasher) = ((tower.patch * tower.merge) as u32, DefaultHasher::new());
        let is_whole = |frame: &Vec<u8>| frame.len() == Self::frame_bytes(size);
        assert!(
            !frames.is_empty()
                && frames.iter().all(is_whole)
                && size.iter().all(|&length| length > 0 && length % side == 0)
        );
        (size, &frames).hash(&mut hasher);
        let image = Image::new(BlockHash(hasher.finish()), start, tower.tokens(size));
        Self {
            image,
            grid: size.map(|length| length / side),
            frames: frames.into(),
        }
    }

    /// The length of one RGB frame of this width and height.
    pub(crate) fn frame_bytes([width, height]: [u32; 2]) -> usize {
        3 * width as usize * height as usize
    }

    /// Makes it count towards the limit on frames, and not that on images.
    #[must_use]
    pub fn of_video(mut self) -> Self {
        self.image.frames = self.frames.len() as u32;
        self
    }

    /// What a scheduler knows of it.
    pub fn image(&self) -> Image {
        self.image
    }
}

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
    /// The pictures in its prompt, in order.
    pub pictures: Vec<Picture>,
    /// A guess at its output. As far as it goes, it takes the place of the MTP head's drafts.
    pub prediction: Vec<u32>,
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
            pictures: Vec::new(),
            prediction: Vec::new(),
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
    /// With them, for the last token of a step, the logits of the MTP head's first draft.
    pub draft_logits: Option<Vec<f32>>,
}

impl Token {
    /// A token with no logits.
    pub fn new(request: RequestId, id: u32) -> Self {
        Self {
            request,
            id,
            logits: None,
            draft_logits: None,
        }
    }
}

impl Submission {
    /// What a scheduler is told of it, but for the hashes.
    pub fn describe(&self) -> NewRequest {
        let mut request = NewRequest::new(
            self.id,
            self.arrival,
            self.prompt.len().try_into().unwrap_or(u32::MAX),
            self.max_tokens,
        );
        request.priority = self.priority;
        request.images = (!self.pictures.is_empty())
            .then(|| Arc::new(self.pictures.iter().map(Picture::image).collect()));
        request
    }

    /// The hash of the prompt up to each token. Placeholders look alike, so each picture's own hash goes in too.
    pub(crate) fn running_hashes(&self) -> impl Iterator<Item = BlockHash> {
        let mut images = self.pictures.iter().map(Picture::image).peekable();
        (0..)
            .zip(&self.prompt)
            .scan(BlockHash::default(), move |hash, (place, &token)| {
                let image = images.next_if(|image| image.start == place);
                *hash = image
                    .map_or(*hash, |image| hash.then(image.hash.0))
                    .then(token.into());
                Some(*hash)
            })
    }

    /// A hash for each full block of the prompt.
    pub fn block_hashes(&self, block_size: u32) -> Vec<BlockHash> {
        self.running_hashes()
            .skip(block_size as usize - 1)
            .step_by(block_size as usize)
            .collect()
    }

    /// A token's time, row and column. A picture takes only as many positions as its longer side has tokens.
    pub(crate) fn position(&self, place: u32) -> [u32; 3] {
        let mut saved = 0;
        for &Picture {
            image,
            grid: [across, down],
            ..
        } in self
            .pictures
            .iter()
            .take_while(|each| each.image.start <= place)
        {
            let (first, within) = (image.start - saved, place - image.start);
            if within < image.tokens {
                return [first, first + within / across, first + within % across];
            }
            saved += image.tokens - across.max(down);
        }
        [place - saved; 3]
    }

    /// Why a model with this vocabulary cannot serve it, if it cannot.
    pub fn problem(&self, vocab: usize) -> Option<String> {
        let stray = self
            .prompt
            .iter()
            .chain(&self.prediction)
            .find(|&&token| token as usize >= vocab);
        let end = self
            .pictures
            .iter()
            .try_fold(0, |end, Picture { image, .. }| {
                image
                    .start
                    .checked_add(image.tokens)
                    .filter(|_| image.start >= end)
            });
        let misplaced = end.is_none_or(|end| end as usize > self.prompt.len());
        (stray.map(|token| {
            format!(
                "the token id {token} is outside the vocabulary, which ends at {}",
                vocab - 1
            )
        }))
        .or(misplaced.then(|| "the pictures overlap, or pass the end of the prompt".into()))
        .or(self.sampling.problem().map(String::from))
    }
}
