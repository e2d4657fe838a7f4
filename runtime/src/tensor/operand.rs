//! The right side of an elementwise operation: a tensor, a parameter or a number.

use super::call::{Raw, apply, broadcast_error};
use super::{Handle, Tensor};
use crate::deferred;
use crate::device::Device;
use crate::device::same::SameDevice;
use crate::dtype::promote::Promote;
use crate::dtype::{DType, Number};
use crate::error::{Error, Result};
use crate::shape::Shape;
use crate::shape::broadcast::Broadcast;
use crate::tensor::Parameter;

/// What combines elementwise with a `Tensor<S, T, D>`: a tensor or a parameter, by value or by
/// reference, an `f64` or an `i64`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be combined with a tensor",
    note = "give a tensor, a parameter, an `f64` or an `i64`"
)]
pub trait Operand<S: Shape, T: DType, D: Device> {
    /// The shape of the result.
    type Shape: Shape;
    /// The promoted dtype.
    type DType: DType;
    /// The device of the result.
    type Device: Device;
    /// The operand's own dtype.
    type Own: DType;

    #[doc(hidden)]
    fn side(&self) -> Side<'_>;
}

/// An operand without its type.
pub struct Side<'a>(pub(super) Value<'a>);

pub(super) enum Value<'a> {
    /// A tensor, and whether its type gives its rank.
    Tensor(&'a Handle, bool),
    Number(Number),
}

macro_rules! tensor_operands {
    ($($operand:ty),*) => {$(
        impl<S, T, D, R, U, E> Operand<S, T, D> for $operand
        where
            S: Shape + Broadcast<R>,
            T: Promote<U, S, R>,
            D: SameDevice<E>,
            R: Shape,
            U: DType,
            E: Device,
        {
            type Shape = <S as Broadcast<R>>::Out;
            type DType = T::Out;
            type Device = D::Out;
            type Own = U;

            #[inline]
            fn side(&self) -> Side<'_> {
                Side(Value::Tensor(&self.handle, R::AXES.is_some()))
            }
        }
    )*};
}
tensor_operands!(Tensor<R, U, E>, &Tensor<R, U, E>, Parameter<R, U, E>, &Parameter<R, U, E>);

macro_rules! number_operands {
    ($($number:ty => $promoted:ident),*) => {$(
        impl<S: Shape, T: DType, D: Device> Operand<S, T, D> for $number {
            type Shape = S;
            type DType = T::$promoted;
            type Device = D;
            type Own = Self;

            #[inline]
            fn side(&self) -> Side<'_> {
                Side(Value::Number((*self).into()))
            }
        }
    )*};
}
number_operands!(f64 => Real, i64 => Number);

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// Applies an elementwise operation to this tensor, `other` and `third`, which is not promoted.
    #[inline]
    pub(super) fn combine<R: Operand<S, T, D>, Out: Shape, U: DType, E: Device>(
        &self,
        name: &str,
        other: &R,
        third: Option<&Handle>,
        with_tensor: impl FnOnce(&tch::Tensor, &tch::Tensor) -> Raw,
        with_number: impl FnOnce(&tch::Tensor, Number) -> Result<tch::Tensor>,
    ) -> Result<Tensor<Out, U, E>> {
        let (left, extra) = (&self.handle, usize::from(third.is_some()));
        let third = third.unwrap_or(left);
        let (right, ranked) = match other.side().0 {
            Value::Tensor(right, ranked) => (right, ranked),
            Value::Number(number) => {
                return elementwise(name, &[left, third][..1 + extra], || {
                    let put_off = deferred::arithmetic(name, &left.tch, number);
                    put_off.map_or_else(|| with_number(&left.tch, number), Ok)
                });
            }
        };
        elementwise(name, &[left, right, third][..2 + extra], || {
            let (a, b) = (&left.tch, &right.tch);
            // The type was promoted as if a tensor of unknown rank had axes; libtorch looks.
            if let Some(kind) = R::DType::KIND
                && T::KIND != R::Own::KIND
                && (S::AXES.is_none() && a.dim() == 0 || !ranked && b.dim() == 0)
            {
                return Ok(with_tensor(&a.f_to_kind(kind)?, &b.f_to_kind(kind)?)?);
            }
            Ok(with_tensor(a, b)?)
        })
    }
}

/// Applies an operation that broadcasts its `inputs`.
#[inline]
pub(super) fn elementwise<S: Shape, T: DType, D: Device>(
    name: &str,
    inputs: &[&Handle],
    op: impl FnOnce() -> Result<tch::Tensor>,
) -> Result<Tensor<S, T, D>> {
    apply(name, inputs, || op().map_err(|error| explain(inputs, error)))
}

#[cold]
pub(super) fn explain(inputs: &[&Handle], error: Error) -> Error {
    let sizes: Vec<_> = inputs.iter().map(|input| input.tch.size()).collect();
    let mut pairs = (0..sizes.len()).flat_map(|j| (0..j).map(move |i| (i, j)));
    pairs.find_map(|(i, j)| broadcast_error(&sizes[i], &sizes[j])).unwrap_or(error)
}
