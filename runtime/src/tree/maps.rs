//! Maps, whose values are named by their keys and walked in the order of those names.

use std::collections::{BTreeMap, HashMap};
use std::{fmt::Debug, hash::BuildHasher, hash::Hash};

use super::{Change, Context, Cut, Path, Retag, Visit, VisitMut, Walk};
use crate::error::{Error, ErrorKind, Result};

/// What a map's key must be. Its `Debug` form names it, and `Sync` shows that it holds no tensor.
pub trait Key: Clone + Debug + Sync {}

impl<K: Clone + Debug + Sync> Key for K {}

/// A key as a path segment: its `Debug` form, or the text itself for any kind of string.
fn name(key: &impl Key) -> String {
    let printed = format!("{key:?}");
    let Some(quoted) = printed.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) else {
        return printed;
    };
    let mut text = String::with_capacity(quoted.len());
    let unescaped = &mut |_, char: Result<char, _>| text.extend(char.ok());
    rustc_literal_escaper::unescape_str(quoted, unescaped);
    text
}

/// The entries with their names: whole numbers by value, then the rest as text.
fn named<'k, K: Key + 'k, V>(
    entries: impl Iterator<Item = (&'k K, V)>,
    at: &Path<'_>,
) -> Result<Vec<(String, &'k K, V)>> {
    let mut entries: Vec<_> = entries.map(|(key, value)| (name(key), key, value)).collect();
    let number = |name: &str| name.parse::<i128>().unwrap_or(i128::MAX);
    entries.sort_unstable_by(|(a, ..), (b, ..)| (number(a), a).cmp(&(number(b), b)));
    if let Some(pair) = entries.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        let message =
            format!("two keys both print as {:?}: give them distinct `Debug` forms", pair[0].0);
        return Err(Error::new(ErrorKind::Invalid, message).at(at));
    }
    Ok(entries)
}

macro_rules! maps {
    ($($map:ident<$($hasher:ident)?> where K: [$($bound:tt)*], |$source:pat_param| $empty:expr;)*) => {$(
        impl<M, K: Key, V: Walk<M>, $($hasher)?> Walk<M> for $map<K, V, $($hasher)?> {
            fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
                let entries = named(self.iter().take_while(|_| !V::is_inert()), at)?;
                entries.into_iter().try_for_each(|(name, _, value)| value.walk(&at.key(&name), visit))
            }

            fn walk_mut<'a>(&'a mut self, at: &Path<'_>, visit: &mut VisitMut<'a, '_>) -> Result<()> {
                let entries = named(self.iter_mut().take_while(|_| !V::is_inert()), at)?;
                entries.into_iter().try_for_each(|(name, _, value)| value.walk_mut(&at.key(&name), visit))
            }

            fn is_inert() -> bool {
                V::is_inert()
            }
        }

        impl<K: Key + $($bound)*, A, B: Retag<A>, $($hasher: BuildHasher + Clone)?>
            Retag<$map<K, A, $($hasher)?>> for $map<K, B, $($hasher)?>
        {
            const CHANGE: Change = B::CHANGE;

            fn retag(source: &$map<K, A, $($hasher)?>, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
                let entries = if B::is_inert() && !matches!(cx.request.cut, Cut::Joining) {
                    source.iter().map(|(key, value)| (String::new(), key, value)).collect()
                } else {
                    named(source.iter(), at)?
                };
                let $source = source;
                let mut map = $empty;
                for (name, key, value) in entries {
                    map.insert(key.clone(), B::retag(value, &at.key(&name), cx)?);
                }
                Ok(map)
            }
        }
    )*};
}

maps! {
    HashMap<H> where K: [Eq + Hash], |map| HashMap::with_capacity_and_hasher(map.len(), map.hasher().clone());
    BTreeMap<> where K: [Ord], |_| BTreeMap::new();
}
