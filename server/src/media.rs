//! The images and videos of a request, and why they may be refused.

use std::error::Error;

use crate::tokenizer::TokenizerError;

/// A larger file is refused before it is decoded.
pub(crate) const MAX_FILE_PIXELS: u64 = 64 << 20;
/// The most that one side of an image may be of the other, as in Qwen's processor.
pub(crate) const MAX_ASPECT_RATIO: u64 = 200;

/// Files in PNG, JPEG or WebP.
#[non_exhaustive]
pub enum Media {
    /// One file.
    Image(Vec<u8>),
    /// A file for each frame.
    Video(Vec<Vec<u8>>),
}

impl Media {
    pub(crate) fn files(&self) -> &[Vec<u8>] {
        match self {
            Self::Image(file) => std::slice::from_ref(file),
            Self::Video(files) => files,
        }
    }
}

/// Why images or videos cannot go into a prompt.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MediaError {
    /// A file cannot be decoded.
    #[error("an image is damaged, or is not PNG, JPEG or WebP")]
    Unreadable(#[source] Box<dyn Error + Send + Sync>),
    /// An image of this width and height has too many pixels.
    #[error("an image of {0} x {1} is over the limit of {MAX_FILE_PIXELS} pixels; scale it down")]
    TooLarge(u32, u32),
    /// An image of this width and height is too narrow.
    #[error("an image of {0} x {1} has one side over {MAX_ASPECT_RATIO} times the other; crop it")]
    TooNarrow(u32, u32),
    /// A video is an empty list.
    #[error("a video has no frames")]
    NoFrames,
    /// There are more images or frames than the engine allows.
    #[error("the prompt has {count}, and {key} is {limit}")]
    TooMany {
        /// How many there are.
        count: usize,
        /// The setting that limits them.
        key: &'static str,
        /// Its value.
        limit: u32,
    },
    /// The prompt has placeholders, but not one for each image or video.
    #[error("the prompt has places for {places} images or videos, and {given} are given")]
    PlaceholderMismatch {
        /// The runs of placeholders.
        places: usize,
        /// The images and videos.
        given: usize,
    },
    /// The pictures' tokens do not fit a context of this length.
    #[error("with its images the prompt passes max_model_len, {0}; scale them down")]
    PromptTooLong(u32),
    /// A video's timestamps cannot be tokenized.
    #[error(transparent)]
    Tokenizer(#[from] TokenizerError),
}
