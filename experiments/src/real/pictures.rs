//! From image files to the pictures and placeholders of a prompt, as Qwen's processor in transformers does it.

use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageDecoder, ImageReader, Rgb, RgbImage};
use twinfer_engine::Picture;
use twinfer_model::{EngineSettings, Vision};

use super::Text;
use crate::workload::LEAST_PIXELS;

/// The most pixels in a file, and the most that one side may be of the other.
const MOST_PIXELS: u64 = 64 << 20;
const MOST_ASPECT: u64 = 200;
/// The least and the most pixels in all of a video's frames, as the published checkpoints have them.
const VIDEO_PIXELS: [u32; 2] = [1 << 12, 24 << 20];
/// A list of frames has no times, so it gets the rate at which the processor samples videos.
const FRAMES_PER_SECOND: f64 = 2.0;

/// Files in PNG, JPEG or WebP.
pub(crate) enum Media {
    Image(Vec<u8>),
    Video(Vec<Vec<u8>>),
}

pub(crate) struct Preprocessor {
    tower: Vision,
    /// The least and the most pixels of an image.
    pixels: [u32; 2],
    engine: EngineSettings,
}

/// Upright, and over white where it is transparent.
fn decode(file: &[u8]) -> Result<RgbImage> {
    let unreadable = "an image is damaged, or is not PNG, JPEG or WebP";
    let mut decoder = ImageReader::new(Cursor::new(file))
        .with_guessed_format()?
        .into_decoder()
        .context(unreadable)?;
    let [width, height] = <[u32; 2]>::from(decoder.dimensions()).map(u64::from);
    ensure!(
        width * height <= MOST_PIXELS,
        "an image of {width} x {height} is over the limit of {MOST_PIXELS} pixels; scale it down"
    );
    ensure!(
        (1..=MOST_ASPECT * width.min(height)).contains(&width.max(height)),
        "an image of {width} x {height} has one side over {MOST_ASPECT} times the other; crop it"
    );
    let orientation = decoder.orientation().context(unreadable)?;
    let mut image = DynamicImage::from_decoder(decoder).context(unreadable)?;
    image.apply_orientation(orientation);
    let image = image.into_rgba8();
    Ok(RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        Rgb([red, green, blue]
            .map(|colour| ((colour * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    }))
}

/// Bicubic, across and then down, with a rounding between the two as in Pillow.
fn resize(image: &RgbImage, [width, height]: [u32; 2]) -> Vec<u8> {
    let across = imageops::resize(image, width, image.height(), FilterType::CatmullRom);
    imageops::resize(&across, width, height, FilterType::CatmullRom).into_raw()
}

impl Preprocessor {
    pub(crate) fn new(tower: Vision, engine: &EngineSettings, text: &Text) -> Self {
        let bound = |key: &str| {
            text.images["size"][key]
                .as_u64()
                .and_then(|pixels| u32::try_from(pixels).ok())
        };
        let most = bound("longest_edge")
            .unwrap_or(u32::MAX)
            .min(engine.max_pixels);
        Self {
            tower,
            pixels: [
                bound("shortest_edge").unwrap_or(LEAST_PIXELS).min(most),
                most,
            ],
            engine: engine.clone(),
        }
    }

    /// Each run of placeholders in `prompt` is for the next of `media`. If it has none, they go before it.
    pub(crate) fn place(
        &self,
        prompt: &[u32],
        media: &[Media],
        text: &Text,
    ) -> Result<(Vec<u32>, Vec<Picture>)> {
        let frames = |each: &Media| {
            if let Media::Video(frames) = each {
                frames.len()
            } else {
                0
            }
        };
        let images = media
            .iter()
            .filter(|each| matches!(each, Media::Image(_)))
            .count();
        for (count, key, most) in [
            (
                images,
                "limit_images_per_prompt",
                self.engine.limit_images_per_prompt,
            ),
            (
                media.iter().map(frames).sum(),
                "limit_frames_per_prompt",
                self.engine.limit_frames_per_prompt,
            ),
        ] {
            ensure!(
                count <= most as usize,
                "the prompt has {count}, and {key} is {most}"
            );
        }
        let (
            Vision {
                placeholders,
                markers: [start, end],
                ..
            },
            mut prompt,
        ) = (self.tower, prompt.to_vec());
        prompt.dedup_by(|a, b| a == b && placeholders.contains(a));
        match prompt
            .iter()
            .filter(|token| placeholders.contains(token))
            .count()
        {
            0 => drop(prompt.splice(
                ..0,
                media.iter().flat_map(|_| [start, placeholders[0], end]),
            )),
            places if places == media.len() => {}
            places => bail!(
                "the prompt has places for {places} images or videos, and {} are given",
                media.len()
            ),
        }

        let (mut out, mut media, mut prompt) = (
            (Vec::new(), Vec::new()),
            media.iter(),
            prompt.into_iter().peekable(),
        );
        while let Some(token) = prompt.next() {
            match placeholders
                .contains(&token)
                .then(|| media.next())
                .flatten()
            {
                None => out.0.push(token),
                Some(Media::Image(file)) => {
                    let image = decode(file)?;
                    self.push(
                        &mut out,
                        &[&image],
                        self.tower.fit(image.dimensions().into(), self.pixels),
                        false,
                    )?;
                }
                Some(Media::Video(files)) => {
                    // Each patch of frames gets markers of its own.
                    out.0.pop_if(|last| *last == start);
                    prompt.next_if_eq(&end);
                    self.push_video(&mut out, files, text)?;
                }
            }
        }
        Ok(out)
    }

    fn push_video(
        &self,
        out: &mut (Vec<u32>, Vec<Picture>),
        files: &[Vec<u8>],
        text: &Text,
    ) -> Result<()> {
        let (each, [start, end]) = (self.tower.frames, self.tower.markers);
        let first = decode(files.first().context("a video has no frames")?)?;
        let bounds = VIDEO_PIXELS
            .map(|pixels| (pixels / files.len().next_multiple_of(each) as u32).min(self.pixels[1]));
        let size = self.tower.fit(first.dimensions().into(), bounds);
        for (index, files) in (0..).step_by(each).zip(files.chunks(each)) {
            let seconds = (2 * index + files.len() - 1) as f64 / 2.0 / FRAMES_PER_SECOND;
            out.0
                .extend(text.tokenize(&format!("<{seconds:.1} seconds>"), false)?);
            let frames: Vec<RgbImage> = files
                .iter()
                .map(|file| decode(file))
                .collect::<Result<_>>()?;
            out.0.push(start);
            self.push(out, &Vec::from_iter(&frames), size, true)?;
            out.0.push(end);
        }
        Ok(())
    }

    fn push(
        &self,
        (prompt, pictures): &mut (Vec<u32>, Vec<Picture>),
        frames: &[&RgbImage],
        size: [u32; 2],
        is_video: bool,
    ) -> Result<()> {
        let (tokens, most) = (
            self.tower.tokens(size) as usize,
            self.engine.max_model_len as usize,
        );
        ensure!(
            prompt.len() + tokens < most,
            "with its images the prompt passes max_model_len, {most}; scale them down"
        );
        let picture = Picture::new(
            &self.tower,
            prompt.len() as u32,
            size,
            frames.iter().map(|frame| resize(frame, size)).collect(),
        );
        pictures.push(if is_video {
            picture.of_video()
        } else {
            picture
        });
        prompt.extend(std::iter::repeat_n(
            self.tower.placeholders[usize::from(is_video)],
            tokens,
        ));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use twinfer_model::{Bytes, ModelSpec};

    use super::*;

    fn fixture(name: &str) -> Vec<u8> {
        std::fs::read(format!(
            "{}/tests/images/{name}.png",
            env!("CARGO_MANIFEST_DIR")
        ))
        .unwrap()
    }

    fn preprocessor() -> Preprocessor {
        let model = ModelSpec::preset("qwen3.5-0.8b", None).unwrap();
        let engine = EngineSettings::defaults(Default::default(), &model, Bytes(0));
        Preprocessor {
            tower: model.vision.unwrap(),
            pixels: [4096, 8192],
            engine,
        }
    }

    /// Pillow weighs in fixed point, so each of its two passes may round the other way.
    #[test]
    fn images_are_scaled_as_transformers_scales_them() {
        for name in ["small", "large", "transparent"] {
            let [given, expected] = [name.into(), format!("{name}-scaled")]
                .map(|name| decode(&fixture(&name)).unwrap());
            let size = preprocessor()
                .tower
                .fit(given.dimensions().into(), preprocessor().pixels);
            assert_eq!(size, <[u32; 2]>::from(expected.dimensions()), "{name}");
            let errors: Vec<u8> = resize(&given, size)
                .iter()
                .zip(expected.as_raw())
                .map(|(a, b)| a.abs_diff(*b))
                .collect();
            assert!(errors.iter().all(|&error| error <= 2), "{name}");
            assert!(
                errors.iter().filter(|&&error| error > 0).count() < errors.len() / 50,
                "{name}"
            );
        }
    }

    #[test]
    fn each_patch_of_frames_has_its_time_and_its_markers() {
        let (preprocessor, mut text) = (preprocessor(), Text::default());
        let (
            Vision {
                placeholders: [_, pad],
                markers: [start, end],
                ..
            },
            frames,
        ) = (preprocessor.tower, vec![fixture("small"); 3]);
        text.guesses = true;
        let (prompt, pictures) = preprocessor
            .place(&[7, start, pad, end, 8], &[Media::Video(frames)], &text)
            .unwrap();
        let patch = |time| [text.encode(time).unwrap(), vec![start, pad, pad, end]].concat();
        assert_eq!(
            prompt,
            [
                vec![7],
                patch("<0.2 seconds>"),
                patch("<1.0 seconds>"),
                vec![8]
            ]
            .concat()
        );
        assert_eq!(
            Vec::from_iter(pictures.iter().map(|picture| picture.image().frames)),
            [2, 1]
        );
    }
}
