//! Tensors from Rust's values, and back.

use tch::kind::Element;

use super::Tensor;
use super::call::{OrPanic, run, shape_error};
use super::make::dims;
use super::reshape::sizes_for;
use crate::device::Device;
use crate::dtype::{self, Elem};
use crate::error::Result;
use crate::shape::length::saturate;
use crate::shape::{Const, Dyn, Shape};
use crate::sys::hollow;

/// An element, a record axis of elements, or arrays, `Vec`s and slices of those, nested to any depth.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not made of arrays, `Vec`s or slices of `{T}`",
    note = "the element types are bool, u8, i8, i16, i32, i64, f16, bf16, f32 and f64"
)]
pub trait Nested<T: Elem> {
    /// An array is a [`Const`] axis, and a `Vec` or a slice is [`Dyn`].
    type Shape: Shape;

    /// Appends the lengths of `first` and of its first items. `None` is an item of an empty list.
    #[doc(hidden)]
    fn measure(first: Option<&Self>, sizes: &mut Vec<usize>);

    /// Appends the elements, unless some list's length is not the one in `sizes`.
    #[doc(hidden)]
    fn flatten(&self, sizes: &[usize], elements: &mut Vec<T>) -> Result<(), Ragged>;
}

/// A list of another length than the first at its depth.
pub struct Ragged {
    /// The indices that lead to it, innermost first.
    place: Vec<usize>,
    length: usize,
}

/// A [`Nested`] value that owns its elements, so that a tensor can be read into it.
pub trait FromElements<T: Elem>: Nested<T> + Sized {
    /// Builds the value, or gives `None` if it cannot have these `sizes`.
    #[doc(hidden)]
    fn build(sizes: &[usize], elements: &[T]) -> Option<Self>;
}

impl<T: Elem> Nested<T> for T {
    type Shape = ();

    fn measure(_: Option<&Self>, _: &mut Vec<usize>) {}

    fn flatten(&self, _: &[usize], elements: &mut Vec<T>) -> Result<(), Ragged> {
        elements.push(*self);
        Ok(())
    }
}

impl<T: Elem> FromElements<T> for T {
    fn build(sizes: &[usize], elements: &[T]) -> Option<Self> {
        sizes.is_empty().then(|| elements[0])
    }
}

macro_rules! lists {
    ($([$($generics:tt)*] $list:ty: $axis:ty, $unseen:expr;)*) => {$(
        impl<T: Elem, A: Nested<T>, $($generics)*> Nested<T> for $list {
            type Shape = <A::Shape as Shape>::Prepend<$axis>;

            fn measure(first: Option<&Self>, sizes: &mut Vec<usize>) {
                sizes.push(first.map_or($unseen, |list| list.len()));
                A::measure(first.and_then(|list| list.first()), sizes);
            }

            fn flatten(&self, sizes: &[usize], elements: &mut Vec<T>) -> Result<(), Ragged> {
                if self.len() != sizes[0] {
                    return Err(Ragged { place: Vec::new(), length: self.len() });
                }
                self.iter().enumerate().try_for_each(|(index, item)| {
                    item.flatten(&sizes[1..], elements).map_err(|mut ragged| {
                        ragged.place.push(index);
                        ragged
                    })
                })
            }
        }
    )*};
}

lists! {
    [const N: usize] [A; N]: Const<N>, N;
    [] Vec<A>: Dyn, 0;
    [] [A]: Dyn, 0;
    [] &[A]: Dyn, 0;
}

impl<T: Elem, A: FromElements<T>> FromElements<T> for Vec<A> {
    fn build(sizes: &[usize], elements: &[T]) -> Option<Self> {
        let (&length, inner) = sizes.split_first()?;
        let step = elements.len().checked_div(length).unwrap_or(0);
        (0..length).map(|index| A::build(inner, &elements[index * step..][..step])).collect()
    }
}

impl<T: Elem, A: FromElements<T>, const N: usize> FromElements<T> for [A; N] {
    fn build(sizes: &[usize], elements: &[T]) -> Option<Self> {
        Vec::build(sizes, elements)?.try_into().ok()
    }
}

/// The lengths of a field of a record, which its type gives.
fn field_sizes<T: Elem, F: Nested<T>>() -> Vec<usize> {
    let mut sizes = Vec::new();
    F::measure(None, &mut sizes);
    sizes
}

/// Appends the elements of a record's field.
pub fn put_field<T: Elem, F: Nested<T>>(field: &F, elements: &mut Vec<T>) -> Result<(), Ragged> {
    field.flatten(&field_sizes::<T, F>(), elements)
}

/// Makes a record's field of the first of `elements`, and leaves the rest.
pub fn take_field<T: Elem, F: FromElements<T>>(elements: &mut &[T]) -> Option<F> {
    let sizes = field_sizes::<T, F>();
    F::build(&sizes, elements.split_off(..sizes.iter().product())?)
}

/// A shape that nested arrays can have.
#[diagnostic::on_unimplemented(
    message = "shape `{Self}` is not made of `Const` axes, so it is no array's",
    note = "read the tensor with `to_vec` or `to_nested`, or `relabel` it first"
)]
pub trait ArrayShape: Shape {
    /// The nested arrays of this shape.
    type Array<T: Elem>: FromElements<T>;
}

macro_rules! array_shapes {
    (@array) => { T };
    (@array $first:ident $($rest:ident)*) => { [array_shapes!(@array $($rest)*); $first] };
    ($([$($size:ident)*])*) => {$(
        impl<$(const $size: usize),*> ArrayShape for ($(Const<$size>,)*) {
            type Array<T: Elem> = array_shapes!(@array $($size)*);
        }
    )*};
}
array_shapes!([] [A] [A B] [A B C] [A B C D] [A B C D E] [A B C D E F]
    [A B C D E F G] [A B C D E F G H]);

