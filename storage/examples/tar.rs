//! A new source: the files inside an uncompressed tar archive, as `tar:PATH`.
//!
//!     cargo run -p moonwell-storage --example tar -- tar:model.tar config.json

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::{fmt, io};

use moonwell_storage::{Error, FileInfo, Registry, Result, Source};

struct Tar {
    address: String,
    archive: File,
    /// Where each member starts, and its size.
    members: BTreeMap<String, (u64, u64)>,
}

impl Tar {
    fn open(address: &str) -> Result<Self> {
        Self::index(address).map_err(|cause| Error::BadAddress { address: address.into(), reason: cause.to_string() })
    }

    fn index(address: &str) -> io::Result<Self> {
        let archive = File::open(address.trim_start_matches("tar:"))?;
        let mut members = BTreeMap::new();
        for entry in tar::Archive::new(&archive).entries_with_seek()? {
            let entry = entry?;
            members.insert(entry.path()?.to_string_lossy().into(), (entry.raw_file_position(), entry.size()));
        }
        Ok(Self { address: address.into(), archive, members })
    }
}

impl fmt::Display for Tar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.address.fmt(f)
    }
}

impl Source for Tar {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        let absent = || Error::NotFound { file: file.into(), place: self.to_string() };
        Ok(FileInfo::new(self.members.get(file).ok_or_else(absent)?.1))
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.describe(file)?.range(file, offset, into.len())?;
        let outcome = self.archive.read_exact_at(into, self.members[file].0 + offset);
        outcome.map_err(|cause| Error::Io { file: self.to_string(), cause })
    }

    fn is_local(&self) -> bool {
        true
    }
}

/// `moonwell_engine::Install::open` takes such a registry.
fn registry() -> Registry {
    let mut registry = Registry::default();
    registry.register("tar", |address| Ok(Arc::new(Tar::open(address)?)));
    registry
}

fn main() -> Result<()> {
    let argument = |index| std::env::args().nth(index).unwrap_or_default();
    print!("{}", String::from_utf8_lossy(&registry().open(&argument(1))?.read_all(&argument(2), 1 << 20)?));
    Ok(())
}

#[test]
fn it_conforms() {
    use moonwell_storage::conformance;
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut archive = tar::Builder::new(file.as_file());
    for (name, bytes) in conformance::files() {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, name, &bytes[..]).unwrap();
    }
    archive.finish().unwrap();
    conformance::check(&*registry().open(&format!("tar:{}", file.path().display())).unwrap());
}
