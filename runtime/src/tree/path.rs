//! Where a walk is. A path lives on the stack and costs nothing until it is printed.

use core::fmt::NumBuffer;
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
    /// In an optimizer's state, which no cast rounds.
    pub(crate) exact: bool,
    pub(crate) batching: Batching,
    /// The length of the list that it is in, with no struct's field between the two; else 0.
    pub(crate) list_len: usize,
    /// In a cell or a lock, and so open to writes through `&`.
    pub(crate) in_cell: bool,
    /// In the module of a stage.
    pub(crate) in_stage: bool,
    /// The rule that the nearest field with one gives.
    pub(crate) merge: Option<Merge>,
}

/// How replicas' differing writes to a buffer become one: `#[typetorch(merge = "..")]`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Merge {
    /// Their mean, weighted by the replicas' rows, and rounded for integers.
    Mean,
    /// The old value plus each replica's change to it.
    Sum,
    /// The greatest.
    Max,
    /// The least.
    Min,
    /// That of the first replica with rows.
    First,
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
    /// No derived type encloses it, so it is split along its first axis by default.
    Bare,
    Unmarked,
    Split,
    Copy,
    /// As `Copy`, whatever the fields below say.
    Whole,
}

/// A field's name and attributes.
#[derive(Clone, Copy)]
pub struct Label {
    /// `None` for a flattened field.
    name: Option<&'static str>,
    transient: bool,
    batching: Option<Batching>,
    merge: Option<Merge>,
}

#[allow(missing_docs)]
impl Label {
    pub const FLATTEN: Self = Self { name: None, transient: false, batching: None, merge: None };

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

    pub const fn merge(self, rule: Merge) -> Self {
        Self { merge: Some(rule), ..self }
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
        exact: false,
        batching: Batching::Bare,
        list_len: 0,
        in_cell: false,
        in_stage: false,
        merge: None,
    };

    #[inline]
    pub(crate) fn index(&'a self, index: usize) -> Self {
        Self { parent: Some(self), segment: Segment::Index(index), ..*self }
    }

    /// Enters an item of a list of `len`.
    #[inline]
    pub(crate) fn item(&'a self, index: usize, len: usize) -> Self {
        Self { list_len: len, ..self.index(index) }
    }

    pub(crate) fn exact(&self) -> Self {
        Self { exact: true, ..*self }
    }

    pub(crate) fn in_cell(&self) -> Self {
        Self { in_cell: true, ..*self }
    }

    pub(crate) fn in_stage(&self) -> Self {
        Self { in_stage: true, ..*self }
    }

    /// The same place, below which a scatter splits nothing.
    pub(crate) fn whole(&self) -> Self {
        Self { batching: Batching::Whole, ..*self }
    }

    pub(crate) fn is_whole(&self) -> bool {
        matches!(self.batching, Batching::Copy | Batching::Whole)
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
        let batching = match (self.batching, label.batching) {
            (Batching::Whole, _) => Batching::Whole,
            (_, Some(own)) => own,
            (Batching::Bare, None) => Batching::Unmarked,
            (inherited, None) => inherited,
        };
        Ok(Self {
            parent: Some(self),
            segment: label.name.map_or(Segment::Unnamed, Segment::Name),
            depth: self.depth + 1,
            transient: self.transient || label.transient,
            exact: self.exact,
            batching,
            list_len: 0,
            in_cell: self.in_cell,
            in_stage: self.in_stage,
            merge: label.merge.or(self.merge),
        })
    }

    /// The path as it prints.
    pub(crate) fn text(&self) -> String {
        let mut text = self.parent.map_or_else(|| String::with_capacity(48), Path::text);
        let dot = if text.is_empty() { "" } else { "." };
        match self.segment {
            Segment::Unnamed => {}
            Segment::Name(name) => text.extend([dot, name]),
            Segment::Index(index) => text.extend([dot, index.format_into(&mut NumBuffer::new())]),
        }
        text
    }

    /// What follows this path in `text`, if that starts with it. It allocates nothing.
    pub(crate) fn strip_from<'t>(&self, text: &'t str) -> Option<&'t str> {
        let rest = self.parent.map_or(Some(text), |parent| parent.strip_from(text))?;
        let next = || if rest.len() == text.len() { Some(rest) } else { rest.strip_prefix('.') };
        match self.segment {
            Segment::Unnamed => Some(rest),
            Segment::Name(name) => next()?.strip_prefix(name),
            Segment::Index(index) => {
                let (digits, rest) =
                    next()?.split_at_checked(index.max(1).ilog10() as usize + 1)?;
                (digits.parse() == Ok(index)).then_some(rest)
            }
        }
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
        f.write_str(&self.text())
    }
}
