//! The error that every fallible call returns.

use std::fmt;

/// A `Result` whose error is typetorch's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for a program that handles some failures and reports others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A device is absent, out of range or misspelt.
    Unavailable,
    /// A device has too little free memory.
    OutOfMemory,
    /// A kernel failed on a card. CUDA then refuses all work until the process restarts.
    DeviceLost,
    /// A tensor is on another device than expected.
    Device,
    /// A tensor has another shape than expected.
    Shape,
    /// A tensor has another dtype than expected.
    DType,
    /// The call would untie tensors that share their elements.
    Tie,
    /// Every tensor is pinned elsewhere, so the call would do nothing.
    Pinned,
    /// An argument or a value cannot be used as it is.
    Invalid,
    /// A checkpoint is damaged or does not fit the model.
    Checkpoint,
    /// A file could not be read or written.
    Io,
    /// A replica or another process failed.
    Replica,
    /// libtorch refused an operation.
    Torch,
}

/// A failure, with the path of the field that caused it where there is one.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    path: Option<String>,
    message: String,
}

impl Error {
    /// An error that says `message`: what was expected, what was found and what to do.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, path: None, message: message.into() }))
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The path of the field at fault, such as `blocks.3.attn.weight`.
    pub fn path(&self) -> Option<&str> {
        self.0.path.as_deref()
    }

    /// Names the field at fault. The empty path, which is the value itself, names nothing.
    pub(crate) fn at(mut self, path: impl fmt::Display) -> Self {
        self.0.path = Some(path.to_string()).filter(|path| !path.is_empty());
        self
    }

    /// Classifies one of libtorch's messages, and drops its C++ backtrace.
    pub(crate) fn from_torch(message: &str) -> Self {
        let message = message.split("\nException raised from").next().unwrap_or(message).trim();
        if reports_no_memory(message) {
            return Self::new(ErrorKind::OutOfMemory, format!("out of memory: {message}"));
        }
        let first_line = message.lines().next().unwrap_or_default();
        if STICKY.iter().any(|cause| first_line.contains(cause)) {
            let remedy = "this process can use no card again, and must restart; \
                          CUDA_LAUNCH_BLOCKING=1 shows which call failed";
            return Self::new(ErrorKind::DeviceLost, format!("{first_line}: {remedy}"));
        }
        Self::new(ErrorKind::Torch, message)
    }

    /// The kind of a failure of which only the `text` is known, such as a panic, if that shows it.
    pub(crate) fn kind_in(text: &str) -> Option<ErrorKind> {
        let lost =
            || STICKY.iter().any(|cause| text.contains(cause)).then_some(ErrorKind::DeviceLost);
        reports_no_memory(text).then_some(ErrorKind::OutOfMemory).or_else(lost)
    }
}

/// A path or key with its control characters escaped, so that it prints as text on one line.
pub(crate) fn printable(path: &str) -> String {
    let mut text = String::with_capacity(path.len());
    for c in path.chars() {
        // The two ranges break a line or change its direction.
        let hidden =
            c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if hidden { text.extend(c.escape_default()) } else { text.push(c) }
    }
    text
}

fn reports_no_memory(text: &str) -> bool {
    ["out of memory", "can't allocate memory", "bad_alloc", "_STATUS_ALLOC_FAILED"]
        .iter()
        .any(|words| text.contains(words))
}

/// CUDA's words for the errors after which, by its manual, the process must be restarted.
const STICKY: [&str; 9] = [
    "device-side assert triggered",
    "an illegal memory access was encountered",
    "an illegal instruction was encountered",
    "unspecified launch failure",
    "misaligned address",
    "hardware stack error",
    "invalid program counter",
    "the launch timed out and was terminated",
    "uncorrectable ECC error encountered",
];

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(path) = self.path() {
            write!(f, "`{}`: ", printable(path))?;
        }
        f.write_str(&self.0.message)
    }
}

/// Reads like `Display`, since this is what `unwrap` and `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<tch::TchError> for Error {
    fn from(error: tch::TchError) -> Self {
        match error {
            tch::TchError::Torch(message) => Self::from_torch(&message),
            other => Self::new(ErrorKind::Torch, other.to_string()),
        }
    }
}
