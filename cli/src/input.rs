//! Reading what the user gives, within limits.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use moonwell_storage::decode_file;
use moonwell_storage::size;

use crate::say;

/// Many times the text of K3's million tokens, and more than any photo.
pub const LARGEST: u64 = 64_000_000;

pub fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

pub fn name(path: &Path) -> String {
    if is_stdin(path) { "standard input".into() } else { path.display().to_string() }
}

pub fn stdin() -> io::Result<File> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// `-` is standard input.
pub fn open(path: &Path) -> io::Result<File> {
    if is_stdin(path) { stdin() } else { File::open(path) }
}

/// What `take` makes of a file's bytes. Its failure, too, names the file.
pub fn read_file<T>(path: &Path, limit: u64, take: impl FnOnce(Vec<u8>) -> Result<T>) -> Result<T> {
    let read = || {
        let mut bytes = Vec::new();
        open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
        let remedy = if limit < LARGEST { "shorten it, or raise --memory" } else { "shorten it" };
        ensure!(bytes.len() as u64 <= limit, "it is over the limit of {}; {remedy}", size(limit).replace(".0", ""));
        take(bytes)
    };
    read().with_context(|| format!("cannot read {}", name(path)))
}

/// A prompt's exact text. NULs are what a binary file, or UTF-16 with no byte-order mark, decodes to.
pub fn prompt_text(bytes: &[u8]) -> Result<String> {
    let text = decode_file(bytes)?;
    ensure!(!text.contains('\0'), "it has NUL characters, so it is not text, or not UTF-8; save it as UTF-8");
    Ok(text.into_owned())
}

/// The text that is piped or redirected in, beside a question. Empty if there is none.
pub fn piped_text(limit: u64) -> Result<String> {
    let kind = stdin()?.metadata()?.file_type();
    if io::stdin().is_terminal() || !(kind.is_file() || kind.is_fifo() || kind.is_socket()) {
        return Ok(String::new());
    }
    let (reading, ended) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if ended.recv_timeout(Duration::from_secs(1)) == Err(mpsc::RecvTimeoutError::Timeout) {
            say("waiting for standard input to end, to join it to the prompt; add </dev/null if there is none");
        }
    });
    let text = read_file("-".as_ref(), limit, |bytes| prompt_text(&bytes));
    drop(reading);
    text
}

/// In UTF-8, if a byte-order mark says what it is in, and without the mark.
pub fn decoded(file: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file)
}

/// Each line without its end, which is LF, CRLF or CR. One of over `longest` bytes is `None`.
pub fn lines(file: impl Read, longest: usize) -> impl Iterator<Item = io::Result<Option<Vec<u8>>>> {
    let mut reader = BufReader::new(decoded(file));
    let mut follows_cr = false;
    let mut next = move || {
        let mut line = Vec::new();
        loop {
            let buffer = reader.fill_buf()?;
            let skipped = usize::from(std::mem::take(&mut follows_cr) && buffer.starts_with(b"\n"));
            let end = buffer.iter().skip(skipped).position(|byte| b"\r\n".contains(byte)).map(|at| skipped + at);
            if line.len() <= longest {
                line.extend(&buffer[skipped..end.unwrap_or(buffer.len())]);
            }
            if buffer.is_empty() && line.is_empty() {
                return Ok(None);
            }
            follows_cr = end.is_some_and(|end| buffer[end] == b'\r');
            let is_whole = end.is_some() || buffer.is_empty();
            let used = end.map_or(buffer.len(), |end| end + 1);
            reader.consume(used);
            if is_whole {
                return Ok(Some(Some(line).filter(|line| line.len() <= longest)));
            }
        }
    };
    std::iter::from_fn(move || next().transpose())
}
