//! Decoding and scaling one image file. The scaling goes band by band, which bounds its memory and lets it stop early.

use std::error::Error;
use std::io::Cursor;

use image::imageops::{self, FilterType};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageReader, Limits, Rgb, RgbImage, Rgba};

use crate::media::{MAX_ASPECT_RATIO, MAX_FILE_PIXELS, MediaError};

/// What a decoder may take besides the pixels, as for a colour profile that is compressed.
const MAX_METADATA_BYTES: u64 = 64 << 20;
/// Turning an image upright copies it, and so do some decoders.
const COPIES_WHILE_DECODING: usize = 2;
/// The rows or columns that are scaled at a time.
const BAND_PIXELS: u32 = 64;

/// Ends long work with an error once its result is no longer wanted.
pub(crate) type StopCheck<'a, E> = &'a dyn Fn() -> Result<(), E>;

type Result<T, E = MediaError> = std::result::Result<T, E>;

/// What a file says of its image.
pub(crate) struct ImageHeader {
    /// The width and the height, once it is upright.
    pub(crate) size: [u32; 2],
    /// About the most memory that decoding it takes.
    pub(crate) decoding_bytes: usize,
}

impl ImageHeader {
    pub(crate) fn read(file: &[u8]) -> Result<Self> {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};

        let mut decoder = open(file)?;
        let (width, height) = decoder.dimensions();
        let size = match decoder.orientation().map_err(unreadable)? {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => [height, width],
            _ => [width, height],
        };
        Ok(Self {
            size,
            decoding_bytes: decoder.total_bytes() as usize * COPIES_WHILE_DECODING,
        })
    }
}

/// The RGB bytes of a file's image at this size: upright, and over white where it is transparent. The scaling is
/// bicubic, across and then down, with a rounding between the two as in Pillow.
pub(crate) fn decode_to_size<E: From<MediaError>>(
    file: &[u8],
    [width, height]: [u32; 2],
    check: StopCheck<E>,
) -> Result<Vec<u8>, E> {
    let across = scale_across(&decode(file)?, width, check)?;
    Ok(scale_down(&across, height, check)?.into_raw())
}

fn open(file: &[u8]) -> Result<impl ImageDecoder> {
    let reader = ImageReader::new(Cursor::new(file)).with_guessed_format();
    let mut reader = reader.map_err(unreadable)?;
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_METADATA_BYTES);
    reader.limits(limits);
    let decoder = reader.into_decoder().map_err(unreadable)?;
    let (width, height) = decoder.dimensions();
    check_dimensions(width, height)?;
    Ok(decoder)
}

fn decode(file: &[u8]) -> Result<DynamicImage> {
    let mut decoder = open(file)?;
    let orientation = decoder.orientation().map_err(unreadable)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
    image.apply_orientation(orientation);
    Ok(image)
}

fn scale_across<E>(image: &DynamicImage, width: u32, check: StopCheck<E>) -> Result<RgbImage, E> {
    let mut scaled = RgbImage::new(width, image.height());
    for top in (0..image.height()).step_by(BAND_PIXELS as usize) {
        check()?;
        let band = image
            .crop_imm(0, top, image.width(), BAND_PIXELS)
            .into_rgba8();
        let band = RgbImage::from_fn(band.width(), band.height(), |x, y| {
            over_white(*band.get_pixel(x, y))
        });
        let band = imageops::resize(&band, width, band.height(), FilterType::CatmullRom);
        imageops::replace(&mut scaled, &band, 0, top.into());
    }
    Ok(scaled)
}

fn scale_down<E>(image: &RgbImage, height: u32, check: StopCheck<E>) -> Result<RgbImage, E> {
    let mut scaled = RgbImage::new(image.width(), height);
    for left in (0..image.width()).step_by(BAND_PIXELS as usize) {
        check()?;
        let band = imageops::crop_imm(image, left, 0, BAND_PIXELS, image.height()).to_image();
        let band = imageops::resize(&band, band.width(), height, FilterType::CatmullRom);
        imageops::replace(&mut scaled, &band, left.into(), 0);
    }
    Ok(scaled)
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

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use image::codecs::png::PngEncoder;
    use image::{ExtendedColorType, ImageEncoder};

    use super::*;

    fn pattern() -> RgbImage {
        RgbImage::from_fn(150, 200, |x, y| {
            Rgb([x * y, x * 7, y * 13].map(|colour| colour as u8))
        })
    }

    fn png(image: &RgbImage, exif: &[u8]) -> Vec<u8> {
        let mut file = Vec::new();
        let mut encoder = PngEncoder::new(&mut file);
        encoder.set_exif_metadata(exif.into()).unwrap();
        let (width, height) = image.dimensions();
        encoder
            .write_image(image, width, height, ExtendedColorType::Rgb8)
            .unwrap();
        file
    }

    #[test]
    fn bands_give_what_scaling_the_whole_image_does() {
        for [width, height] in [[96, 128], [224, 320]] {
            let across = imageops::resize(&pattern(), width, 200, FilterType::CatmullRom);
            let whole = imageops::resize(&across, width, height, FilterType::CatmullRom);
            let in_bands =
                decode_to_size::<MediaError>(&png(&pattern(), &[]), [width, height], &|| Ok(()));
            assert!(in_bands.unwrap() == whole.into_raw());
        }
    }

    #[test]
    fn scaling_stops_at_the_first_check_that_fails() {
        // Four bands of rows, and then two of columns.
        for failing in 1..=6 {
            let checks = Cell::new(0);
            let check = || {
                checks.set(checks.get() + 1);
                if checks.get() == failing {
                    Err(MediaError::NoFrames)
                } else {
                    Ok(())
                }
            };
            assert!(decode_to_size(&png(&pattern(), &[]), [96, 128], &check).is_err());
            assert_eq!(checks.get(), failing);
        }
    }

    #[test]
    fn a_header_has_the_size_of_the_upright_image() {
        for orientation in 1..=8 {
            // A big-endian TIFF directory with one entry: the tag 0x0112, a short.
            let entry = [1, 0x12, 0, 3, 0, 0, 0, 1, 0, orientation, 0, 0];
            let file = png(
                &pattern(),
                &[&b"MM\0*\0\0\0\x08\0\x01"[..], &entry, &[0; 4]].concat(),
            );
            let expected = if orientation <= 4 {
                [150, 200]
            } else {
                [200, 150]
            };
            let image = decode(&file).unwrap();
            assert_eq!([image.width(), image.height()], expected);
            assert_eq!(ImageHeader::read(&file).unwrap().size, expected);
        }
    }
}
