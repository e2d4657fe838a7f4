//! Where a walk is. A path lives on the stack and costs nothing until it is printed.

use std::fmt;

use crate::error::{Error, ErrorKind, Result};

/// How many derived values may lie inside each other. The walks recurse, and a thread's default
/// stack holds this many with room to spare.
const MAX_DEPTH: u16 = 512;

/// The way from the root to a node, printed as PyTorch does: `blocks.3.attn.weight`.
#[derive(Clone, Copy)]
pub struct Path<'a> {
    parent: Option<&'a Path<'a>>,
    segment: Segment<'a>,
    depth: u16,
    /// Under a `#[typetorch(transient)]` field.
    pub(crate) transient: bool,
    pub(crate) batching: Batching,
}

#[derive(Clone, Copy)]
enum Segment<'a> {
    Unnamed,
    Name(&'a str),
    Index(usize),
}

/// What the fields above a node say about scattering it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Batching {
    /// It is in no derived value, so no attribute could say anything.
    Bare,
    Unmarked,
    Split,
    Copy,
}

/// A field's name and attributes.
#[derive(Clone, Copy)]
pub struct Label {
    /// `None` for a flattened field.
    name: Option<&'static str>,
    transient: bool,
    batching: Option<Batching>,
}

#[allow(missing_docs)]
impl Label {
    pub const FLATTEN: Self = Self { name: None, transient: false, batching: None };

    pub const fn new(name: &'static str) -> Self {
        Self { name: Some(name), ..Self::FLATTEN }
    }

    pub const fn transient(self) -> Self {
        Self { transient: true, ..self }
    }

    pub const fn split(self) -> Self {
        Self { batching: Some(Batching::Split), ..self }
    }

    pub(crate) fn is_split(self) -> bool {
        self.batching == Some(Batching::Split)
    }

    pub const fn copy(self) -> Self {
        Self { batching: Some(Batching::Copy), ..self }
    }
}

impl<'a> Path<'a> {
    pub(crate) const ROOT: Self = Self {
        parent: None,
        segment: Segment::Unnamed,
        depth: 0,
        transient: false,
        batching: Batching::Bare,
    };

    #[inline]
    pub(crate) fn index(&'a self, index: usize) -> Self {
        Self { parent: Some(self), segment: Segment::Index(index), ..*self }
    }

    #[inline]
    pub(crate) fn key(&'a self, key: &'a str) -> Self {
        Self { parent: Some(self), segment: Segment::Name(key), ..*self }
    }

    /// Enters a derived value's field. All recursion passes through here.
    #[inline]
    pub(crate) fn field(&'a self, label: Label) -> Result<Self> {
        if self.depth == MAX_DEPTH {
            return Err(too_deep());
        }
        let inherited = match self.batching {
            Batching::Bare => Batching::Unmarked,
            other => other,
        };
        Ok(Self {
            parent: Some(self),
            segment: label.name.map_or(Segment::Unnamed, Segment::Name),
            depth: self.depth + 1,
            transient: self.transient || label.transient,
            batching: label.batching.unwrap_or(inherited),
        })
    }

    /// Prints the path, and says whether that was anything.
    fn write(&self, f: &mut fmt::Formatter<'_>) -> Result<bool, fmt::Error> {
        let started = self.parent.map_or(Ok(false), |parent| parent.write(f))?;
        let dot = if started { "." } else { "" };
        match self.segment {
            Segment::Unnamed => return Ok(started),
            Segment::Name(name) => f.write_str(dot).and_then(|()| f.write_str(name))?,
            Segment::Index(index) => write!(f, "{dot}{index}")?,
        }
        Ok(true)
    }
}

#[cold]
fn too_deep() -> Error {
    let message = format!(
        "the value nests more than {MAX_DEPTH} levels deep: keep a long chain of layers in a `Vec`"
    );
    Error::new(ErrorKind::Invalid, message)
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f).map(drop)
    }
}
