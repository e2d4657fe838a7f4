//! Lists and tuples, whose items are named by position, and `Option` and `Box`, which add no name.

use std::collections::VecDeque;

use super::{Change, Context, Path, Retag, Visit, VisitMut, Walk};
use crate::error::Result;

macro_rules! walk_items {
    ($([$($generics:tt)*] $list:ty $(=> $sized:ident)?;)*) => {$(
        impl<M, T: Walk<M>, $($generics)*> Walk<M> for $list {
            fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
                let mut items = self.iter().enumerate().take_while(|_| !T::is_inert());
                items.try_for_each(|(index, item)| item.walk(&at.item(index, self.len()), visit))
            }

            fn walk_mut<'a>(&'a mut self, at: &Path<'_>, visit: &mut VisitMut<'a, '_>) -> Result<()> {
                let len = self.len();
                let mut items = self.iter_mut().enumerate().take_while(|_| !T::is_inert());
                items.try_for_each(|(index, item)| item.walk_mut(&at.item(index, len), visit))
            }

            $(fn $sized() -> bool {
                T::is_inert()
            })?
        }
    )*};
}

walk_items! {
    [] [T];
    [] Vec<T> => is_inert;
    [] VecDeque<T> => is_inert;
    [const N: usize] [T; N] => is_inert;
}

macro_rules! retag_items {
    ($([$($generics:tt)*] $source:ty => $list:ty;)*) => {$(
        impl<A, B: Retag<A>, $($generics)*> Retag<$source> for $list {
            const CHANGE: Change = B::CHANGE;

            fn retag(source: &$source, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
                let mut items = Vec::with_capacity(source.len());
                for (index, item) in source.iter().enumerate() {
                    items.push(B::retag(item, &at.item(index, source.len()), cx)?);
                }
                #[allow(irrefutable_let_patterns)]
                let Ok(items) = items.try_into() else { unreachable!("the length is the source's") };
                Ok(items)
            }
        }
    )*};
}

retag_items! {
    [] Vec<A> => Vec<B>;
    [] VecDeque<A> => VecDeque<B>;
    [] Box<[A]> => Box<[B]>;
    [const N: usize] [A; N] => [B; N];
}

macro_rules! tuple {
    ($(($index:tt $a:ident $b:ident))*) => {
        impl<M, $($a: Walk<M>),*> Walk<M> for ($($a,)*) {
            fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
                $(self.$index.walk(&at.index($index), visit)?;)*
                Ok(())
            }

            fn walk_mut<'a>(&'a mut self, at: &Path<'_>, visit: &mut VisitMut<'a, '_>) -> Result<()> {
                $(self.$index.walk_mut(&at.index($index), visit)?;)*
                Ok(())
            }

            fn is_inert() -> bool {
                $($a::is_inert())&&*
            }
        }

        impl<$($a, $b: Retag<$a>),*> Retag<($($a,)*)> for ($($b,)*) {
            const CHANGE: Change = Change::NONE$(.and($b::CHANGE))*;

            fn retag(source: &($($a,)*), at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
                Ok(($($b::retag(&source.$index, &at.index($index), cx)?,)*))
            }
        }
    };
}
super::for_tuples!(tuple);

impl<M, T: Walk<M>> Walk<M> for Option<T> {
    fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
        self.as_ref().map_or(Ok(()), |inner| inner.walk(at, visit))
    }

    fn walk_mut<'a>(&'a mut self, at: &Path<'_>, visit: &mut VisitMut<'a, '_>) -> Result<()> {
        self.as_mut().map_or(Ok(()), |inner| inner.walk_mut(at, visit))
    }

    fn is_inert() -> bool {
        T::is_inert()
    }
}

impl<A, B: Retag<A>> Retag<Option<A>> for Option<B> {
    const CHANGE: Change = B::CHANGE;

    fn retag(source: &Option<A>, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        source.as_ref().map(|inner| B::retag(inner, at, cx)).transpose()
    }
}

impl<M, T: Walk<M> + ?Sized> Walk<M> for Box<T> {
    fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
        T::walk(self, at, visit)
    }

    fn walk_mut<'a>(&'a mut self, at: &Path<'_>, visit: &mut VisitMut<'a, '_>) -> Result<()> {
        T::walk_mut(self, at, visit)
    }
}

impl<A, B: Retag<A>> Retag<Box<A>> for Box<B> {
    const CHANGE: Change = B::CHANGE;

    fn retag(source: &Box<A>, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        B::retag(source, at, cx).map(Box::new)
    }
}
