//! Private files that only grow, a checksummed line at a time: journals, stored responses and chats.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use twox_hash::XxHash3_64;

use super::blob_store::Blob;
use super::disk::{self, FOR_OWNER};
use super::home::Home;
use crate::{Error, Result, check_name, lock};

/// A folder of them, or the same in memory for what must stay off the disk.
#[derive(Clone)]
pub struct Logs(Place);

#[derive(Clone)]
enum Place {
    Disk(Home, PathBuf),
    /// One that is shared is claimed.
    Memory(Arc<Mutex<HashMap<String, Arc<Mutex<Held>>>>>),
}

struct Held {
    bytes: Vec<u8>,
    used: SystemTime,
}

/// What [`Logs::prune`] leaves.
#[derive(Clone, Copy)]
pub struct Retention {
    pub age: Duration,
    pub bytes: u64,
    pub count: usize,
}

/// A log that nobody else can write to until this is dropped. If it is empty then, it is deleted.
pub struct Log {
    logs: Logs,
    name: String,
    backing: Backing,
    /// Of its sound lines. Whatever follows them is written over.
    count: usize,
    len: u64,
    has_tail: bool,
}

enum Backing {
    File(File, PathBuf),
    Memory(Arc<Mutex<Held>>),
}

/// A log's lines up to the first that is not sound.
#[derive(Default)]
pub struct Lines {
    pub lines: Vec<String>,
    /// Whether more follows them than the half line that a kill may leave.
    pub is_damaged: bool,
}

/// The checksum takes in the line's number, so that one that is missing or repeated is noticed.
fn framed(text: &str, number: usize) -> String {
    format!("{:016x} {text}\n", XxHash3_64::oneshot_with_seed(number as u64, text.as_bytes()))
}

/// With the bytes that they take.
fn parse(bytes: &[u8]) -> (Lines, usize) {
    let mut lines = Vec::new();
    let mut len = 0;
    for line in bytes.split_inclusive(|&byte| byte == b'\n') {
        let text = str::from_utf8(line).ok().and_then(|line| line.split_once(' ')?.1.strip_suffix('\n'));
        let Some(text) = text.filter(|text| framed(text, lines.len()).as_bytes() == line) else { break };
        lines.push(text.into());
        len += line.len();
    }
    (Lines { lines, is_damaged: bytes[len..].contains(&b'\n') }, len)
}

/// `None` if another has it.
fn claim_file(folder: &Path, path: &Path) -> io::Result<Option<(File, Vec<u8>)>> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = File::options().read(true).write(true).create(true).truncate(false).mode(FOR_OWNER).open(path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(None),
        locked => locked?,
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    // Whoever had it may have deleted it since it was opened.
    Ok((file.metadata()?.nlink() > 0).then_some((file, bytes)))
}

impl Logs {
    /// Nothing is created until a log is claimed.
    pub fn on_disk(home: &Home, folder: &str) -> Self {
        Self(Place::Disk(home.clone(), home.path().join(folder)))
    }

    pub fn in_memory() -> Self {
        Self(Place::Memory(Arc::default()))
    }

