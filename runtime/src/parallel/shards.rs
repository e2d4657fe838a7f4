//! The types of shards: the rules by which scatter and gather rewrite a batch's type.

use std::marker::PhantomData;
use std::ops::{Add, Div};

use typenum::{B0, B1, Quot, Sum};

use crate::device::Device;
use crate::moves::{MapBatch, MapDevice, MapShape};
use crate::shape::table::{ToConst, ToUnsigned};
use crate::shape::{Answer, AnyShape, Axis, Batch, Const, Dim, Dyn, One};

/// One shard of `COUNT`, with `LATER` after it, on `D`. Of `N` rows it has `(N + LATER) / COUNT`.
pub struct StaticShare<const LATER: usize, const COUNT: usize, D>(PhantomData<D>);

/// A share whose size only a run can tell, on `D`.
pub struct Share<D>(PhantomData<D>);

/// Two shards end to end, on `D`.
pub struct Join<D>(PhantomData<D>);

#[diagnostic::do_not_recommend]
impl<const LATER: usize, const COUNT: usize, D, const N: usize> MapBatch<Const<N>, Const<N>>
    for StaticShare<LATER, COUNT, D>
where
    Const<LATER>: ToUnsigned,
    Const<COUNT>: ToUnsigned,
    Const<N>: ToUnsigned<Out: Add<Number<LATER>, Output: Div<Number<COUNT>, Output: ToConst>>>,
{
    type Out = <Quot<Sum<Number<N>, Number<LATER>>, Number<COUNT>> as ToConst>::Out;
}

impl<D, const N: usize> MapBatch<Const<N>, Const<N>> for Share<D> {
    type Out = Batch;
}

#[diagnostic::do_not_recommend]
impl<D, const N: usize, const M: usize> MapBatch<Const<N>, Const<M>> for Join<D>
where
    Const<M>: ToUnsigned,
    Const<N>: ToUnsigned<Out: Add<Number<M>, Output: ToConst>>,
{
    type Out = <Sum<Number<N>, Number<M>> as ToConst>::Out;
}

type Number<const N: usize> = <Const<N> as ToUnsigned>::Out;

/// What `Rule` makes of a shape's first axis, given whether a later one is the batch.
pub trait MapFirst<Rule, A, Other> {
    type Out: Dim;
}

impl<Rule, A: Dim> MapFirst<Rule, A, A> for B1 {
    type Out = A;
}

impl<Rule: MapBatch<A, Other>, A, Other> MapFirst<Rule, A, Other> for B0 {
    type Out = Rule::Out;
}

macro_rules! any_batch {
    () => { B0 };
    ($first:ident $($rest:ident)*) => { <<$first as Dim>::IsBatch as Answer>::Or<any_batch!($($rest)*)> };
}

macro_rules! shapes {
    ([$($generics:tt)*] $rule:ty:) => {};
    ([$($generics:tt)*] $rule:ty: $_dropped:ident $($rest:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<$($generics)*, First, Other, $($rest: Dim),*> MapShape<(First, $($rest,)*), (Other, $($rest,)*)> for $rule
        where
            any_batch!($($rest)*): MapFirst<Self, First, Other>,
        {
            type Out = (<any_batch!($($rest)*) as MapFirst<Self, First, Other>>::Out, $($rest,)*);
        }
        shapes!([$($generics)*] $rule: $($rest)*);
    };
}

/// What the three rules have in common: all but the arithmetic on a static batch.
macro_rules! rules {
    ($([$($generics:tt)*] $rule:ty;)*) => {$(
        impl<$($generics)*, Old> MapDevice<Old> for $rule where D: Device {
            type Out = D;
        }

        #[diagnostic::do_not_recommend]
        impl<$($generics)*, A: Axis> MapBatch<A, A> for $rule {
            type Out = <A as Dim>::Resized;
        }

        #[diagnostic::do_not_recommend]
        impl<$($generics)*> MapBatch<Dyn, Dyn> for $rule {
            type Out = Dyn;
        }

        #[diagnostic::do_not_recommend]
        impl<$($generics)*> MapBatch<One, One> for $rule {
            type Out = Batch;
        }

        #[diagnostic::do_not_recommend]
        impl<$($generics)*> MapShape<AnyShape, AnyShape> for $rule {
            type Out = AnyShape;
        }

        #[diagnostic::do_not_recommend]
        impl<$($generics)*> MapShape<(), ()> for $rule {
            type Out = ();
        }

        shapes!([$($generics)*] $rule: A0 A1 A2 A3 A4 A5 A6 A7);
    )*};
}

rules! {
    [const LATER: usize, const COUNT: usize, D] StaticShare<LATER, COUNT, D>;
    [D] Share<D>;
    [D] Join<D>;
}
