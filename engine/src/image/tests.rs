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
