//! Erasing, narrowing and dispatching.

use typetorch::ErrorKind;
use typetorch::prelude::*;

use crate::reference::{HERE, Here, agrees, name, sample};

#[test]
fn erasing_and_narrowing_copy_nothing() {
    let x = sample::<S2<2, 3>, f32>(0);
    let back: Tensor<S2<2, 3>, f32, Here> = x.erase().narrow_type().unwrap();
    let stepwise = x.erase_shape().erase_dtype().narrow_dtype::<f32>().unwrap();
    let stepwise = stepwise.narrow_shape::<shape![Batch, 3]>().unwrap();
    assert_eq!(
        [back.as_tch().data_ptr(), stepwise.as_tch().data_ptr()],
        [x.as_tch().data_ptr(); 2]
    );
}

#[test]
fn narrowing_names_what_differs() {
    let x = sample::<S2<2, 3>, f32>(0).erase();
    let errors = [
        x.narrow_type::<shape![Batch, 4], f32, Here>().unwrap_err(),
        x.narrow_type::<S2<2, 3>, i64, Here>().unwrap_err(),
        x.narrow_type::<S2<2, 3>, f32, Cpu>().unwrap_err(),
    ];
    assert_eq!(
        errors.each_ref().map(|error| error.kind()),
        [ErrorKind::Shape, ErrorKind::DType, ErrorKind::Device]
    );
    assert_eq!(
        errors.map(|error| error.to_string()),
        [
            "expected shape [Batch, 4], found [2, 3]",
            "expected dtype i64, found f32",
            &format!("expected a tensor on cpu, found one on {HERE}: move it first"),
        ]
    );
}

#[test]
fn a_static_side_lends_its_device_and_dtype() {
    let (a, b) = (sample::<S2<2, 3>, f32>(0), sample::<S2<3, 2>, f32>(3));
    let product: Tensor<AnyShape, f32, Here> = a.erase().matmul(&b);
    agrees("matmul [2, 3] [3, 2]", &product);
}

#[test]
fn dispatch_reaches_generic_code_for_every_dtype_and_rank() {
    fn describe<S: Shape, T: Elem>(x: &Tensor<S, T>) -> (usize, &'static str, usize) {
        (S::AXES.unwrap().len(), name::<T>(), x.to_vec().len())
    }
    fn dispatch(x: &Tensor) -> typetorch::Result<(usize, &'static str, usize)> {
        with_dtype!(x, |x| with_shape!(x, |x| describe(x))?)
    }
    macro_rules! check {
        ($dtype:ident) => {
            for rank in 0..=8 {
                let x = Tensor::<AnyShape, $dtype, _>::zeros_sized(vec![2; rank], HERE).erase();
                assert_eq!(dispatch(&x).unwrap(), (rank, stringify!($dtype), 1 << rank));
            }
        };
    }
    for_dtypes!(DType, check!());
    assert!(dispatch(&Tensor::zeros_sized([1; 9], HERE.into())).is_err());
}

#[test]
fn dispatch_over_a_list_says_what_it_expected() {
    let x = sample::<S1<3>, i8>(0).erase();
    let dtype = with_dtype!(x, [f32, f64], |x| x.mean().dim()).unwrap_err();
    assert_eq!(dtype.to_string(), "expected dtype f32 or f64, found i8");
    let shape = with_shape!(x, [S1<2>, shape![Batch, 3]], |x| x.dim()).unwrap_err();
    assert_eq!(shape.to_string(), "expected shape [2] or [Batch, 3], found [3]");
}

#[test]
fn a_tch_operation_is_one_checked_call_away() {
    let x = sample::<S3<2, 3, 4>, f32>(0);
    agrees::<S3<4, 3, 2>, f32, Here>("transpose", &x.map_tch(|x| x.f_swapaxes(0, 2)).unwrap());
    let wrong = x.map_tch::<S3<2, 3, 4>, f32>(|x| x.f_swapaxes(0, 2)).unwrap_err();
    assert_eq!(wrong.kind(), ErrorKind::Shape);
    let refused = x.map_tch::<AnyShape, f32>(|x| x.f_swapaxes(0, 9)).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Torch);
}

#[test]
#[should_panic(expected = "expected shape [2, 3], found [3, 2], in `relu`")]
fn a_shape_that_a_raw_call_has_changed_fails_the_next_operation() {
    let x = Tensor::<S2<2, 3>, f32, _>::ones(Cpu);
    drop(x.as_tch().shallow_clone().t_());
    drop(x.relu());
}
