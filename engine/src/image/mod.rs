//! From an image's file to the pixels that the model is shown, by the steps of Moonshot's processor.

mod resize;
#[cfg(test)]
mod tests;
mod webp;

use std::fmt;
use std::io::Cursor;
use std::sync::{Mutex, OnceLock};

use base64::Engine as _;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbaImage};
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};

/// A token is a square of so many patches a side.
pub const MERGED: usize = 2;
/// A larger image is shrunk to so many patches, and to so many on a side.
const MOST_PATCHES: usize = 65_536;
const LONGEST_SIDE: usize = 512;
/// Above any phone's usual photos.
const MOST_PIXELS: u64 = 128_000_000;
const LARGEST_SIDE: u32 = 65_535;

/// RGB, padded to whole tokens.
pub struct Pixels {
    pub width: usize,
    pub height: usize,
    pub rgb: Vec<u8>,
}

/// A file whose header has been read, and whose size is within the limits.
pub struct Image {
    bytes: Vec<u8>,
    /// As it is shown, once it has been turned.
    pub(crate) width: u32,
    pub(crate) height: u32,
    orientation: Orientation,
    /// Of its pixels, as the file has them.
    decoded_bytes: u64,
    pub(crate) digest: [u8; 32],
    verdict: OnceLock<Result<()>>,
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "image {}x{}", self.width, self.height)
    }
}

fn unreadable(cause: impl fmt::Display) -> Error {
    Error::Request(format!("cannot read an image ({cause}); give a whole PNG, JPEG, WebP or GIF"))
}

/// The limit matters because a frame may be larger than its file says that the image is.
fn reader(bytes: &[u8], pixels: u64) -> Result<ImageReader<Cursor<&[u8]>>> {
    let mut reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format().map_err(unreadable)?;
    let mut limits = Limits::default();
    limits.max_alloc = Some(8 * pixels + (64 << 20));
    reader.limits(limits);
    Ok(reader)
}

impl Image {
    pub fn new(bytes: Vec<u8>) -> Result<Self> {
        let reader = reader(&bytes, MOST_PIXELS)?;
        let is_webp = reader.format() == Some(ImageFormat::WebP);
        let mut decoder = reader.into_decoder().map_err(unreadable)?;
        let (width, height) = decoder.dimensions();
        if !(1..=MOST_PIXELS).contains(&(u64::from(width) * u64::from(height))) || width.max(height) > LARGEST_SIDE {
            let limit = format!("{} million pixels, and {LARGEST_SIDE} a side", MOST_PIXELS / 1_000_000);
            return Err(Error::Request(format!("an image is {width}x{height}, and the limit is {limit}; resize it")));
        }
        if is_webp && webp::misstates_its_frame(&bytes, [width, height]) {
            return Err(unreadable("its frame is not of the size that it declares"));
        }
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let decoded_bytes = decoder.total_bytes();
        drop(decoder);
        // The orientations from 5 on swap the sides.
        let (width, height) = if orientation.to_exif() >= 5 { (height, width) } else { (width, height) };
        // A state that was saved of the photo unturned must not be found.
        let turn = Some([orientation.to_exif()]).filter(|_| orientation != Orientation::NoTransforms);
        let digest = Sha256::new_with_prefix(&bytes).chain_update(turn.as_slice().as_flattened()).finalize().into();
        Ok(Self { bytes, width, height, orientation, decoded_bytes, digest, verdict: OnceLock::new() })
    }

    /// No address is ever fetched.
    pub fn from_url(url: &str) -> Result<Self> {
        let Some((_, data)) = url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")) else {
            return Err(Error::Request(
                "an image's address is not fetched; send the image itself, as a base64 data URL".into(),
            ));
        };
        Self::from_base64(data)
    }

    pub fn from_base64(data: &str) -> Result<Self> {
        let data: Vec<_> = data.bytes().filter(|byte| !byte.is_ascii_whitespace() && *byte != b'=').collect();
        Self::new(base64::prelude::BASE64_STANDARD_NO_PAD.decode(data).map_err(unreadable)?)
    }

    /// The most memory that decoding it takes: the file's pixels beside a decoder's own or beside RGBA, and then what
    /// the model is shown.
    pub(crate) fn decoding_bytes(&self, patch: usize) -> usize {
        let pixels = self.width as usize * self.height as usize;
        (self.decoded_bytes as usize).max(2 * pixels) + 6 * pixels + 3 * self.tokens(patch) * (MERGED * patch).pow(2)
    }

    pub(crate) fn tokens(&self, patch: usize) -> usize {
        fitted([self.width, self.height], patch).iter().map(|len| len.div_ceil(MERGED * patch)).product()
    }

    /// Whether it decodes. The pixels are not kept, as many requests may be waiting with theirs.
    pub(crate) fn check(&self, patch: usize) -> Result<()> {
        self.verdict.get_or_init(|| self.pixels(patch).map(drop)).clone()
    }

    pub(crate) fn pixels(&self, patch: usize) -> Result<Pixels> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let turn = ONE_AT_A_TIME.lock();
        let pixels = laid_out(&self.resized(patch)?, MERGED * patch);
        drop(turn);
        Ok(pixels)
    }

    fn resized(&self, patch: usize) -> Result<RgbaImage> {
        let reader = reader(&self.bytes, u64::from(self.width) * u64::from(self.height))?;
        // The decoder hides how a PNG's colours were stored, which its header's depth and colour type tell.
        let (has_palette, ignores_alpha) = match (reader.format(), self.bytes.get(24..26)) {
            (Some(ImageFormat::Png), Some(&[depth, colours])) => (colours == 3 || depth == 1, colours == 2),
            (format, _) => (format == Some(ImageFormat::Gif), false),
        };
        let mut image = DynamicImage::from(reader.decode().map_err(unreadable)?.into_rgba8());
        image.apply_orientation(self.orientation);
        let mut image = image.into_rgba8();
        if ignores_alpha {
            image.pixels_mut().for_each(|pixel| pixel[3] = 255);
        }
        Ok(match fitted([self.width, self.height], patch).map(|len| len as u32) {
            [width, height] if (width, height) == image.dimensions() => image,
            [width, height] if has_palette => resize::nearest(&image, width, height),
            [width, height] => resize::bicubic(image, width, height),
        })
    }
}

/// The size that an image is shrunk to.
fn fitted(size: [u32; 2], patch: usize) -> [usize; 2] {
    let patches: usize = size.iter().map(|&len| (len as usize / patch).max(1)).product();
    let longest = LONGEST_SIDE * patch;
    let for_area = (MOST_PATCHES as f64 / patches as f64).sqrt();
    let for_side = longest as f64 / f64::from(size[0].max(size[1]));
    let scale = for_area.min(for_side).min(1.0);
    size.map(|len| ((f64::from(len) * scale) as usize).clamp(1, longest))
}

/// Over a chessboard, and padded with black to multiples of `side`.
fn laid_out(image: &RgbaImage, side: usize) -> Pixels {
    let [width, height] = [image.width(), image.height()].map(|len| (len as usize).next_multiple_of(side));
    let mut rgb = vec![0; 3 * width * height];
    for (x, y, &image::Rgba([colours @ .., alpha])) in image.enumerate_pixels() {
        let board = if (x / 8 + y / 8) % 2 == 0 { 255.0 } else { 180.0 };
        let alpha = f32::from(alpha) / 255.0;
        rgb.as_chunks_mut().0[y as usize * width + x as usize] =
            colours.map(|colour| (alpha * f32::from(colour) + (1.0 - alpha) * board) as u8);
    }
    Pixels { width, height, rgb }
}