    /// Those in folders below too, the last written first.
    pub fn entries(&self) -> Vec<Blob> {
        let mut entries: Vec<_> = match &self.0 {
            Place::Disk(_, folder) => {
                disk::files_under(folder).into_iter().filter_map(|name| self.entry(&name)).collect()
            }
            Place::Memory(all) => lock(all).iter().map(|(name, held)| lock(held).entry(name)).collect(),
        };
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.used));
        entries
    }

    /// Those whose names start so, in no order.
    pub fn starting_with(&self, start: &str) -> Vec<Blob> {
        let names: Vec<_> = match &self.0 {
            Place::Disk(_, folder) => disk::entries(folder).flat_map(|file| file.file_name().into_string()).collect(),
            Place::Memory(all) => lock(all).keys().filter(|name| name.starts_with(start)).cloned().collect(),
        };
        names.iter().filter(|name| name.starts_with(start)).filter_map(|name| self.entry(name)).collect()
    }

    pub fn entry(&self, name: &str) -> Option<Blob> {
        match &self.0 {
            Place::Disk(_, folder) => {
                let metadata = check_name(name).ok().and_then(|()| folder.join(name).metadata().ok())?;
                Some(Blob { name: name.into(), size: metadata.len(), used: metadata.modified().ok()? })
            }
            Place::Memory(all) => lock(all).get(name).map(|held| lock(held).entry(name)),
        }
    }

    /// One that is not there has no lines.
    pub fn read(&self, name: &str) -> Lines {
        let parsed = match &self.0 {
            Place::Disk(_, folder) => {
                check_name(name).ok().and_then(|()| fs::read(folder.join(name)).ok()).map(|bytes| parse(&bytes))
            }
            Place::Memory(all) => lock(all).get(name).map(|held| parse(&lock(held).bytes)),
        };
        parsed.unwrap_or_default().0
    }

    /// Makes it if it is not there. `None` if another has claimed it, in this process or any other.
    pub fn claim(&self, name: &str) -> Result<Option<(Log, Lines)>> {
        check_name(name)?;
        let claimed = match &self.0 {
            Place::Disk(home, folder) => {
                let path = folder.join(name);
                home.create()?;
                let claimed = claim_file(folder, &path).map_err(Error::writing(&path))?;
                claimed.map(|(file, bytes)| (Backing::File(file, path), parse(&bytes)))
            }
            Place::Memory(all) => {
                let mut all = lock(all);
                let empty = || Arc::new(Mutex::new(Held { bytes: Vec::new(), used: SystemTime::now() }));
                let held = all.entry(name.into()).or_insert_with(empty);
                (Arc::strong_count(held) == 1).then(|| (Backing::Memory(held.clone()), parse(&lock(held).bytes)))
            }
        };
        Ok(claimed.map(|(backing, (lines, len))| {
            let count = lines.lines.len();
            (Log { logs: self.clone(), name: name.into(), backing, count, len: len as u64, has_tail: true }, lines)
        }))
    }

    /// Whether or not it is claimed.
    pub fn remove(&self, name: &str) -> Result<()> {
        match &self.0 {
            Place::Disk(_, folder) => {
                let path = check_name(name).map(|()| folder.join(name))?;
                fs::remove_file(&path).or_else(|cause| match cause.kind() {
                    io::ErrorKind::NotFound => Ok(()),
                    _ => Err(Error::writing(&path)(cause)),
                })
            }
            Place::Memory(all) => {
                lock(all).remove(name);
                Ok(())
            }
        }
    }

    fn is_claimed(&self, name: &str) -> bool {
        match &self.0 {
            Place::Disk(_, folder) => File::open(folder.join(name)).is_ok_and(|file| file.try_lock().is_err()),
            Place::Memory(all) => lock(all).get(name).is_some_and(|held| Arc::strong_count(held) > 1),
        }
    }

    /// The longest unwritten go first. None that is claimed goes.
    pub fn prune(&self, retention: Retention) {
        let mut bytes = 0;
        for (index, entry) in self.entries().into_iter().enumerate() {
            let is_over = index >= retention.count || bytes + entry.size > retention.bytes;
            if !is_over && !retention.has_expired(&entry) {
                bytes += entry.size;
            } else if !self.is_claimed(&entry.name) {
                let _ = self.remove(&entry.name);
            }
        }
    }
}

impl Held {
    fn entry(&self, name: &str) -> Blob {
        Blob { name: name.into(), size: self.bytes.len() as u64, used: self.used }
    }
}

impl Retention {
    pub fn has_expired(&self, entry: &Blob) -> bool {
        entry.used.elapsed().is_ok_and(|age| age > self.age)
    }
}

