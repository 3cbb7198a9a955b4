//! The library's one error type. Inner layers name the cause; outer layers add the place.

use std::fmt::{self, Display};
use std::path::Path;

use rayon::iter::ParallelIterator;

/// The result of anything in this library that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// An input is truncated, damaged or not of the expected format.
    Malformed,
    /// Inputs that must belong together do not, such as an image and a stale object.
    Mismatch,
    /// The input is well formed, but out of scope, past a limit or unsafe to change.
    Refused,
    /// The operating system could not read or write a file.
    Io,
    /// A result failed its independent check, so it was not written.
    Verification,
}

/// Why an input was [refused](ErrorKind::Refused).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Refusal {
    /// It is an archive of objects, which have not been linked yet.
    StaticLibrary,
    /// It is some other file that is no linked image.
    NotAnImage,
    /// No command changes an image of its kind: it is not plain arm64, or is encrypted, mergeable or Go.
    PassedThrough,
    /// A bundle's seal or a wheel's signature covers it.
    Sealed,
    /// It is signed with an identity, which would be lost.
    Identity,
    /// Its load commands, segments or tables hold something that cannot be moved.
    Layout,
    /// The image alone does not tell of every pointer to its code; a map or a sidecar would.
    NeedsObjects,
    /// A folder of sidecars has none for it.
    NoSidecar,
    /// It may check a hash of its own code.
    SelfHashing,
    /// Some of its code or of its unwind information is not understood.
    Code,
    /// Its debugging information would be lost, or would no longer match.
    DebugInfo,
    /// The archive that holds it would grow, as the result compresses less well.
    Download,
    /// It is past one of the limits on size.
    Limit,
    /// Any other cause, which only the message gives.
    Other,
}

/// A failure, with a message that runs from the file down to the cause.
///
/// The message quotes names as the input gave them: pass it through
/// [`printable`](crate::printable) before showing it on a terminal.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    refusal: Option<Refusal>,
    message: Box<str>,
}

impl Error {
    /// Makes an error from its cause.
    #[cold]
    pub fn new(kind: ErrorKind, cause: impl Display) -> Self {
        Self { kind, refusal: None, message: cause.to_string().into() }
    }

    #[cold]
    pub(crate) fn refused(refusal: Refusal, cause: impl Display) -> Self {
        Self { refusal: Some(refusal), ..Self::new(ErrorKind::Refused, cause) }
    }

    /// Why the input was refused, if it was.
    pub fn refusal(&self) -> Option<Refusal> {
        (self.kind == ErrorKind::Refused).then(|| self.refusal.unwrap_or(Refusal::Other))
    }

    /// The class of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(source: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, source)
    }
}

/// Converts the errors of the parsers that the library builds on, so that they stay out of its API.
macro_rules! malformed_from {
    ($($source:ty),*) => {$(
        #[doc(hidden)]
        impl From<$source> for Error {
            fn from(source: $source) -> Self {
                Self::new(ErrorKind::Malformed, source)
            }
        }
    )*};
}

malformed_from!(goblin::error::Error, scroll::Error, object::Error, gimli::Error);

/// Builds an [`Error`]: `error!(Malformed, "section {name} is truncated")`, or with a
/// [`Refusal`], `error!(Refused(Layout), "it has no __TEXT")`.
macro_rules! error {
    (Refused($refusal:ident), $($message:tt)*) => {
        $crate::error::Error::refused($crate::error::Refusal::$refusal, format_args!($($message)*))
    };
    ($kind:ident, $($message:tt)*) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format_args!($($message)*))
    };
}

/// Returns early with an [`error!`].
macro_rules! bail {
    ($($error:tt)*) => {
        return Err($crate::error::error!($($error)*))
    };
}

pub(crate) use {bail, error};

/// Collects the results of parallel work, or returns the error that comes first in their order. rayon's own
/// `collect` returns whichever error a thread meets first, so the message would vary from run to run.
pub(crate) fn in_order<T: Send, E: Send>(results: impl ParallelIterator<Item = Result<T, E>>) -> Result<Vec<T>, E> {
    results.collect::<Vec<_>>().into_iter().collect()
}

/// Adds the place of a failure on its way out.
pub(crate) trait Context<T>: Sized {
    /// Prefixes the message with `place`, which is worked out only on failure.
    fn context<P: Display>(self, place: impl FnOnce() -> P) -> Result<T>;

    /// Gives this cause to a refusal that has none yet.
    fn refusing(self, refusal: Refusal) -> Result<T>;

    /// Prefixes the message with a file's name.
    fn in_file(self, path: &Path) -> Result<T> {
        self.context(|| path.display())
    }
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    #[inline(always)]
    fn context<P: Display>(self, place: impl FnOnce() -> P) -> Result<T> {
        self.map_err(|inner| {
            let inner = inner.into();
            Error { message: format!("{}: {inner}", place()).into(), ..inner }
        })
    }

    fn refusing(self, refusal: Refusal) -> Result<T> {
        self.map_err(Into::into).map_err(|inner| Error { refusal: inner.refusal.or(Some(refusal)), ..inner })
    }
}
