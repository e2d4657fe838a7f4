//! From an image file to the network's input, as timm does it for evaluation.

use std::path::Path;

use anyhow::{Result, ensure};
use image::{DynamicImage, ImageDecoder, ImageReader, Limits, RgbImage};
use serde::Deserialize;
use typetorch::prelude::*;

use super::Images;

/// How many times longer than wide an image may be. The resized image grows with this.
const MAX_ASPECT: u32 = 200;

/// The longest side that a config may ask for.
const MAX_SIDE: u16 = 2048;

/// The `pretrained_cfg` of a timm config.
#[derive(Deserialize)]
pub(super) struct Preprocessing {
    input_size: [u16; 3],
    interpolation: Interpolation,
    crop_pct: f64,
    mean: [f32; 3],
    std: [f32; 3],
    crop_mode: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Interpolation {
    Bicubic,
    Bilinear,
}

impl Preprocessing {
    pub fn check(&self) -> Result<()> {
        let [channels, height, width] = self.input_size;
        ensure!(
            channels == 3 && height == width && (1..=MAX_SIDE).contains(&width),
            "expected a square RGB input_size of at most {MAX_SIDE} a side, found {:?}",
            self.input_size
        );
        ensure!(
            (0.5..=1.0).contains(&self.crop_pct),
            "expected a crop_pct from 0.5 to 1, found {}",
            self.crop_pct
        );
        let mode = self.crop_mode.as_deref().unwrap_or("center");
        ensure!(mode == "center", "expected the crop_mode \"center\", found {mode:?}");
        ensure!(
            self.std.iter().all(|&std| std > 0.0),
            "expected a positive std, found {:?}",
            self.std
        );
        Ok(())
    }

    /// A batch of the one image: resized by its shorter side, cropped in the middle and normalised.
    pub fn apply(&self, path: &Path) -> Result<Images<Batch, 3, f32, Cpu>> {
        let image = decode(path)?;
        let (width, height) = image.dimensions();
        let shorter = width.min(height);
        ensure!(
            shorter > 0 && width.max(height) / shorter <= MAX_ASPECT,
            "it is {width} by {height}, and one side may be at most {MAX_ASPECT} times the other"
        );
        let side = i64::from(self.input_size[1]);
        let scaled = (side as f64 / self.crop_pct) as i64;
        let sizes = [height, width].map(|length| scaled * i64::from(length) / i64::from(shorter));
        let [top, left] = sizes.map(|size| ((size - side) as f64 / 2.0).round_ties_even() as i64);

        let pixels =
            tch::Tensor::f_from_slice(&image)?.f_view([1, height.into(), width.into(), 3])?;
        let pixels = pixels.f_permute([0, 3, 1, 2])?;
        // On bytes, these antialiased kernels follow Pillow's, which timm uses.
        let resized = match self.interpolation {
            Interpolation::Bicubic => {
                pixels.f_internal_upsample_bicubic2d_aa(sizes, false, None, None)
            }
            Interpolation::Bilinear => {
                pixels.f_internal_upsample_bilinear2d_aa(sizes, false, None, None)
            }
        };
        let cropped = resized?.f_narrow(2, top, side)?.f_narrow(3, left, side)?;
        let cropped: Images<Batch, 3, u8, Cpu> = Tensor::from_tch(cropped)?;

        let per_channel =
            |values| Tensor::from_array(values, Cpu).unsqueeze(At::<1>).unsqueeze(At::<2>);
        Ok((cropped.cast::<f32>() / 255.0 - per_channel(self.mean)) / per_channel(self.std))
    }
}

/// The image, upright as a viewer shows it, whatever its file's extension says.
fn decode(path: &Path) -> Result<RgbImage> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}
