//! Each of typetorch's bounds gives a type parameter its role.

use typetorch::prelude::*;
use typetorch::rules::{ArrayShape, AxisAt};
use typetorch::{StaticDim, StaticShape};

#[test]
fn a_dtype_that_is_not_a_float_stays_while_the_value_moves() {
    #[derive(ToDevice, Replicate, Parameters)]
    struct Counts<T: Numeric, D: Device> {
        counts: Tensor<S1<2>, T, D>,
    }
    let counts = Counts { counts: Tensor::from_array([3_i64, 4], Cpu) };
    let moved: Counts<i64, CpuN<1>> =
        counts.to_device(CpuN::<1>).unwrap().to_dtype::<f16>().unwrap();
    assert_eq!((moved.counts.to_array(), moved.named_buffers().len()), ([3, 4], 1));
}

#[test]
fn a_float_is_cast_beside_the_bounds_that_it_implies() {
    #[derive(ToDevice)]
    struct Scale<T: Numeric + Float, D: Device>(Tensor<(), T, D>);

    let wide: Scale<f64, Cpu> = Scale(Tensor::from_array(0.5_f32, Cpu)).to_dtype::<f64>().unwrap();
    assert_eq!(wide.0.item(), 0.5);
}

#[test]
fn axes_and_shapes_stay_under_each_of_their_bounds() {
    macro_rules! check {
        ($($bound:path: $shape:ty, $lengths:expr, $argument:ty;)*) => {$({
            #[derive(ToDevice, Replicate, Parameters)]
            struct Holder<X: $bound, D: Device>(Tensor<$shape, f32, D>);

            let holder = Holder::<$argument, Cpu>(Tensor::ones_sized($lengths, Cpu));
            let moved: Holder<$argument, CpuN<1>> = holder.to_device(CpuN::<1>).unwrap();
            assert_eq!(moved.0.to_vec(), [1.0; 2]);
        })*};
    }
    check! {
        StaticDim: (X,), [2], Const<2>;
        Axis: (X,), [2], Batch;
        StaticShape: X, [2], S1<2>;
        ArrayShape: X, [2], S1<2>;
        EndsWith<Const<2>>: X, [1, 2], S2<1, 2>;
        AxisAt<0>: X, [2], S1<2>;
    }
}
