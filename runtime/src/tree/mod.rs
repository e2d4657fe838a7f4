//! Models as trees: structs, enums and containers, with tensors at the leaves.
//!
//! The derives implement two traits. [`Tree`] visits the leaves, and [`Rebuild`] makes the same
//! structure anew under another type. Every operation on a model is ordinary code over those.
//!
//! | To | Use |
//! |---|---|
//! | be generic over models | the bounds [`Parameters`](crate::Parameters) and [`ToDevice`](crate::ToDevice) |
//! | list tensors with their ties | [`Parameters::tensor_table`](crate::Parameters::tensor_table), which gives [`TensorEntry`]s |
//! | hold layers in a collection of your own | [`Container`] |
//! | give a type a move of its own | [`Leaf`] |

mod cells;
mod choices;
pub(crate) mod container;
mod custom;
pub(crate) mod field;
mod lazy;
mod leaves;
mod mode;
mod part;
pub(crate) mod path;
pub(crate) mod pattern;
mod plain;
mod rebuild;
mod references;
mod rows;
pub(crate) mod skipped;
mod standard;
pub(crate) mod stored;
mod table;
pub(crate) mod ties;
mod walk;

pub(crate) use choices::{Choices, Gather, Site, each_stage};
pub(crate) use container::items;
pub use container::{Container, Key, MapKey};
pub use custom::{Leaf, LeafRequest};
pub(crate) use lazy::{Content, FileContents, LazyState};
pub use mode::Mode;
pub(crate) use mode::each_mode;
pub use part::Part;
pub(crate) use part::Selection;
pub use path::Path;
pub(crate) use path::{Batching, Label, Merge};
pub(crate) use plain::{TensorFree, for_plain_types, for_rebuilt_types};
pub(crate) use rebuild::{BatchPolicy, InferredTarget, Policy, rebuild_with, with_same_tensors};
pub use rebuild::{Context, Rebuild, TypeChange};
pub(crate) use references::require_writable;
pub use table::TensorEntry;
pub(crate) use table::{follow_ties, repeated_path, replace_tensors, table};
pub(crate) use walk::{LeafMut, LeafRef, LeafType, Node, NodeMut, Role, Submodule};
pub use walk::{Moves, Names, Tree, Visit, VisitMut};
pub(crate) use walk::{each_node_mut, each_tensor, each_tensor_mut, replace_by_id, same_device};

/// Writes the two methods of a [`Tree`] impl, from the body of `walk` and that of `walk_mut`.
macro_rules! walks {
    (|$this:ident, $at:ident, $visit:ident| $walk:expr, $walk_mut:expr) => {
        fn walk(&$this, $at: &crate::tree::Path<'_>, $visit: &mut crate::tree::Visit<'_>) -> crate::Result<()> {
            $walk
        }

        fn walk_mut<'a, 's: 'a>(
            &'a mut $this,
            $at: &crate::tree::Path<'_>,
            $visit: &mut dyn crate::tree::VisitMut<'a, 's>,
        ) -> crate::Result<()>
        where
            Self: 's,
        {
            $walk_mut
        }
    };
}
pub(crate) use walks;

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
