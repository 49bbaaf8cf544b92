//! Shrinking an image to the very levels that Pillow gives, as the model was shown it.

use image::RgbaImage;

/// Weights are fixed-point numbers with this many bits after the point.
const PRECISION: u32 = 22;

/// For each pixel of a line of the result: the first pixel that goes into it, and the weights from there on.
type Taps = Vec<(usize, Vec<i32>)>;

pub fn nearest(image: &RgbaImage, width: u32, height: u32) -> RgbaImage {
    // The steps are added up, not multiplied out, which decides the ties.
    let places = |from: u32, to: u32| -> Vec<_> {
        let step = f64::from(from) / f64::from(to);
        std::iter::successors(Some(step / 2.0), |at| Some(at + step))
            .take(to as usize)
            .map(|at| (at as u32).min(from - 1))
            .collect()
    };
    let columns = places(image.width(), width);
    let rows = places(image.height(), height);
    RgbaImage::from_fn(width, height, |x, y| image[(columns[x as usize], rows[y as usize])])
}

/// Antialiased, with colours weighted by their alpha.
pub fn bicubic(mut image: RgbaImage, width: u32, height: u32) -> RgbaImage {
    map_colours(&mut image, |colour, alpha| (colour * alpha + 127) / 255);
    let across = taps(image.width(), width);
    let down = taps(image.height(), height);
    let narrow =
        RgbaImage::from_fn(width, image.height(), |x, y| blend(&across[x as usize], |x| image[(x, y)].0).into());
    drop(image);
    let mut image = RgbaImage::from_fn(width, height, |x, y| blend(&down[y as usize], |y| narrow[(x, y)].0).into());
    map_colours(&mut image, |colour, alpha| (255 * colour).checked_div(alpha).unwrap_or(colour).min(255));
    image
}

fn map_colours(image: &mut RgbaImage, map: impl Fn(u32, u32) -> u32) {
    for [colours @ .., alpha] in image.pixels_mut().map(|pixel| &mut pixel.0).filter(|pixel| pixel[3] < 255) {
        *colours = colours.map(|colour| map(colour.into(), (*alpha).into()) as u8);
    }
}

fn taps(from: u32, to: u32) -> Taps {
    let cubic = |x: f64| match x.abs() {
        x if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x if x < 2.0 => -0.5 * (((x - 5.0) * x + 8.0) * x - 4.0),
        _ => 0.0,
    };
    let scale = f64::from(from) / f64::from(to);
    let taps = (0..to).map(|place| {
        let centre = (f64::from(place) + 0.5) * scale;
        let [first, end] = [-2.0, 2.0].map(|reach| ((centre + reach * scale + 0.5) as usize).min(from as usize));
        let weights = (first..end).map(|at| cubic((at as f64 - centre + 0.5) / scale));
        let total: f64 = weights.clone().sum();
        (first, weights.map(|weight| (weight / total * f64::from(1 << PRECISION)).round() as i32).collect())
    });
    taps.collect()
}

fn blend((first, weights): &(usize, Vec<i32>), pixel: impl Fn(u32) -> [u8; 4]) -> [u8; 4] {
    let mut sums = [1 << (PRECISION - 1); 4];
    for (weight, at) in weights.iter().zip(*first as u32..) {
        sums.iter_mut().zip(pixel(at)).for_each(|(sum, level)| *sum += weight * i32::from(level));
    }
    sums.map(|sum: i32| (sum >> PRECISION).clamp(0, 255) as u8)
}
