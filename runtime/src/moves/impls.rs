//! What moves make of the types of leaves, containers and plain data.

use std::cell::{OnceCell, RefCell};
use std::marker::PhantomData;
use std::sync::{Mutex, OnceLock, RwLock};

use super::{MapDevice, MapShape, Replicate, Rewrite, ToDevice};
use crate::device::Device;
use crate::dtype::{DType, Float};
use crate::error::Result;
use crate::shape::Shape;
use crate::tensor::{Parameter, Tensor};
use crate::transfer::{Request, transfer};
use crate::tree::{self, Mode};

macro_rules! leaves {
    ($($leaf:ident)*) => {$(
        impl<S: Shape, T: DType, D: Device> ToDevice for $leaf<S, T, D> {
            type On<E: Device> = $leaf<S, T, E>;
            type As<U: Float> = $leaf<S, T::Cast<U>, D>;
            type DeviceList<Rest> = (D, Rest);
        }

        impl<S: Shape, T: DType, D: Device> Replicate for $leaf<S, T, D> {}

        #[diagnostic::do_not_recommend]
        impl<R: MapShape<S, S1> + MapDevice<D>, S: Shape, S1: Shape, T: DType, D: Device, D1: Device>
            Rewrite<R, $leaf<S1, T, D1>> for $leaf<S, T, D>
        {
            type Out = $leaf<<R as MapShape<S, S1>>::Out, T, <R as MapDevice<D>>::Out>;
        }
    )*};
}
leaves!(Tensor Parameter);

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// An independent copy with the dtype `U`. Gradients flow back through it between floats.
    pub fn to_dtype<U: DType>(&self) -> Result<Tensor<S, U, D>> {
        transfer(self, Request::STAY)
    }
}

macro_rules! unchanged {
    ($([$($generics:tt)*] $plain:ty;)*) => {$(
        impl<$($generics)*> ToDevice for $plain {
            type On<D: Device> = Self;
            type As<T: Float> = Self;
            type DeviceList<Rest> = Rest;
        }

        impl<$($generics)*> Replicate for $plain {}

        impl<$($generics)* R> Rewrite<R> for $plain {
            type Out = Self;
        }
    )*};
}
pub(crate) use unchanged;
tree::for_plain_types!(unchanged);
tree::for_rebuilt_types!(unchanged);
unchanged! {
    [] tch::Tensor;
    [] Mode;
    [] Box<str>;
    ['r,] &'r str;
    [P: ?Sized,] PhantomData<P>;
}

type Slice<T> = Box<[T]>;

/// Wrappers of one value, and boxed slices. Collections are in `collections`.
macro_rules! wrappers {
    ($($name:ident)*) => {$(
        impl<A: ToDevice> ToDevice for $name<A> {
            type On<D: Device> = $name<A::On<D>>;
            type As<T: Float> = $name<A::As<T>>;
            type DeviceList<Rest> = A::DeviceList<Rest>;
        }

        impl<A: Replicate> Replicate for $name<A> {}

        impl<R, A: Rewrite<R, B>, B> Rewrite<R, $name<B>> for $name<A> {
            type Out = $name<A::Out>;
        }
    )*};
}
wrappers!(Option Box Slice RefCell Mutex RwLock OnceCell OnceLock);

macro_rules! device_list {
    ($rest:ty;) => { $rest };
    ($rest:ty; $first:ident $($others:ident)*) => { $first::DeviceList<device_list!($rest; $($others)*)> };
}

macro_rules! tuple {
    ($(($index:tt $a:ident $b:ident))*) => {
        impl<$($a: ToDevice),*> ToDevice for ($($a,)*) {
            type On<D: Device> = ($($a::On<D>,)*);
            type As<T: Float> = ($($a::As<T>,)*);
            type DeviceList<Rest> = device_list!(Rest; $($a)*);
        }

        impl<$($a: Replicate),*> Replicate for ($($a,)*) {}

        impl<R, $($a: Rewrite<R, $b>, $b),*> Rewrite<R, ($($b,)*)> for ($($a,)*) {
            type Out = ($($a::Out,)*);
        }
    };
}
tree::for_tuples!(tuple);
