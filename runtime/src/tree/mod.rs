//! A model as a tree: the walks that the derives write, and their impls for everything else.
//!
//! [`Walk`] visits the leaves. [`Retag`] rebuilds a value under another type, with leaves that
//! still share the source's tensors, and notes where each must go. Every operation on a model is
//! ordinary code over those two.

mod cells;
mod custom;
pub(crate) mod field;
mod growing;
mod leaves;
mod maps;
mod mode;
mod path;
mod plain;
mod references;
mod request;
mod retag;
mod rows;
mod sequences;
mod walk;

pub use custom::{Leaf, LeafRequest};
pub use growing::{Growing, Offer, Offers};
pub use maps::Key;
pub use mode::Mode;
pub(crate) use path::Batching;
pub use path::{Label, Merge, Path};
pub use plain::Inert;
pub(crate) use plain::{for_plain_types, for_rebuilt_types};
pub(crate) use references::require_writable;
pub use request::Context;
pub(crate) use request::{Copying, Order, Plain, Request, Route, Tally, agree};
pub use retag::{Change, Retag};
pub(crate) use rows::{Cut, batch_axis};
pub(crate) use walk::{LeafMut, LeafRef, Role, Spec, each_tensor, each_tensor_mut};
pub use walk::{Moves, Names, Node, NodeMut, Visit, VisitMut, Walk};

/// Calls `$with!` on the tuples that are trees, as `(index type second-type)` lists.
macro_rules! for_tuples {
    ($with:ident) => {
        crate::tree::for_tuples!(@next $with []
            (0 A0 B0) (1 A1 B1) (2 A2 B2) (3 A3 B3) (4 A4 B4) (5 A5 B5)
            (6 A6 B6) (7 A7 B7) (8 A8 B8) (9 A9 B9) (10 A10 B10) (11 A11 B11));
    };
    (@next $with:ident [$($done:tt)*] $next:tt $($rest:tt)*) => {
        $with!($($done)* $next);
        crate::tree::for_tuples!(@next $with [$($done)* $next] $($rest)*);
    };
    (@next $with:ident $done:tt) => {};
}
pub(crate) use for_tuples;
