//! Making tensors, reading them and printing them.

use typetorch::ErrorKind;
use typetorch::prelude::*;

use crate::reference::{HERE, Here, agrees, sample};

type Of<S, T = i64> = Tensor<S, T, Here>;

#[test]
fn every_dtype_comes_back_with_its_values() {
    macro_rules! check {
        ($dtype:ident) => {
            let x = sample::<S2<2, 3>, $dtype>(0);
            let (again, kind) = (Tensor::from_array(x.to_array(), HERE), x.dtype());
            assert!(
                again.equal(&x) && again.dtype() == kind && Some(kind) == <$dtype as DType>::KIND
            );
        };
    }
    for_dtypes!(DType, check!());
    assert_eq!(Tensor::from_array(bf16::from_f32(1.5), HERE).cast::<f32>().item(), 1.5);
    assert_eq!(Tensor::from_array(1.5, HERE).cast::<bf16>().item(), bf16::from_f32(1.5));
    assert_eq!(Tensor::from_array([i64::MIN, i64::MAX], HERE).to_array(), [i64::MIN, i64::MAX]);
}

#[test]
fn constructors_fill_fixed_and_run_time_shapes() {
    assert_eq!(Of::<S1<2>, bool>::ones(HERE).to_array(), [true; 2]);
    assert_eq!(Of::<S2<1, 2>>::full(7, HERE).to_array(), [[7, 7]]);
    assert_eq!(Of::<S1<3>, u8>::arange(HERE).to_array(), [0, 1, 2]);
    agrees("arange", &Of::<(Batch,), f16>::arange_over(-2..3, HERE));

    let x = Of::<shape![Batch, 2], f64>::full_sized([3, 2], 0.5, HERE);
    assert_eq!((x.shape(), x.dim(), x.numel(), x.size(Batch)), (vec![3, 2], 2, 6, 3));
    assert_eq!(
        [x.zeros_like(), x.ones_like(), x.full_like(2)].map(|x| x.sum().item()),
        [0., 6., 12.]
    );
    for uniform in [x.rand_like(), x.randint_like(0..1), Tensor::rand_sized([3, 2], HERE)] {
        assert!((uniform.ge(0) & uniform.lt(1)).all().item());
    }
    assert!(!x.randn_like().equal(&x.randn_like()));

    let bare = <Tensor>::zeros_sized([2, 0], AnyDevice::Cpu(3));
    assert_eq!((bare.dtype(), bare.device()), (tch::Kind::Float, AnyDevice::Cpu(3)));
}

#[test]
fn a_constructor_refuses_what_it_cannot_make() {
    let wrong = Of::<shape![Batch, 2]>::try_zeros([3, 4], HERE).unwrap_err();
    assert_eq!(
        wrong.to_string(),
        format!("expected shape [Batch, 2], found [3, 4], in `zeros` of [3, 4] i64 on {HERE}")
    );
    let kind = |sizes: [usize; 1], device| <Tensor>::try_ones(sizes, device).unwrap_err().kind();
    assert_eq!(kind([1], AnyDevice::Cuda(100)), ErrorKind::Unavailable);
    assert_eq!(kind([1], AnyDevice::Cpu(256)), ErrorKind::Unavailable);
    assert_eq!(kind([1 << 60], AnyDevice::Cpu(0)), ErrorKind::OutOfMemory);
    assert_eq!(kind([usize::MAX], AnyDevice::Cpu(0)), ErrorKind::Torch);
    assert!(Tensor::<S1<1>, u8, _>::from_slice(&[1], Cuda::<100>).is_err());
    assert!(Of::<S1<3>>::try_arange(0..4, HERE).is_err());
}

