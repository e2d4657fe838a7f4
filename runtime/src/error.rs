//! The error that every fallible call returns.

use std::{any::Any, error, fmt, io, sync::Arc};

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
    /// A gradient is NaN or infinite.
    NonFinite,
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
///
/// Its text is complete, so print it as it is. [`source`](error::Error::source) leads to the I/O error
/// or the closure's own error behind it, and the methods here give the rest as data.
///
/// ```
/// use std::{error::Error, io};
/// use typetorch::{ErrorKind, prelude::*};
///
/// let error = Checkpoint::open("absent.safetensors").unwrap_err();
/// let cause: &io::Error = error.source().unwrap().downcast_ref().unwrap();
/// assert_eq!((error.kind(), cause.kind()), (ErrorKind::Io, io::ErrorKind::NotFound));
/// ```
#[derive(Clone)]
pub struct Error(Box<Details>);

/// The text is `context`, then `path`, then `message`.
#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    context: String,
    path: Option<String>,
    message: String,
    /// The payload that `devices`, `missing_keys`, `gradient_norm` and the like read.
    data: Option<Arc<dyn Any + Send + Sync>>,
    source: Option<Arc<dyn error::Error + Send + Sync>>,
}

impl Error {
    /// An error that says `message`: what was expected, what was found and what to do.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let (context, message) = (String::new(), message.into());
        Self(Box::new(Details { kind, context, path: None, message, data: None, source: None }))
    }

    pub(crate) fn io(error: io::Error) -> Self {
        Self::new(ErrorKind::Io, error.to_string()).with_source(error)
    }

    /// Names the error that caused this one.
    pub fn with_source(mut self, source: impl Into<Box<dyn error::Error + Send + Sync>>) -> Self {
        self.0.source = Some(source.into().into());
        self
    }

    pub(crate) fn with_data(mut self, data: impl Any + Send + Sync) -> Self {
        self.0.data = Some(Arc::new(data));
        self
    }

    pub(crate) fn data<T: Any>(&self) -> Option<&T> {
        self.0.data.as_ref()?.downcast_ref()
    }

    /// Puts `context` before the text, and keeps everything else.
    pub(crate) fn within(mut self, context: impl fmt::Display) -> Self {
        self.0.context.insert_str(0, &format!("{}: ", printable(&context.to_string())));
        self
    }

    /// Changes the text after the path, and keeps everything else.
    pub(crate) fn reworded(mut self, message: impl FnOnce(&str) -> String) -> Self {
        self.0.message = message(&self.0.message);
        self
    }

    /// The text in its three parts, for another process.
    pub(crate) fn parts(&self) -> [&str; 3] {
        [&self.0.context, self.path().unwrap_or_default(), &self.0.message]
    }

    pub(crate) fn from_parts(kind: ErrorKind, [context, path, message]: [String; 3]) -> Self {
        let mut error = Self::new(kind, message).at(path);
        error.0.context = context;
        error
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

    /// For an error about a sub-module that is at `parent`: makes its path one from the root.
    pub(crate) fn below(self, parent: impl fmt::Display) -> Self {
        let path = format!("{parent}.{}", self.path().unwrap_or_default());
        self.at(path.trim_matches('.'))
    }

    /// A panic's message, with the kind that it shows.
    pub(crate) fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Self::new(Self::kind_in(text).unwrap_or(ErrorKind::Replica), text)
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
        f.write_str(&self.0.context)?;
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

impl error::Error for Error {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        Some(&**self.0.source.as_ref()?)
    }
}

/// Errors are equal if their kinds and their texts are.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind(), self.parts()) == (other.kind(), other.parts())
    }
}

impl Eq for Error {}

impl From<tch::TchError> for Error {
    fn from(error: tch::TchError) -> Self {
        match error {
            tch::TchError::Torch(message) => Self::from_torch(&message),
            other => Self::new(ErrorKind::Torch, other.to_string()).with_source(other),
        }
    }
}
