//! The shapes that broadcasting, matrix products and reshapes work out.

use typetorch::prelude::*;

use crate::reference::{HERE, Here, agrees, is_refused, sample, sample_sized};

#[test]
fn broadcasting_agrees_in_both_orders() {
    macro_rules! check {
        ($($a:ty, $b:ty => $out:ty;)*) => {$(
            check!($a, $b, $out);
            check!($b, $a, $out);
        )*};
        ($a:ty, $b:ty, $out:ty) => {
            let (a, b) = (sample::<$a, f32>(0), sample::<$b, f32>(3));
            let case = format!("broadcast {:?} {:?}", a.shape(), b.shape());
            agrees::<$out, f32, Here>(&case, &(&a - &b));
            agrees::<AnyShape, f32, Here>(&case, &(a - b.erase_shape()));
        };
    }
    check! {
        (), S2<2, 3> => S2<2, 3>;
        S1<3>, S2<2, 3> => S2<2, 3>;
        S2<3, 1>, S2<1, 4> => S2<3, 4>;
        shape![3, One], shape![One, 4] => S2<3, 4>;
        S1<1>, S1<1> => S1<1>;
        S1<0>, S2<2, 1> => S2<2, 0>;
        S4<3, 1, 4, 1>, S3<2, 1, 1> => S4<3, 2, 4, 1>;
        S6<2, 1, 2, 1, 2, 1>, S5<2, 1, 2, 1, 2> => S6<2, 2, 2, 2, 2, 2>;
    }
}

#[test]
fn a_run_time_axis_stretches_and_is_stretched() {
    let column: Tensor<shape![Batch, Dyn], f32, Here> = sample_sized(&[3, 1], 0);
    let difference: Tensor<shape![Batch, Dyn], f32, Here> = column - sample::<S2<1, 4>, f32>(3);
    agrees("broadcast [3, 1] [1, 4]", &difference);
}

#[test]
fn matmul_agrees_for_every_combination_of_ranks() {
    macro_rules! check {
        ($($a:ty),*; $rights:tt) => { $(check!(@left $a, $rights);)* };
        (@left $a:ty, [$($b:ty),*]) => {$(
            let (a, b) = (sample::<$a, f32>(0), sample::<$b, f32>(3));
            let case = format!("matmul {:?} {:?}", a.shape(), b.shape());
            let product = a.matmul(&b);
            assert!(is_static(&product), "{case}");
            agrees(&case, &product);
            agrees(&case, &a.matmul(&b.erase()));
        )*};
    }
    fn is_static<S: typetorch::StaticShape>(_: &Tensor<S, f32, Here>) -> bool {
        S::AXES.is_some()
    }
    check!(
        S1<3>, S2<2, 3>, S3<4, 2, 3>, S4<2, 1, 2, 3>, S6<2, 1, 1, 1, 2, 3>;
        [S1<3>, S2<3, 2>, S3<4, 3, 2>, S3<1, 3, 2>, S4<2, 4, 3, 2>]
    );
}

#[test]
fn matmul_works_for_every_dtype_but_bool() {
    macro_rules! check {
        ($device:expr, $dtype:ident) => {
            let matrix = sample::<S2<2, 3>, $dtype>(0).to_device($device).unwrap();
            let vector = sample::<S1<3>, $dtype>(0).to_device($device).unwrap();
            let product = matrix.matmul(&vector).to_device(HERE).unwrap();
            agrees(concat!("matmul ", stringify!($dtype)), &product);
        };
    }
    // CUDA has no product of integers.
    for_dtypes!([u8 i8 i16 i32 i64], check!(Cpu,));
    for_dtypes!(Float, check!(HERE,));
    assert!(is_refused("matmul bool"));
}

#[test]
fn large_sizes_work_as_small_ones_do() {
    let x: Tensor<S2<2, 3072>, f32, Here> = Tensor::ones(HERE);
    let y: Tensor<S2<2, 50257>, f32, Here> =
        x.sum_keepdim(Last) * Tensor::<S1<50257>, f32, _>::ones(HERE);
    let z: Tensor<S2<50257, 3072>, f32, Here> = y.t().matmul(&x);
    assert_eq!(z.select(At::<0>, at!(-1)).reshape(to![4, 768]).mean().item(), 6144.0);
    let joined: Tensor<S2<2, 53329>, f32, Here> = x.cat_to(&y, Last, total!(3072 + 50257));
    assert_eq!(joined.shape(), [2, 53329]);
}

#[test]
fn empty_and_scalar_shapes_reshape() {
    let scalar = Tensor::from_array(7_i64, HERE);
    assert_eq!(scalar.reshape(to![1, 1]).to_array(), [[7]]);
    assert_eq!(scalar.reshape(to![Dyn]).reshape(to![]).to_array(), 7);

    let empty: Tensor<S2<0, 3>, f32, Here> = Tensor::zeros(HERE);
    assert_eq!(empty.reshape(to![5, 0]).shape(), [5, 0]);
    assert_eq!(empty.reshape(to![Dyn, 2]).shape(), [0, 2]);

    let no_rows: Tensor<shape![Batch, 6], f32, Here> = Tensor::zeros_sized([0, 6], HERE);
    assert_eq!(no_rows.reshape(to![Batch, 2, 3]).shape(), [0, 2, 3]);
    let no_columns: Tensor<shape![Batch, 0], f32, Here> = Tensor::zeros_sized([4, 0], HERE);
    assert_eq!(no_columns.reshape(to![Batch, 0, 3]).shape(), [4, 0, 3]);
}

#[test]
fn run_time_axes_of_a_reshape_keep_their_lengths_or_take_what_fits() {
    let x: Tensor<shape![Dyn, Dyn, 4], f32, Here> = sample_sized(&[2, 3, 4], 0);
    assert_eq!(x.reshape(to![Dyn, Dyn, 2, 2]).shape(), [2, 3, 2, 2]);
    assert_eq!(x.reshape(to![Dyn = 2, Dyn]).shape(), [2, 12]);
    assert_eq!(x.reshape(to![Batch, 4]).shape(), [6, 4]);
    assert_eq!(x.reshape_sized::<shape![Dyn, Dyn, Dyn]>([4, 3, 2]).unwrap().shape(), [4, 3, 2]);
}

#[test]
fn a_ninth_axis_leaves_the_shape_to_run_time() {
    let x = sample::<S6<1, 1, 1, 1, 1, 2>, f32>(0).unsqueeze(Last).unsqueeze(Last);
    assert_eq!(x.size(At::<7>), 1);
    let x: Tensor<AnyShape, f32, Here> = x.unsqueeze(Last);
    assert_eq!(x.shape(), [1, 1, 1, 1, 1, 2, 1, 1, 1]);
}