impl<S: Shape, T: Elem, D: Device> Tensor<S, T, D> {
    /// A tensor of nested arrays, whose shape and dtype it takes; or of one number.
    ///
    /// ```
    /// use typetorch::prelude::*;
    ///
    /// let x: Tensor<S2<2, 3>, f32, Cpu> = Tensor::from_array([[1., 2., 3.], [4., 5., 6.]], Cpu);
    /// assert_eq!(x.sum_dim(Last).to_array(), [6., 15.]);
    /// ```
    #[track_caller]
    pub fn from_array<A: Nested<T, Shape = S>>(array: A, device: D) -> Self {
        Self::from_nested(&array, device).or_panic()
    }

    /// A tensor of nested `Vec`s, slices or arrays, if they are not ragged and have this shape.
    pub fn from_nested<A: Nested<T> + ?Sized>(data: &A, device: D) -> Result<Self> {
        let (mut sizes, mut elements) = (Vec::new(), Vec::new());
        A::measure(Some(data), &mut sizes);
        data.flatten(&sizes, &mut elements).map_err(|Ragged { mut place, length }| {
            place.reverse();
            let (first, expected) = (vec![0; place.len()], sizes[place.len()]);
            shape_error(format!(
                "the data is ragged: item {place:?} has length {length}, but {first:?} has {expected}"
            ))
        })?;
        // Inside an empty list, the data has no lengths to show, so the type's hold.
        let seen = sizes.iter().position(|&size| size == 0).map_or(sizes.len(), |empty| empty + 1);
        for (size, axis) in sizes.iter_mut().zip(S::AXES.unwrap_or_default()).skip(seen) {
            if *size == 0 {
                *size = axis.size.unwrap_or(0);
            }
        }
        Self::from_slice_sized(sizes, &elements, device)
    }

    /// A tensor of `elements` in row-major order, if they fill this shape.
    ///
    /// One run-time axis takes the length that fits, and an `AnyShape` tensor gets one axis.
    pub fn from_slice(elements: &[T], device: D) -> Result<Self> {
        let count = saturate(elements.len());
        Self::from_elements(&sizes_for::<S>(count)?, elements, device)
    }

    /// As [`from_slice`](Self::from_slice), given the length of every axis.
    pub fn from_slice_sized(sizes: impl AsRef<[usize]>, elements: &[T], device: D) -> Result<Self> {
        Self::from_elements(&dims(sizes), elements, device)
    }

    fn from_elements(sizes: &[i64], elements: &[T], device: D) -> Result<Self> {
        let (count, needed) = (elements.len(), super::reshape::elements(sizes));
        if saturate(count) != needed {
            return Err(shape_error(format!("shape {sizes:?} has {needed} elements, not {count}")));
        }
        Self::make("from_slice", sizes, device, |sizes, (kind, device)| {
            let flat = tch::Tensor::f_from_slice(elements)?;
            // tch labels `bf16` elements as `f16`. Detached, the result is no view of `flat`.
            flat.f_view_dtype(kind)?.f_view(sizes)?.f_detach()?.f_to(device)
        })
    }

    /// The elements in row-major order, from any device.
    #[track_caller]
    pub fn to_vec(&self) -> Vec<T> {
        self.try_to_vec().or_panic()
    }

    fn try_to_vec(&self) -> Result<Vec<T>> {
        run("to_vec", &[&self.handle], || {
            let host = hollow::readable(self.as_tch())?.f_detach()?;
            let host = host.f_to_dense(None, false)?.f_to(tch::Device::Cpu)?;
            let host = host.f_resolve_neg()?.f_contiguous()?;
            let count = host.numel();
            let mut elements = vec![T::default(); count];
            if count > 0 {
                // A view of bytes as `bool` may hold any byte, but a Rust `bool` only 0 or 1.
                let host = match dtype::kind_of::<T>() {
                    tch::Kind::Bool => {
                        host.f_view_dtype(tch::Kind::Uint8)?.f_to_kind(tch::Kind::Bool)?
                    }
                    _ => host.f_view_dtype(<T as Element>::KIND)?,
                };
                host.f_copy_data(&mut elements, count)?;
            }
            Ok(elements)
        })
    }

    /// The elements as nested arrays.
    #[track_caller]
    pub fn to_array(&self) -> S::Array<T>
    where
        S: ArrayShape,
    {
        self.to_nested().or_panic()
    }

    /// The elements as nested `Vec`s or arrays, if those can have this shape.
    pub fn to_nested<A: FromElements<T>>(&self) -> Result<A> {
        let sizes = self.shape();
        super::call::expect_shape::<A::Shape>(&dims(&sizes))?;
        A::build(&sizes, &self.try_to_vec()?).ok_or_else(|| {
            shape_error(format!("shape {sizes:?} does not fit `{}`", std::any::type_name::<A>()))
        })
    }

    /// The only element.
    #[track_caller]
    pub fn item(&self) -> T {
        self.try_item().or_panic()
    }

    /// The only element, or an error if there are more or none.
    pub fn try_item(&self) -> Result<T> {
        run("item", &[&self.handle], || match self.numel() {
            1 => Ok(()),
            count => Err(shape_error(format!("expected one element, found {count}"))),
        })?;
        Ok(self.try_to_vec()?[0])
    }
}
