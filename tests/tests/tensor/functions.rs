//! Elementwise functions and reductions, on every dtype that their types allow.

use std::ops::Neg;

use typetorch::prelude::*;

use crate::reference::{agrees, sample};

macro_rules! check {
    ($class:ident: $($function:ident)*, $arguments:tt) => {
        $(for_dtypes!($class, check!(@one $function $arguments));)*
    };
    (@one $function:ident $arguments:tt $dtype:ident) => {
        agrees(
            concat!(stringify!($function), " ", stringify!($dtype)),
            &sample::<S2<2, 3>, $dtype>(0).$function$arguments,
        )
    };
}

#[test]
fn elementwise_functions_agree() {
    check!(DType: sign is_nan is_finite reciprocal exp log sqrt rsqrt sin cos erf tanh sigmoid, ());
    check!(Numeric: neg abs square floor ceil round relu, ());
    check!(Float: gelu gelu_tanh silu elu mish softplus log_sigmoid, ());
}

#[test]
fn reductions_of_a_whole_tensor_agree() {
    check!(DType: sum max min all any, ());
    check!(Numeric: argmax argmin, ());
    check!(Float: mean var, ());
}

#[test]
fn reductions_along_an_axis_agree() {
    check!(DType: sum_dim max_dim min_dim all_dim any_dim cumsum, (At::<0>));
    check!(DType: sum_keepdim max_keepdim min_keepdim all_keepdim any_keepdim, (At::<-2>));
    check!(Numeric: argmax_dim argmin_dim argmax_keepdim argmin_keepdim, (At::<0>));
    check!(Float: mean_dim var_dim mean_keepdim var_keepdim softmax log_softmax, (At::<0>));
}
