//! Holds a remote copy to what the store has recorded, so that one store never mixes two models.

use std::fmt;
use std::sync::Arc;

use super::Store;
use super::records::Record;
use crate::fingerprint::agree;
use crate::{Error, FileInfo, Result, Source};

pub struct IdentityCheck {
    pub source: Arc<dyn Source>,
    pub store: Arc<Store>,
}

impl fmt::Display for IdentityCheck {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.source.fmt(f)
    }
}

impl Source for IdentityCheck {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        let info = self.source.describe(file)?;
        let is_model = self.store.answers_to(&self.key());
        let key = if is_model { self.store.identity() } else { self.key() };
        let known = self.store.record(file)?.filter(|record| record.size.is_some());
        let is_alike = known.as_ref().and_then(|record| record.info()).is_none_or(|known| agree(&known, &info));
        let version = known.as_ref().and_then(|record| record.versions.get(&key));
        if is_alike && version == Some(&info.version) {
            return Ok(info);
        } else if version.is_some() && is_model {
            // Its versions are all that identifies such a model. A mirror's file may just have been copied anew.
            return Err(Error::changed(self, file));
        }
        let fingerprint = self.source.fingerprint(file)?;
        let mut record =
            known.map_or(Record { size: Some(info.size), fingerprint, ..Record::default() }, Arc::unwrap_or_clone);
        if !is_alike || fingerprint != record.fingerprint {
            return Err(Error::OtherModel { place: self.to_string(), file: file.into(), other: self.store.identity() });
        }
        record.sha256 = record.sha256.or(info.sha256.clone());
        record.versions.insert(key, info.version.clone());
        self.store.write_record(file, record)?;
        Ok(info)
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        self.describe(file)?;
        self.source.read(file, offset, into)
    }

    fn inner(&self) -> Option<&dyn Source> {
        Some(&*self.source)
    }

    fn fingerprint(&self, file: &str) -> Result<u64> {
        self.describe(file)?;
        self.store.fingerprint(file)
    }
}
