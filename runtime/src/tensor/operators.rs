//! Rust's operators, on tensors, parameters and numbers.

use std::ops;

use super::call::OrPanic;
use super::operand::{Operand, Value, explain};
use super::{Tensor, in_place};
use crate::device::Device;
use crate::dtype::{DType, Float, Number, Numeric};
use crate::error::Result;
use crate::shape::Shape;
use crate::sys::number;
use crate::tensor::Parameter;

/// Calls `$each!` with each way of writing a tensor of dtype `$dtype`, after the other arguments.
macro_rules! for_each_form {
    ($each:ident!($($arguments:tt)*) $dtype:ty) => {
        $each!($($arguments)* Tensor<S, $dtype, D>);
        $each!($($arguments)* &Tensor<S, $dtype, D>);
        $each!($($arguments)* Parameter<S, $dtype, D>);
        $each!($($arguments)* &Parameter<S, $dtype, D>);
    };
}

/// The dtype of an operator's result, from the promoted dtype of its sides.
macro_rules! outcome {
    (promoted $dtype:ty) => {
        $dtype
    };
    (real $dtype:ty) => {
        <$dtype as DType>::Real
    };
}

macro_rules! arithmetic {
    ($(
        $symbol:literal $operator:ident::$method:ident, $try:ident: $class:ident => $outcome:ident,
        $tensor:ident, $number:ident, $reversed:expr;
    )*) => {$(
        impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
            #[doc = concat!("`self ", $symbol, " other`, with an error where the operator panics.")]
            #[inline]
            pub fn $try<R>(
                &self,
                other: R,
            ) -> Result<Tensor<R::Shape, outcome!($outcome R::DType), R::Device>>
            where
                T: $class,
                R: Operand<S, T, D, Own: $class>,
            {
                self.combine($symbol, &other, None, |a, b| a.$tensor(b), number::$number)
            }
        }

        for_each_form!(arithmetic!(@left $operator $method $try $class $outcome) T);
        for_each_form!(arithmetic!(@right $symbol $operator $method $class $outcome $reversed, f64,) T);
        for_each_form!(arithmetic!(@right $symbol $operator $method $class $outcome $reversed, i64,) T);
    )*};
    (@left $operator:ident $method:ident $try:ident $class:ident $outcome:ident $form:ty) => {
        impl<S: Shape, T: $class, D: Device, R> ops::$operator<R> for $form
        where
            R: Operand<S, T, D, Own: $class>,
        {
            type Output = Tensor<R::Shape, outcome!($outcome R::DType), R::Device>;

            #[inline]
            #[track_caller]
            fn $method(self, other: R) -> Self::Output {
                self.$try(other).or_panic()
            }
        }
    };
    (
        @right $symbol:literal $operator:ident $method:ident $class:ident $outcome:ident
        $reversed:expr, $number:ty, $form:ty
    ) => {
        impl<S: Shape, T: $class, D: Device> ops::$operator<$form> for $number {
            type Output = Tensor<S, outcome!($outcome <Self as Operand<S, T, D>>::DType), D>;

            #[inline]
            #[track_caller]
            fn $method(self, tensor: $form) -> Self::Output {
                tensor.unary($symbol, |x| $reversed(x, self.into()))
            }
        }
    };
}

arithmetic! {
    "+" Add::add, try_add: DType => promoted, f_add, add, number::add;
    "-" Sub::sub, try_sub: Numeric => promoted, f_sub, sub, number::subtract_from;
    "*" Mul::mul, try_mul: DType => promoted, f_mul, mul, number::mul;
    "/" Div::div, try_div: DType => real, f_div, div, divide_into;
}

/// `dividend / x`, computed as PyTorch does.
fn divide_into(x: &tch::Tensor, dividend: Number) -> Result<tch::Tensor> {
    number::mul(&x.f_reciprocal()?, dividend)
}

macro_rules! prefix {
    ($symbol:literal $operator:ident::$method:ident [$($generics:tt)*] $dtype:ty, $op:ident $form:ty) => {
        impl<S: Shape, D: Device, $($generics)*> ops::$operator for $form {
            type Output = Tensor<S, $dtype, D>;

            #[inline]
            #[track_caller]
            fn $method(self) -> Self::Output {
                self.unary($symbol, tch::Tensor::$op)
            }
        }
    };
}
for_each_form!(prefix!("-" Neg::neg [T: Numeric] T, f_neg) T);
for_each_form!(prefix!("!" Not::not [] bool, f_logical_not) bool);

macro_rules! logic {
    ($symbol:literal $operator:ident::$method:ident $tensor:ident $number:ident $form:ty) => {
        impl<S: Shape, D: Device, R: Operand<S, bool, D, Own = bool>> ops::$operator<R> for $form {
            type Output = Tensor<R::Shape, bool, R::Device>;

            #[inline]
            #[track_caller]
            fn $method(self, other: R) -> Self::Output {
                self.combine($symbol, &other, None, |a, b| a.$tensor(b), number::$number).or_panic()
            }
        }
    };
}
for_each_form!(logic!("&" BitAnd::bitand f_bitwise_and_tensor and) bool);
for_each_form!(logic!("|" BitOr::bitor f_bitwise_or_tensor or) bool);
for_each_form!(logic!("^" BitXor::bitxor f_bitwise_xor_tensor xor) bool);

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    #[cold]
    #[track_caller]
    fn write_field(&self, name: &str, values: &Self) {
        in_place::write(name, &[&self.handle, &values.handle], true, |x| {
            Ok(x.f_detach()?.f_copy_(&values.as_tch().f_detach()?)?)
        })
        .or_panic();
    }
}

macro_rules! assignments {
    ($(
        $symbol:literal $operator:ident::$method:ident, $plain:ident::$plain_method:ident,
        $tensor:ident, $number:ident;
    )*) => {$(
        /// Replaces the tensor with the result, so its views and its history keep the old values. A
        /// handle from `named_buffers` is written in place, as the model's field.
        impl<S: Shape, T: DType, D: Device, R> ops::$operator<R> for Tensor<S, T, D>
        where
            for<'a> &'a Self: ops::$plain<R, Output = Self>,
        {
            #[inline]
            #[track_caller]
            fn $method(&mut self, other: R) {
                let result = ops::$plain::$plain_method(&*self, other);
                match self.handle.is_field {
                    true => self.write_field($symbol, &result),
                    false => *self = result,
                }
            }
        }

        /// Updates the elements in place, unseen by autograd, as a training step does.
        impl<S: Shape, T: Float, D: Device, R> ops::$operator<R> for Parameter<S, T, D>
        where
            R: Operand<S, T, D, Shape = S>,
        {
            #[track_caller]
            fn $method(&mut self, other: R) {
                let _untracked = tch::no_grad_guard();
                match other.side().0 {
                    Value::Number(value) => {
                        in_place::write($symbol, &[&self.handle], false, |x| number::$number(x, value).map(drop))
                    }
                    Value::Tensor(other, _) => {
                        let inputs = [&self.handle, other];
                        in_place::write($symbol, &inputs, false, |x| {
                            x.$tensor(&other.tch).map(drop).map_err(|e| explain(&inputs, e.into()))
                        })
                    }
                }
                .or_panic();
            }
        }
    )*};
}

assignments! {
    "+=" AddAssign::add_assign, Add::add, f_add_, add_in_place;
    "-=" SubAssign::sub_assign, Sub::sub, f_sub_, sub_in_place;
    "*=" MulAssign::mul_assign, Mul::mul, f_mul_, mul_in_place;
    "/=" DivAssign::div_assign, Div::div, f_div_, div_in_place;
}
