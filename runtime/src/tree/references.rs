//! References, through which a value is named and saved as it is itself.

use super::{Names, Path, Tree, Visit, VisitMut, each_node_mut, walks};
use crate::error::{Error, ErrorKind, Result};

/// Lets `(&mut model, &mut optimizer)` be saved and loaded as one value.
impl<T: Tree<Names> + ?Sized> Tree<Names> for &mut T {
    walks! {
        |self, at, visit|
        T::walk(self, at, visit),
        T::walk_mut(self, at, visit)
    }
}

/// Lets `(&model, &optimizer)` be saved as one value. Each row says how a shared reference is
/// walked, and whether what it leads to is plain data, in which no call has anything to change.
macro_rules! shared {
    ($([$($generics:tt)*] $target:ty: $walk:expr, $tensor_free:expr;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Tree<Names> for &$target {
            fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
                $walk(*self, at, visit)
            }

            fn walk_mut<'a, 's: 'a>(&'a mut self, at: &Path<'_>, _: &mut dyn VisitMut<'a, 's>) -> Result<()> where Self: 's {
                if $tensor_free { Ok(()) } else { Err(read_only().at(at)) }
            }

            fn is_tensor_free() -> bool {
                $tensor_free
            }
        }
    )*};
}

shared! {
    [T: Tree<Names>] T: T::walk, T::is_tensor_free();
    [T: Tree<Names>] [T]: <[T]>::walk, T::is_tensor_free();
    [] str: no_nodes, true;
    [] std::path::Path: no_nodes, true;
    [] std::ffi::OsStr: no_nodes, true;
}

fn no_nodes<T: ?Sized>(_: &T, _: &Path<'_>, _: &mut Visit<'_>) -> Result<()> {
    Ok(())
}

fn read_only() -> Error {
    let message = "it is behind a shared reference, which can be saved but not changed: \
                   write `&mut` for `&`";
    Error::new(ErrorKind::Invalid, message)
}

/// Fails if some of `value` is behind a shared reference. A call that writes through handles on a
/// value's tensors asks this first, since the borrow checker cannot see those writes.
pub(crate) fn require_writable(value: &mut (impl Tree<Names> + ?Sized)) -> Result<()> {
    each_node_mut(value, |_, _| Ok(()))
}
