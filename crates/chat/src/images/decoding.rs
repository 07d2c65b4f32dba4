//! A file's pixels as people see them: upright, on white, and in eight bits of red, green and blue.

use std::io::Cursor;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer, pixels::U8x3};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};
use volano_checkpoint::Resampling;
use volano_program::Picture;

use crate::{Image, ImageError};

/// An image whose header is read, and within the limits.
pub(super) struct Header<'a> {
    decoder: Box<dyn ImageDecoder + 'a>,
    orientation: Orientation,
}

impl<'a> Header<'a> {
    pub fn read(image: &'a Image) -> Result<Self, ImageError> {
        let bytes = image.bytes();
        if bytes.len() > Image::MAX_BYTES {
            return Err(ImageError::TooManyBytes);
        }
        let format = image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled);
        let format = format.ok_or(ImageError::UnknownFormat)?;
        let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
        let mut limits = Limits::default();
        limits.max_alloc = Some(4 * Image::MAX_PIXELS);
        reader.limits(limits);
        let mut decoder = reader.into_decoder().map_err(damaged)?;
        let (width, height) = decoder.dimensions();
        let pixels = u64::from(width) * u64::from(height);
        if pixels > Image::MAX_PIXELS || width.max(height) > Image::MAX_SIDE {
            return Err(ImageError::TooManyPixels { width, height });
        } else if pixels == 0 {
            return Err(damaged("it has no pixels"));
        } else if is_cut_short(bytes, format) {
            return Err(damaged("its end is missing"));
        }
        Ok(Self {
            orientation: decoder.orientation().map_err(damaged)?,
            decoder: Box::new(decoder),
        })
    }

    pub fn pixels(&self) -> u64 {
        self.size().iter().map(|&side| side as u64).product()
    }

    /// Its height and width once it is upright.
    pub fn size(&self) -> [usize; 2] {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let (width, height) = self.decoder.dimensions();
        match self.orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => [width, height],
            _ => [height, width],
        }
        .map(|side| side as usize)
    }

    /// Decodes it, and brings it to this height and width.
    pub fn picture(self, size: [usize; 2], resampling: Resampling) -> Result<Picture, ImageError> {
        let mut image = on_white(DynamicImage::from_decoder(self.decoder).map_err(damaged)?);
        image.apply_orientation(self.orientation);
        let [height, width] = size.map(|side| side as u32);
        // Rows come first, and are rounded to bytes, as in Pillow and torchvision.
        let rows = image.height();
        let image = resized(image.into_rgb8(), width, rows, resampling);
        Ok(Picture { width: size[1], rgb: resized(image, width, height, resampling).into_raw() })
    }
}

fn damaged(cause: impl ToString) -> ImageError {
    ImageError::Damaged(cause.to_string().trim_end().to_owned())
}

/// The decoders of these two formats make up what a file lacks, without a word.
fn is_cut_short(file: &[u8], format: ImageFormat) -> bool {
    match (format, file) {
        (ImageFormat::Jpeg, _) => !has_end_marker(file),
        (ImageFormat::WebP, &[_, _, _, _, a, b, c, d, ref rest @ ..]) => {
            rest.len() < u32::from_le_bytes([a, b, c, d]) as usize
        }
        _ => false,
    }
}

/// A thumbnail's own marker is passed over with the segment that holds it.
fn has_end_marker(jpeg: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const PADDING: u8 = 0xff;
    let mut rest = &jpeg[2..];
    while let [0xff, kind, high, low, ..] = *rest
        && !matches!(kind, START_OF_SCAN | PADDING)
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.windows(2).rev().any(|pair| pair == [0xff, 0xd9])
}

fn on_white(image: DynamicImage) -> DynamicImage {
    if !image.has_alpha() {
        return image.into_rgb8().into();
    }
    let image = image.into_rgba8();
    let mut rgb = RgbImage::new(image.width(), image.height());
    for (shown, &[red, green, blue, alpha]) in
        rgb.as_chunks_mut().0.iter_mut().zip(image.as_chunks().0)
    {
        let darkness = |colour: u8| (u32::from(255 - colour) * u32::from(alpha) + 127) / 255;
        *shown = [red, green, blue].map(|colour| 255 - darkness(colour) as u8);
    }
    rgb.into()
}

fn resized(image: RgbImage, width: u32, height: u32, resampling: Resampling) -> RgbImage {
    const FITS: &str = "an image's bytes fit its size";
    if image.dimensions() == (width, height) {
        return image;
    }
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(match resampling {
        Resampling::Bilinear => FilterType::Bilinear,
        Resampling::Bicubic => FilterType::CatmullRom,
    }));
    let mut output = RgbImage::new(width, height);
    let from =
        TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), &image).expect(FITS);
    let mut to = TypedImage::<U8x3>::from_buffer(width, height, &mut output).expect(FITS);
    Resizer::new().resize_typed(&from, &mut to, &options).expect(FITS);
    output
}
