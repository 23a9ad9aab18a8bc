//! Made-up tokens and pictures for a workload's requests, which have only lengths.

use twinfer_model::Vision;
use twinfer_scheduler::{Arrival, BlockHash, Image};

use crate::request::{Picture, Submission};

/// The seeds of the tokens that only one request has, and of those in a shared prefix.
const OWN_TOKENS_SEED: BlockHash = BlockHash(1);
const SHARED_TOKENS_SEED: BlockHash = BlockHash(2);

impl Submission {
    /// A workload's request, with made-up tokens that agree where it shares a prefix, and made-up pictures.
    pub fn made_up(arrival: &Arrival, vocab: usize, tower: Option<Vision>) -> Self {
        let request = &arrival.request;
        let prompt = (0..request.prompt_len)
            .map(|position| made_up_token(arrival, position, vocab))
            .collect();
        let mut submission = Self::new(request.id, request.arrival, prompt, request.max_tokens);
        submission.priority = request.priority;
        submission.class = request.class.clone();
        submission.turn = request.turn;
        submission.slo = request.slo.clone();
        submission.predicted_output_len = request.predicted_output_len;
        submission.timeout = request.timeout;
        if arrival.output_len < request.max_tokens {
            submission.stop_after = Some(arrival.output_len);
        }
        if let (Some(tower), Some(images)) = (&tower, &request.images) {
            let pictures = images.iter().map(|image| made_up_picture(tower, image));
            submission.pictures = pictures.collect();
        }
        submission
    }
}

fn made_up_token(arrival: &Arrival, position: u32, vocab: usize) -> u32 {
    let prefix = arrival.prefix.as_ref();
    let stream = match prefix.and_then(|prefix| prefix.piece_at(position)) {
        Some(piece) => SHARED_TOKENS_SEED.then(piece),
        None => OWN_TOKENS_SEED.then(arrival.request.id.0),
    };
    (stream.then(position.into()).0 % vocab as u64) as u32
}

/// Noise that is as near square as its tokens allow, and the same wherever the image appears.
fn made_up_picture(tower: &Vision, image: &Image) -> Picture {
    let tokens_down = (1..=image.tokens.isqrt())
        .rfind(|&down| image.tokens.is_multiple_of(down))
        .unwrap_or(1);
    Picture::of_noise(tower, *image, [image.tokens / tokens_down, tokens_down])
}