impl Log {
    /// The text has no line end in it. It is safe from a kill once this returns.
    pub fn append(&mut self, text: &str) -> Result<()> {
        let line = framed(text, self.count);
        match &self.backing {
            Backing::File(file, path) => {
                let trimmed = if std::mem::replace(&mut self.has_tail, true) { file.set_len(self.len) } else { Ok(()) };
                trimmed.and_then(|()| file.write_all_at(line.as_bytes(), self.len)).map_err(Error::writing(path))?;
            }
            Backing::Memory(held) => {
                let mut held = lock(held);
                held.bytes.extend(line.as_bytes());
                held.used = SystemTime::now();
            }
        }
        self.count += 1;
        self.len += line.len() as u64;
        self.has_tail = false;
        Ok(())
    }

    /// Makes it safe from a failure of the power too.
    pub fn flush(&self) -> Result<()> {
        match &self.backing {
            Backing::File(file, path) => super::sync(file).map_err(Error::writing(path)),
            Backing::Memory(_) => Ok(()),
        }
    }

    /// Takes away all of its lines.
    pub fn clear(&mut self) {
        match &self.backing {
            Backing::File(file, _) => _ = file.set_len(0),
            Backing::Memory(held) => lock(held).bytes.clear(),
        }
        self.count = 0;
        self.len = 0;
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let is_empty = match &self.backing {
            Backing::File(file, _) => file.metadata().is_ok_and(|file| file.len() == 0 && file.nlink() > 0),
            Backing::Memory(_) => self.count == 0,
        };
        if is_empty {
            let _ = self.logs.remove(&self.name);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINES: [&str; 3] = ["first", "{\"月\": 1}", "the third"];

    fn write(logs: &Logs, name: &str) -> Log {
        let (mut log, _) = logs.claim(name).unwrap().unwrap();
        LINES.iter().for_each(|line| log.append(line).unwrap());
        log
    }

    #[test]
    fn any_cut_or_changed_byte_costs_only_the_lines_from_there_on() {
        let home = tempfile::tempdir().unwrap();
        let (logs, path) = (Logs::on_disk(&Home::at(home.path().into()), "logs"), home.path().join("logs/a"));
        write(&logs, "a");
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let sound = &LINES[..whole[..at].iter().filter(|&&byte| byte == b'\n').count()];
            let mut changed = whole.clone();
            changed[at] ^= 0x20;
            for (bytes, is_damaged) in [(&whole[..at], false), (&changed, at + 1 < whole.len())] {
                fs::write(&path, bytes).unwrap();
                let (mut log, found) = logs.claim("a").unwrap().unwrap();
                assert!(found.lines == sound && found.is_damaged == is_damaged, "{at}");
                log.append("x").unwrap();
                let found = logs.read("a");
                assert!(found.lines == [sound, &["x"]].concat() && !found.is_damaged, "{at}");
            }
        }
    }

    #[test]
    fn a_log_has_one_writer_and_is_pruned_only_without_one() {
        let home = tempfile::tempdir().unwrap();
        for logs in [Logs::on_disk(&Home::at(home.path().into()), "logs"), Logs::in_memory()] {
            let mut claimed = write(&logs, "claimed");
            assert!(logs.claim("claimed").unwrap().is_none() && logs.claim("../a").is_err());
            let size = logs.entry("claimed").unwrap().size;
            let ample = Retention { age: Duration::MAX, bytes: 2 * size, count: 2 };
            for (retention, left) in [
                (ample, 2),
                (Retention { age: Duration::ZERO, ..ample }, 1),
                (Retention { bytes: size - 1, ..ample }, 1),
                (Retention { count: 0, ..ample }, 1),
            ] {
                logs.remove("paused").unwrap();
                write(&logs, "paused");
                logs.prune(retention);
                assert_eq!(logs.entries().len(), left);
            }
            assert_eq!(logs.read("claimed").lines, LINES);
            claimed.clear();
            drop(claimed);
            assert!(logs.entries().is_empty());
        }
    }
}
