//! Collections as trees.

use std::fmt::Debug;

/// A collection whose items can be layers or tensors.
///
/// Put `#[typetorch::container]` on the impl, and the collection can be a field of any derived type,
/// and has the methods of the derives itself. `Vec` and `HashMap` are written this way. For another
/// crate's collection, implement it for a wrapper.
///
/// ```
/// use std::collections::LinkedList;
/// use typetorch::tree::{Container, Key};
/// use typetorch::{nn::Linear, prelude::*};
///
/// struct Chain<T>(LinkedList<T>);
///
/// #[typetorch::container]
/// impl<T> Container for Chain<T> {
///     type Item = T;
///     type With<U> = Chain<U>;
///
///     fn items(&self) -> impl ExactSizeIterator<Item = (Key<'_>, &T)> {
///         Key::indexed(self.0.iter())
///     }
///     fn items_mut(&mut self) -> impl ExactSizeIterator<Item = (Key<'_>, &mut T)> {
///         Key::indexed(self.0.iter_mut())
///     }
///     fn with_items<U>(&self, items: impl Iterator<Item = U>) -> Chain<U> {
///         Chain(items.collect())
///     }
/// }
///
/// let chain = Chain([Linear::<2, 2, Cpu>::new(Cpu)].into());
/// let moved: Chain<Linear<2, 2, CpuN<1>>> = chain.to_device(CpuN::<1>)?;
/// assert_eq!(moved.named_parameters()[0].0, "0.weight");
/// # Ok::<(), typetorch::Error>(())
/// ```
///
/// # Errors
/// A call on a collection in which two keys have the same name is an error.
#[doc(alias("ModuleList", "ModuleDict"))]
pub trait Container {
    /// The type of the items. It must be a type parameter of the impl, with no bound.
    type Item;

    /// The same kind of collection, with other items.
    type With<U>;

    /// Whether named items are visited in the order of their names, and not in their own. Only a
    /// collection whose [`with_items`](Self::with_items) keeps their order may set this to `false`.
    const SORTED: bool = true;