#[test]
fn a_slice_must_fill_the_shape() {
    let six = [1, 2, 3, 4, 5, 6];
    assert_eq!(Of::<S2<2, 3>>::from_slice(&six, HERE).unwrap().to_array(), [[1, 2, 3], [4, 5, 6]]);
    assert_eq!(Of::<shape![Batch, 2]>::from_slice(&six, HERE).unwrap().shape(), [3, 2]);
    assert_eq!(Of::<AnyShape>::from_slice(&six, HERE).unwrap().shape(), [6]);
    assert_eq!(
        Of::<shape![Dyn, Dyn]>::from_slice_sized([1, 6], &six, HERE).unwrap().shape(),
        [1, 6]
    );
    assert_eq!(Of::<shape![Batch, 2]>::from_slice(&[], HERE).unwrap().shape(), [0, 2]);

    let errors = [
        Of::<S2<2, 2>>::from_slice(&six, HERE).unwrap_err(),
        Of::<shape![Batch, 4]>::from_slice(&six, HERE).unwrap_err(),
        Of::<shape![Dyn, Dyn]>::from_slice(&six, HERE).unwrap_err(),
        Of::<AnyShape>::from_slice_sized([7], &six, HERE).unwrap_err(),
    ];
    assert_eq!(
        errors.map(|error| error.to_string()),
        [
            "cannot reshape [6] into [2, 2]: 6 != 4",
            "cannot reshape [6] into [Batch, 4]: 6 is not a multiple of 4",
            "cannot reshape [6] into [Dyn, Dyn]: give the lengths of its run-time axes",
            "shape [7] has 7 elements, not 6",
        ]
    );
}

#[test]
fn nested_vecs_go_in_and_come_out() {
    let rows = vec![vec![1, 2], vec![3, 4], vec![5, 6]];
    let x = Of::<shape![Batch, 2]>::from_nested(&rows, HERE).unwrap();
    assert_eq!(x.to_nested::<Vec<Vec<i64>>>().unwrap(), rows);
    assert_eq!(x.t().to_nested::<Vec<[i64; 3]>>().unwrap(), [[1, 3, 5], [2, 4, 6]]);
    assert_eq!(Of::<S2<2, 2>>::from_nested(&rows[1..], HERE).unwrap().to_vec(), [3, 4, 5, 6]);
    assert_eq!(Of::<shape![Batch, 2]>::from_nested(&rows[..0], HERE).unwrap().shape(), [0, 2]);

    let wrong = Of::<shape![Batch, 3]>::from_nested(&rows, HERE).unwrap_err();
    assert!(wrong.to_string().starts_with("expected shape [Batch, 3], found [3, 2]"), "{wrong}");
    let flat = x.to_nested::<Vec<i64>>().unwrap_err();
    assert_eq!(flat.to_string(), "expected shape [Dyn], found [3, 2]");
}

#[test]
fn ragged_data_is_an_error_that_names_the_item() {
    // As many elements as a full 2 x 2 x 2 tensor has.
    let ragged = vec![vec![vec![1, 2], vec![3, 4]], vec![vec![5], vec![6, 7, 8]]];
    assert_eq!(
        Of::<AnyShape>::from_nested(&ragged, HERE).unwrap_err().to_string(),
        "the data is ragged: item [1, 0] has length 1, but [0, 0] has 2"
    );
    assert!(Of::<AnyShape>::from_nested(&vec![vec![], vec![1]], HERE).is_err());
}

#[test]
fn only_a_single_element_is_an_item() {
    assert!(Tensor::from_array([[true]], HERE).item());
    let error = Tensor::from_array([1, 2], HERE).try_item().unwrap_err();
    assert_eq!(
        error.to_string(),
        format!("expected one element, found 2, in `item` of [2] i32 on {HERE}")
    );
}

#[test]
fn tensors_print_their_elements_and_debug_adds_the_type() {
    let x = Of::<shape![Batch, 2], f32>::from_slice(&[1.0, -2.5, 30.0, 0.0], HERE).unwrap();
    assert_eq!(format!("{x:.1}"), "[[ 1.0, -2.5],\n [30.0,  0.0]]");
    assert_eq!(
        format!("{x:?}"),
        format!("Tensor<[Batch=2, 2], f32, {HERE}>\n[[ 1.0000, -2.5000],\n [30.0000,  0.0000]]")
    );
    assert_eq!(format!("{:?}", x.gt(0).any()), format!("Tensor<[], bool, {HERE}> true"));
    assert_eq!(format!("{:.1}", Tensor::from_array([1e-9, 1.0], HERE)), "[1.0e-9,  1.0e0]");
    assert_eq!(Of::<S2<3, 0>>::zeros(HERE).to_string(), "[]");
    assert_eq!(
        Of::<S1<50257>>::arange(HERE).to_string(),
        "[    0,     1,     2, ..., 50254, 50255, 50256]"
    );
}
