//! From image files to the pictures and placeholders of a prompt, as Qwen's processor in transformers does it.

use std::error::Error;
use std::io::Cursor;

use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageDecoder, ImageReader, Rgb, RgbImage, Rgba};
use twinfer_engine::{Picture, Submission};
use twinfer_model::{EngineSettings, Vision};

use crate::tokenizer::{Tokenizer, TokenizerError};

/// A larger file is refused before it is decoded.
const MAX_FILE_PIXELS: u64 = 64 << 20;
/// The most that one side of an image may be of the other, as in Qwen's processor.
const MAX_ASPECT_RATIO: u64 = 200;
/// The least and the most pixels in all of a video's frames, as the published checkpoints have them.
const VIDEO_PIXELS: [u32; 2] = [1 << 12, 24 << 20];
/// A list of frames has no times, so it gets the rate at which Qwen's processor samples videos.
const FRAMES_PER_SECOND: f64 = 2.0;

/// Files in PNG, JPEG or WebP.
#[non_exhaustive]
pub enum Media {
    /// One file.
    Image(Vec<u8>),
    /// A file for each frame.
    Video(Vec<Vec<u8>>),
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

type Result<T> = std::result::Result<T, MediaError>;

/// Decodes and scales images for a vision tower, and gives each its placeholder tokens.
pub struct ImageProcessor {
    tower: Vision,
    min_pixels: u32,
    max_pixels: u32,
    engine: EngineSettings,
}

/// A prompt in which each picture has a placeholder for each of its tokens.
#[derive(Default)]
struct ExpandedPrompt {
    tokens: Vec<u32>,
    pictures: Vec<Picture>,
}

#[derive(Clone, Copy)]
enum Modality {
    Image,
    Video,
}

impl ImageProcessor {
    /// Images are scaled to within the bounds of the checkpoint that `tokenizer` was read from, and of `engine`.
    pub fn new(tower: Vision, engine: &EngineSettings, tokenizer: &Tokenizer) -> Self {
        let longest_edge = tokenizer.image_size_bound("longest_edge");
        let shortest_edge = tokenizer.image_size_bound("shortest_edge");
        let max_pixels = longest_edge.unwrap_or(u32::MAX).min(engine.max_pixels);
        Self {
            tower,
            min_pixels: shortest_edge.unwrap_or(Vision::MIN_PIXELS).min(max_pixels),
            max_pixels,
            engine: engine.clone(),
        }
    }

    /// Puts `media` into the request's prompt, and sets its pictures. Each run of placeholders in the prompt is for
    /// the next of `media`. If the prompt has none, they all go before it.
    pub fn attach(
        &self,
        request: &mut Submission,
        media: &[Media],
        tokenizer: &Tokenizer,
    ) -> Result<()> {
        self.check_counts(media)?;
        let [vision_start, vision_end] = self.tower.markers;
        let prompt = self.with_one_placeholder_each(&request.prompt, media.len())?;

        let mut expanded = ExpandedPrompt::default();
        let mut media = media.iter();
        let mut tokens = prompt.into_iter().peekable();
        while let Some(token) = tokens.next() {
            if !self.is_placeholder(token) {
                expanded.tokens.push(token);
                continue;
            }
            match media.next().expect("the placeholders have been counted") {
                Media::Image(file) => self.push_image(&mut expanded, file)?,
                Media::Video(files) => {
                    // Each patch of frames gets markers of its own, in place of the pair around the video.
                    expanded.tokens.pop_if(|last| *last == vision_start);
                    tokens.next_if_eq(&vision_end);
                    self.push_video(&mut expanded, files, tokenizer)?;
                }
            }
        }
        request.prompt = expanded.tokens;
        request.pictures = expanded.pictures;
        Ok(())
    }

    fn check_counts(&self, media: &[Media]) -> Result<()> {
        let mut images = 0;
        let mut frames = 0;
        for each in media {
            match each {
                Media::Image(_) => images += 1,
                Media::Video(files) => frames += files.len(),
            }
        }
        let check = |count, key, limit: u32| {
            if count > limit as usize {
                return Err(MediaError::TooMany { count, key, limit });
            }
            Ok(())
        };
        let engine = &self.engine;
        check(
            images,
            "limit_images_per_prompt",
            engine.limit_images_per_prompt,
        )?;
        check(
            frames,
            "limit_frames_per_prompt",
            engine.limit_frames_per_prompt,
        )
    }

