//! Promotion, for every pair of dtypes and for numbers.

use typetorch::prelude::*;
use typetorch::rules::{Operand, Promote};

use crate::reference::{HERE, Here, agrees, is_refused, name, sample, sample_sized};

/// Calls `$check::<A, B>()` for every pair of dtypes of a class.
macro_rules! for_pairs {
    ($class:ident, $check:ident) => { for_dtypes!($class, for_pairs!(@left $class $check)); };
    (@left $class:ident $check:ident $a:ident) => { for_dtypes!($class, for_pairs!(@both $check $a)); };
    (@both $check:ident $a:ident $b:ident) => { $check::<$a, $b>() };
}

type Any<T> = Tensor<AnyShape, T, Here>;
type Pair<A, B, Case> = (Any<A>, Any<B>, Case);

/// Operands of equal shapes and of shapes that broadcast, with the name of an operation on them.
fn operands<A: Elem, B: Elem>() -> [Pair<A, B, impl Fn(&str) -> String>; 2] {
    [(&[3][..], &[3][..]), (&[3, 1, 4, 1], &[2, 1, 1])].map(|(a, b)| {
        let case = move |op: &str| format!("{}{a:?} {op} {}{b:?}", name::<A>(), name::<B>());
        (sample_sized(a, 1), sample_sized(b, 7), case)
    })
}

fn compare<T: DType, R>(a: &Any<T>, b: R) -> Any<bool>
where
    R: Copy + Operand<AnyShape, T, Here, Shape = AnyShape, Device = Here>,
{
    Tensor::stack([&a.eq(b), &a.ne(b), &a.lt(b), &a.le(b), &a.gt(b), &a.ge(b)], At::<0>)
}

#[test]
fn arithmetic_and_comparison_agree_for_every_dtype_pair() {
    fn check<A: Elem + Promote<B, AnyShape, AnyShape>, B: Elem>() {
        for (a, b, case) in operands::<A, B>() {
            agrees(&case("+"), &(&a + &b));
            agrees(&case("*"), &(&a * &b));
            agrees(&case("/"), &(&a / &b));
            agrees(&case("compare"), &compare(&a, &b));
        }
    }
    for_pairs!(DType, check);
}

#[test]
fn subtraction_agrees_for_every_pair_without_bool() {
    fn check<A: Elem + Numeric + Promote<B, AnyShape, AnyShape>, B: Elem + Numeric>() {
        for (a, b, case) in operands::<A, B>() {
            agrees(&case("-"), &(a - b));
        }
    }
    for_pairs!(Numeric, check);
    assert!(is_refused("bool[3] - f32[3]") && is_refused("f32[3] - bool[3]"));
}

#[test]
fn a_tensor_without_axes_promotes_as_in_libtorch() {
    fn check<A, B: Elem>()
    where
        A: Elem + Promote<B, S1<3>, ()> + Promote<B, (), S1<3>> + Promote<B, (), ()>,
    {
        let (a, b) = (name::<A>(), name::<B>());
        agrees(&format!("{a}[3] * {b}[]"), &(sample::<S1<3>, A>(1) * sample::<(), B>(7)));
        agrees(&format!("{a}[] * {b}[3]"), &(sample::<(), A>(1) * sample::<S1<3>, B>(7)));
        agrees(&format!("{a}[] * {b}[]"), &(sample::<(), A>(1) * sample::<(), B>(7)));
    }
    for_pairs!(DType, check);
}

#[test]
fn a_tensor_of_unknown_rank_promotes_as_if_it_had_axes() {
    let bytes = Tensor::from_array([200_u8, 100], HERE);
    let wide = Tensor::from_array(100_i64, HERE);
    let known: Tensor<S1<2>, u8, Here> = &bytes + &wide;
    assert_eq!(known.to_vec(), [44, 200]);
    let unknown: [Any<i64>; 2] = [&bytes + wide.erase_shape(), wide.erase_shape() + &bytes];
    assert_eq!(unknown.map(|sum| sum.to_vec()), [[300, 200]; 2]);
}

#[test]
fn a_dynamic_dtype_promotes_as_in_libtorch() {
    let (a, b) = (sample::<S1<3>, f16>(1).erase_dtype(), sample::<S1<3>, bf16>(7));
    agrees("f16[3] + bf16[3]", &(&a + b));
    agrees("f16[3] * f64[]", &(&a * sample::<(), f64>(7)));
    agrees("i32[3] / i8[3]", &(sample::<S1<3>, i32>(1) / sample::<S1<3>, i8>(7).erase_dtype()));
}

#[test]
fn every_dtype_casts_to_every_other() {
    fn check<A: Elem, B: Elem>() {
        let x = sample::<S1<6>, A>(0).cast::<f64>().abs().cast::<A>();
        let case = format!("{} to {}", name::<A>(), name::<B>());
        agrees(&case, &x.cast::<B>());
        assert!(x.to_dtype::<B>().unwrap().equal(&x.cast::<B>()), "{case}");
        assert_ne!(x.to_dtype::<B>().unwrap().as_tch().data_ptr(), x.as_tch().data_ptr());
    }
    for_pairs!(DType, check);
}

#[test]
fn numbers_promote_on_either_side() {
    macro_rules! check {
        (@any $n:literal $dtype:ident) => {{
            let (x, t, n) = (sample::<S1<3>, $dtype>(1), stringify!($dtype), $n);
            agrees(&format!("{t} + {n}"), &(&x + $n));
            agrees(&format!("{t} * {n}"), &(&x * $n));
            agrees(&format!("{t} / {n}"), &(&x / $n));
            agrees(&format!("{n} + {t}"), &($n + &x));
            agrees(&format!("{n} * {t}"), &($n * &x));
            agrees(&format!("{n} / {t}"), &($n / &x));
            agrees(&format!("{t} compare {n}"), &compare(&x.erase_shape(), $n));
            agrees(&format!("{t} where {n}"), &x.where_(&sample::<S1<3>, bool>(0), $n));
        }};
        (@numeric $n:literal $dtype:ident) => {{
            let (x, t, n) = (sample::<S1<3>, $dtype>(1), stringify!($dtype), $n);
            agrees(&format!("{t} - {n}"), &(&x - $n));
            agrees(&format!("{n} - {t}"), &($n - &x));
            agrees(&format!("{t} pow {n}"), &x.pow($n));
            agrees(&format!("{t} clamp {n}"), &x.clamp($n, $n + $n));
        }};
    }
    for_dtypes!(DType, check!(@any 2));
    for_dtypes!(DType, check!(@any 2.5));
    for_dtypes!(Numeric, check!(@numeric 2));
    for_dtypes!(Numeric, check!(@numeric 2.5));
}
