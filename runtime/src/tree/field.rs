//! How generated code reaches a field.
//!
//! A field of the wrong type would fail in each method of each derive, with a different trait.
//! So generated code first asks a probe, as in `Probe::of(field).access(field).node(field)`. For a good
//! type, `access` is the probe's own method. For a bad one it is found through `Deref`, always
//! fails with the same words, which rustc prints once, and returns a value that accepts anything.
#![allow(missing_docs)]

use std::marker::PhantomData;

use super::custom::Leaf;
use super::rows::Rows;
use super::stored::{Storable, Stored};
use super::{Context, Label, Node, NodeMut, Path, Rebuild, Tree, Visit, VisitMut};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};

pub enum Field<'a, M> {
    Tree(Label, &'a dyn Tree<M>),
    Stored(Label, &'a dyn Stored),
}

pub enum FieldMut<'a, 's, M> {
    Tree(Label, &'a mut (dyn Tree<M> + 's)),
    Rows(Label, &'a mut dyn Rows),
    Stored(Label, &'a mut dyn Stored),
}

/// Reaches a field that is marked `stored`.
pub struct Storing;

pub const STORING: Storing = Storing;

impl Storing {
    pub fn node<M>(self, label: Label, field: &impl Storable) -> Field<'_, M> {
        Field::Stored(label, field)
    }

    pub fn node_mut<'a, 's, M>(
        self,
        label: Label,
        field: &'a mut impl Storable,
    ) -> FieldMut<'a, 's, M> {
        FieldMut::Stored(label, field)
    }
}

pub fn walk_fields<M>(fields: &[Field<'_, M>], at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
    fields.iter().try_for_each(|field| match *field {
        Field::Tree(label, tree) => tree.walk(&at.field(label)?, visit),
        Field::Stored(label, value) => visit(&at.field(label)?, Node::Stored(value)),
    })
}

pub fn walk_fields_mut<'a, 's: 'a, M: 'static, const N: usize>(
    fields: [FieldMut<'a, 's, M>; N],
    at: &Path<'_>,
    visit: &mut dyn VisitMut<'a, 's>,
) -> Result<()> {
    for field in fields {
        match field {
            FieldMut::Tree(label, tree) => tree.walk_mut(&at.field(label)?, visit)?,
            FieldMut::Rows(label, rows) if rows.count().is_some() => {
                visit.node(&at.field(label)?, NodeMut::Rows(rows))?
            }
            FieldMut::Rows(..) => {}
            FieldMut::Stored(label, value) => {
                visit.node(&at.field(label)?, NodeMut::Stored(value))?
            }
        }
    }
    Ok(())
}

/// Runs the code for some of a large variant's fields.
pub fn chunk<T>(fields: impl FnOnce() -> Result<T>) -> Result<T> {
    fields()
}

/// Rebuilds a field whose type is one of the item's device parameters.
pub fn rebuild_device<A: Device, B: Device>(
    label: Label,
    device: &A,
    at: &Path<'_>,
    cx: Context<'_>,
) -> Result<B> {
    cx.device(*device, &at.field(label)?)
}

/// Declares a probe, and what it dereferences to.
macro_rules! probes {
    ($($probe:ident<$($mode:ident)?> else $fallback:ty = $value:expr;)*) => {$(
        pub struct $probe<$($mode,)? T>(PhantomData<(fn(&T), $(fn($mode))?)>);

        impl<$($mode,)? T> $probe<$($mode,)? T> {
            pub fn of(_: &T) -> Self {
                Self(PhantomData)
            }
        }

        impl<$($mode,)? T> std::ops::Deref for $probe<$($mode,)? T> {
            type Target = $fallback;

            fn deref(&self) -> &Self::Target {
                &$value
            }
        }
    )*};
}
pub(super) use probes;

// `Foreign` gives tch's types an error of their own, and `Pointer` a `SharedPointer`.
probes! {
    Probe<M> else Foreign<T> = Foreign(PhantomData);
    SplitProbe<M> else Probe<M, T> = Probe(PhantomData);
    LeafProbe<> else NoLeaf = NoLeaf;
    Foreign<> else Pointer<T> = Pointer(PhantomData);
    Pointer<> else Underived = Underived;
}

impl<M, T: Tree<M>> Probe<M, T> {
    pub fn access(&self, _: &T) -> AsTree<M> {
        AsTree(PhantomData)
    }
}

impl<M, T: Rows> SplitProbe<M, T> {
    pub fn access(&self, _: &T) -> AsRows {
        AsRows
    }
}

impl<T: Leaf> LeafProbe<T> {
    pub fn access(&self, _: &T) -> AsLeaf {
        AsLeaf
    }
}

// Written out, since a macro here would show in each error.

/// A pointer that shares its value with other owners, alone or in a container.
pub trait SharedPointer {}

impl<T: ?Sized> SharedPointer for &T {}
impl<T: ?Sized> SharedPointer for std::sync::Arc<T> {}
impl<T: ?Sized> SharedPointer for std::sync::Weak<T> {}
impl<T: ?Sized> SharedPointer for std::rc::Rc<T> {}
impl<T: ?Sized> SharedPointer for std::rc::Weak<T> {}
impl<T: ToOwned + ?Sized> SharedPointer for std::borrow::Cow<'_, T> {}
impl<T: SharedPointer> SharedPointer for Option<T> {}
impl<T: SharedPointer> SharedPointer for Box<T> {}
impl<T: SharedPointer> SharedPointer for Vec<T> {}
impl<T: SharedPointer> SharedPointer for std::collections::VecDeque<T> {}
impl<T: SharedPointer, const N: usize> SharedPointer for [T; N] {}
impl<K, T: SharedPointer> SharedPointer for std::collections::BTreeMap<K, T> {}
impl<K, T: SharedPointer, H> SharedPointer for std::collections::HashMap<K, T, H> {}
impl<T: SharedPointer> SharedPointer for std::cell::RefCell<T> {}
impl<T: SharedPointer> SharedPointer for std::sync::Mutex<T> {}
impl<T: SharedPointer> SharedPointer for std::sync::RwLock<T> {}

impl<P: SharedPointer> Pointer<P> {
    pub fn access<T: Owned>(&self, _: &T) -> Refused {
        Refused
    }
}

pub struct Underived;

impl Underived {
    pub fn access<T: HasDerives>(&self, _: &T) -> Refused {
        Refused
    }
}

pub struct NoLeaf;

impl NoLeaf {
    pub fn access<T: Leaf>(&self, _: &T) -> Refused {
        Refused
    }
}

#[diagnostic::on_unimplemented(
    message = "the field's type `{Self}` lacks a typetorch derive, so a tensor in it would be missed",
    label = "typetorch cannot see inside this",
    note = "give that type the derives that this one has, such as `#[derive(ToDevice, Parameters)]`",
    note = "or, if it holds no tensor, mark the field `#[typetorch(skip)]`"
)]
pub trait HasDerives {}

