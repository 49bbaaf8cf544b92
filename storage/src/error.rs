use std::io;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{file} is not in {place}")]
    NotFound { file: String, place: String },
    #[error("{file} ends before byte {end} (changed while in use?); copy or download it again")]
    Short { file: String, end: u64 },
    #[error("{file} has {size} bytes, over the limit of {limit} for such a file; check that it is the published one")]
    TooLarge { file: String, size: u64, limit: u64 },
    #[error("{file:?} is not a plain relative file name; the index that lists it is damaged or unsafe")]
    BadName { file: String },
    #[error("cannot use {address}: {reason}")]
    BadAddress { address: String, reason: String },
    #[error("cannot read {file}: {cause}; check that its drive is connected and readable")]
    Io { file: String, cause: io::Error },
}
