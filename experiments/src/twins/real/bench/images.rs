//! Made-up image files, which a model's processor turns into as many tokens as a workload's images have.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use image::{Rgb, RgbImage};
use serde::ser::Error as _;
use serde::{Serialize, Serializer};
use serde_json::json;
use twinfer_model::Vision;
use twinfer_scheduler::{BlockHash, Image};

use crate::error::{Error, Result};

/// Qwen's processor refuses an image that is more times as wide as it is high.
const MAX_ASPECT_RATIO: u32 = 200;
/// Four times what the published processors keep. A trace may name any number of tokens.
const MAX_PIXELS: u64 = 1 << 26;
/// The pixels along one side of a square of one colour. With noise in every pixel, a file would be far larger than a
/// photograph's.
const TILE_SIDE: u32 = 16;

/// A still image, or the pieces of one video. It is drawn only as it is serialised, on its request's own thread, so
/// that it does not hold up other requests.
pub(super) struct MadeUpMedia {
    pieces: Vec<Image>,
    tower: Option<Vision>,
    salt: BlockHash,
}

impl Serialize for MadeUpMedia {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let url = self.data_url().map_err(S::Error::custom)?;
        json!({"url": url}).serialize(serializer)
    }
}

impl MadeUpMedia {
    pub(super) fn new(pieces: &[Image], tower: Option<Vision>, salt: BlockHash) -> Self {
        Self {
            pieces: pieces.into(),
            tower,
            salt,
        }
    }

    /// A video is its frames in JPEG, set apart by commas, as vLLM takes them.
    fn data_url(&self) -> Result<String> {
        let first = &self.pieces[0];
        let size = self.size(first.tokens)?;
        if first.frames == 0 {
            let mut file = Vec::new();
            let picture = picture(self.salt.then(first.hash.0), size);
            let written = picture.write_with_encoder(PngEncoder::new(&mut file));
            written.map_err(Error::malformed)?;
            return Ok(format!("data:image/png;base64,{}", STANDARD.encode(file)));
        }
        let mut frames = Vec::new();
        for piece in &self.pieces {
            for frame in 0..piece.frames {
                let mut file = Vec::new();
                let picture = picture(self.salt.then(piece.hash.0).then(frame.into()), size);
                let written = picture.write_with_encoder(JpegEncoder::new(&mut file));
                written.map_err(Error::malformed)?;
                frames.push(STANDARD.encode(file));
            }
        }
        Ok(format!("data:video/jpeg;base64,{}", frames.join(",")))
    }

    /// The width and the height in pixels. They are whole tokens, so the processor does not scale the image.
    fn size(&self, tokens: u32) -> Result<[u32; 2]> {
        let Some(tower) = &self.tower else {
            return Err(Error::unsupported(
                "it has an image, and the scenario's model has no vision tower",
            ));
        };
        let token_side = (tower.patch * tower.merge) as u64;
        let pixels = u64::from(tokens).saturating_mul(token_side * token_side);
        let has_long_piece = self
            .pieces
            .iter()
            .any(|piece| piece.frames as usize > tower.frames);
        if pixels > MAX_PIXELS || has_long_piece {
            return Err(Error::unsupported(
                "it has an image with more pixels or frames than the model takes",
            ));
        }
        Ok(grid(tokens).map(|tokens| tokens * token_side as u32))
    }
}

/// The tokens across and down, as near a square as their count allows. A count that allows only a thin strip, as a
/// large prime does, gets the nearest square.
fn grid(tokens: u32) -> [u32; 2] {
    let tokens = tokens.max(1);
    let side = tokens.isqrt();
    let exact = (1..=side).rfind(|&down| tokens.is_multiple_of(down));
    match exact {
        Some(down) if tokens / down <= MAX_ASPECT_RATIO * down => [tokens / down, down],
        _ => [tokens / side, side],
    }
}

fn picture(seed: BlockHash, [width, height]: [u32; 2]) -> RgbImage {
    RgbImage::from_fn(width, height, |x, y| {
        let tile = seed
            .then((x / TILE_SIDE).into())
            .then((y / TILE_SIDE).into());
        let [red, green, blue, ..] = tile.0.to_le_bytes();
        Rgb([red, green, blue])
    })
}