#[diagnostic::on_unimplemented(
    message = "the field's type `{Self}` shares its value with other owners, so typetorch cannot move or change it",
    label = "no derive on the type inside helps here",
    note = "if it holds no tensor, as a config does not, mark the field `#[typetorch(skip)]`, or `#[typetorch(skip, unchecked)]` for an `Rc`",
    note = "otherwise hold the value itself or a `Box` of it, and share its weights with `Parameter::tied`"
)]
pub trait Owned {}

pub struct AsTree<M>(PhantomData<M>);

impl<M> AsTree<M> {
    pub fn node(self, label: Label, field: &impl Tree<M>) -> Field<'_, M> {
        Field::Tree(label, field)
    }

    pub fn node_mut<'a, 's>(
        self,
        label: Label,
        field: &'a mut (impl Tree<M> + 's),
    ) -> FieldMut<'a, 's, M> {
        FieldMut::Tree(label, field)
    }

    pub fn rebuild<A, B: Rebuild<A>>(
        self,
        label: Label,
        field: &A,
        at: &Path<'_>,
        cx: Context<'_>,
    ) -> Result<B> {
        let at = at.field(label)?;
        if label.is_split() && B::is_tensor_free() && cx.batch.is_some() {
            let message = "it is marked `split`, but of plain data only a `Vec`, `VecDeque` or boxed slice can be";
            return Err(Error::new(ErrorKind::Invalid, message).at(at));
        }
        B::rebuild(field, &at, cx)
    }
}

pub struct AsRows;

impl AsRows {
    pub fn node<M>(self, label: Label, _: &impl Rows) -> Field<'_, M> {
        Field::Tree(label, &())
    }

    pub fn node_mut<'a, 's, M>(
        self,
        label: Label,
        field: &'a mut impl Rows,
    ) -> FieldMut<'a, 's, M> {
        FieldMut::Rows(label, field)
    }

    pub fn rebuild<T: Rows>(
        self,
        label: Label,
        field: &T,
        at: &Path<'_>,
        cx: Context<'_>,
    ) -> Result<T> {
        let at = at.field(label)?;
        Ok(field.select(match (field.count(), cx.batch) {
            (Some(count), Some(batch)) => {
                batch.rows(count, true, &at).map_err(|error| error.at(at))?
            }
            (count, _) => 0..count.unwrap_or(0),
        }))
    }
}

pub struct AsLeaf;

impl AsLeaf {
    pub fn walk(self, leaf: &impl Leaf, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
        visit(at, Node::Custom { device: leaf.location(), bytes: leaf.bytes() })
    }

    pub fn transfer<L: Leaf>(self, leaf: &L, at: &Path<'_>, cx: Context<'_>) -> Result<L> {
        let request = cx.policy.custom(leaf.location(), at, cx);
        request.and_then(|request| leaf.transfer(request)).map_err(|error| error.at(at))
    }
}

/// Stands in for a field that has been reported. No program that reaches it compiles.
pub struct Refused;

impl Refused {
    pub fn node<M, T>(self, _: Label, _: &T) -> Field<'_, M> {
        unreachable!()
    }

    pub fn node_mut<'a, 's, M, T>(self, _: Label, _: &'a mut T) -> FieldMut<'a, 's, M> {
        unreachable!()
    }

    pub fn rebuild<A, B>(self, _: Label, _: &A, _: &Path<'_>, _: Context<'_>) -> Result<B> {
        unreachable!()
    }

    pub fn walk<T>(self, _: &T, _: &Path<'_>, _: &mut Visit<'_>) -> Result<()> {
        unreachable!()
    }

    pub fn transfer<T>(self, _: &T, _: &Path<'_>, _: Context<'_>) -> Result<T> {
        unreachable!()
    }

    pub fn copy<T>(self, _: &T) -> T {
        unreachable!()
    }
}
