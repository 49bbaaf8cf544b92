pub(crate) use moonwell_storage::size;

pub type Result<T> = std::result::Result<T, Error>;

/// Every message names its cause and, where there is one, the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Storage(std::sync::Arc<moonwell_storage::Error>),
    /// The checkpoint is incomplete or damaged.
    #[error("{0}")]
    Checkpoint(String),
    /// The checkpoint may be sound, but it is not one that moonwell runs.
    #[error("{0}")]
    Unsupported(String),
    /// The request is at fault; the engine is fine.
    #[error("{0}")]
    Request(String),
    /// Tokenizing gives up early, so there may be more.
    #[error("a prompt of {tokens} tokens or more leaves no room in {context} tokens; shorten it, or raise --context")]
    TooLong { tokens: usize, context: usize },
    /// The model's answer broke a part of its schema that cannot be enforced token by token.
    #[error("the model's answer does not fit the schema: {0}; ask again with another seed or prompt, or simplify it")]
    Mismatch(String),
    #[error("{0}")]
    Memory(String),
    /// The request may fit once others have ended.
    #[error("other requests have taken the memory that this one needs; try again later, or raise --memory")]
    Busy,
    /// The GPU, or something else that the operating system provides, failed or is missing.
    #[error("{0}")]
    Device(String),
}

impl Error {
    /// Whether the same request may well succeed if it is simply tried again.
    #[doc(hidden)]
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Storage(cause) => matches!(**cause, moonwell_storage::Error::Unavailable { .. }),
            other => matches!(other, Self::Busy | Self::Device(_)),
        }
    }
}

impl From<moonwell_storage::Error> for Error {
    fn from(error: moonwell_storage::Error) -> Self {
        Self::Storage(error.into())
    }
}

pub fn no_thread(cause: std::io::Error) -> Error {
    Error::Device(format!("cannot start a thread ({cause}); try again"))
}
