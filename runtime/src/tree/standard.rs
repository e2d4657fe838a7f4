//! Tuples and slices, whose items are named by position, and `Option` and `Box`, which add no name.

use super::{
    Container, Context, Key, Path, Rebuild, Tree, TypeChange, Visit, VisitMut, items, walks,
};
use crate::error::Result;

impl<T> Container for [T] {
    type Item = T;
    type With<U> = Box<[U]>;

    fn items(&self) -> impl ExactSizeIterator<Item = (Key<'_>, &T)> {
        Key::indexed(self.iter())
    }

    fn items_mut(&mut self) -> impl ExactSizeIterator<Item = (Key<'_>, &mut T)> {
        Key::indexed(self.iter_mut())
    }

    fn with_items<U>(&self, items: impl Iterator<Item = U>) -> Box<[U]> {
        items.collect()
    }
}

impl<M, T: Tree<M>> Tree<M> for [T] {
    walks! {
        |self, at, visit|
        items::walk(self, at, visit),
        items::walk_mut(self, at, visit)
    }
}

impl<A, B: Rebuild<A>> Rebuild<Box<[A]>> for Box<[B]> {
    const CHANGE: TypeChange = B::CHANGE;

    fn rebuild(source: &Box<[A]>, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        items::rebuild(&**source, at, cx)
    }
}

macro_rules! tuple {
    ($(($index:tt $a:ident $b:ident))*) => {
        impl<M, $($a: Tree<M>),*> Tree<M> for ($($a,)*) {
            fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
                $(self.$index.walk(&at.index($index), visit)?;)*
                Ok(())
            }

            fn walk_mut<'a, 's: 'a>(&'a mut self, at: &Path<'_>, visit: &mut dyn VisitMut<'a, 's>) -> Result<()> where Self: 's {
                $(self.$index.walk_mut(&at.index($index), visit)?;)*
                Ok(())
            }

            fn is_tensor_free() -> bool {
                $($a::is_tensor_free())&&*
            }
        }

        impl<$($a, $b: Rebuild<$a>),*> Rebuild<($($a,)*)> for ($($b,)*) {
            const CHANGE: TypeChange = TypeChange::NONE$(.and($b::CHANGE))*;

            fn rebuild(source: &($($a,)*), at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
                Ok(($($b::rebuild(&source.$index, &at.index($index), cx)?,)*))
            }
        }
    };
}
super::for_tuples!(tuple);

impl<M, T: Tree<M>> Tree<M> for Option<T> {
    walks! {
        |self, at, visit|
        self.as_ref().map_or(Ok(()), |inner| inner.walk(at, visit)),
        self.as_mut().map_or(Ok(()), |inner| inner.walk_mut(at, visit))
    }

    fn is_tensor_free() -> bool {
        T::is_tensor_free()
    }
}

impl<A, B: Rebuild<A>> Rebuild<Option<A>> for Option<B> {
    const CHANGE: TypeChange = B::CHANGE;

    fn rebuild(source: &Option<A>, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        source.as_ref().map(|inner| B::rebuild(inner, at, cx)).transpose()
    }
}

impl<M, T: Tree<M> + ?Sized> Tree<M> for Box<T> {
    walks! {
        |self, at, visit|
        T::walk(self, at, visit),
        T::walk_mut(self, at, visit)
    }
}

impl<A, B: Rebuild<A>> Rebuild<Box<A>> for Box<B> {
    const CHANGE: TypeChange = B::CHANGE;

    fn rebuild(source: &Box<A>, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        B::rebuild(source, at, cx).map(Box::new)
    }
}
