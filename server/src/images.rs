//! From image files to the pictures and placeholders of a prompt, as Qwen's processor in transformers does it.

use std::ops::Range;

use twinfer_engine::{Picture, Submission};
use twinfer_model::{EngineSettings, Vision};

use crate::image_file::{ImageHeader, StopCheck, decode_to_size};
use crate::media::{Media, MediaError};
use crate::tokenizer::Tokenizer;

const BYTES_PER_PIXEL: usize = 3;
/// The least and the most pixels in all of a video's frames, as the published checkpoints have them.
const VIDEO_PIXELS: [u32; 2] = [1 << 12, 24 << 20];
/// A list of frames has no times, so it gets the rate at which Qwen's processor samples videos.
const FRAMES_PER_SECOND: f64 = 2.0;

type Result<T, E = MediaError> = std::result::Result<T, E>;

/// Decodes and scales images for a vision tower, and gives each its placeholder tokens.
pub struct ImageProcessor {
    tower: Vision,
    min_pixels: u32,
    max_pixels: u32,
    engine: EngineSettings,
}

/// A prompt in which each picture has a placeholder for each of its tokens. It follows from the files' headers, so a
/// prompt that is too long is refused before anything is decoded.
#[derive(Default)]
pub(crate) struct PromptLayout {
    pub(crate) tokens: Vec<u32>,
    pub(crate) pictures: Vec<PlannedPicture>,
}

impl PromptLayout {
    /// The memory that the decoded pictures will take.
    pub(crate) fn picture_bytes(&self) -> usize {
        let bytes = |picture: &PlannedPicture| {
            let [width, height] = picture.size.map(|length| length as usize);
            picture.source.frames.len() * width * height * BYTES_PER_PIXEL
        };
        self.pictures.iter().map(bytes).sum()
    }
}

/// Which files of a request's media make a picture.
struct PictureSource {
    media: usize,
    frames: Range<usize>,
}

/// A picture that has its place, and has yet to be decoded.
pub(crate) struct PlannedPicture {
    source: PictureSource,
    tower: Vision,
    start: u32,
    size: [u32; 2],
    /// About the most memory that decoding one of its files takes.
    pub(crate) decoding_bytes: usize,
}