    fn is_placeholder(&self, token: u32) -> bool {
        self.tower.placeholders.contains(&token)
    }

    /// The prompt with exactly one placeholder for each of the `given` images and videos.
    fn with_one_placeholder_each(&self, prompt: &[u32], given: usize) -> Result<Vec<u32>> {
        let mut prompt = prompt.to_vec();
        prompt.dedup_by(|next, previous| next == previous && self.is_placeholder(*next));
        let places = prompt
            .iter()
            .filter(|&&token| self.is_placeholder(token))
            .count();
        if places == 0 {
            let [vision_start, vision_end] = self.tower.markers;
            let place = [vision_start, self.placeholder(Modality::Image), vision_end];
            return Ok([place.repeat(given), prompt].concat());
        }
        if places != given {
            return Err(MediaError::PlaceholderMismatch { places, given });
        }
        Ok(prompt)
    }

    fn placeholder(&self, modality: Modality) -> u32 {
        let [image, video] = self.tower.placeholders;
        match modality {
            Modality::Image => image,
            Modality::Video => video,
        }
    }

    fn push_image(&self, prompt: &mut ExpandedPrompt, file: &[u8]) -> Result<()> {
        let image = decode(file)?;
        let size = self.scaled_size(&image);
        self.push_picture(prompt, &[image], size, Modality::Image)
    }

    fn scaled_size(&self, image: &RgbImage) -> [u32; 2] {
        let bounds = [self.min_pixels, self.max_pixels];
        self.tower.fit(image.dimensions().into(), bounds)
    }

    /// A video is a picture for each patch of frames, and each follows the time of its middle as text.
    fn push_video(
        &self,
        prompt: &mut ExpandedPrompt,
        files: &[Vec<u8>],
        tokenizer: &Tokenizer,
    ) -> Result<()> {
        let [vision_start, vision_end] = self.tower.markers;
        let frames_per_patch = self.tower.frames;
        let first = decode(files.first().ok_or(MediaError::NoFrames)?)?;
        let padded_frames = files.len().next_multiple_of(frames_per_patch) as u32;
        let bounds = VIDEO_PIXELS.map(|pixels| (pixels / padded_frames).min(self.max_pixels));
        let size = self.tower.fit(first.dimensions().into(), bounds);

        for (patch, files) in files.chunks(frames_per_patch).enumerate() {
            let first_frame = patch * frames_per_patch;
            let last_frame = first_frame + files.len() - 1;
            let seconds = (first_frame + last_frame) as f64 / 2.0 / FRAMES_PER_SECOND;
            let timestamp =
                tokenizer.encode_without_special_tokens(&format!("<{seconds:.1} seconds>"))?;
            let frames: Vec<RgbImage> = files
                .iter()
                .map(|file| decode(file))
                .collect::<Result<_>>()?;
            prompt.tokens.extend(timestamp);
            prompt.tokens.push(vision_start);
            self.push_picture(prompt, &frames, size, Modality::Video)?;
            prompt.tokens.push(vision_end);
        }
        Ok(())
    }

