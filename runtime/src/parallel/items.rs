//! A list that has one item for each row of a batch.

use std::ops::{Deref, DerefMut};

use crate::device::Device;
use crate::dtype::Float;
use crate::error::Result;
use crate::moves::{MapBatch, MapDevice, MapShape, Replicate, Rewrite, ToDevice};
use crate::shape::{Dim, Shape};
use crate::tree::{Context, Path, Rebuild, Tree, TypeChange, walks};

/// A list that a scatter splits by item, such as images of different sizes. Each item goes to its
/// shard whole. It dereferences to its `Vec`.
///
/// ```
/// use typetorch::{Items, prelude::*};
///
/// let image = |side| Tensor::<shape![3, Dyn, Dyn], f32, _>::zeros_sized([3, side, side], Cpu);
/// let images: Items<_> = [8, 5, 9].into_iter().map(image).collect();
/// let (first, second) = images.scatter((Cpu, CpuN::<1>))?;
/// assert_eq!((first.len(), second[0].shape()), (2, vec![3, 9, 9]));
/// # Ok::<(), typetorch::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Items<T>(pub Vec<T>);

impl<T> Deref for Items<T> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T> DerefMut for Items<T> {
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.0
    }
}

impl<T> FromIterator<T> for Items<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(items.into_iter().collect())
    }
}

impl<T> IntoIterator for Items<T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<M, T: Tree<M>> Tree<M> for Items<T> {
    walks! {
        |self, at, visit|
        self.0.walk(&at.whole(), visit),
        self.0.walk_mut(&at.whole(), visit)
    }
}

impl<A, B: Rebuild<A>> Rebuild<Items<A>> for Items<B> {
    const CHANGE: TypeChange = B::CHANGE;

    fn rebuild(source: &Items<A>, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        let rows = match cx.batch.filter(|_| !at.is_whole()) {
            Some(batch) => batch.rows(source.len(), false, at).map_err(|error| error.at(at))?,
            None => 0..source.len(),
        };
        let whole = at.whole();
        rows.map(|row| B::rebuild(&source[row], &whole.index(row), cx)).collect()
    }
}

impl<T: ToDevice> ToDevice for Items<T> {
    type On<D: Device> = Items<T::On<D>>;
    type As<F: Float> = Items<T::As<F>>;
    type DeviceList<Rest> = T::DeviceList<Rest>;
}

impl<T: Replicate> Replicate for Items<T> {}

/// A rule changes the items' device, and none of their axes.
impl<Rule, T: Rewrite<OnlyDevice<Rule>>> Rewrite<Rule> for Items<T> {
    type Out = Items<T::Out>;
}

/// What `Rule` does to devices, and nothing else.
pub struct OnlyDevice<Rule>(Rule);

impl<Rule: MapDevice<D>, D> MapDevice<D> for OnlyDevice<Rule> {
    type Out = Rule::Out;
}

impl<Rule, A: Dim> MapBatch<A, A> for OnlyDevice<Rule> {
    type Out = A;
}

impl<Rule, S: Shape> MapShape<S, S> for OnlyDevice<Rule> {
    type Out = S;
}
