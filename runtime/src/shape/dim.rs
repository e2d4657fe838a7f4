//! The kinds of axis.

use typenum::{B0, B1};

use super::AxisSpec;
use super::broadcast::BroadcastDim;
use super::same::Becomes;

/// Closes [`Dim`]. It is not the crate's `Sealed`, which an [`Axis`] must not gain.
pub trait SealedDim {}

/// One axis of a shape: [`Const`], [`One`], [`Dyn`] or a named [`Axis`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an axis",
    note = "put `#[derive(Axis)]` on a struct to make it one; a type parameter needs `: Dim`"
)]
pub trait Dim:
    SealedDim + BroadcastDim<Self, Out = Self> + BroadcastDim<One, Out = Self> + Sized + 'static
{
    /// What the type says about the axis.
    #[doc(hidden)]
    const SPEC: AxisSpec;

    /// The axis without its name: a [`Const`], or [`Dyn`].
    type Size: Dim + Becomes<Self::Size>;

    /// The axis once its length has changed at run time: itself if it has no fixed length, else
    /// [`Dyn`].
    type Resized: Dim<Resized = Self::Resized>;

    /// Whether this is [`Batch`].
    #[doc(hidden)]
    type IsBatch: Answer;
}

/// An axis whose length is in its type.
#[diagnostic::on_unimplemented(
    message = "the length of axis `{Self}` is not in its type",
    note = "give the sizes at run time, as in `zeros_sized([32, 784], device)`, or use `zeros_like`"
)]
pub trait StaticDim: Dim {}

/// An axis with a name. Derive it.
pub trait Axis: 'static {
    /// The name, for messages.
    const NAME: &'static str;

    /// [`Const`] or [`Dyn`].
    type Size: Extent;

    /// Whether this is [`Batch`].
    #[doc(hidden)]
    type IsBatch: Answer;
}

/// Yes or no, as a type.
pub trait Answer {
    /// Yes if either is.
    type Or<Other: Answer>: Answer;
}

impl Answer for B1 {
    type Or<Other: Answer> = Self;
}

impl Answer for B0 {
    type Or<Other: Answer> = Other;
}

/// The two kinds of length that a named axis can have.
pub trait Extent: Dim + Becomes<Self> {
    /// What [`Dim::Resized`] is for the axis `A` of this length.
    type Resize<A: Axis<Size = Self>>: Dim<Resized = Self::Resize<A>>;
}

/// An axis of length `N`. As a value, it asks an operation for a result of that length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Const<const N: usize>;

/// An axis of length 1 that broadcasts with any other, however long or generic.
///
/// `unsqueeze` and the `_keepdim` reductions make it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct One;

/// An axis whose length is known only at run time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Dyn;

/// The axis that counts a batch's rows. Its length is known only at run time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Batch;

impl Axis for Batch {
    const NAME: &'static str = "Batch";
    type Size = Dyn;
    type IsBatch = B1;
}

macro_rules! dims {
    ($([$($generics:tt)*] $dim:ty: $length:expr, $name:expr, $size:ty, $resized:ty, $batch:ty;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> SealedDim for $dim {}

        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Dim for $dim {
            const SPEC: AxisSpec = AxisSpec { size: $length, name: $name };
            type Size = $size;
            type Resized = $resized;
            type IsBatch = $batch;
        }
    )*};
}

dims! {
    [const N: usize] Const<N>: Some(N), None, Self, Dyn, B0;
    [] One: Some(1), None, Const<1>, Dyn, B0;
    [] Dyn: None, None, Self, Self, B0;
    [A: Axis] A: A::Size::SPEC.size, Some(A::NAME), A::Size, <A::Size as Extent>::Resize<A>, A::IsBatch;
}

impl<const N: usize> Extent for Const<N> {
    type Resize<A: Axis<Size = Self>> = Dyn;
}

impl Extent for Dyn {
    type Resize<A: Axis<Size = Self>> = A;
}

impl<const N: usize> StaticDim for Const<N> {}
impl StaticDim for One {}
#[diagnostic::do_not_recommend]
impl<A: Axis<Size: StaticDim>> StaticDim for A {}
