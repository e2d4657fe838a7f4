//! A value that gains tensors as it is used, such as an optimizer, and so must learn from a file
//! which to have before it is loaded.

use tch::Kind;

use super::Path;
use crate::error::Result;

/// A value whose tensors depend on the file that it is loaded from.
pub trait LazyState {
    /// Takes on the tensors that `file` has below `at`, with any values.
    fn prepare(&mut self, at: &Path<'_>, file: &dyn FileContents) -> Result<()>;

    /// Ends the load, also after a failed `prepare`. Unless it has `loaded`, the value goes back to
    /// the tensors that it had.
    fn finish(&mut self, loaded: bool);
}

/// What a load has for each path.
pub trait FileContents {
    /// What it has for `path`.
    fn content(&self, path: &Path<'_>) -> Content;

    /// The data that it has there, as it is stored.
    fn bytes(&self, path: &Path<'_>) -> Result<Option<Vec<u8>>>;
}

/// What a load has for one path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    /// A tensor of this dtype.
    Stored(Kind),
    /// The file has nothing there.
    Absent,
    /// The load was told to leave that place as it is.
    Kept,
}