    /// The items, with their names in paths. All three methods must use one order.
    fn items(&self) -> impl ExactSizeIterator<Item = (Key<'_>, &Self::Item)>;

    /// The same, to change them.
    fn items_mut(&mut self) -> impl ExactSizeIterator<Item = (Key<'_>, &mut Self::Item)>;

    /// A collection like this one, with each item replaced by the next of `items`.
    fn with_items<U>(&self, items: impl Iterator<Item = U>) -> Self::With<U>;
}

/// An item's segment of a path.
#[derive(Clone, Copy, Debug)]
pub enum Key<'a> {
    /// Its position in a list, whose order [`with_items`](Container::with_items) must keep.
    Index(usize),
    /// Its key in a map. A string is named by its text, and anything else by its `Debug` form.
    Name(&'a dyn Debug),
}

impl<'a> Key<'a> {
    /// Names `items` by their positions.
    pub fn indexed<T>(
        items: impl ExactSizeIterator<Item = T>,
    ) -> impl ExactSizeIterator<Item = (Self, T)> {
        items.enumerate().map(|(index, item)| (Self::Index(index), item))
    }

    /// Names the values of a map's `entries` by their keys.
    pub fn named<K: Debug + 'a, T>(
        entries: impl ExactSizeIterator<Item = (&'a K, T)>,
    ) -> impl ExactSizeIterator<Item = (Self, T)> {
        entries.map(|(key, item)| (Self::Name(key), item))
    }
}

/// What a map's key must be. Its `Debug` form names it, and `Sync` shows that it holds no tensor.
pub trait MapKey: Clone + Debug + Sync {}

impl<K: Clone + Debug + Sync> MapKey for K {}

/// The bodies of the impls that `#[typetorch::container]` writes.
#[allow(missing_docs)]
pub mod items {
    use std::fmt::Debug;

    use rustc_hash::FxHashSet;

    use super::{Container, Key};
    use crate::error::{Error, ErrorKind, Result};
    use crate::tree::{Context, Path, Rebuild, Tree, Visit, VisitMut};

    pub fn walk<M, C: Container<Item: Tree<M>> + ?Sized>(
        all: &C,
        at: &Path<'_>,
        visit: &mut Visit<'_>,
    ) -> Result<()> {
        if C::Item::is_tensor_free() {
            return Ok(());
        }
        each(all.items(), C::SORTED, at, |_, at, item| item.walk(at, visit))
    }

    pub fn walk_mut<'a, 's: 'a, M, C: Container<Item: Tree<M> + 's> + ?Sized>(
        all: &'a mut C,
        at: &Path<'_>,
        visit: &mut dyn VisitMut<'a, 's>,
    ) -> Result<()> {
        if C::Item::is_tensor_free() {
            return Ok(());
        }
        each(all.items_mut(), C::SORTED, at, |_, at, item| item.walk_mut(at, visit))
    }

    pub fn rebuild<C: Container + ?Sized, U: Rebuild<C::Item>>(
        all: &C,
        at: &Path<'_>,
        cx: Context<'_>,
    ) -> Result<C::With<U>> {
        let mut rebuilt = Vec::with_capacity(all.items().len());
        if U::is_tensor_free() && cx.batch.is_none() {
            // Nothing reads these paths, and a vocabulary can have 100,000 keys.
            for (_, item) in all.items() {
                rebuilt.push((0, U::rebuild(item, at, cx)?));
            }
        } else {
            each(all.items(), C::SORTED, at, |position, at, item| {
                U::rebuild(item, at, cx).map(|item| rebuilt.push((position, item)))
            })?;
            rebuilt.sort_unstable_by_key(|&(position, _)| position);
        }
        Ok(all.with_items(rebuilt.into_iter().map(|(_, item)| item)))
    }

    /// Calls `visit` with each item, its position among `items` and its path, in walking order.
    fn each<'k, T>(
        items: impl ExactSizeIterator<Item = (Key<'k>, T)>,
        sorted: bool,
        at: &Path<'_>,
        mut visit: impl FnMut(usize, &Path<'_>, T) -> Result<()>,
    ) -> Result<()> {
        let (len, mut named) = (items.len(), Vec::new());
        for (position, (key, item)) in items.enumerate() {
            match key {
                Key::Index(index) => visit(position, &at.item(index, len), item)?,
                Key::Name(key) => named.push((name(key), position, item)),
            }
        }
        order(&mut named, sorted).map_err(|error| error.at(at))?;
        named
            .into_iter()
            .try_for_each(|(name, position, item)| visit(position, &at.key(&name), item))
    }

    /// Refuses a repeated name. If `sorted`, puts whole numbers first, by value, and then the rest.
    fn order<T>(named: &mut [(String, usize, T)], sorted: bool) -> Result<()> {
        if sorted {
            let number = |name: &str| name.parse::<i128>().unwrap_or(i128::MAX);
            named.sort_unstable_by(|(a, ..), (b, ..)| (number(a), a).cmp(&(number(b), b)));
        }
        let mut seen = FxHashSet::default();
        let Some((name, ..)) = named.iter().find(|(name, ..)| !seen.insert(name)) else {
            return Ok(());
        };
        let message = format!("two keys both print as {name:?}: give them distinct `Debug` forms");
        Err(Error::new(ErrorKind::Invalid, message))
    }

    fn name(key: &dyn Debug) -> String {
        let printed = format!("{key:?}");
        let Some(quoted) = printed.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) else {
            return printed;
        };
        let mut text = String::with_capacity(quoted.len());
        let unescaped = &mut |_, char: Result<char, _>| text.extend(char.ok());
        rustc_literal_escaper::unescape_str(quoted, unescaped);
        text
    }
}
