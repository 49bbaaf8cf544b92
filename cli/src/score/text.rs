//! A text of any length as tokens, in a temporary file.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, ensure};
use moonwell_engine::Tokenizer;

use crate::input;

const PIECE: u64 = 16 << 10;
/// With no place to cut it before this, it is cut between any two characters.
const LONGEST_PIECE: usize = 1 << 20;

pub struct Text {
    file: File,
    pub len: usize,
}

/// The last place where a word starts a line or follows another. No token spans one, so the pieces' tokens are those of
/// the whole.
fn last_cut(bytes: &[u8]) -> Option<usize> {
    let is_cut = |three: &[u8]| {
        let is_word = three[1] == b' ' && three[0].is_ascii_alphabetic() && three[2].is_ascii_alphabetic();
        // The first bytes of most of the world's letters, and of no white space.
        is_word || (three[0] == b'\n' && (three[1].is_ascii_graphic() || matches!(three[1], 0xc3..=0xe0 | 0xe4..=0xed)))
    };
    bytes.windows(3).rposition(is_cut).map(|at| at + 1)
}

impl Text {
    pub fn read(path: &Path, tokenizer: &Tokenizer) -> Result<Self> {
        let mut source = input::decoded(input::open(path)?);
        let mut file = BufWriter::new(tempfile::tempfile()?);
        let mut bytes = Vec::new();
        let mut len = 0;
        loop {
            let is_last = source.by_ref().take(PIECE).read_to_end(&mut bytes)? == 0;
            let anywhere =
                || bytes.iter().rposition(|byte| byte & 0xc0 != 0x80).filter(|&at| at > 0).unwrap_or(bytes.len());
            let cut = match last_cut(&bytes) {
                _ if is_last => bytes.len(),
                None if bytes.len() > LONGEST_PIECE => anywhere(),
                cut => cut.unwrap_or(0),
            };
            let piece = String::from_utf8(bytes.drain(..cut).collect()).ok().filter(|piece| !piece.contains('\0'));
            let piece = piece.ok_or_else(|| anyhow::anyhow!("it is not text in UTF-8; save it as that"))?;
            for token in tokenizer.encode(&piece)? {
                file.write_all(&token.to_le_bytes())?;
                len += 1;
            }
            if is_last {
                ensure!(len > 1, "it has under two tokens, and the first cannot be scored; give a longer text");
                return Ok(Self { file: file.into_inner()?, len });
            }
        }
    }

    pub fn tokens(&self, positions: Range<usize>) -> Result<Vec<u32>> {
        let mut bytes = vec![0; 4 * positions.len()];
        self.file.read_exact_at(&mut bytes, 4 * positions.start as u64)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
    }

    /// All of them, a few thousand at a time.
    pub fn pieces(&self) -> impl Iterator<Item = Result<Vec<u32>>> {
        let step = PIECE as usize;
        (0..self.len).step_by(step).map(move |first| self.tokens(first..self.len.min(first + step)))
    }
}
