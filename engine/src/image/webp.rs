//! The check that the WebP decoder makes too late.
//!
//! It takes no notice of a limit on memory, and decodes a lossy frame at whatever size the frame claims, up to 16,383
//! pixels a side. Only then does it compare that with the size that the file declared, and for an animation with alpha
//! it never does. Lossless frames, and a frame's place on the canvas, it checks in time.

type Chunk<'a> = (&'a [u8; 4], &'a [u8]);

/// `RIFF`, a length, and `WEBP`.
const FILE_HEADER: usize = 12;

/// Whether the frame that would be decoded is lossy, and has another size than the file declares for it.
pub fn misstates_its_frame(file: &[u8], canvas: [u32; 2]) -> bool {
    let body = file.get(FILE_HEADER..).unwrap_or_default();
    let first = |wanted| chunks(body).find(|(name, _)| *name == wanted).map(|(_, data)| data);
    let still = first(b"VP8 ").map(|frame| (frame, canvas));
    let animated = first(b"ANMF").and_then(lossy_frame_of);
    [still, animated].into_iter().flatten().any(|(frame, declared)| lossy_size(frame) != Some(declared))
}

/// The last may be cut short.
fn chunks(mut bytes: &[u8]) -> impl Iterator<Item = Chunk<'_>> {
    std::iter::from_fn(move || {
        let (name, rest) = bytes.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let len = u32::from_le_bytes(*len) as usize;
        bytes = rest.get(len.next_multiple_of(2)..).unwrap_or_default();
        Some((name, rest.get(..len).unwrap_or(rest)))
    })
}

/// The lossy frame in an animation's `ANMF` chunk, with the size that the chunk declares.
fn lossy_frame_of(chunk: &[u8]) -> Option<(&[u8], [u32; 2])> {
    let (header, inner) = chunk.split_first_chunk::<16>()?;
    let declared = [6, 9].map(|at| 1 + u32::from_le_bytes([header[at], header[at + 1], header[at + 2], 0]));
    let mut inner = chunks(inner);
    match inner.next()? {
        (b"VP8 ", frame) => Some((frame, declared)),
        // What follows the alpha is decoded as lossy, whatever its name.
        (b"ALPH", _) => Some((inner.next()?.1, declared)),
        _ => None,
    }
}

/// Each side is 14 bits, after a tag and a signature of three bytes each.
fn lossy_size(frame: &[u8]) -> Option<[u32; 2]> {
    let header = frame.first_chunk::<10>()?;
    Some([6, 8].map(|at| u32::from(u16::from_le_bytes([header[at], header[at + 1]]) & 0x3fff)))
}
