//! What is left to run time is checked then, in the compiler's words.

use typetorch::prelude::*;

use crate::reference::{HERE, panic_of};

fn any(sizes: &[usize]) -> Tensor {
    Tensor::zeros_sized(sizes, AnyDevice::Cpu(0))
}

/// The message without the list of inputs that follows it.
fn reason<R>(body: impl FnOnce() -> R) -> String {
    panic_of(body).split_once(", in `").expect("the inputs").0.into()
}

#[test]
fn a_message_names_the_operation_and_each_input() {
    assert_eq!(
        panic_of(|| any(&[2, 784]) + any(&[50257]).cast::<i8>()),
        "cannot broadcast axis `784` with axis `50257`, \
         in `+` of [2, 784] f32 on cpu and [50257] i8 on cpu"
    );
}

#[test]
fn shape_mistakes_read_as_they_do_at_compile_time() {
    let x = any(&[2, 3]);
    let reasons = [
        (reason(|| x.lt(any(&[2]))), "cannot broadcast axis `3` with axis `2`"),
        (reason(|| x.where_(&any(&[4]).gt(0), 1.0)), "cannot broadcast axis `3` with axis `4`"),
        (reason(|| x.matmul(&x)), "cannot multiply matrices: the inner axes are `3` and `2`"),
        (reason(|| x.matmul(&any(&[]))), "cannot multiply matrices of shapes `[2, 3]` and `[]`"),
        (
            reason(|| any(&[7, 2, 3]).matmul(&any(&[5, 3, 2]))),
            "cannot broadcast axis `7` with axis `5`",
        ),
        (
            reason(|| x.attention(&x, &any(&[1, 3]))),
            "cannot multiply matrices: the inner axes are `2` and `1`",
        ),
        (reason(|| x.reshape(to![7])), "cannot reshape [2, 3] into [7]: 6 != 7"),
        (
            reason(|| x.cat(&any(&[2, 4]), At::<0>)),
            "cannot concatenate: the other axes are `[3]` and `[4]`",
        ),
        (
            reason(|| Tensor::<S1<0>, f32, _>::zeros(Cpu).cat(&x, At::<0>)),
            "cannot concatenate: the other axes are `[]` and `[3]`",
        ),
        (reason(|| x.cat_to(&x, Last, total!(7))), "cannot concatenate: 3 + 3 is 6, not 7"),
        (reason(|| x.select(Last, at!(3))), "index 3 is out of range for an axis of length 3"),
        (reason(|| x.select(At::<2>, 0)), "shape `[2, 3]` has no axis at position 2"),
        (reason(|| x.narrow(Last, 2, 2)), "cannot take 2 from an axis of length 3, starting at 2"),
        (reason(|| x.topk(Last, 4)), "cannot take 4 from an axis of length 3"),
        (reason(|| x.squeeze(Last)), "axis `3` does not match axis `One`"),
        (reason(|| x.mse_loss(&any(&[3]))), "shape `[2, 3]` does not match shape `[3]`"),
        (reason(|| x.with_grad().backward()), "shape `[2, 3]` does not match shape `[]`"),
        (
            reason(|| x.matmul(&x.t().cast::<f64>())),
            "tensors have different dtypes: `f32` and `f64`",
        ),
    ];
    for (found, expected) in reasons {
        assert_eq!(found, expected);
    }
}

#[test]
fn logical_cpu_devices_never_mix() {
    let (here, there) = (any(&[2, 2]), <Tensor>::zeros_sized([2, 2], AnyDevice::Cpu(1)));
    let (matrix, typed) = (here.narrow_shape::<S2<2, 2>>().unwrap(), Tensor::from_array(1.0, HERE));
    let (row, ids) = (there.select(Last, 0).narrow_shape::<S1<2>>().unwrap(), there.cast::<i64>());
    let reasons = [
        reason(|| &here + &there),
        reason(|| &here * &typed),
        reason(|| here.eq(&there)),
        reason(|| here.equal(&there)),
        reason(|| here.matmul(&there)),
        reason(|| here.where_(&there.gt(0), &here)),
        reason(|| here.masked_fill(&there.gt(0), 0)),
        reason(|| here.cat(&there, Last)),
        reason(|| Tensor::stack([&here, &here, &there], Last)),
        reason(|| here.linear(&matrix, Some(&row))),
        reason(|| here.layer_norm(&row, &row, 1e-5)),
        reason(|| here.attention(&here, &there)),
        reason(|| matrix.embedding(&ids)),
        reason(|| here.take_along(Last, &ids)),
        reason(|| here.index_select(Last, &row.cast::<i64>())),
        reason(|| here.cross_entropy(&row.cast::<i64>())),
        reason(|| here.mse_loss(&there)),
        reason(|| std::ops::AddAssign::add_assign(&mut Parameter::new(here.clone()), &there)),
    ];
    assert_eq!(reasons, ["tensors are on different devices: `cpu` and `cpu:1`"; 18]);
}

#[test]
fn outside_data_gives_errors_instead_of_panics() {
    let table: Tensor<S2<3, 3>, f32, Cpu> = Tensor::zeros(Cpu);
    let ids = Tensor::from_array([0_i64, 3, 1], Cpu);
    let errors = [
        table.try_select(Last, 3).unwrap_err(),
        table.try_embedding(&ids).unwrap_err(),
        table.try_index_select(Last, &ids).unwrap_err(),
        table.try_cross_entropy(&ids).unwrap_err(),
    ];
    for error in errors {
        assert!(error.to_string().starts_with("index 3 is out of range for an axis of length 3"));
    }
    assert_eq!(reason(|| table.embedding(&ids)), "index 3 is out of range for an axis of length 3");
    assert!(table.try_cross_entropy(&Tensor::from_array([0_i64, -100, 1], Cpu)).is_ok());
    assert!(table.try_select(Last, usize::MAX).is_err());
    assert!(table.try_narrow(Last, usize::MAX, 1).is_err());
    assert!(table.reshape_sized::<AnyShape>([usize::MAX]).is_err());
    assert!(table.try_reshape::<S1<4>>().is_err() && table.try_add(any(&[2])).is_err());
    assert!(<Tensor>::try_cat_all([], Last).is_err() && <Tensor>::try_stack_all([], Last).is_err());
}

#[test]
fn a_number_that_libtorch_refuses_is_reported_like_any_failure() {
    let half: Tensor<S1<2>, f16, Cpu> = Tensor::zeros(Cpu);
    assert!(reason(|| half.masked_fill(&half.eq(0), -1e9)).contains("overflow"));
    assert!(reason(|| half.cast::<i64>().pow(-1)).contains("negative integer powers"));
    assert!(Tensor::<S1<1>, i8, _>::try_full([1], 300, Cpu).is_err());
    assert!(Tensor::<(Dyn,), i64, _>::try_arange(0..1 << 58, Cpu).is_err());
    assert!(half.eq(0).erase_dtype().try_sub(1).is_err());
}

#[test]
fn what_only_run_time_knows_of_a_dtype_is_refused_then() {
    let mask = any(&[2]).gt(0).erase_dtype();
    assert!(panic_of(|| &mask - &mask).contains("Subtraction"));
}
