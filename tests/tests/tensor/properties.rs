//! On random run-time shapes, the typed operations accept and compute what tch's do.

use proptest::collection::vec;
use proptest::prelude::*;
use typetorch::prelude::*;

use crate::reference::{HERE, Here, sample_sized};

fn sizes(rank: std::ops::RangeInclusive<usize>) -> impl Strategy<Value = Vec<usize>> {
    vec(0_usize..4, rank)
}

fn floats<S: Shape>(sizes: &[usize]) -> Tensor<S, f32, Here> {
    sample_sized(sizes, 1)
}

/// Both fail, or both give the same elements and the type is true.
fn same<S: Shape>(
    typed: typetorch::Result<Tensor<S, f32, Here>>,
    plain: Result<tch::Tensor, tch::TchError>,
) -> bool {
    match (typed, plain) {
        (Ok(typed), Ok(plain)) => typed.narrow_shape::<S>().is_ok() && typed.as_tch().equal(&plain),
        (typed, plain) => typed.is_err() && plain.is_err(),
    }
}

proptest! {
    #![proptest_config(typetorch_tests::seeded(128))]

    #[test]
    fn dynamic_shapes_broadcast_and_multiply(a in sizes(0..=4), b in sizes(0..=4)) {
        let (a, b) = (floats::<AnyShape>(&a), floats::<AnyShape>(&b));
        prop_assert!(same(a.try_sub(&b), a.as_tch().f_sub(b.as_tch())));
        prop_assert!(same(a.try_matmul(&b), a.as_tch().f_matmul(b.as_tch())));
    }

    #[test]
    fn run_time_axes_meet_fixed_ones(a in sizes(3..=3)) {
        let a = floats::<shape![Batch, Dyn, Dyn]>(&a);
        let (b, c) = (floats::<S3<1, 1, 3>>(&[1, 1, 3]), floats::<S2<2, 3>>(&[2, 3]));
        prop_assert!(same(a.try_mul(&b), a.as_tch().f_mul(b.as_tch())));
        prop_assert!(same(a.try_matmul(&c), a.as_tch().f_matmul(c.as_tch())));
    }

    #[test]
    fn a_reshape_keeps_the_elements_and_the_batch(a in sizes(3..=3)) {
        let x = floats::<shape![Batch, Dyn, Dyn]>(&a);
        let y = x.reshape(to![Batch, Dyn]);
        prop_assert_eq!((y.size(Batch), y.to_vec()), (a[0], x.to_vec()));
    }

    #[test]
    fn nested_data_round_trips_unless_ragged(rows in vec(vec(any::<i16>(), 1..3), 0..4)) {
        let even = rows.iter().all(|row| row.len() == rows[0].len());
        let x = Tensor::<shape![Batch, Dyn], i16, Here>::from_nested(&rows, HERE);
        let back = x.and_then(|x| x.to_nested::<Vec<Vec<i16>>>());
        prop_assert_eq!(back.ok(), even.then_some(rows));
    }
}
