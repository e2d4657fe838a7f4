//! The collections that are trees: those of `std`, and those of the features `indexmap` and `smallvec`.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{BuildHasher, Hash};

use crate::tree::{Container, Key, MapKey};

/// Each row is `[generics] type => the type with U for T, how items are named(whether sorted), with_items;`.
macro_rules! containers {
    ($($(#[$cfg:meta])? [$($generics:tt)*] $old:ty => $new:ty, $naming:ident $(($sorted:literal))?, |$all:pat_param, $items:ident| $with:expr;)*) => {$(
        $(#[$cfg])?
        #[crate::container]
        impl<T, $($generics)*> Container for $old {
            type Item = T;
            type With<U> = $new;
            $(const SORTED: bool = $sorted;)?

            fn items(&self) -> impl ExactSizeIterator<Item = (Key<'_>, &T)> {
                Key::$naming(self.iter())
            }

            fn items_mut(&mut self) -> impl ExactSizeIterator<Item = (Key<'_>, &mut T)> {
                Key::$naming(self.iter_mut())
            }

            #[allow(unused_mut)]
            fn with_items<U>(&self, mut $items: impl Iterator<Item = U>) -> $new {
                let $all = self;
                $with
            }
        }
    )*};
}

containers! {
    [] Vec<T> => Vec<U>, indexed, |_, items| items.collect();
    [] VecDeque<T> => VecDeque<U>, indexed, |_, items| items.collect();
    [const N: usize] [T; N] => [U; N], indexed,
        |_, items| std::array::from_fn(|_| items.next().expect("there is one for each"));
    [K: MapKey + Ord] BTreeMap<K, T> => BTreeMap<K, U>, named,
        |map, items| map.keys().cloned().zip(items).collect();
    [K: MapKey + Eq + Hash, H: BuildHasher + Clone] HashMap<K, T, H> => HashMap<K, U, H>, named,
        |map, items| filled(HashMap::with_hasher(map.hasher().clone()), map.keys().cloned().zip(items));

    #[cfg(feature = "indexmap")]
    [K: MapKey + Eq + Hash, H: BuildHasher + Clone] indexmap::IndexMap<K, T, H> => indexmap::IndexMap<K, U, H>, named(false),
        |map, items| filled(indexmap::IndexMap::with_hasher(map.hasher().clone()), map.keys().cloned().zip(items));
    #[cfg(feature = "smallvec")]
    [const N: usize] smallvec::SmallVec<T, N> => smallvec::SmallVec<U, N>, indexed, |_, items| items.collect();
}

fn filled<Map: Extend<T>, T>(mut map: Map, entries: impl Iterator<Item = T>) -> Map {
    map.extend(entries);
    map
}