impl PlannedPicture {
    /// `media` are those that were laid out.
    pub(crate) fn decode<E: From<MediaError>>(
        self,
        media: &[Media],
        check: StopCheck<E>,
    ) -> Result<Picture, E> {
        let media = &media[self.source.media];
        let mut frames = Vec::new();
        for file in &media.files()[self.source.frames] {
            frames.push(decode_to_size(file, self.size, check)?);
        }
        let picture = Picture::new(&self.tower, self.start, self.size, frames);
        Ok(match media {
            Media::Image(_) => picture,
            Media::Video(_) => picture.of_video(),
        })
    }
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
        let go_on = &|| Ok::<(), MediaError>(());
        let layout = self.lay_out(&request.prompt, media, tokenizer, go_on)?;
        let planned = layout.pictures.into_iter();
        request.pictures = planned
            .map(|picture| picture.decode(media, go_on))
            .collect::<Result<_>>()?;
        request.prompt = layout.tokens;
        Ok(())
    }

    /// The first half of [`ImageProcessor::attach`], which decodes nothing.
    pub(crate) fn lay_out<E: From<MediaError>>(
        &self,
        prompt: &[u32],
        media: &[Media],
        tokenizer: &Tokenizer,
        check: StopCheck<E>,
    ) -> Result<PromptLayout, E> {
        self.check_counts(media)?;
        let [vision_start, vision_end] = self.tower.markers;
        let prompt = self.with_one_placeholder_each(prompt, media.len())?;

        let mut layout = PromptLayout::default();
        let mut media = media.iter().enumerate();
        let mut tokens = prompt.into_iter().peekable();
        while let Some(token) = tokens.next() {
            if !self.is_placeholder(token) {
                layout.tokens.push(token);
                continue;
            }
            let (index, next) = media.next().expect("the placeholders have been counted");
            let mut headers = Vec::new();
            for file in next.files() {
                check()?;
                headers.push(ImageHeader::read(file)?);
            }
            match next {
                Media::Image(_) => self.push_image(&mut layout, index, &headers)?,
                Media::Video(_) => {
                    // Each patch of frames gets markers of its own, in place of the pair around the video.
                    layout.tokens.pop_if(|last| *last == vision_start);
                    tokens.next_if_eq(&vision_end);
                    self.push_video(&mut layout, index, &headers, tokenizer)?;
                }
            }
        }
        Ok(layout)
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

    fn push_image(
        &self,
        layout: &mut PromptLayout,
        media: usize,
        headers: &[ImageHeader],
    ) -> Result<()> {
        let size = self
            .tower
            .fit(headers[0].size, [self.min_pixels, self.max_pixels]);
        let source = PictureSource {
            media,
            frames: 0..1,
        };
        self.push_picture(layout, source, headers, size, Modality::Image)
    }

    /// A video is a picture for each patch of frames, and each follows the time of its middle as text.
    fn push_video(
        &self,
        layout: &mut PromptLayout,
        media: usize,
        headers: &[ImageHeader],
        tokenizer: &Tokenizer,
    ) -> Result<()> {
        let [vision_start, vision_end] = self.tower.markers;
        let frames_per_patch = self.tower.frames;
        let first = headers.first().ok_or(MediaError::NoFrames)?;
        let padded_frames = headers.len().next_multiple_of(frames_per_patch) as u32;
        let bounds = VIDEO_PIXELS.map(|pixels| (pixels / padded_frames).min(self.max_pixels));
        let size = self.tower.fit(first.size, bounds);

        for (patch, headers) in headers.chunks(frames_per_patch).enumerate() {
            let first_frame = patch * frames_per_patch;
            let last_frame = first_frame + headers.len() - 1;
            let seconds = (first_frame + last_frame) as f64 / 2.0 / FRAMES_PER_SECOND;
            let timestamp =
                tokenizer.encode_without_special_tokens(&format!("<{seconds:.1} seconds>"))?;
            layout.tokens.extend(timestamp);
            layout.tokens.push(vision_start);
            let frames = first_frame..last_frame + 1;
            self.push_picture(
                layout,
                PictureSource { media, frames },
                headers,
                size,
                Modality::Video,
            )?;
            layout.tokens.push(vision_end);
        }
        Ok(())
    }

    /// `headers` are those of the picture's own frames.
    fn push_picture(
        &self,
        layout: &mut PromptLayout,
        source: PictureSource,
        headers: &[ImageHeader],
        size: [u32; 2],
        modality: Modality,
    ) -> Result<()> {
        let start = layout.tokens.len();
        let end = start + self.tower.tokens(size) as usize;
        if end >= self.engine.max_model_len as usize {
            return Err(MediaError::PromptTooLong(self.engine.max_model_len));
        }
        let decoding_bytes = headers.iter().map(|header| header.decoding_bytes);
        layout.pictures.push(PlannedPicture {
            source,
            tower: self.tower,
            start: start as u32,
            size,
            decoding_bytes: decoding_bytes.max().unwrap_or_default(),
        });
        layout.tokens.resize(end, self.placeholder(modality));
        Ok(())
    }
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
            let go_on = &|| Ok::<(), MediaError>(());
            let expected = image::load_from_memory(&fixture(&format!("{name}-scaled")));
            let expected = expected.unwrap().into_rgb8();
            let media = [Media::Image(fixture(name))];
            let layout = processor().lay_out(&[], &media, &Tokenizer::default(), go_on);
            let size = layout.unwrap().pictures[0].size;
            assert_eq!(size, <[u32; 2]>::from(expected.dimensions()), "{name}");

            let scaled = decode_to_size(&fixture(name), size, go_on).unwrap();
            let pairs = scaled.iter().zip(expected.as_raw());
            let errors: Vec<u8> = pairs.map(|(a, b)| a.abs_diff(*b)).collect();
            assert!(errors.iter().all(|&error| error <= 2), "{name}");
            let inexact = errors.iter().filter(|&&error| error > 0).count();
            assert!(inexact < errors.len() / 50, "{name}");
        }
    }

    /// The first file is cut after its header, so decoding it would give another error.
    #[test]
    fn a_prompt_that_is_too_long_is_refused_before_anything_is_decoded() {
        let mut processor = processor();
        processor.engine.max_model_len = 12;
        let cut = || Media::Image(fixture("large")[..200].into());
        let attach = |media: &[Media]| {
            let mut request = Submission::new(RequestId(0), Nanos::ZERO, vec![7], 1);
            processor.attach(&mut request, media, &Tokenizer::default())
        };
        assert!(matches!(attach(&[cut()]), Err(MediaError::Unreadable(_))));
        assert!(matches!(
            attach(&[cut(), cut()]),
            Err(MediaError::PromptTooLong(12))
        ));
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