    fn push_picture(
        &self,
        prompt: &mut ExpandedPrompt,
        frames: &[RgbImage],
        size: [u32; 2],
        modality: Modality,
    ) -> Result<()> {
        let start = prompt.tokens.len();
        let end = start + self.tower.tokens(size) as usize;
        if end >= self.engine.max_model_len as usize {
            return Err(MediaError::PromptTooLong(self.engine.max_model_len));
        }
        let frames = frames.iter().map(|frame| resize(frame, size)).collect();
        let picture = Picture::new(&self.tower, start as u32, size, frames);
        prompt.pictures.push(match modality {
            Modality::Image => picture,
            Modality::Video => picture.of_video(),
        });
        prompt.tokens.resize(end, self.placeholder(modality));
        Ok(())
    }
}

/// The image in a file: upright, and over white where it is transparent.
fn decode(file: &[u8]) -> Result<RgbImage> {
    let reader = ImageReader::new(Cursor::new(file)).with_guessed_format();
    let mut decoder = reader
        .map_err(unreadable)?
        .into_decoder()
        .map_err(unreadable)?;
    let (width, height) = decoder.dimensions();
    check_dimensions(width, height)?;
    let orientation = decoder.orientation().map_err(unreadable)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
    image.apply_orientation(orientation);
    let image = image.into_rgba8();
    Ok(RgbImage::from_fn(image.width(), image.height(), |x, y| {
        over_white(*image.get_pixel(x, y))
    }))
}

fn unreadable(cause: impl Error + Send + Sync + 'static) -> MediaError {
    MediaError::Unreadable(Box::new(cause))
}

fn check_dimensions(width: u32, height: u32) -> Result<()> {
    let shorter = u64::from(width.min(height));
    let longer = u64::from(width.max(height));
    if shorter * longer > MAX_FILE_PIXELS {
        return Err(MediaError::TooLarge(width, height));
    }
    if shorter == 0 || longer > MAX_ASPECT_RATIO * shorter {
        return Err(MediaError::TooNarrow(width, height));
    }
    Ok(())
}

fn over_white(pixel: Rgba<u8>) -> Rgb<u8> {
    const FULL: u32 = u8::MAX as u32;
    let [red, green, blue, alpha] = pixel.0.map(u32::from);
    let blend = |colour| (colour * alpha + FULL * (FULL - alpha) + FULL / 2) / FULL;
    Rgb([red, green, blue].map(|colour| blend(colour) as u8))
}

/// Bicubic, across and then down, with a rounding between the two as in Pillow.
fn resize(image: &RgbImage, [width, height]: [u32; 2]) -> Vec<u8> {
    let across = imageops::resize(image, width, image.height(), FilterType::CatmullRom);
    imageops::resize(&across, width, height, FilterType::CatmullRom).into_raw()
}

#[cfg(test)]
mod tests {
    use twinfer_model::{Bytes, ModelSpec};
    use twinfer_scheduler::{Nanos, RequestId};

    use super::*;

    fn fixture(name: &str) -> Vec<u8> {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/images");
        std::fs::read(format!("{folder}/{name}.png")).unwrap()
    }

    /// With the bounds of scripts/make_images.py.
    fn processor() -> ImageProcessor {
        let model = ModelSpec::preset("qwen3.5-0.8b", None).unwrap();
        ImageProcessor {
            tower: model.vision.unwrap(),
            min_pixels: 4096,
            max_pixels: 8192,
            engine: EngineSettings::defaults(Default::default(), &model, Bytes(0)),
        }
    }

    /// Pillow weighs in fixed point, so each of its two passes may round the other way.
    #[test]
    fn images_are_scaled_as_transformers_scales_them() {
        for name in ["small", "large", "transparent"] {
            let given = decode(&fixture(name)).unwrap();
            let expected = decode(&fixture(&format!("{name}-scaled"))).unwrap();
            let size = processor().scaled_size(&given);
            assert_eq!(size, <[u32; 2]>::from(expected.dimensions()), "{name}");

            let scaled = resize(&given, size);
            let pairs = scaled.iter().zip(expected.as_raw());
            let errors: Vec<u8> = pairs.map(|(a, b)| a.abs_diff(*b)).collect();
            assert!(errors.iter().all(|&error| error <= 2), "{name}");
            let inexact = errors.iter().filter(|&&error| error > 0).count();
            assert!(inexact < errors.len() / 50, "{name}");
        }
    }

    #[test]
    fn each_patch_of_frames_has_its_time_and_its_markers() {
        let processor = processor();
        let [start, end] = processor.tower.markers;
        let pad = processor.placeholder(Modality::Video);
        let mut tokenizer = Tokenizer::default();
        tokenizer.estimate_what_is_missing();

        let mut request =
            Submission::new(RequestId(0), Nanos::ZERO, vec![7, start, pad, end, 8], 1);
        let video = Media::Video(vec![fixture("small"); 3]);
        processor
            .attach(&mut request, &[video], &tokenizer)
            .unwrap();

        let patch = |time| [tokenizer.encode(time).unwrap(), vec![start, pad, pad, end]].concat();
        let expected = [
            vec![7],
            patch("<0.2 seconds>"),
            patch("<1.0 seconds>"),
            vec![8],
        ];
        assert_eq!(request.prompt, expected.concat());
        let frames = request
            .pictures
            .iter()
            .map(|picture| picture.image().frames);
        assert_eq!(Vec::from_iter(frames), [2, 1]);
    }
}
