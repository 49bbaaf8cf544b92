use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub type Result<T> = std::result::Result<T, Error>;

/// A `place` is a source's address.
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
    /// Trying again may work, after `wait` if the server named one.
    #[error("cannot read from {place}: {reason}; check the connection, or try again later")]
    Unavailable { place: String, reason: String, wait: Option<Duration> },
    /// Trying again will not help. The reason names the remedy.
    #[error("cannot read from {place}: {reason}")]
    Refused { place: String, reason: String },
    #[error("{place} holds another model, or a damaged copy: its {file} differs from that of {other}; leave it out")]
    OtherModel { place: String, file: String, other: String },
    /// One copy of a file is known to be wrong, and another may be right.
    #[error("{file} in {place} {reason}")]
    Unsound { file: String, place: String, reason: String },
    /// There is no telling which is right.
    #[error(
        "{file} in {place} differs from what {other} gave, so one of them is damaged; leave that one out, or mend it and \
         run `moonwell verify --record`"
    )]
    CopiesDiffer { file: String, place: String, other: String },
    #[error("{} does not match its checksums (a failing drive, or changed since?); run `moonwell verify`", path.display())]
    Damaged { path: PathBuf },
    #[error("cannot write {}: {cause}; {}", path.display(), remedy(cause))]
    Write { path: PathBuf, cause: io::Error },
    #[error(
        "part of the store is missing: {}; connect its drive, or to fetch its share again, run `moonwell pull --drop {}`",
        root.display(),
        crate::quoted(crate::drives::drive_of(root))
    )]
    MissingDrive { root: PathBuf },
    /// The store cannot be used as it is. The message names the remedy.
    #[error("{0}")]
    Store(String),
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "free some space and run the command again, or add a drive with `moonwell pull --to DIR`; nothing is lost"
        }
        _ => "check that its drive is connected and writable, or set MOONWELL_HOME",
    }
}

/// Whether there is nothing at a path.
pub fn is_absent(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

impl Error {
    pub(crate) fn not_found(file: &str, place: impl ToString) -> Self {
        Self::NotFound { file: file.into(), place: place.to_string() }
    }

    pub(crate) fn bad_address(address: impl ToString, reason: impl ToString) -> Self {
        Self::BadAddress { address: crate::without_secrets(&address.to_string()), reason: reason.to_string() }
    }

    pub(crate) fn unavailable(place: impl ToString, reason: impl ToString) -> Self {
        Self::Unavailable { place: place.to_string(), reason: reason.to_string(), wait: None }
    }

    pub(crate) fn refused(place: impl ToString, reason: impl ToString) -> Self {
        Self::Refused { place: place.to_string(), reason: reason.to_string() }
    }

    pub(crate) fn changed(place: impl ToString, file: &str) -> Self {
        let remedy = "put the earlier file back, or run `moonwell remove` to forget what was stored of it";
        Self::refused(place, format!("{file} has changed since it was first read; {remedy}"))
    }

    pub(crate) fn unsound(file: &str, place: impl ToString, reason: impl ToString) -> Self {
        Self::Unsound { file: file.into(), place: place.to_string(), reason: reason.to_string() }
    }

    #[doc(hidden)]
    pub fn changed_in_use(file: &str, place: impl ToString) -> Self {
        Self::unsound(file, place, "has changed while in use; put it back, or start moonwell again")
    }

    /// The name of the file that it is about, without its folder.
    #[doc(hidden)]
    pub fn file_name(&self) -> Option<&str> {
        let path = match self {
            Self::NotFound { file, .. }
            | Self::Short { file, .. }
            | Self::Io { file, .. }
            | Self::OtherModel { file, .. }
            | Self::Unsound { file, .. }
            | Self::CopiesDiffer { file, .. } => Path::new(file),
            Self::Damaged { path } => path,
            _ => return None,
        };
        path.file_name()?.to_str()
    }

    pub(crate) fn reading(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { file: path.display().to_string(), cause }
    }

    pub(crate) fn writing(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Write { path: path.into(), cause }
    }
}
