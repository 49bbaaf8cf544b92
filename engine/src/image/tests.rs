use std::process::Command;

use super::*;
use crate::support;

/// Only its header is sound.
fn gif(width: u16, height: u16) -> Vec<u8> {
    [&b"GIF89a"[..], &width.to_le_bytes(), &height.to_le_bytes(), b"\x80\0\0\0\0\0\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02"]
        .concat()
}

#[test]
fn sizes_give_the_published_counts_of_tokens() {
    for (width, height, tokens) in
        [(1, 1, 1), (640, 480, 414), (1920, 1080, 2691), (3585, 3585, 16_641), (6000, 4000, 16_590), (8000, 37, 512)]
    {
        assert_eq!(Image::new(gif(width, height)).unwrap().tokens(14), tokens);
    }
    assert_eq!([[6000, 4000], [8000, 37]].map(|size| fitted(size, 14)), [[4397, 2931], [7168, 33]]);
}

#[test]
fn what_is_too_large_or_not_an_image_is_refused_by_name() {
    let message =
        |bytes: Vec<u8>| Image::new(bytes).and_then(|image| image.pixels(14).map(drop)).unwrap_err().to_string();
    assert!(message(gif(20_000, 20_000)).contains("20000x20000, and the limit"));
    for bytes in [gif(30, 30), b"BM, a bitmap".to_vec(), Vec::new()] {
        assert!(message(bytes).contains("PNG, JPEG, WebP or GIF"));
    }
}

fn chunk(name: &[u8; 4], data: &[u8]) -> Vec<u8> {
    [&name[..], &(data.len() as u32).to_le_bytes(), data, &[0][..data.len() % 2]].concat()
}

/// A still, an animation, and one with alpha. Each declares 16x16 pixels, around the header of a square lossy frame.
fn webps(side: u16) -> [Vec<u8>; 3] {
    let size = [15, 0, 0, 15, 0, 0];
    let file = |flags: u8, chunks: &[u8]| {
        let canvas = chunk(b"VP8X", &[&[flags, 0, 0, 0][..], &size].concat());
        chunk(b"RIFF", &[&b"WEBP"[..], &canvas, chunks].concat())
    };
    let frame = chunk(b"VP8 ", &[&b"\x10\0\0\x9d\x01\x2a"[..], &side.to_le_bytes(), &side.to_le_bytes()].concat());
    let animation = |alpha: &[u8]| {
        let first = chunk(b"ANMF", &[&[0; 6][..], &size, &[0; 4], alpha, &frame].concat());
        file(2, &[chunk(b"ANIM", &[0; 6]), first].concat())
    };
    [file(0, &frame), animation(&[]), animation(&chunk(b"ALPH", &[0; 257]))]
}

#[test]
fn a_webp_whose_frame_is_larger_than_it_declares_is_refused_before_decoding() {
    for (honest, oversized) in webps(16).into_iter().zip(webps(16_383)) {
        assert_eq!(Image::new(honest).unwrap().width, 16);
        assert!(Image::new(oversized).unwrap_err().to_string().contains("not of the size that it declares"));
    }
}

#[test]
fn pixels_are_within_a_level_of_pillows() {
    let (folder, script) = (tempfile::tempdir().unwrap(), support::tests_folder().join("reference/preprocess.py"));
    if !Command::new("python3").args(["-c", "import numpy, PIL"]).output().is_ok_and(|output| output.status.success()) {
        return support::skip("there is no python3 with numpy and Pillow").unwrap_or(());
    }
    let output = Command::new("python3").arg(script).arg(folder.path()).output().unwrap();
    let names = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && names.lines().count() > 10, "{}", String::from_utf8_lossy(&output.stderr));
    for name in names.lines() {
        let [file, expected] =
            [name, &format!("{name}.rgb")].map(|name| std::fs::read(folder.path().join(name)).unwrap());
        let image = Image::new(file).unwrap();
        let ours = &image.pixels(14).unwrap().rgb;
        let gap = ours.iter().zip(&expected).map(|(a, b)| a.abs_diff(*b)).max();
        println!("{name}: within {gap:?}");
        // The JPEG standard leaves the last bits to the decoder.
        assert!(
            ours.len() == expected.len() && gap <= Some(if name.ends_with("jpeg") { 4 } else { 1 }),
            "{name}: {gap:?}"
        );
    }
}
